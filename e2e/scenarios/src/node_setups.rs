//! Nodes that are set up differently from the test cluster's.

use serde_json::json;
use testbed::Run;

use crate::{
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster, own_cluster, under_mps},
};

#[test]
fn a_toolkit_that_ignores_the_variable_is_asked_through_mounts() -> Outcome {
    let cluster = cluster();
    wait_for_text(&cluster, "doctor --run-pod", "A real pod: it ran on node1, and saw its limit")?;
    cluster.set_toolkit(&json!({
        "accept-nvidia-visible-devices-envvar-when-unprivileged": false,
        "accept-nvidia-visible-devices-as-volume-mounts": true,
    }))?;
    let text =
        wait_for_text(&cluster, "doctor --run-pod", "FAIL A real pod: the container did not get its GPU")?;
    assert!(text.contains("set deviceListStrategy"), "{text}");

    cluster.configure(&["deviceListStrategy=volume-mounts"])?;
    let pod = under_mps(&cluster, "mounted").start()?;
    assert_eq!(pod.shell("nvidia-smi --query-gpu=memory.total --format=csv,noheader")?, "4096 MiB");
    assert!(pod.shell("probe info")?.ends_with("mps=1"));
    drop(pod);
    cluster.set_toolkit(&json!({}))?;
    cluster.configure(&[])
}

#[test]
fn a_noexec_folder_keeps_the_node_from_being_ready_until_another_is_named() -> Outcome {
    let cluster = own_cluster("noexec", None)?;
    cluster.on_node("mkdir /var/lib/aliquot && mount -t tmpfs -o noexec tmpfs /var/lib/aliquot")?;
    cluster
        .helm(&format!("install aliquot {} --create-namespace", cluster.assets().path("chart").display()))?;
    wait_for_text(
        &cluster,
        "doctor",
        "Fix: set fractioningAgent.stateFolder to a folder that is not mounted noexec",
    )?;

    let label = "system_u:object_r:container_file_t:s0";
    cluster.configure(&[
        "fractioningAgent.stateFolder=/var/cache/aliquot",
        &format!("fractioningAgent.seLinuxFileLabel={label}"),
    ])?;
    assert_eq!(cluster.pod("elsewhere").limit("1Gi").start()?.total_mebibytes()?, 1024);
    let folder = cluster.on_node_path(1, "/var/cache/aliquot")?;
    let mut found = [0; 64];
    let length = rustix::fs::getxattr(folder, "security.selinux", &mut found)?;
    assert!(found[..length].starts_with(label.as_bytes()));
    Ok(())
}

#[test]
fn the_daemons_find_a_driver_in_usr_lib64() -> Outcome {
    let cluster = cluster();
    let usual = cluster.on_node("cat /etc/cdi/nvidia.json")?;
    let moved = usual.replace(&format!("\"/{}/", aliquot_image::library_folder()), "\"/usr/lib64/");
    assert_ne!(moved, usual);
    for spec in [moved, usual] {
        cluster.node_command(1, "tee").arg("/etc/cdi/nvidia.json").feed(&spec)?;
        cluster.replace_daemon("aliquot-mps")?;
        cluster.replace_daemon("aliquot-agent")?;
    }
    Ok(())
}

#[test]
fn a_container_without_its_limit_is_stopped_although_the_runtime_gives_no_pid() -> Outcome {
    let cluster = cluster();
    cluster.on_node("mkdir /run/no-pids")?;
    cluster.daemon("no-pids", Some(1), &["nri-without-pids", "/run/no-pids/nri.sock"])?;
    cluster.configure(&["fractioningAgent.nriSocketPath=/run/no-pids/nri.sock"])?;
    cluster.set_admission("gate", false)?;
    let agent = cluster.daemon_pod("aliquot-agent")?;
    let (pod, pid) = cluster.while_frozen(&agent, || {
        let pod = cluster.pod("no-pid").limit("1Gi").bound().start()?;
        cluster.first_process(&pod.object()?).map(|pid| (pod, pid))
    })?;
    pod.wait_for_restarts(1)?;
    assert_eq!(pod.total_mebibytes()?, 1024);
    cluster.on_node(&format!("grep -qx 'hid PID {pid}' logs/no-pids.log"))?;
    drop(pod);
    cluster.set_admission("gate", true)?;
    cluster.configure(&[])?;
    cluster.stop_daemon("no-pids", "TERM")
}
