//! Other drivers and GPUs than the usual simulated one, and how a test changes to them.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, until};

use crate::shared::{Admin, Outcome, cluster, under_mps};

pub(crate) fn set_faults(cluster: &Cluster, faults: &[&str]) -> Outcome {
    cluster.ask_driver(&json!({ "Change": { "faults": faults } })).map(drop)
}

/// Replaces the node's driver, as an upgrade would, and waits for the agent's verdict on the new one.
pub(crate) fn with_driver(
    cluster: &Cluster,
    version: &str,
    faults: &[&str],
    backend: Option<&str>,
) -> anyhow::Result<String> {
    cluster.ask_driver(&json!({ "Change": { "driver_version": version, "faults": faults } }))?;
    until(&format!("driver {version} has the back end {backend:?}"), || {
        let status = cluster.get("gpunode/node1")?["status"].take();
        let ready = &status["conditions"][0];
        ensure!(
            status["driverVersion"] == version
                && status["backend"].as_str() == backend
                && ready["reason"] != "AgentNotReady",
            "{status}"
        );
        let record = cluster.on_node("cat /var/lib/aliquot/node.json")?.parse::<serde_json::Value>()?;
        ensure!(backend.is_none() || record["survey"]["driverVersion"] == version, "its SMs are not counted");
        Ok(ready["message"].as_str().unwrap().into())
    })
}

pub(crate) fn restore(cluster: &Cluster) -> Outcome {
    with_driver(cluster, "580.0.0", &[], Some("Guard"))?;
    cluster.wait_until_ready()
}

#[test]
fn before_r555_time_slicing_works_and_sm_sharing_is_refused_with_the_cause() -> Outcome {
    let cluster = cluster();
    for version in ["535.261.03", "550.163.01"] {
        with_driver(&cluster, version, &[], Some("Guard"))?;
        cluster.wait_until_ready()?;
        assert!(cluster.gpu_node_condition("MpsUnsupported")?.contains(version));
        let log_before = cluster.mps_log()?.len();
        let refusal = under_mps(&cluster, "needs-r555").share("25%").create()?.refusal()?;
        assert!(refusal.contains("use time-slicing, or upgrade the driver to r555"), "{refusal}");
        assert_eq!(cluster.pod("sliced-on-old-driver").limit("2Gi").start()?.total_mebibytes()?, 2048);
        let log = cluster.mps_log()?.split_off(log_before);
        assert!(!log.contains("started MPS"), "{log}");
    }
    with_driver(&cluster, "555.58.02", &[], Some("Guard"))?;
    assert_eq!(under_mps(&cluster, "on-r555").share("25%").start()?.shell("probe sms")?, "count=32 used=32");
    restore(&cluster)
}

#[test]
fn a_driver_or_gpu_on_which_a_fraction_would_mislead_is_refused_with_the_cause() -> Outcome {
    let cluster = cluster();
    for (version, faults, reason, cause) in [
        ("535.86.10", &[][..], "DriverTooOld", "upgrade it to 535.104.05"),
        ("582.1.0", &["NoMemoryOfItsOwn"], "UnsupportedGpu", "such as GB10, are not supported"),
        ("582.2.0", &["CudaShowsWholeGpu"], "ProofFailed", "CUDA shows a GPU of 80Gi under a cap of 64Mi"),
        ("582.3.0", &["NvmlShowsWholeGpu"], "ProofFailed", "NVML shows a GPU of 80Gi under a cap of 64Mi"),
    ] {
        let message = with_driver(&cluster, version, faults, None)?;
        assert!(message.contains(cause), "{message}");
        cluster.node_condition(Some(reason))?;
    }
    restore(&cluster)
}

#[test]
fn a_gpu_whose_memory_is_a_numa_node_is_used_with_a_warning() -> Outcome {
    let cluster = cluster();
    set_faults(&cluster, &["MemoryIsNumaNode"])?;
    assert!(cluster.gpu_node_condition("CoherentMemory")?.contains("NVreg_CoherentGPUMemoryMode=driver"));
    assert_eq!(cluster.pod("on-coherent-memory").limit("2Gi").start()?.total_mebibytes()?, 2048);
    set_faults(&cluster, &[])?;
    cluster.gpu_node_condition("AllAccounted").map(drop)
}

#[test]
fn the_mps_server_is_measured_on_each_gpu() -> Outcome {
    let cluster = cluster();
    let set_size =
        |mebibytes: u64| cluster.ask_driver(&json!({ "Change": { "mps_server_mebibytes": mebibytes } }));
    cluster.gpu_node_condition("MpsIdle")?;
    set_size(28)?;
    // The agent keeps the measured size until the driver changes, so a new version makes it measure again.
    with_driver(&cluster, "583.0.0", &[], Some("Guard"))?;
    let pod = under_mps(&cluster, "starts-the-server").start()?;
    until("each GPU has the server's size", || {
        let gpus = cluster.get("gpunode/node1")?["status"]["gpus"].take();
        ensure!([&gpus[0]["mpsServerMemory"], &gpus[1]["mpsServerMemory"]] == ["28Mi"; 2], "{gpus}");
        Ok(())
    })?;
    drop(pod);
    cluster.gpu_node_condition("MpsIdle")?;
    set_size(66)?;
    restore(&cluster)
}
