//! How the guard counts memory when programs race, fork, die and share it. A context takes 518 MiB.

use anyhow::ensure;
use testbed::{Pod, figure, until};

use crate::shared::{Admin, Outcome, cluster};

/// The guard's count on each GPU, as nvidia-smi in the container shows it.
fn used(pod: &Pod<'_>) -> anyhow::Result<String> {
    pod.shell("nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits")
}

#[test(each_scheduler)]
fn of_two_processes_that_ask_for_70_percent_at_once_exactly_one_gets_it() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("race").limit("1000Mi").start()?;
    let mut rivals = [pod.probe(&[])?, pod.probe(&[])?];
    for _ in 0..50 {
        rivals.iter_mut().try_for_each(|rival| rival.tell("create 700"))?;
        let answers = [rivals[0].answer()?, rivals[1].answer()?];
        assert!(answers == ["ok", "refused"] || answers == ["refused", "ok"], "{answers:?}");
        rivals[usize::from(answers[1] == "ok")].take(&["release"])?;
    }
    Ok(())
}

#[test]
fn a_thousand_killed_workers_block_nobody_and_return_their_charge() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("killed-workers").limit("256Mi").start()?;
    let _survivor = pod.probe(&["create 100", "kill-workers 1000"])?;
    assert_eq!(used(&pod)?, "100");
    Ok(())
}

#[test]
fn a_charge_lasts_through_forks_and_closed_descriptors_and_ends_with_exec() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("forks").limit("1Gi").start()?;
    let mut probe = pod.probe(&[
        "fork-while-allocating 50",
        "context",
        "fork-while-allocating 200",
        "close-other-descriptors",
    ])?;
    assert_eq!(used(&pod)?, "518");
    probe.take(&["alloc 500"])?;
    assert_eq!(probe.ask("alloc 8")?, "refused");
    probe.take(&["exec", "create 1000"])?;
    assert_eq!(used(&pod)?, "1000");
    Ok(())
}

#[test]
fn two_hundred_processes_start_at_once_and_share_the_budget_exactly() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("crowd").limit("1500Mi").start()?;
    // Each holds its memory until the pipe's last writer, the shell, is done.
    let script = "mkfifo /tmp/gate; exec 3<>/tmp/gate 4</tmp/gate
        for i in $(seq 200); do (exec 3>&-; { echo create 10; cat <&4; } | probe shell >>/tmp/answers) & done
        until [ \"$(cat /tmp/answers | wc -l)\" = 200 ]; do sleep 0.1; done 2>/dev/null
        sort /tmp/answers | uniq -c; exec 3>&-; wait";
    assert_eq!(pod.shell(script)?.split_whitespace().collect::<Vec<_>>(), ["150", "ok", "50", "refused"]);
    Ok(())
}

#[test]
fn host_memory_is_not_charged() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("host-memory").limit("1Gi").start()?;
    let _probe = pod.probe(&["context", "pin 4096", "create-on-host 4096"])?;
    assert_eq!(used(&pod)?, "518");
    Ok(())
}

#[test(each_scheduler)]
fn each_gpu_of_a_container_has_the_whole_limit() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("two-gpus").limit("2Gi").annotate("gpu-fraction-num-devices", "2").start()?;
    let mut probe = pod.probe(&["context 0", "alloc 1530", "context 1", "alloc 1000"])?;
    assert_eq!(probe.ask("alloc 532")?, "refused");
    assert_eq!(used(&pod)?, "2048\n1518");
    Ok(())
}

#[test]
fn exported_memory_is_charged_once_until_its_descriptor_closes_and_the_node_reports_it() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("exporter").limit("1Gi").start()?;
    let mut probe = pod.probe(&["create 1000", "export", "import", "release", "release"])?;
    assert_eq!((used(&pod)?.as_str(), probe.ask("create 100")?.as_str()), ("1000", "refused"));
    assert!(cluster.gpu_node_condition("UnaccountedMemory")?.starts_with("1000Mi of GPU-"));

    probe.take(&["close", "create 1000"])?;
    cluster.gpu_node_condition("AllAccounted")?;
    assert!(!cluster.events("reason=UnaccountedMemory")?.is_empty());
    Ok(())
}

