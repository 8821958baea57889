//! The proof that a node must pass to be Ready, and the Driver back end.
//!
//! The r615 here is a simulation, written from NVIDIA's documents.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, Pod, figure, until};

use crate::{
    drivers::{restore, set_faults, with_driver},
    shared::{Admin, Outcome, cluster},
};

fn wait_for_drivers_limit(pod: &Pod<'_>, mebibytes: u64) -> Outcome {
    until(&format!("the driver's limit is {mebibytes} MiB"), || {
        let info = pod.unguarded_probe(&[])?.ask("info")?;
        ensure!(figure::<u64>(&info, "total_mib")? == mebibytes, "a new process sees {info}");
        Ok(())
    })
}

fn reserved_mebibytes(cluster: &Cluster) -> anyhow::Result<u64> {
    Ok(cluster.ask_driver(&json!("Reserved"))?.parse::<u64>()? >> 20)
}

#[test]
fn a_driver_on_which_no_cap_holds_takes_the_node_out_of_service() -> Outcome {
    let cluster = cluster();
    let message = with_driver(&cluster, "590.0.0", &["BypassesLibc"], None)?;
    assert!(
        message.contains("does not hold on driver 590.0.0: an allocation above the cap was granted"),
        "{message}"
    );
    cluster.node_condition(Some("ProofFailed"))?;
    assert!(
        cluster
            .pod("unprotected")
            .limit("1Gi")
            .bound()
            .create()?
            .refusal()?
            .contains("the node cannot hold a limit")
    );
    restore(&cluster)
}

#[test]
fn a_proof_is_remembered_and_one_that_fails_on_a_full_card_is_tried_again() -> Outcome {
    let cluster = cluster();
    let hog = cluster.pod("hog").start()?;
    let mut filler = hog.probe(&["context 0", "alloc 80900", "context 1", "alloc 80900"])?;
    cluster.replace_daemon("aliquot-agent")?;

    // A full card refuses any allocation, which proves nothing about a cap.
    assert!(
        with_driver(&cluster, "581.0.0", &[], None)?.contains("no GPU gives 160Mi to a program with no cap")
    );
    filler.take(&["free"])?;
    with_driver(&cluster, "581.0.0", &[], Some("Guard"))?;
    drop(filler);
    restore(&cluster)
}

#[test(each_scheduler)]
fn on_r615_the_driver_holds_even_a_program_that_goes_round_the_guard() -> Outcome {
    let cluster = cluster();
    with_driver(&cluster, "615.0.0", &[], Some("Driver"))?;
    cluster.wait_until_ready()?;
    let pod = cluster.pod("on-r615").request("1Gi").limit("2Gi").start()?;
    assert_eq!(pod.shell("echo $NVIDIA_GPU_MEMORY_REQUEST $NVIDIA_GPU_MEMORY_LIMIT")?, "1024 2048");
    assert_eq!(reserved_mebibytes(&cluster)?, 1024);
    let mut probe = pod.unguarded_probe(&["context"])?;
    assert_eq!(probe.ask("alloc 2000")?, "refused");

    pod.edit(&[("gpu-memory.limit", "4Gi")])?;
    wait_for_drivers_limit(&pod, 4096)?;
    probe.take(&["alloc 2000"])?;
    cluster.on_node("rm /var/lib/aliquot/grants/*/grant.json")?;
    cluster.replace_daemon("aliquot-agent")?;
    // The driver ignores a limit below the current use. So the agent sets the limit to that use until it has fallen.
    pod.edit(&[("gpu-memory.limit", "1Gi")])?;
    wait_for_drivers_limit(&pod, 2518)?;
    probe.take(&["free"])?;
    wait_for_drivers_limit(&pod, 1024)?;
    drop(probe);
    drop(pod);
    assert_eq!(reserved_mebibytes(&cluster)?, 0, "the reservation went before the cgroup did");

    set_faults(&cluster, &["DropsLimits"])?;
    let dropped = cluster.pod("limit-dropped").limit("1Gi").never_restarted().create()?;
    let error = dropped.start_error()?;
    assert!(error.contains("the driver accepted the limit, but does not show it"), "{error}");

    cluster.set_on_node("backend", Some("Guard"))?;
    with_driver(&cluster, "615.0.0", &[], Some("Guard"))?;
    assert_eq!(
        cluster.pod("guarded-on-r615").limit("1Gi").start()?.shell("echo $NVIDIA_GPU_MEMORY_LIMIT")?,
        ""
    );
    cluster.set_on_node("backend", None)?;
    restore(&cluster)
}

#[test]
fn on_r615_each_back_end_stands_in_for_the_other() -> Outcome {
    let cluster = cluster();
    with_driver(&cluster, "615.1.0", &["IgnoresLimits"], Some("Guard"))?;
    assert!(
        with_driver(&cluster, "615.2.0", &["BypassesLibc"], Some("Driver"))?.contains("the guard has not")
    );
    cluster.wait_until_ready()?;
    let pod = cluster.pod("driver-alone").limit("1Gi").start()?;
    assert_eq!(figure::<u64>(&pod.shell("test ! -e /etc/ld.so.preload && probe fill")?, "held_mib")?, 448);
    drop(pod);
    restore(&cluster)
}
