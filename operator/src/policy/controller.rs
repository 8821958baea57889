//! Keeps each policy's status: whether it is in force, and what its namespace is charged.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use aliquot_crds::{
    GpuFractionPolicy, GpuFractioningConfig, GpuNode, Mebibytes, Reason,
    condition::READY,
    policy::{Charge, ChargedKind, GpuFractionPolicyStatus, Reservation},
};
use futures::{FutureExt, StreamExt, future, stream};
use k8s_openapi::{
    api::resource::v1::ResourceClaim,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PostParams},
    runtime::{WatchStreamExt, reflector::Store, watcher},
};
use tokio::time::sleep;

use super::{
    accounts::{self, Accounts, Index, MadeFor},
    demand::Demand,
    in_namespace, quota,
    rules::Rules,
};
use crate::{
    cluster::{self, filled},
    metrics::measured,
    pod::PodOutline,
};

/// Changes that come within this time share one write.
const PERIOD: Duration = Duration::from_millis(100);
/// The API server gives up on a write after 34 s. The rest allows for clocks that differ.
const RESERVATION_LIFETIME: SignedDuration = SignedDuration::from_secs(40);
const CONCURRENT_WRITES: usize = 16;

struct Controller<'a> {
    client: &'a Client,
    accounts: &'a Mutex<Accounts>,
    policies: Store<GpuFractionPolicy>,
    configs: Store<GpuFractioningConfig>,
    /// The namespaces whose policies have changed, or must be looked at again.
    due: Mutex<BTreeSet<String>>,
}

/// What every policy's status depends on.
#[derive(Clone, Copy, PartialEq)]
struct ClusterState {
    largest_gpu: Option<Mebibytes>,
    admission_is_enabled: bool,
}

/// The caller keeps the pods of `accounts` current.
pub(crate) async fn run(client: &Client, accounts: &Mutex<Accounts>, gpu_nodes: &Store<GpuNode>) {
    let (policies, policy_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), watcher::Config::default()));
    let (configs, config_changes) = cluster::cache(cluster::config_events(client.clone()));
    let controller = Controller { client, accounts, policies, configs, due: Mutex::default() };
    let follow_policies = policy_changes.for_each(|change| {
        match change {
            Ok(policy) => lock(&controller.due).extend(policy.namespace()),
            Err(error) => cluster::report_failed_watch(&error),
        }
        future::ready(())
    });
    tokio::select! {
        () = follow_policies => {}
        () = config_changes.for_each(|_| future::ready(())) => {}
        () = follow_claims(client, accounts) => {}
        () = controller.work(gpu_nodes) => {}
    }
}

/// A cluster may lack the DRA API, so claims are watched only while the config says that it is in use.
async fn follow_claims(client: &Client, accounts: &Mutex<Accounts>) {
    let watch = || {
        cluster::events(Api::<ResourceClaim>::all(client.clone()), watcher::Config::default().page_size(100))
            .for_each(|event| {
                match event {
                    Ok(event) => lock(accounts)
                        .claims
                        .apply(&event, |claim| (Demand::of_claim(&claim.spec), MadeFor::of(claim))),
                    Err(error) => cluster::report_failed_watch(&error),
                }
                future::ready(())
            })
    };
    let mut configs = pin!(cluster::config_events(client.clone()).applied_objects());
    let (mut earlier, mut work) = (None, future::pending().boxed());
    loop {
        let config = tokio::select! {
            Some(config) = configs.next() => config,
            () = &mut work => return,
        };
        let Ok(uses_dra) = config.map(|config| config.uses_dra() == Some(true)) else { continue };
        if earlier.replace(uses_dra) != Some(uses_dra) {
            lock(accounts).claims = if uses_dra { Index::default() } else { Index::empty() };
            work = if uses_dra { watch().boxed() } else { future::pending().boxed() };
        }
    }
}

