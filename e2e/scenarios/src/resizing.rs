//! Editing the annotations of a running pod.

use anyhow::ensure;
use serde_json::Value;
use testbed::{Cluster, Pod, until};

use crate::shared::{Admin, Outcome, cluster};

const REQUEST: &str = "gpu-memory.request";
const LIMIT: &str = "gpu-memory.limit";

/// A running process keeps the total that CUDA first told it, so this asks a new one.
fn wait_for_total(pod: &Pod<'_>, mebibytes: u64) -> Outcome {
    until(&format!("the container's GPU has {mebibytes} MiB"), || {
        let total = pod.shell("nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits")?;
        ensure!(total == mebibytes.to_string(), "it has {total}");
        Ok(())
    })
}

/// Waits until the fraction's Granted condition has this text in its message, and returns the fraction.
fn granted(cluster: &Cluster, pod: &Pod<'_>, text: &str) -> anyhow::Result<Value> {
    until(&format!("the fraction says {text:?}"), || {
        let fraction = cluster.get(&format!("gpufraction/{}", pod.name))?;
        let condition = &fraction["status"]["conditions"][1];
        ensure!(
            condition["message"].as_str().is_some_and(|message| message.contains(text)),
            "it says {condition}"
        );
        Ok(fraction)
    })
}

#[test]
fn a_higher_limit_reaches_a_running_process_and_lasts_through_restarts() -> Outcome {
    let cluster = cluster();
    let pod = cluster
        .pod("grower")
        .limit("1Gi")
        .container("command", ["sh", "-c", "mkfifo /tmp/end; cat /tmp/end"].into())
        .start()?;
    let mut probe = pod.probe(&["context"])?;
    pod.edit(&[(REQUEST, "3Gi"), (LIMIT, "4Gi")])?;
    wait_for_total(&pod, 4096)?;
    probe.take(&["alloc 3000"])?;
    drop(probe);

    cluster.replace_daemon("aliquot-agent")?;
    _ = pod.shell("echo >/tmp/end");
    pod.wait_for_restarts(1)?;
    assert_eq!(pod.total_mebibytes()?, 4096);
    assert_eq!(pod.fraction("Enforced")?["status"]["containers"][0]["request"], "3Gi");
    assert_eq!(pod.events("GpuMemoryResized")?.len(), 1, "it never went back to the first limit");
    Ok(())
}

#[test(each_scheduler)]
fn a_lower_limit_binds_new_allocations_and_kills_nothing() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("shrinker").request("1Gi").limit("4Gi").start()?;
    let mut probe = pod.probe(&["context", "alloc 2000"])?;
    pod.edit(&[(LIMIT, "1Gi")])?;
    wait_for_total(&pod, 1024)?;
    assert_eq!(probe.ask("alloc 2")?, "refused");
    granted(&cluster, &pod, "stays until it frees it")?;

    // The watchdog still goes by 4Gi: it ends only the process that passes that.
    pod.unguarded_probe(&["create 3000"])?.wait_until_killed()?;
    probe.take(&["free"])?;
    granted(&cluster, &pod, "is in force")?;
    pod.unguarded_probe(&["create 1000"])?.wait_until_killed()?;
    probe.take(&["alloc 2"])
}

#[test]
fn a_higher_request_and_a_new_container_wait_for_unbooked_room_and_their_fractions_say_so() -> Outcome {
    let cluster = cluster();
    let (pod, neighbour) =
        (cluster.pod("hopeful").limit("4Gi").start()?, cluster.pod("in-the-way").limit("70Gi").start()?);
    pod.edit(&[(REQUEST, "20Gi"), (LIMIT, "20Gi")])?;
    let fraction = granted(&cluster, &pod, "the request needs 16Gi more")?;
    assert_eq!(
        [&fraction["spec"]["containers"][0]["request"], &fraction["status"]["containers"][0]["request"]],
        ["20Gi", "4Gi"]
    );
    assert_eq!(fraction["status"]["conditions"][1]["reason"], "NotAsAsked");
    wait_for_total(&pod, 4096)?;

    // This imitates a scheduler that placed a pod before it saw the higher request.
    let late = cluster.pod("double-booked").limit("10Gi").bound_to(&pod.gpus()?).create_as_binder()?;
    let refusal = late.fraction("CreationRefused")?["status"]["conditions"][0]["message"].to_string();
    assert!(refusal.contains(&pod.gpu_uuid()?) && refusal.contains("unbooked"), "{refusal}");
    assert_eq!(cluster.get("gpunode/node1")?["status"]["booked"], "74Gi");
    drop(neighbour);
    late.wait_until_running()?;
    wait_for_total(&pod, 20480)
}

#[test]
fn a_bad_edit_changes_nothing_and_a_good_one_rescues_a_refused_pod() -> Outcome {
    let cluster = cluster();
    cluster.set_admission("enabled", false)?;
    let pod = cluster.pod("typo").limit("1GB").bound().create()?;
    pod.refusal()?;
    pod.edit(&[(LIMIT, "1Gi")])?;
    pod.wait_until_running()?;
    pod.edit(&[(LIMIT, "2GB")])?;
    assert_eq!(granted(&cluster, &pod, "write 2G or 2Gi")?["status"]["conditions"][0]["reason"], "Enforced");
    assert_eq!(pod.total_mebibytes()?, 1024);
    cluster.set_admission("enabled", true)
}

#[test(each_scheduler)]
fn a_limits_file_of_an_unknown_format_is_reported_and_its_resize_is_not_shown_as_granted() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("rolled-back").request("1Gi").limit("2Gi").start()?;
    // The eighth byte is the format's number. A later release's agent could leave such a file.
    cluster
        .on_node("cd /var/lib/aliquot/grants/*/shared && printf 9 | dd of=limits bs=1 seek=7 conv=notrunc")?;
    pod.fraction("NotEnforced")?;
    pod.edit(&[(LIMIT, "8Gi")])?;
    granted(&cluster, &pod, "could not be written")?;
    assert_eq!(pod.fraction("NotEnforced")?["status"]["containers"][0]["limit"], "2Gi");
    assert_eq!(pod.events("GpuMemoryResized")?, [""; 0]);
    Ok(())
}

#[test(each_scheduler)]
fn a_damaged_grant_is_rebuilt_with_its_resize_kills_nothing_and_is_watched_at_once() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("damaged").request("1Gi").limit("2Gi").start()?;
    let mut probe = pod.probe(&["context"])?;
    pod.edit(&[(LIMIT, "8Gi")])?;
    wait_for_total(&pod, 8192)?;
    probe.take(&["alloc 6000"])?;
    pod.edit(&[(LIMIT, "4Gi")])?;
    wait_for_total(&pod, 4096)?;

    cluster.on_node(
        "cd /var/lib/aliquot/grants; for grant in */grant.json; do echo '{' >$grant; done; mkdir stray",
    )?;
    cluster.replace_daemon("aliquot-agent")?;
    assert_eq!(
        granted(&cluster, &pod, "stays until it frees it")?["status"]["containers"][0]["limit"],
        "4Gi"
    );
    // What the container held above its limit stays, but it cannot add to that.
    pod.unguarded_probe(&["create 20000"])?.wait_until_killed()?;
    probe.take(&["free"])?;
    granted(&cluster, &pod, "is in force")?;
    until("the next repair has removed the stray folder", || {
        cluster.on_node("test ! -e /var/lib/aliquot/grants/stray")
    })
    .map(drop)
}
