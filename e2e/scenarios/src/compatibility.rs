//! From the last release to this one and back, with containers running throughout.
//!
//! These are the longest tests. Tests start in alphabetical order, so this module's name keeps them from running alone
//! at the end.

use std::io::Write;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use testbed::{Cluster, Pod, Released, Run, until};

use crate::{
    guarantees::wait_for_parts,
    policies::policy,
    shared::{Admin, Outcome, own_cluster, restart},
};

const LIMIT: &str = "gpu-memory.limit";

fn wait_for_version(cluster: &Cluster, version: &str) -> Outcome {
    until(&format!("the agent is {version}"), || {
        let image = cluster.daemon_pod("aliquot-agent")?["spec"]["containers"][0]["image"].clone();
        ensure!(image == format!("aliquot.local/aliquot:{version}"), "it is {image}");
        Ok(())
    })?;
    cluster.wait_until_ready()
}

/// What a release has stored about the containers: their files on the node, and the custom resources.
fn stored(cluster: &Cluster) -> anyhow::Result<Value> {
    let files = cluster.on_node("cat /var/lib/aliquot/grants/*/grant.json")?;
    let files =
        serde_json::Deserializer::from_str(&files).into_iter::<Value>().collect::<Result<Value, _>>()?;
    let fractions = cluster.get("gpufractions")?["items"].take();
    let parts = |fraction: &Value| {
        Value::from_iter(
            ["/metadata/uid", "/spec", "/status/containers"].map(|part| fraction.pointer(part).cloned()),
        )
    };
    Ok(Value::from_iter([
        files,
        fractions.as_array().into_iter().flatten().map(parts).collect(),
        cluster.get("gpunode/node1")?["status"]["grants"].take(),
        cluster.get("gpufractioningconfig/default")?["spec"].take(),
    ]))
}

/// A later release may add fields, but must keep each one that was there.
fn check_kept(before: &Value, after: &Value) -> Outcome {
    match (before, after) {
        (Value::Object(fields), _) => {
            fields.iter().try_for_each(|(name, field)| check_kept(field, &after[name]).context(name.clone()))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).try_for_each(|(old, new)| check_kept(old, new))
        }
        _ => {
            ensure!(before == after, "{before} has become {after}");
            Ok(())
        }
    }
}

fn resize(pod: &Pod<'_>, gibibytes: u64) -> Outcome {
    let limit = format!("{gibibytes}Gi");
    pod.edit(&[(LIMIT, &limit)])?;
    until(&format!("{} has {limit}", pod.name), || {
        let granted = pod.fraction("Enforced")?["status"]["containers"][0]["limit"].clone();
        ensure!(granted == limit && pod.total_mebibytes()? == gibibytes * 1024, "it has {granted}");
        Ok(())
    })
}

fn assert_held_to(pod: &Pod<'_>, mebibytes: u64) -> Outcome {
    pod.fraction("Enforced")?;
    assert_eq!(pod.total_mebibytes()?, mebibytes);
    assert_eq!(pod.probe(&[])?.ask(&format!("create {}", mebibytes + 2))?, "refused");
    Ok(())
}

/// Spilled data, a compute limit and a policy must outlast an upgrade to this same release, and then `roll_back`.
fn with_new_features_in_use(cluster: &Cluster, roll_back: impl FnOnce() -> Outcome) -> Outcome {
    let defaults = json!({ "reclaim": "spill", "computeLimit": "30%" });
    let plan = cluster.pod("notebook").request("1Gi").limit("2Gi");
    let memory = json!({ "limits": { "memory": "2Gi" } });
    let policy = policy(cluster, "upgraded", &json!({ "defaults": defaults }))?;
    let notebook = plan.container("resources", memory).start()?;
    let mut kernel = notebook.probe(&["context", "alloc 400", "data 200", "data 200", "launch spin"])?;
    let gpu = u32::from(notebook.gpu_uuid()? != cluster.get("gpunode/node1")?["status"]["gpus"][0]["uuid"]);

    // A container with no fraction fills the card, so the notebook's next block starts in host memory.
    let stranger = cluster.pod("plain").with_nvidia_runtime().start()?;
    let mut filler =
        stranger.session(&format!("env CUDA_VISIBLE_DEVICES={} probe shell", notebook.gpu_uuid()?))?;
    filler.take(&["context"]).and_then(|()| filler.ask("fill"))?;
    kernel.take(&["data 200"])?;
    let mut check = || {
        kernel.take(&["check"])?;
        assert_ne!(cluster.ask_driver_on(1, &json!("Spilled"))?, json!([]));
        assert_eq!(kernel.ask("alloc 600")?, "refused");
        wait_for_parts(cluster, gpu, &[30])
    };
    check()?;
    cluster.install(&["--reuse-values", "--set=fractioningAgent.stableThreshold=7m"])?;
    check()?;
    roll_back()?;
    check()?;
    drop(policy);
    Ok(())
}

