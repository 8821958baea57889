//! Bursts that move to host memory, on a GPU that can give 81440 MiB. The simulated driver really copies the data.

use anyhow::ensure;
use testbed::{Pod, figure, until};

use crate::{
    drivers::with_driver,
    shared::{Admin, Outcome, cluster},
};

fn wait_for_spilled(pod: &Pod<'_>, mebibytes: u32) -> Outcome {
    pod.wait_for_metric("aliquot_container_memory_spilled_bytes", Some(f64::from(mebibytes << 20)))
}

#[test(each_scheduler)]
fn a_burst_moves_to_the_host_for_a_request_and_comes_back_with_its_data() -> Outcome {
    let cluster = cluster();
    let notebook = cluster.pod("notebook").request("1Gi").limit("2Gi").spilling("2Gi").start()?;
    let (large, engine) =
        (cluster.pod("large").limit("77Gi").start()?, cluster.pod("engine").limit("1536Mi").start()?);
    cluster.gpu_node_condition("SpillProved")?;
    // The blocks that move are small, because the simulated driver copies slowly and a late move ends in eviction.
    let mut kernel = notebook.probe(&["context", "alloc 480", "data 40", "data 40"])?;
    let (_held, mut claimant) = (large.probe(&["create 78848"])?, engine.probe(&["create 1000"])?);

    claimant.take(&["create 530"])?;
    // Both blocks of 40 MiB leave, and a part of one returns, so that all of the request is on the card.
    wait_for_spilled(&notebook, 518 + 560 - 1024)?;
    kernel.take(&["check", "fork-while-allocating 3", "check"])?;
    assert!(notebook.event("GpuMemorySpilled")?.contains("is in host memory"));

    assert_eq!(figure::<u64>(&kernel.ask("info")?, "free_mib")?, 2048 - 518 - 560, "the host has room");
    kernel.take(&["data 300", "check"])?;
    assert_eq!(kernel.ask("alloc 700")?, "refused", "spilled memory counts against the limit");
    wait_for_spilled(&notebook, 354)?;
    assert!(cluster.kubectl("aliquot top --output=wide")?.contains("354Mi"));

    cluster.replace_daemon("aliquot-agent")?;
    kernel.take(&["check", "launch spin"])?;
    claimant.take(&["release", "release"])?;
    wait_for_spilled(&notebook, 0)?;
    // The watchdog and the next spill go by NVML, so it must count what has returned against the process again.
    notebook
        .wait_for_metric("aliquot_container_memory_used_bytes", Some(f64::from((518_u32 + 860) << 20)))?;
    notebook.event("GpuMemoryRestored")?;
    kernel.take(&["check"])
}

#[test]
fn where_a_round_trip_loses_data_eviction_applies_and_everyone_is_told() -> Outcome {
    let cluster = cluster();
    with_driver(&cluster, "550.163.01", &["CopiesFallShort"], Some("Guard"))?;
    let pod = cluster.pod("unproved").request("1Gi").limit("2Gi").spilling("2Gi").start()?;
    until("the pod and the node say why", || {
        let said = [
            pod.fraction("Enforced")?["status"].to_string(),
            cluster.gpu_node_condition("SpillUnavailable")?,
        ];
        ensure!(
            said.iter()
                .all(|text| text.contains("eviction applies") && text.contains("the data had changed")),
            "{said:?}"
        );
        Ok(())
    })?;

    // The agent tries spilling again on each new driver. r535 is here because it has the oldest `ioctl` layouts.
    for version in ["535.261.03", "580.0.0"] {
        with_driver(&cluster, version, &[], Some("Guard"))?;
        cluster.gpu_node_condition("SpillProved")?;
    }
    Ok(())
}
