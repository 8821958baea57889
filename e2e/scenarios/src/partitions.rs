//! Compute shares in sm-sharing mode, judged by where the simulated driver ran each kernel.

use serde_json::json;
use testbed::{Cluster, Pod, Session};

use crate::drivers::{restore, with_driver};
use crate::shared::{Admin, Outcome, cluster, under_mps};

fn sms(count: u32) -> String {
    format!("count={count} used={count}")
}

/// Starts a process that runs a kernel, and checks that it gets this many SMs.
fn running_on(pod: &Pod<'_>, count: u32) -> anyhow::Result<Session> {
    let mut probe = pod.probe(&["context"])?;
    assert_eq!(probe.ask("sms")?, sms(count), "{}", pod.name);
    Ok(probe)
}

/// The SM groups of each live process's last kernel, as bit masks, in the order in which the processes started.
fn sm_groups(cluster: &Cluster) -> anyhow::Result<Vec<u64>> {
    let launches: Vec<(u32, u32, u64)> = serde_json::from_str(&cluster.ask_driver(&json!("Launches"))?)?;
    Ok(launches.into_iter().map(|launch| launch.2).collect())
}

#[test(each_scheduler)]
fn shares_get_sms_of_their_own_and_a_container_with_none_gets_the_rest() -> Outcome {
    let cluster = cluster();
    let quarter = under_mps(&cluster, "quarter").share("25%").start()?;
    let half = under_mps(&cluster, "half").share("0.5").start()?;
    let rest = under_mps(&cluster, "rest").start()?;
    let _running = [running_on(&quarter, 32)?, running_on(&half, 56)?, running_on(&rest, 44)?];
    assert_eq!(sm_groups(&cluster)?, [0x000F, 0x07F0, 0xF800]);

    quarter.wait_for_compute(Some("24.24%"), Some(32))?;
    rest.wait_for_compute(None, Some(44))?;
    assert!(half.granted("ShareRounded")?.contains("asks for 50% and has 42.42%"));
    let grants = cluster.get("gpunode/node1")?["status"]["grants"].take();
    assert_eq!([&grants[0]["askedShare"], &grants[0]["share"]], ["50%", "42.42%"]);
    Ok(())
}

#[test(each_scheduler)]
fn every_way_to_get_a_context_is_confined() -> Outcome {
    let cluster = cluster();
    let _first = under_mps(&cluster, "first-groups").share("20%").start()?;
    let pod = under_mps(&cluster, "confined").share("20%").start()?;
    for (steps, census) in [
        (&["runtime-context", "runtime-synchronize"][..], "sms"),
        (&["context"], "in-thread runtime-context sms"),
        (&["own-context"], "sms"),
        (&["context", "own-context", "destroy-context"], "sms"),
        (&["own-green-context"], "sms"),
        (&["runtime-context", "reset", "runtime-context"], "sms"),
    ] {
        let mut probe = pod.probe(steps)?;
        assert_eq!((probe.ask(census)?, sm_groups(&cluster)?), (sms(24), vec![0b11_1000]), "{steps:?}");
    }
    assert_eq!(pod.shell("env -i /usr/bin/probe sms")?, sms(24));
    Ok(())
}

#[test]
fn lookups_give_a_confined_program_the_answers_that_it_would_get_without_us() -> Outcome {
    let cluster = cluster();
    let answers = |pod: &Pod<'_>| {
        let mut probe = pod.probe(&["context"])?;
        anyhow::Ok((probe.ask("lookups")?, probe.ask("state")?))
    };
    let unconfined = under_mps(&cluster, "unconfined-lookups").start()?;
    assert!(!unconfined.shell("cat /etc/ld.so.preload")?.contains("partition"));
    let (lookups, state) = answers(&unconfined)?;
    for chosen in ["cuCtxCreate ", "cuCtxCreate_v3", "cuCtxSetCurrent_v2", "cuLaunchKernel_ptsz", "-"] {
        assert!(lookups.contains(chosen), "{lookups}");
    }
    assert!(!state.contains("Some(false)"), "{state}");
    assert_eq!(answers(&under_mps(&cluster, "confined-lookups").share("10%").start()?)?, (lookups, state));
    Ok(())
}