/// Starts a cluster with the last release Ready on it. Returns `None` if that release was not built.
fn with_the_last_release(name: &str) -> anyhow::Result<Option<Cluster>> {
    let released = match Released::find() {
        Ok(released) => released,
        Err(why) => {
            // `eprintln` would be hidden, because the test passes.
            writeln!(std::io::stderr(), "the upgrade test is skipped: {why}")?;
            return Ok(None);
        }
    };
    let cluster = own_cluster(name, None)?;
    cluster
        .node_command(1, "ctr")
        .args(["--namespace=k8s.io", "images", "import"])
        .arg(&released.image)
        .read()?;
    cluster.helm(&format!("install aliquot {} --create-namespace", released.chart.display()))?;
    wait_for_version(&cluster, "0.1.0")?;
    Ok(Some(cluster))
}

#[test(stock_scheduler)]
fn a_claim_outlasts_an_upgrade_and_the_notes_lead_back_to_the_last_release() -> Outcome {
    let Some(cluster) = with_the_last_release("dra-upgrade")? else { return Ok(()) };
    cluster.install(&["--reset-then-reuse-values"])?;
    wait_for_version(&cluster, env!("CARGO_PKG_VERSION"))?;
    let pod = cluster.pod("holder").request("1Gi").limit("2Gi").start()?;
    let mut program = pod.probe(&["context", "data 100"])?;

    cluster.install(&["--reuse-values", "--set=fractioningAgent.stableThreshold=7m"])?;
    assert_held_to(&pod, 2048).and_then(|()| resize(&pod, 3))?;
    program.take(&["check"])?;
    assert_eq!(pod.restarts()?, 0);
    drop(program);

    cluster.kubectl("delete pod holder --timeout=60s")?;
    drop(pod);
    until("the stock scheduler can be turned off", || {
        cluster.install(&["--reuse-values", "--set=dra.enabled=false"])
    })?;
    cluster.helm("rollback aliquot 1")?;
    wait_for_version(&cluster, "0.1.0")?;
    until("nothing is left that the last release could not remove", || {
        let kinds = "resourceslices,deviceclasses,resourceclaims,resourceclaimtemplates";
        let left = cluster.kubectl(&format!("get {kinds} --all-namespaces --output=name"))?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}

#[test]
fn running_containers_and_all_that_is_stored_survive_an_upgrade_and_a_rollback() -> Outcome {
    let Some(cluster) = with_the_last_release("upgrade")? else { return Ok(()) };

    let plan = |name| cluster.pod(name).request("1Gi").limit("6Gi");
    let [resized, burster, shared] =
        [plan("resized").start()?, plan("burster").start()?, plan("shared").mode("sm-sharing").start()?];
    let pods = [&resized, &burster, &shared];
    assert!(resized.object()?["spec"]["volumes"][0]["emptyDir"].is_object());
    resize(&resized, 3)?;
    let mut programs = [burster.probe(&["context", "alloc 4000"])?, shared.probe(&["context", "alloc 100"])?];
    pods.iter().try_for_each(|pod| pod.fraction("Enforced").map(drop))?;
    // A grant remembers the limit from before it was lowered, until NVML has shown the container below the new one.
    // The note that says so leaves the GpuNode a moment after the file has changed.
    let before = until("the resize has left no trace", || {
        let before = stored(&cluster)?;
        let has_trace = [r#""tolerated":""#, r#""note":"#].iter().any(|key| before.to_string().contains(key));
        ensure!(!before[0][0].is_null() && !has_trace, "{before}");
        Ok(before)
    })?;

    cluster.install(&["--reset-then-reuse-values"])?;
    wait_for_version(&cluster, env!("CARGO_PKG_VERSION"))?;
    until("all that was stored is still there", || check_kept(&before, &stored(&cluster)?))?;
    for (pod, limit) in pods.into_iter().zip([3072, 6144, 6144]) {
        assert_held_to(pod, limit)?;
        resize(pod, 7)?;
        assert_eq!(pod.restarts()?, 0);
    }
    programs.iter_mut().try_for_each(|program| program.take(&["alloc 100"]))?;
    resized.unguarded_probe(&["create 9000"])?.wait_until_killed()?;
    let [mut burst, client] = programs;
    drop(client);
    for pod in [&resized, &shared] {
        restart(&cluster, pod).and_then(|()| assert_held_to(pod, 7168))?;
    }
    let newer = plan("newer").start()?;

    with_new_features_in_use(&cluster, || {
        cluster.helm("rollback aliquot 1")?;
        wait_for_version(&cluster, "0.1.0")
    })?;
    burst.take(&["alloc 100"])?;
    drop(burst);
    for (pod, restarts, limit) in
        [(&resized, 1, 7168), (&burster, 0, 7168), (&shared, 1, 7168), (&newer, 0, 6144)]
    {
        assert_held_to(pod, limit)?;
        assert_eq!(pod.restarts()?, restarts);
    }
    resize(&newer, 2)?;
    restart(&cluster, &newer).and_then(|()| assert_held_to(&newer, 2048))
}
