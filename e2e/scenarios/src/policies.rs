//! `GpuFractionPolicy`: defaults, maximums and the quota.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Cluster, PodPlan, Run, annotation_key, until};

use crate::{
    admission::give_role,
    shared::{Admin, Outcome, cluster},
};

const DRY_RUN: &str = "--dry-run=server";

/// Deleted when dropped.
pub(crate) struct Policy<'a> {
    cluster: &'a Cluster,
    name: &'a str,
}

/// Creates or changes a policy, and waits until it is in force.
pub(crate) fn policy<'a>(cluster: &'a Cluster, name: &'a str, spec: &Value) -> anyhow::Result<Policy<'a>> {
    let policy = Policy { cluster, name };
    policy.change(spec)?;
    Ok(policy)
}

impl Policy<'_> {
    fn change(&self, spec: &Value) -> Outcome {
        let object = json!({ "apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuFractionPolicy", "metadata": { "name": self.name }, "spec": spec });
        self.cluster.apply(&object.to_string())?;
        until("the policy is in force", || {
            let stored = self.object()?;
            ensure!(stored["status"]["observedGeneration"] == stored["metadata"]["generation"], "{stored}");
            Ok(())
        })
    }

    fn object(&self) -> anyhow::Result<Value> {
        self.cluster.get(&format!("gpufractionpolicy/{}", self.name))
    }

    /// Waits until the namespace is charged this, with nothing reserved.
    pub(crate) fn wait_for_use(&self, request: &str, limit: &str) -> Outcome {
        until(&format!("{request} and {limit} are used"), || {
            let status = self.object()?["status"].take();
            ensure!(status["used"] == json!({ "request": request, "limit": limit }), "{status}");
            ensure!(status["reservations"].is_null(), "{status}");
            Ok(())
        })
    }
}

impl Drop for Policy<'_> {
    fn drop(&mut self) {
        _ = self.cluster.kubectl(&format!("delete gpufractionpolicy {}", self.name));
    }
}

fn refusal(plan: &PodPlan<'_>) -> String {
    plan.submit(DRY_RUN).unwrap_err().to_string()
}

/// Sends every request before it reads any answer. One kubectl for each would spread them over many seconds.
fn create_at_once<'a>(
    cluster: &Cluster,
    pods: impl Iterator<Item = PodPlan<'a>>,
) -> anyhow::Result<Vec<String>> {
    let send = |pod: PodPlan<'_>| {
        cluster.send("POST", "/api/v1/namespaces/default/pods", &pod.manifest().to_string())
    };
    let streams = pods.map(send).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(streams.into_iter().map(std::io::read_to_string).collect::<Result<_, _>>()?)
}

#[test(each_scheduler)]
fn a_policy_gives_defaults_and_binds_creation_and_edits_but_no_running_pod() -> Outcome {
    let cluster = cluster();
    let spec = json!({ "defaults": { "share": 0.1 }, "max": { "limit": "8Gi" }, "quota": { "request": "6Gi", "limit": "12Gi" } });
    let team = policy(&cluster, "team", &spec)?;
    let _modes = policy(&cluster, "modes", &json!({ "allowed": { "modes": ["time-slicing"] } }))?;
    let pod = cluster.pod("bound").request("4Gi").limit("8Gi").start()?;
    pod.wait_for_compute(Some("10%"), None)?;
    team.wait_for_use("4Gi", "8Gi")?;

    let next = || cluster.pod("next");
    assert!(refusal(&next().limit("3Gi")).contains("GpuFractionPolicy team: this adds 3Gi to the namespace's requests, which are 4Gi, and quota.request is 6Gi, so 2Gi is left"));
    assert!(refusal(&next().annotate("gpu-memory", "3000")).contains("2Gi is left"));
    assert!(refusal(&next().limit("1Gi").mode("sm-sharing")).contains("GpuFractionPolicy modes"));
    assert!(pod.edit(&[("gpu-memory.limit", "9Gi")]).unwrap_err().to_string().contains("max.limit is 8Gi"));
    let version = team.object()?["metadata"]["resourceVersion"].take();
    next().limit("2Gi").submit(DRY_RUN)?;
    assert_eq!(team.object()?["metadata"]["resourceVersion"], version, "a dry run reserves nothing");

    team.change(&json!({ "max": { "limit": "1Gi" }, "quota": { "request": "1Gi" } }))?;
    pod.edit(&[("gpu-memory.limit", "6Gi")])?;
    team.wait_for_use("4Gi", "6Gi")?;
    assert_eq!(pod.restarts()?, 0);
    let typo = team.change(&json!({ "max": { "limit": "8GB" } })).unwrap_err().to_string();
    assert!(typo.contains("spec.max.limit") && typo.contains("write 8G or 8Gi"), "{typo}");
    drop(pod);
    team.wait_for_use("0", "0")
}