#[test(each_scheduler)]
fn a_partition_is_not_exclusive_while_an_earlier_process_runs_on_all_sms() -> Outcome {
    let cluster = cluster();
    let elder = under_mps(&cluster, "on-all-sms").start()?;
    // The first time the elder has no partition library, and the second time it has.
    for _ in 0..2 {
        elder.wait_for_compute(None, None)?;
        let everywhere = running_on(&elder, 132)?;
        let newcomer = under_mps(&cluster, "newcomer").share("25%").start()?;
        assert!(newcomer.granted("NotExclusive")?.contains("a neighbour's process that started earlier"));
        let _later = running_on(&elder, 100)?;
        drop(everywhere);
        newcomer.granted("AsAsked")?;
    }
    Ok(())
}

#[test]
fn a_share_that_does_not_fit_runs_on_what_is_free_and_grows_when_groups_return() -> Outcome {
    let cluster = cluster();
    let old = under_mps(&cluster, "old-replica").share("80%").start()?;
    let new = under_mps(&cluster, "new-replica").share("80%").start()?;
    let last = under_mps(&cluster, "no-group").share("10%").start()?;
    let expected = "container main does not have its compute share of 80%: only 24 of 132 SMs were free; lower a \
                    neighbour's share, or move the pod";
    assert_eq!([new.granted("ShareReduced")?, new.event("ShareReduced")?], [expected; 2]);
    assert!(last.granted("ShareReduced")?.contains("shares the 12 unreserved SMs"));
    let early = running_on(&new, 24)?;
    assert_eq!(last.shell("probe sms")?, sms(12));

    drop(old);
    new.wait_for_compute(Some("72.73%"), Some(96))?;
    assert!(new.granted("ShareReduced")?.contains("restart them to use its 96"));
    drop(early);
    new.granted("ShareRounded")?;
    running_on(&new, 96).map(drop)
}

#[test]
fn groups_given_up_by_an_edit_return_when_their_last_process_ends_also_across_agent_restarts() -> Outcome {
    let cluster = cluster();
    let shrinking = under_mps(&cluster, "shrinking").share("80%").start()?;
    let old = running_on(&shrinking, 96)?;
    shrinking.edit_share(Some("20%"))?;
    shrinking.wait_for_compute(Some("18.18%"), Some(24))?;
    let _new = running_on(&shrinking, 24)?;

    cluster.replace_daemon("aliquot-agent")?;
    let waiting = under_mps(&cluster, "a-waiting").share("60%").start()?;
    let reduced = running_on(&waiting, 24)?;
    assert_eq!(sm_groups(&cluster)?, [0x0FFF, 0x0007, 0x7000]);
    drop((old, reduced));
    waiting.wait_for_compute(Some("54.55%"), Some(72))?;

    // With their grants lost, containers keep the groups that their limits files name.
    cluster.on_node("rm /var/lib/aliquot/grants/*/grant.json")?;
    cluster.replace_daemon("aliquot-agent")?;
    let _grown = running_on(&waiting, 72)?;
    assert_eq!(sm_groups(&cluster)?, [0x0007, 0x71F8]);
    Ok(())
}

#[test]
fn a_gpu_without_green_contexts_reduces_a_share_and_the_strict_setting_refuses_it() -> Outcome {
    let cluster = cluster();
    with_driver(&cluster, "581.1.0", &["NoGreenContexts"], Some("Guard"))?;
    let pod = under_mps(&cluster, "no-green-contexts").share("25%").start()?;
    assert!(pod.granted("ShareReduced")?.contains("cannot dedicate SMs of this GPU"));
    assert_eq!(pod.shell("probe sms")?, sms(132));
    drop(pod);

    restore(&cluster)?;
    cluster.configure(&["compute.strict=true"])?;
    let _fits = under_mps(&cluster, "fits").share("60%").start()?;
    let refusal = under_mps(&cluster, "does-not-fit").share("60%").create()?.refusal()?;
    assert!(refusal.contains("compute.strict is set") && refusal.contains("only 48 of 132"), "{refusal}");
    cluster.configure(&[])
}
