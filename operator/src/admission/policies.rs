//! Applies a namespace's policies to its pods and claims, and checks the policies themselves.

use std::{borrow::Cow, sync::Arc, time::Duration};

use aliquot_crds::{
    Annotations, GpuFractionPolicy, Mebibytes,
    annotations::GPU_COUNT,
    config::ConfigSpec,
    policy::{Charge, ChargedKind, Reservation},
};
use k8s_openapi::{
    api::resource::v1::ResourceClaim, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::{Api, Resource, ResourceExt, api::ListParams};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    call::{Call, Decision},
    claims,
    patch::{Mutation, metadata_path},
    reservations::Wanted,
};
use crate::{
    cluster,
    pod::PodOutline,
    policy::{
        self, MadeFor,
        demand::{self, Demand},
        quota,
        rules::{self, Rules, Setting},
    },
};

/// How long a request waits for the leader to take in a policy that has just been written.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);
const POD_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The policies of one namespace.
pub(super) struct Policies {
    rules: Vec<Rules>,
    setting: Setting,
    /// All quotas of a namespace count the same objects, so only the first policy that has one takes reservations.
    first_with_quota: Option<String>,
}

impl Policies {
    /// Fails if one is invalid, since nobody can tell what that one was meant to refuse.
    pub(super) async fn of<K: Resource>(call: &Call<K>) -> Result<Self, String> {
        let (started, read) =
            (Instant::now(), || policy::in_namespace(&call.context.policies, call.namespace()));
        let is_current = |policy: &Arc<GpuFractionPolicy>| {
            policy
                .status
                .as_ref()
                .is_some_and(|status| status.observed_generation == policy.metadata.generation)
        };
        let mut policies = read();
        while !policies.iter().all(is_current) && started.elapsed() < LEADER_TIMEOUT {
            sleep(POLL).await;
            policies = read();
        }
        let parse = |policy: &Arc<GpuFractionPolicy>| {
            Rules::parse(policy).map_err(|error| {
                format!(
                    "GpuFractionPolicy {} is invalid, and an administrator must correct it: {error}",
                    policy.name_any()
                )
            })
        };
        let rules = policies.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        let first_with_quota = policies.iter().zip(&rules).find(|(_, rules)| rules.quota.is_some());
        Ok(Self {
            setting: Setting {
                largest_gpu: policies.iter().filter_map(|policy| policy.status.as_ref()?.largest_gpu).max(),
                share_from_memory: call.config.spec.compute.share_from_memory,
            },
            first_with_quota: first_with_quota.map(|(policy, _)| policy.name_any()),
            rules,
        })
    }

    /// Returns the pod as it is with its defaults.
    pub(super) fn add_defaults<'a>(
        &self,
        mutation: &mut Mutation,
        pod: &'a PodOutline,
        config: &ConfigSpec,
    ) -> Cow<'a, PodOutline> {
        let mut changed = Cow::Borrowed(pod);
        for (key, value) in rules::defaults(&self.rules, pod, config) {
            mutation.add(&metadata_path("annotations", &key), &json!(value));
            changed.to_mut().annotations_mut().insert(key, value);
        }
        changed
    }

    /// Refuses a pod that the namespace could not take even if it were empty.
    pub(super) fn check_template(&self, pod: &PodOutline, prefix: &str) -> Result<(), String> {
        let demand = Demand::of_pod(pod, prefix);
        self.check(&demand, &Demand::default())?;
        quota::check_room(&self.rules, Charge::default(), demand.charge(self.largest_gpu()))
    }

    fn check(&self, demand: &Demand, before: &Demand) -> Result<(), String> {
        self.rules.iter().try_for_each(|policy| policy.check(demand, before, self.setting))
    }

    fn largest_gpu(&self) -> Mebibytes {
        self.setting.largest_gpu.unwrap_or_default()
    }

    async fn reserve<K: ResourceExt>(
        &self,
        call: &Call<K>,
        kind: ChargedKind,
        demand: &Demand,
        before: &Demand,
    ) -> Result<(), String> {
        let [charge, before] = [demand, before].map(|demand| demand.charge(self.largest_gpu()));
        let Some(policy) = self.first_with_quota.as_ref().filter(|_| charge.max(before) != before) else {
            return Ok(());
        };
        let object = call.object()?;
        let reservation = Reservation {
            kind,
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
            replaces: call.request.old_object.as_ref().and_then(ResourceExt::resource_version),
            charge,
            time: Time(Timestamp::now()),
        };
        let wanted =
            Wanted { reservation, before, rules: self.rules.clone(), is_dry_run: call.request.dry_run };
        call.context.reservations.make(&call.context.client, call.namespace(), policy, wanted).await
    }
}