#[test]
fn the_quota_holds_exactly_for_100_pods_at_once_and_returns_from_one_that_was_never_stored() -> Outcome {
    let cluster = cluster();
    let _wide = policy(&cluster, "a-wide", &json!({ "quota": { "limit": "1Ti" } }))?;
    let team = policy(&cluster, "team", &json!({ "quota": { "request": "37Gi" } }))?;
    let waiting = |name: &str| cluster.pod(name).limit("1Gi").never_scheduled();
    let answers = create_at_once(&cluster, (0..100).map(|number| waiting(&format!("burst{number}"))))?;
    let count = |text| answers.iter().filter(|answer| answer.contains(text)).count();
    // On a busy machine a request can time out and still hold its reservation, so fewer than 37 pods may be created.
    let (created, refused) = (count("201 Created"), count("so 0 is left"));
    assert!(
        created <= 37 && refused <= 63 && refused > 0,
        "{created} were created, and {refused} refused: {answers:?}"
    );
    team.wait_for_use(&format!("{created}Gi"), &format!("{created}Gi"))?;
    cluster.kubectl("delete --raw=/api/v1/namespaces/default/pods")?;
    team.wait_for_use("0", "0")?;

    // Admission comes before the API server finds that the name is taken.
    let _twin = waiting("twin").create()?;
    let again = cluster
        .command("kubectl")
        .args(["create", "--filename=-"])
        .feed(&waiting("twin").manifest().to_string());
    assert!(again.unwrap_err().to_string().contains("already exists"));
    assert!(refusal(&waiting("large").limit("36Gi")).contains("35Gi is left"));
    team.wait_for_use("1Gi", "1Gi")
}

#[test]
fn a_policy_charges_portions_overrides_fail_open_and_is_read_only_for_tenants() -> Outcome {
    let cluster = cluster();
    let team = policy(&cluster, "team", &json!({ "quota": { "request": "50Gi" } }))?;
    let portion = || cluster.pod("portion").annotate("gpu-fraction", "0.25");
    assert!(refusal(&portion().annotate("gpu-fraction-num-devices", "3")).contains("this adds 60Gi"));
    let pod = portion().never_scheduled().create()?;
    team.wait_for_use("20Gi", "20Gi")?;
    cluster.kubectl("annotate pod portion gpu-fraction.limit=0.5")?;
    team.wait_for_use("20Gi", "40Gi")?;
    assert!(cluster.kubectl("annotate pod portion gpu-fraction-num-devices=3").is_err());
    drop(pod);

    let unbooked = cluster.pod("unbooked").limit("1Gi").bound().start()?;
    let hidden =
        cluster.kubectl(&format!("annotate pod {} {}-", unbooked.name, annotation_key("gpu-memory.limit")));
    assert!(hidden.unwrap_err().to_string().contains("no longer be charged"));
    drop(unbooked);

    give_role(&cluster, "owen", "admin")?;
    let table = until("owen may read it", || cluster.kubectl("--as=owen get gpufp team"))?;
    assert!(table.contains("50Gi") && table.contains("InForce"), "{table}");
    for action in ["create gpufp", "patch gpufp", "delete gpufp", "update gpufp --subresource=status"] {
        assert!(cluster.kubectl(&format!("--as=owen auth can-i {action}")).is_err(), "{action}");
    }

    cluster.configure(&["fractioningAgent.failOpen=true"])?;
    until("the policy refuses what failOpen allows", || {
        let said = refusal(&cluster.pod("typo").limit("8GB"));
        ensure!(said.contains("failOpen does not apply"), "{said}");
        Ok(())
    })?;
    cluster.configure(&[])
}
