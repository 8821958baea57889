//! Compute shares in time-slicing mode, judged by the slices that the simulated driver was given.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, until};

use crate::shared::{Admin, Outcome, cluster};

/// The time slice of each context in microseconds, in the order in which their processes started.
pub(crate) fn slices(cluster: &Cluster) -> anyhow::Result<Vec<u64>> {
    let contexts: Vec<(u32, u32, u64)> = serde_json::from_str(&cluster.ask_driver(&json!("Slices"))?)?;
    Ok(contexts.into_iter().map(|context| context.2).collect())
}

pub(crate) fn wait_for_slices(cluster: &Cluster, expected: &[u64]) -> Outcome {
    until(&format!("the slices are {expected:?}"), || {
        let slices = slices(cluster)?;
        ensure!(slices == expected, "they are {slices:?}");
        Ok(())
    })
}

#[test(each_scheduler)]
fn a_context_starts_with_the_slice_of_its_share_and_one_with_no_share_keeps_libcudas() -> Outcome {
    let cluster = cluster();
    let unprivileged = json!({ "runAsUser": 1000 });
    let small =
        cluster.pod("tenth").limit("2Gi").share("0.1").container("securityContext", unprivileged).start()?;
    let large = cluster.pod("nine-tenths").limit("2Gi").share("90%").start()?;
    let none = cluster.pod("no-share").limit("2Gi").start()?;
    let _running = [small.probe(&["context"])?, large.probe(&["context"])?, none.probe(&["context"])?];
    assert_eq!(slices(&cluster)?, [480, 3616, 2048]);
    small.wait_for_compute(Some("10%"), None)?;
    none.wait_for_compute(None, None)?;
    large.granted("AsAsked").map(drop)
}

#[test(each_scheduler)]
fn more_processes_or_contexts_divide_the_slice_and_it_comes_back_when_they_end() -> Outcome {
    let cluster = cluster();
    let pod = cluster
        .pod("divided")
        .limit("4Gi")
        .share("60%")
        .container("securityContext", json!({ "runAsUser": 1000 }))
        .start()?;
    let _first = pod.probe(&["context"])?;
    assert_eq!(slices(&cluster)?, [2440]);
    let mut second = pod.probe(&["context"])?;
    assert_eq!(slices(&cluster)?[1], 1264, "a new context never has the whole slice");
    wait_for_slices(&cluster, &[1264; 2])?;
    second.take(&["own-context"])?;
    wait_for_slices(&cluster, &[872; 3])?;
    second.take(&["destroy-context"])?;
    wait_for_slices(&cluster, &[1264; 2])?;
    drop(second);
    wait_for_slices(&cluster, &[2440])
}

#[test(each_scheduler)]
fn an_edited_share_reaches_a_running_context_and_survives_a_restart() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("edited-share").limit("2Gi").start()?;
    let running = pod.probe(&["context"])?;
    for (share, in_force, slice) in
        [(Some("1%"), Some("2.86%"), 200), (None, None, 2048), (Some("0.3"), Some("30%"), 1264)]
    {
        pod.edit_share(share)?;
        wait_for_slices(&cluster, &[slice])?;
        pod.wait_for_compute(in_force, None)?;
    }
    drop(running);
    cluster.on_node(&format!("kill -9 {}", cluster.first_process(&pod.object()?)?))?;
    pod.wait_for_restarts(1)?;
    let _running = pod.probe(&["context"])?;
    assert_eq!(slices(&cluster)?, [1264]);
    Ok(())
}

#[test]
fn a_switch_gives_containers_with_no_share_that_of_their_memory_request() -> Outcome {
    let cluster = cluster();
    let sliced = cluster.pod("by-memory").request("20Gi").limit("40Gi").start()?;
    let own = cluster.pod("by-annotation").limit("20Gi").share("10%").start()?;
    let shared = cluster.pod("by-memory-sms").limit("20Gi").mode("sm-sharing").start()?;
    let _running = [sliced.probe(&["context"])?, own.probe(&["context"])?];
    cluster.configure(&["compute.shareFromMemory=true"])?;
    wait_for_slices(&cluster, &[1068, 480])?;
    sliced.wait_for_compute(Some("25%"), None)?;
    shared.wait_for_compute(Some("24.24%"), Some(32))?;
    shared.granted("AsAsked")?;
    cluster.configure(&[])?;
    wait_for_slices(&cluster, &[2048, 480])
}