#[test(each_scheduler)]
fn cuda_ipc_is_charged_once_in_a_container_and_to_an_importer_in_another() -> Outcome {
    let cluster = cluster();
    let (maker, user) =
        (cluster.pod("ipc-maker").limit("2Gi").start()?, cluster.pod("ipc-user").limit("2Gi").start()?);
    let mut creator = maker.probe(&["context", "alloc 1000"])?;
    let open = format!("ipc-open {}", creator.ask("ipc-export")?);
    let sibling = maker.probe(&["context", &open])?;
    assert_eq!(used(&maker)?, (2 * 518 + 1000).to_string());

    let mut importer = user.probe(&["context", "alloc 1000"])?;
    assert_eq!(importer.ask(&open)?, "refused", "it would be above its limit once the creator had gone");
    importer.take(&["free", &open, &open])?;
    drop((creator, sibling));
    assert_eq!((used(&maker)?.as_str(), used(&user)?.as_str()), ("0", "1518"));

    // NVML now gives the importer all of it. The watchdog's next verdict in this container must spare it.
    user.unguarded_probe(&["create 2000"])?.wait_until_killed()?;
    assert_eq!(figure::<u64>(&importer.ask("fill")?, "held_mib")?, 512);
    Ok(())
}

#[test]
fn a_tenant_that_wrecks_its_ledger_harms_only_itself() -> Outcome {
    let cluster = cluster();
    let (vandal, neighbour) =
        (cluster.pod("vandal").limit("1Gi").start()?, cluster.pod("beside-vandal").limit("1Gi").start()?);
    let mut steady = neighbour.probe(&["context", "alloc 256"])?;
    let agent = cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"].take();

    vandal.shell("dd if=/dev/urandom of=/run/aliquot/ledger bs=4096 count=129 conv=notrunc 2>&1")?;
    vandal.event("GpuMemoryLimitReached")?;
    let attempt = vandal.shell(": >/run/aliquot/ledger; probe hold 1 2>&1; true")?;
    assert!(
        attempt.contains("/run/aliquot is missing or damaged") && attempt.contains("out of memory"),
        "{attempt}"
    );

    assert_eq!(steady.ask("alloc 256")?, "refused");
    neighbour.event("GpuMemoryLimitReached")?;
    assert_eq!(cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"], agent);
    Ok(())
}

#[test(each_scheduler)]
fn a_pod_gets_one_event_however_often_it_hits_its_cap() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("knocker").limit("1Gi").start()?;
    let mut probe = pod.probe(&["context"])?;
    assert_eq!(probe.ask("alloc 600")?, "refused");
    let first = pod.event("GpuMemoryLimitReached")?;
    assert!(first.contains("refused 600Mi of GPU memory with 518Mi of its 1Gi in use"), "{first}");
    for _ in 0..10 {
        pod.shell("probe hold 1; true")?;
    }
    // Events are sent in order. Once the resize's Event has arrived, so has every Event about the refusals.
    pod.edit(&[("gpu-memory.limit", "2Gi")])?;
    pod.event("GpuMemoryResized")?;
    assert_eq!(pod.events("GpuMemoryLimitReached")?, [first]);
    Ok(())
}

#[test(each_scheduler)]
fn a_cap_too_small_for_a_context_gets_a_plain_hint_even_if_the_program_exits_at_once() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("tiny").limit("200Mi").running("probe info").never_restarted().create()?;
    assert!(pod.event("GpuMemoryLimitTooSmall")?.contains("A CUDA context alone takes"));
    pod.fraction("Finished")?;
    until("its booking is returned", || {
        ensure!(
            !cluster.get("gpunode/node1")?["status"]["grants"].to_string().contains("tiny"),
            "it still has a grant"
        );
        Ok(())
    })
}
