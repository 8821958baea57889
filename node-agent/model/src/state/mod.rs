//! Everything that the agent knows of its node. This module holds data and lookups; `rules` changes it.

mod claims;
mod events;
mod gpus;
mod grant;
mod known;
mod mps;
mod tenancy;

use aliquot_crds::{Fraction, Reason, condition::Verdict, config::UnbookedContainers, gpu_node::GpuNodeSpec};

pub(crate) use self::{
    claims::Claims,
    events::Events,
    gpus::{Dying, Gpu, Gpus, Slot, Spilled, TimedSample, Unaccounted},
    grant::{Container, Detach, Grant, Phase, Reclaim, Written},
    known::Known,
    mps::{Client, ClientState, Mps},
    tenancy::{Schedule, SlicePlan, Tenancy},
};
use crate::{
    action::{Action, GrantWrite},
    job::Job,
    prelude::*,
    values::{ContainerId, GrantId, NodeRecord, Pod, Time},
};

/// The agent's flags that decisions depend on.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Aliquot's own namespace, whose daemons use every GPU without a booking.
    pub namespace: String,
    /// The kernel's id of the present boot.
    pub boot: String,
    pub fail_open: bool,
    pub unbooked_containers: UnbookedContainers,
    pub exempt_namespaces: Vec<String>,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own, and they come in any order")]
pub struct State {
    pub(crate) config: Config,
    /// False until this agent holds the node's lock. Until then it only reads the GPUs.
    pub(crate) is_loaded: bool,
    pub(crate) record: NodeRecord,
    /// Whether the settings in `record` have come from the API server since the agent started.
    pub(crate) settings_are_current: bool,
    /// The node's pods by UID.
    pub(crate) pods: Known<BTreeMap<String, Pod>>,
    /// `Seen` while the container runtime is connected and has listed all its containers.
    pub(crate) runtime: Known<()>,
    /// Whether the runtime has ever listed them for this agent. Until then a container whose `grant.json` was lost may
    /// be unknown.
    pub(crate) knows_all_grants: bool,
    pub(crate) grants: BTreeMap<GrantId, Grant>,
    /// Whether any fractional container ran at the last review. Without one the agent wakes seldom.
    pub(crate) has_containers: bool,
    pub(crate) has_spillers: bool,
    /// The names of the containers that have no fraction.
    pub(crate) plain_containers: BTreeMap<ContainerId, GrantId>,
    pub(crate) claims: Claims,
    pub(crate) gpus: Gpus,
    pub(crate) mps: Mps,
    pub(crate) proof: Attempts,
    pub(crate) sm_count: Attempts,
    pub(crate) store: Store,
    pub(crate) jobs: Jobs,
    pub(crate) events: Events,
    /// Actions that were decided between two plans.
    pub(crate) outbox: Vec<Action>,
    /// When the grants are next reviewed.
    pub(crate) review_at: Time,
}

/// A slow check of the node, which is tried again until it works.
#[derive(Default)]
pub(crate) struct Attempts {
    pub(crate) job: Job,
    pub(crate) not_before: Time,
    pub(crate) failures: u32,
    /// Why the last attempt could not be carried out.
    pub(crate) obstacle: Option<String>,
}

/// What has been sent to the state folder, and what has yet to be.
#[derive(Default)]
pub(crate) struct Store {
    pub(crate) job: Job,
    pub(crate) record: NodeRecord,
    pub(crate) removals: Vec<(GrantId, u64)>,
    revision: u64,
}

#[derive(Default)]
pub(crate) struct Jobs {
    pub(crate) repair: Job,
    pub(crate) occupancy: Job,
    pub(crate) contexts: Job,
    /// Whether a plan for time slices has changed since the contexts were last read.
    pub(crate) contexts_are_due: bool,
}

impl Attempts {
    pub(crate) const PAUSE: Duration = Duration::from_secs(15);

    /// Returns the attempt's finding, if it could be carried out.
    pub(crate) fn finish<T>(&mut self, result: Result<T, String>, now: Time) -> Option<T> {
        self.job.finish();
        self.obstacle = result.as_ref().err().cloned();
        self.not_before = if result.is_ok() { now } else { now + Self::PAUSE };
        result.ok()
    }
}

impl Store {
    pub(crate) fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    pub(crate) fn start_write(&mut self, grant: &mut Grant) -> GrantWrite {
        let revision = self.next_revision();
        grant.writing = Some(revision);
        grant.unconfirmed_request = grant.unconfirmed_request.max(grant.terms.request);
        grant.unconfirmed_limit = grant.unconfirmed_limit.max(grant.terms.limit);
        for limit in
            grant.container.iter_mut().flat_map(|container| container.provisional_limits.values_mut())
        {
            *limit = grant.terms.limit.max(*limit);
        }
        GrantWrite { terms: grant.terms.clone(), revision }
    }
}

impl State {
    /// One review of all grants serves every change that comes within this time.
    const DEBOUNCE: Duration = Duration::from_millis(50);

    pub fn new(config: Config) -> Self {
        Self { config, ..Self::default() }
    }

    /// Notes a change that may affect other grants, or the node's status.
    pub(crate) fn review_soon(&mut self, now: Time) {
        self.review_at = self.review_at.min(now + Self::DEBOUNCE);
    }

    pub(crate) fn is_synchronized(&self) -> bool {
        self.runtime.seen().is_some()
    }

    pub(crate) fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.seen()?.get(uid)
    }

    /// What the container's annotations ask for now, according to the API server.
    pub(crate) fn fraction_in_pod(&self, id: &GrantId) -> Option<&Fraction> {
        self.pod(&id.pod_uid)?.fractions.get(&id.container)
    }

    pub(crate) fn settings(&self) -> Result<GpuNodeSpec, Verdict> {
        let waiting = || Reason::AgentNotReady.because("the agent is waiting for its GpuNode");
        self.record.settings.ok_or_else(waiting)
    }

    pub(crate) fn has_guarantees(&self) -> bool {
        self.record.settings.is_some_and(|settings| settings.compute.guarantees)
    }

    /// The containers that were started with their limits, and are ours to hold to them.
    pub(crate) fn held(&self) -> impl Iterator<Item = (&Grant, &Container)> {
        self.grants.values().filter_map(|grant| Some((grant, grant.held()?)))
    }

    pub(crate) fn ids_of(&self, is_chosen: impl Fn(&Grant) -> bool) -> Vec<GrantId> {
        self.grants.iter().filter(|(_, grant)| is_chosen(grant)).map(|(id, _)| id.clone()).collect()
    }

    pub(crate) fn container_mut(&mut self, id: &GrantId) -> Option<&mut Container> {
        self.grants.get_mut(id)?.container.as_mut()
    }

    /// Whether the grant's pod will run nothing more. Until the runtime has answered, a container may be unknown.
    pub(crate) fn has_ended(&self, grant: &Grant) -> bool {
        let is_over = |pods: &BTreeMap<String, Pod>| {
            pods.get(&grant.terms.id.pod_uid).map_or(grant.awaits_pod_until.is_none(), |pod| pod.has_ended)
        };
        grant.container.is_none() && self.is_synchronized() && self.pods.seen().is_some_and(is_over)
    }
}
