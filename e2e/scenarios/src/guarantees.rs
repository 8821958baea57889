//! Compute limits and floors under time-slicing, judged by the time for which the simulated driver ran each process.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, until};

use crate::shared::{Admin, Outcome, cluster};

/// Waits until the busy processes had these percentages of the last second, in the order in which they started.
pub(crate) fn wait_for_parts(cluster: &Cluster, gpu: u32, expected: &[u32]) -> Outcome {
    until(&format!("the processes have {expected:?} of the GPU's time"), || {
        let busy: Vec<(u32, u32)> =
            serde_json::from_value(cluster.ask_driver_on(1, &json!({ "Busy": { "gpu": gpu } }))?)?;
        let is_close = busy.len() == expected.len()
            && busy.iter().zip(expected).all(|(found, part)| found.1.abs_diff(*part) <= 2);
        ensure!(is_close, "they have {busy:?}");
        Ok(())
    })
}

#[test]
fn a_limit_and_a_floor_hold_follow_edits_and_only_the_limit_outlasts_the_agent() -> Outcome {
    let cluster = cluster();
    let earlier = cluster.pod("earlier").limit("2Gi").in_latency_class().start()?;
    let annotate = |pod, limit| {
        cluster.kubectl(&format!("annotate pod {pod} --overwrite compute-limit.aliquot.dev/main={limit}"))
    };
    let wait_for_note = |text: &str| {
        until("the fraction says why", || {
            let status = earlier.fraction("Enforced")?["status"].to_string();
            ensure!(status.contains(text), "it says {status}");
            Ok(())
        })
    };
    wait_for_note("compute guarantees are off")?;
    annotate("earlier", "50%")?;
    wait_for_note("restart it")?;
    drop(earlier);

    let limited = cluster.pod("limited").limit("2Gi").compute_limit("30%").start()?;
    let _first = limited.probe(&["context", "launch spin"])?;
    wait_for_parts(&cluster, 0, &[30])?;
    annotate("limited", "60%")?;
    wait_for_parts(&cluster, 0, &[60])?;

    cluster.kubectl("label node node1 aliquot.dev/compute-guarantees=true")?;
    until("guarantees are on", || {
        ensure!(
            cluster
                .on_node("cat /var/lib/aliquot/node.json")?
                .replace(' ', "")
                .contains(r#""guarantees":true"#)
        );
        Ok(())
    })?;
    let floor = cluster.pod("floor").limit("2Gi").share("80%").start()?;
    let _second = floor.probe(&["context", "launch spin"])?;
    wait_for_parts(&cluster, 0, &[20, 80])?;
    assert!(limited.metric("aliquot_container_compute_paused_seconds_total")? > Some(0.0));

    // Without the agent, the floor expires and the limit stays. Both processes run for 60% of the time and split it
    // evenly, and the second has the other 40% to itself.
    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || wait_for_parts(&cluster, 0, &[30, 70]))?;
    wait_for_parts(&cluster, 0, &[20, 80])?;
    cluster.kubectl("label node node1 aliquot.dev/compute-guarantees-").map(drop)
}