impl Controller<'_> {
    async fn work(&self, gpu_nodes: &Store<GpuNode>) {
        let (gpu_nodes, policies) = (filled(gpu_nodes).await, filled(&self.policies).await);
        let mut known = None;
        for tick in 0_u64.. {
            sleep(PERIOD).await;
            if !lock(self.accounts).are_complete() {
                known = None;
                continue;
            }
            let mut due = lock(self.accounts).take_changed();
            due.append(&mut lock(&self.due));
            if policies.is_empty() || (due.is_empty() && known.is_some() && tick % 10 != 0) {
                continue;
            }
            let now = self.cluster_state(gpu_nodes);
            let has_changed = known.replace(now) != Some(now);
            // No event says that a reservation has expired.
            let has_reservations = |policy: &GpuFractionPolicy| {
                policy.status.as_ref().is_some_and(|status| !status.reservations.is_empty())
            };
            let others =
                policies.state().into_iter().filter(|policy| has_changed || has_reservations(policy));
            due.extend(others.filter_map(|policy| policy.namespace()));
            stream::iter(due)
                .for_each_concurrent(CONCURRENT_WRITES, |namespace| self.attempt(namespace, now))
                .await;
        }
    }

    fn cluster_state(&self, gpu_nodes: &Store<GpuNode>) -> ClusterState {
        let largest_on = |node: &GpuNode| node.status.as_ref()?.gpus.iter().map(|gpu| gpu.memory).max();
        ClusterState {
            largest_gpu: gpu_nodes.state().iter().filter_map(|node| largest_on(node)).max(),
            admission_is_enabled: self.configs.state().iter().all(|config| config.spec.admission.enabled),
        }
    }

    async fn attempt(&self, namespace: String, cluster_state: ClusterState) {
        match measured("policies", self.reconcile(&namespace, cluster_state)).await {
            Ok(()) => {}
            // The watch will bring the change or the deletion, and with it another attempt.
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
            Err(error) => {
                tracing::warn!(namespace, %error, "cannot write a policy's status; will retry");
                sleep(Duration::from_secs(1)).await;
                lock(&self.due).insert(namespace);
            }
        }
    }

    async fn reconcile(&self, namespace: &str, cluster_state: ClusterState) -> kube::Result<()> {
        let policies = in_namespace(&self.policies, namespace);
        let mut statuses: Vec<_> =
            policies.iter().map(|policy| policy.status.clone().unwrap_or_default()).collect();
        let mut never_stored = BTreeSet::new();
        for reservation in statuses.iter().flat_map(|status| &status.reservations) {
            let has_expired = Timestamp::now().duration_since(reservation.time.0) > RESERVATION_LIFETIME;
            if has_expired && !self.is_stored(namespace, reservation).await? {
                never_stored.insert(reservation.uid.clone());
            }
        }
        // While no node reports a GPU, portions are still charged against the last known GPU size.
        let largest_gpu = cluster_state.largest_gpu.or(statuses.iter().find_map(|status| status.largest_gpu));
        let used = {
            let accounts = lock(self.accounts);
            for status in &mut statuses {
                status
                    .reservations
                    .retain(|one| !never_stored.contains(&one.uid) && !accounts.have_seen(namespace, one));
            }
            let open = statuses.iter().flat_map(|status| &status.reservations);
            let has_quota = policies.iter().any(|policy| policy.spec.quota.is_some());
            has_quota.then(|| quota::count(accounts.of(namespace), open, largest_gpu.unwrap_or_default()))
        };
        let api = Api::<GpuFractionPolicy>::namespaced(self.client.clone(), namespace);
        for (policy, status) in policies.iter().zip(statuses) {
            let status = Some(describe(policy, status, used, ClusterState { largest_gpu, ..cluster_state }));
            if status != policy.status {
                // It carries the version that was read, so it cannot overwrite a reservation that came since.
                let policy = GpuFractionPolicy { status, ..(**policy).clone() };
                api.replace_status(&policy.name_any(), &PostParams::default(), &policy).await?;
            }
        }
        Ok(())
    }

    /// Asks the API server itself, since a watch that has stalled would make a stored object look lost.
    async fn is_stored(&self, namespace: &str, reservation: &Reservation) -> kube::Result<bool> {
        let (client, by_name) = (
            self.client.clone(),
            ListParams::default().fields(&format!("metadata.name={}", reservation.name)),
        );
        let stored = match reservation.kind {
            ChargedKind::Pod => cluster::list(&Api::<PodOutline>::namespaced(client, namespace), &by_name)
                .await?
                .pop()
                .map(|pod| pod.metadata),
            ChargedKind::ResourceClaim => {
                let claims =
                    cluster::list(&Api::<ResourceClaim>::namespaced(client, namespace), &by_name).await;
                claims?.pop().map(|claim| claim.metadata)
            }
        };
        Ok(stored.is_some_and(|stored| {
            stored.uid.as_ref() == Some(&reservation.uid)
                && accounts::is_after(accounts::version(stored.resource_version.as_deref()), reservation)
        }))
    }
}

fn describe(
    policy: &GpuFractionPolicy,
    status: GpuFractionPolicyStatus,
    used: Option<Charge>,
    cluster_state: ClusterState,
) -> GpuFractionPolicyStatus {
    let rules = Rules::parse(policy);
    let ready = match &rules {
        _ if !cluster_state.admission_is_enabled => Reason::AdmissionDisabled
            .because("nothing applies the policy; turn the chart's admission.enabled on"),
        Err(error) => {
            Reason::InvalidPolicy.because(format_args!("it refuses every new fraction, because of {error}"))
        }
        Ok(_) => Reason::InForce.because("admission applies the policy"),
    };
    let quota = rules.ok().and_then(|rules| rules.quota);
    GpuFractionPolicyStatus {
        observed_generation: policy.metadata.generation,
        quota,
        used: quota.and(used),
        largest_gpu: cluster_state.largest_gpu,
        conditions: vec![ready.into_condition(READY, &status.conditions, Timestamp::now())],
        reservations: status.reservations,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
