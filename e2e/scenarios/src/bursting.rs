//! Guaranteed requests and burstable limits, on a GPU that can give 81440 MiB.

use serde_json::json;
use testbed::{Pod, figure};

use crate::shared::{Admin, Outcome, cluster, under_mps};

#[test(each_scheduler)]
fn a_request_is_taken_back_from_the_burster_with_the_lowest_priority() -> Outcome {
    let cluster = cluster();
    cluster.apply(
        &json!({
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": { "name": "low" },
            "value": -10,
        })
        .to_string(),
    )?;
    let burster = |name| cluster.pod(name).request("1Gi").limit("80Gi");
    let pods = [
        burster("cheap").spec("priorityClassName", "low".into()),
        burster("dear"),
        cluster.pod("engine").limit("16Gi"),
    ];
    let [cheap, dear, engine] = pods.map(testbed::PodPlan::create);
    let (cheap, dear, engine) = (cheap?, dear?, engine?);
    [&cheap, &dear, &engine].into_iter().try_for_each(Pod::wait_until_running)?;

    let mut claimant = engine.probe(&["context"])?;
    let alone = claimant.ask("info")?;
    let (mut notebook, kernel) = (cheap.probe(&["create 100"])?, cheap.probe(&["create 20000"])?);
    let mut large = dear.probe(&["context"])?;
    assert_eq!(
        figure::<u64>(&large.ask("info")?, "free_mib")?,
        81440 - 20100 - 2 * 518,
        "a burster is shown what the card has"
    );
    large.ask("fill")?;
    assert_eq!(
        claimant.ask("info")?,
        alone,
        "with request equal to limit, neighbours change nothing that it sees"
    );

    claimant.take(&[&format!("alloc {}", figure::<u64>(&alone, "free_mib")? * 95 / 100)])?;
    kernel.wait_until_killed()?;
    notebook.take(&["release"])?;
    large.take(&["free"])?;
    assert!(cheap.event("GpuMemoryEvicted")?.contains("held 20100Mi, above its request of 1Gi"));
    assert!(engine.event("GpuMemoryReclaimed")?.contains("within its request of 16Gi"));
    assert_eq!((cheap.restarts()?, dear.events("GpuMemoryEvicted")?.len()), (0, 0));
    Ok(())
}

#[test(each_scheduler)]
fn simultaneous_requests_are_all_met_and_evict_only_on_the_gpu_that_they_are_for() -> Outcome {
    let cluster = cluster();
    let burster = |name| cluster.pod(name).request("45Gi").limit("80Gi").start();
    let (on_first, on_second) = (burster("on-first")?, burster("on-second")?);
    let on_both = |name| cluster.pod(name).limit("8Gi").annotate("gpu-fraction-num-devices", "2").start();
    let pods = [on_both("one")?, on_both("two")?, on_both("three")?];
    let mut requesters = pods.iter().map(|pod| pod.probe(&["context 1"])).collect::<Result<Vec<_>, _>>()?;
    let mut spared = on_first.probe(&["create 80000"])?;
    // Each worker frees enough for one request, so the agent has to evict three times.
    let workers = (0..10).map(|_| on_second.probe(&["create 7900"])).collect::<Result<Vec<_>, _>>()?;

    requesters.iter_mut().try_for_each(|requester| requester.tell("alloc 7500"))?;
    for (requester, pod) in requesters.iter_mut().zip(&pods) {
        assert_eq!(requester.answer()?, "ok", "{}", pod.name);
    }
    let survivors = cluster.gpu_processes(1, 1)?.iter().filter(|process| process.1 == 7900).count();
    assert_eq!(survivors, workers.len() - 3);
    spared.take(&["release"])?;
    assert_eq!(pods[0].gpus_in_reclaim_requests()?, [on_second.gpu_uuid()?]);
    Ok(())
}

#[test(each_scheduler)]
fn a_burst_over_one_gpu_does_not_keep_mps_from_starting_for_a_pod_on_the_other() -> Outcome {
    let cluster = cluster();
    let burster = cluster.pod("burster").request("1Gi").limit("80Gi").start()?;
    let burst = burster.probe(&["create 81440"])?;
    let pod = under_mps(&cluster, "first-client").running("probe hold 3000").create()?;
    pod.wait_until_running()?;
    pod.log_with("held_mib=3000")?;
    burst.wait_until_killed()
}

#[test(each_scheduler)]
fn nobody_is_evicted_for_a_burst_for_a_lie_or_where_eviction_only_reports() -> Outcome {
    let cluster = cluster();
    let first = cluster.pod("first").request("1Gi").limit("80Gi").start()?;
    let second = cluster.pod("second").request("1Gi").limit("80Gi").start()?;
    let (mut late, mut burst) = (second.probe(&["context"])?, first.probe(&["context"])?);
    burst.ask("fill")?;
    assert_eq!(late.ask("alloc 2048")?, "refused", "beyond its request it gets only what is free");

    // This forges reclaim request number 100, for 4 GiB, in the ledger. The agent answers in the limits file.
    let forge = r"printf '\144\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0' | dd of=/run/aliquot/ledger bs=1 seek=24 conv=notrunc 2>&1";
    second.shell(&format!(
        "{forge}; until [ $(od -An -td8 -j32 -N8 /run/aliquot/limits) = 100 ]; do sleep 0.1; done"
    ))?;

    cluster.set_on_node("eviction", Some("Report"))?;
    assert_eq!(late.ask("alloc 400")?, "refused");
    assert!(first.event("GpuMemoryEvicted")?.contains("eviction only reports on this node"));
    assert_eq!(burst.ask("alloc 64")?, "refused", "the burster is still there");
    cluster.set_on_node("eviction", None)
}

#[test]
fn requests_that_kai_fits_but_the_card_cannot_are_reported_and_evict_nobody() -> Outcome {
    let cluster = cluster();
    let (first, second) =
        (cluster.pod("half").limit("40Gi").start()?, cluster.pod("other-half").limit("40Gi").start()?);
    let message = cluster.gpu_node_condition("Overbooked")?;
    assert!(
        message.contains("add up to 80Gi, but it can give only 81440Mi")
            && message.ends_with("lower one by 480Mi"),
        "{message}"
    );

    let mut early = first.probe(&["create 40960"])?;
    assert_eq!(second.probe(&[])?.ask("create 40960")?, "refused");
    early.take(&["release"])?;
    assert_eq!(cluster.events("reason=Overbooked")?, [message]);
    drop(second);
    cluster.gpu_node_condition("WithinCapacity").map(drop)
}
