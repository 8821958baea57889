//! Containers that the runtime starts without asking the agent.

use crate::shared::{Admin, Outcome, cluster};

#[test]
fn behind_the_gate_a_container_does_not_start_until_the_agent_is_back() -> Outcome {
    let cluster = cluster();
    let plan = |name| cluster.pod(name).limit("1Gi").bound().logging_probe_info();
    let sidecar = plan("sidecar").never_restarted().empty_dir("hiding", "/run/aliquot");
    let sidecar = sidecar.container("restartPolicy", "Always".into()).into_init_container();
    let [patient, once, sidecar] = cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        let pods = [plan("patient").create()?, plan("once").never_restarted().create()?, sidecar.create()?];
        assert!(pods[0].fraction("GateClosed")?.to_string().contains("it starts when the agent is back"));
        pods[1].fraction("GateClosed")?;
        pods[2].fraction("GateClosed")?;
        cluster.pod("plain").bound().start()?;
        Ok(pods)
    })?;
    // The kubelet leaves this refusal out of the pod's status.
    assert!(sidecar.fraction("CreationRefused")?.to_string().contains("would hide the container's limit"));
    assert!(patient.log_with("total_mib=")?.starts_with("total_mib=1024 "));
    patient.fraction("Enforced")?;
    assert_eq!(once.log_with("")?, "", "its program never ran");
    cluster.wait_until_ready()
}

#[test]
fn a_container_that_started_without_its_limit_is_restarted_with_it() -> Outcome {
    let cluster = cluster();
    cluster.set_admission("gate", false)?;
    // The runtime gives up on a frozen agent, and starts the containers as they are.
    let [pod, lookalike, plain] = cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        let pod = cluster.pod("slipped-through").limit("1Gi").bound().start()?;
        assert_eq!(pod.total_mebibytes()?, 81440, "NRI failed open");
        let lookalike = cluster.pod("lookalike").limit("1Gi").bound().empty_dir("shared", "/run/aliquot");
        Ok([pod, lookalike.start()?, cluster.pod("plain").bound().start()?])
    })?;
    cluster.set_admission("gate", true)?;
    assert!(lookalike.event("NotEnforced")?.contains("stopped to start again"));
    assert!(pod.event("NotEnforced")?.contains("stopped to start again"));
    pod.wait_for_restarts(1)?;
    assert_eq!((pod.total_mebibytes()?, plain.restarts()?), (1024, 0));
    pod.fraction("Enforced")?;
    cluster.wait_until_ready()
}

#[test]
fn a_container_older_than_the_installation_is_only_reported_also_by_later_agents() -> Outcome {
    let cluster = cluster();
    cluster.uninstall()?;
    let pod = cluster.pod("elder").limit("1Gi").bound().start()?;
    let mut probe = pod.probe(&["create 4000"])?;
    cluster.install(&[])?;
    assert!(pod.event("NotEnforced")?.contains("older than this installation"));

    cluster.replace_daemon("aliquot-agent")?;
    cluster.pod("witness").limit("1Gi").start()?.unguarded_probe(&["create 2000"])?.wait_until_killed()?;
    probe.take(&["release"])?;
    assert!(
        pod.fraction("NotEnforced")?["status"]["conditions"][0]["message"]
            .to_string()
            .contains("older than this installation")
    );
    Ok(())
}

#[test]
fn a_container_that_something_else_limits_is_refused_or_reported_and_never_fought_over() -> Outcome {
    let cluster = cluster();
    let hamis =
        |name| cluster.pod(name).limit("1Gi").bound().mount("/etc/machine-id", "/usr/local/vgpu/libvgpu.so");
    assert!(hamis("twice-limited").create()?.refusal()?.contains("HAMi's library is already acting on this"));
    cluster.on_node("mkdir -p /run/nvidia-mps")?;
    let limit = serde_json::json!([{ "name": "NVIDIA_GPU_MEMORY_LIMIT", "value": "1024" }]);
    let nvidias = cluster.pod("nvidias").limit("1Gi").mount("/run/nvidia-mps", "/run/nvidia-mps");
    assert!(
        nvidias.container("env", limit).create()?.refusal()?.contains("NVIDIA's GPU Fractioning Operator")
    );

    cluster.set_admission("gate", false)?;
    let running = cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || hamis("running").start())?;
    assert!(running.event("NotEnforced")?.contains("left running because HAMi's library is acting on it"));
    cluster.set_admission("gate", true)?;
    assert_eq!(running.restarts()?, 0);
    Ok(())
}