pub(super) async fn admit_pod(call: &Call<PodOutline>) -> Result<(), String> {
    let (pod, old, prefix) = (call.object()?, call.request.old_object.as_ref(), call.prefix());
    let (demand, before) =
        (Demand::of_pod(pod, prefix), old.map(|old| Demand::of_pod(old, prefix)).unwrap_or_default());
    let policies = match Policies::of(call).await {
        Err(_) if demand.is_at_most(&before) => return Ok(()),
        policies => policies?,
    };
    let Some(first) = policies.rules.first() else { return Ok(()) };
    if old.is_none()
        && let Some(error) =
            Annotations::new(prefix, pod.annotations()).errors(&pod.container_names()).first()
    {
        return Err(first.refusal(format_args!("failOpen does not apply under a policy: {error}")));
    }
    policies.check(&demand, &before)?;
    if let Some(policy) = policies.rules.iter().find(|policy| policy.quota.is_some()) {
        old.map_or(Ok(()), |old| check_stays_charged(old, pod, prefix)).map_err(|why| policy.refusal(why))?;
        if !demand.is_at_most(&before) {
            check_own_claims(call, &demand).await.map_err(|why| policy.refusal(why))?;
        }
    }
    policies.reserve(call, ChargedKind::Pod, &demand, &before).await
}

/// Refuses an edit that would stop a running container from being charged. The container would keep its limit and its
/// GPUs, whatever its annotations say.
fn check_stays_charged(old: &PodOutline, pod: &PodOutline, prefix: &str) -> Result<(), String> {
    let (before, after) = (Demand::of_pod(old, prefix), Demand::of_pod(pod, prefix));
    let mut running =
        old.fractional_containers(prefix).filter(|one| old.has_created(&one.name) && !pod.has_ended());
    let gpus = |demand: &Demand, subject: &str| {
        demand.of(subject).filter(|asked| asked.has_size()).map(|asked| asked.gpus)
    };
    let hidden =
        running.find(|one| gpus(&after, &demand::subject(one)) < gpus(&before, &demand::subject(one)));
    hidden.map_or(Ok(()), |container| {
        Err(format!(
            "container {} would keep its memory and no longer be charged for it; lower its sizes, or delete the pod",
            container.name
        ))
    })
}

/// Checks that a container's annotations stay within the claim that its user wrote. The quota charges the request to
/// the claim and only the rest of the limit to the pod, so anything beyond the claim would not be charged.
async fn check_own_claims(call: &Call<PodOutline>, demand: &Demand) -> Result<(), String> {
    if demand.fractions.iter().all(|asked| !asked.has_own_claim) {
        return Ok(());
    }
    let pod = call.object()?;
    let specs = claims::look_up(&call.context.client, call.namespace(), pod).await;
    for container in pod.containers() {
        let Some(asked) = demand.of(&demand::subject(container)).filter(|asked| asked.has_own_claim) else {
            continue;
        };
        let mut requests = vec![];
        for claim in pod.claims_of(container) {
            let spec = specs.get(&claim.name);
            let spec =
                spec.ok_or_else(|| format!("claim {} cannot be read; create it before the pod", claim.name))?;
            requests.extend(Demand::of_claim(spec).fractions);
        }
        let gpus = requests.iter().map(|request| request.gpus).fold(0, u32::saturating_add);
        if gpus > asked.gpus {
            return Err(format!(
                "{} has claims for {gpus} GPUs; say so with the annotation {GPU_COUNT}",
                asked.subject
            ));
        }
        if requests.iter().any(|request| !request.request.covers(asked.request)) {
            return Err(format!("{} requests more than its claim books; lower its request", asked.subject));
        }
    }
    Ok(())
}

pub(super) async fn admit_claim(call: Call<ResourceClaim>) -> Decision {
    let claim = call.object()?;
    let (demand, none) = (Demand::of_claim(&claim.spec), Demand::default());
    if !is_paid_by_its_pod(&call, &demand).await? {
        let policies = Policies::of(&call).await?;
        policies.check(&demand, &none)?;
        policies.reserve(&call, ChargedKind::ResourceClaim, &demand, &none).await?;
    }
    Ok(Mutation::default())
}

/// Whether Kubernetes is making this claim from a template that admission gave a pod.
async fn is_paid_by_its_pod(call: &Call<ResourceClaim>, demand: &Demand) -> Result<bool, String> {
    let claim_controller =
        ["system:serviceaccount:kube-system:resource-claim-controller", "system:kube-controller-manager"];
    let Some(made_for) = MadeFor::of(call.object()?).filter(|_| claim_controller.contains(&call.user()))
    else {
        return Ok(false);
    };
    let pods = Api::<PodOutline>::namespaced(call.context.client.clone(), call.namespace());
    let by_name = ListParams::default().fields(&format!("metadata.name={}", made_for.pod_name));
    let Ok(Ok(pods)) = timeout(POD_LOOKUP_TIMEOUT, cluster::list(&pods, &by_name)).await else {
        return Err("the claim's pod cannot be read; try again".into());
    };
    let pod = pods.iter().find(|pod| pod.metadata.uid.as_ref() == Some(&made_for.pod_uid));
    let shape = pod.and_then(|pod| Demand::of_pod(pod, call.prefix()).claim(&made_for.name));
    Ok(shape.is_some_and(|shape| demand.is_within(shape)))
}

pub(super) async fn validate(call: Call<GpuFractionPolicy>) -> Decision {
    Rules::parse(call.object()?).map(|_| Mutation::default())
}
