//! What the agent knows of its node.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_crds::{
    GpuUuid, Mebibytes, Reason,
    condition::Verdict,
    gpu_node::{Gpu, GpuNodeSpec},
};
use serde::{Deserialize, Serialize};

use super::{
    compute::Survey,
    events::Events,
    grant::{Grant, GrantKey},
    nvml::Inventory,
    pods::PodView,
    proof::{Enforcement, Proofs},
    store::Store,
};
use crate::mps;

pub(super) struct Node {
    pub(super) store: Store,
    pub(super) events: Events,
    pub(super) record: NodeRecord,
    pub(super) grants: BTreeMap<GrantKey, Grant>,
    /// The fractional containers that exist and have not stopped, by id.
    pub(super) tenants: BTreeMap<String, Tenant>,
    /// What the API server says of the node's pods, by UID.
    pub(super) pods: BTreeMap<String, PodView>,
    pub(super) pods_are_listed: bool,
    pub(super) driver: Result<Inventory, Verdict>,
    /// They stay known while NVML is away.
    pub(super) last_known_gpus: Vec<Gpu>,
    pub(super) nri: Result<(), Verdict>,
    /// Whether `record` has been compared with the `GpuNode` since the agent started.
    pub(super) record_is_current: bool,
    /// Why the last proof could not be carried out.
    pub(super) proof_obstacle: Option<String>,
    pub(super) survey_obstacle: Option<String>,
    pub(super) unaccounted_memory: Option<Verdict>,
    pub(super) mps: mps::Status,
}

/// What the agent keeps on the disk besides grants, so that it works the same after a restart with no API server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct NodeRecord {
    /// The UID of the `GpuNode`, which is new each time Aliquot is installed.
    pub(super) installation: String,
    pub(super) settings: Option<GpuNodeSpec>,
    /// The ids of the fractional containers that were running when this installation first looked.
    pub(super) older_containers: Option<BTreeSet<String>>,
    pub(super) proofs: Proofs,
    pub(super) survey: Option<Survey>,
}

#[derive(Default)]
pub(super) struct Tenant {
    pub(super) key: GrantKey,
    pub(super) sandbox_id: String,
    /// Its first process, or 0 before it starts.
    pub(super) pid: u32,
    /// False if the runtime created it without asking us.
    pub(super) adjusted: bool,
    /// What else is acting on it.
    pub(super) rival: Option<&'static str>,
    pub(super) has_lost_its_files: bool,
    pub(super) guard_sizes_slices: bool,
    pub(super) refusals_seen: u64,
    pub(super) claims_seen: u64,
    pub(super) sharing: Sharing,
    pub(super) history: History,
}

/// For the metrics.
#[derive(Default)]
pub(super) struct History {
    pub(super) peaks: BTreeMap<GpuUuid, Mebibytes>,
    pub(super) evictions: u64,
    pub(super) watchdog_stops: u64,
}

/// What is known of an sm-sharing container's processes.
#[derive(Default)]
pub(super) struct Sharing {
    /// The pieces of each GPU that they are on.
    pub(super) occupied: BTreeMap<GpuUuid, u64>,
    /// The GPUs on which one runs without the partition library.
    pub(super) unconfined_on: BTreeSet<GpuUuid>,
    pub(super) processes_on: BTreeMap<GpuUuid, usize>,
    pub(super) runs_outside_mps: bool,
    pub(super) departure: Departure,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Departure {
    #[default]
    Staying,
    /// Its pod has gone from the API server, so the kubelet is about to kill it.
    Forced,
    Detached,
}

impl Node {
    pub(super) fn new(store: Store, events: Events) -> Self {
        Self {
            record: NodeRecord::default(),
            grants: BTreeMap::new(),
            store,
            events,
            tenants: BTreeMap::new(),
            pods: BTreeMap::new(),
            pods_are_listed: false,
            driver: Err(Reason::AgentNotReady.because("the agent is still loading NVML")),
            nri: Err(Reason::AgentNotReady.because("the agent is still connecting to NRI")),
            last_known_gpus: vec![],
            record_is_current: false,
            proof_obstacle: None,
            survey_obstacle: None,
            unaccounted_memory: None,
            mps: mps::Status::default(),
        }
    }

    /// Puts this release's programs on the node, and reads what the last agent left.
    pub(super) fn load(&mut self) -> anyhow::Result<()> {
        self.store.install()?;
        (self.record, self.grants) = (self.store.load_record(), self.store.load_grants()?);
        Ok(())
    }

    /// The GPUs, if they are of a kind on which a limit can hold.
    pub(super) fn usable_driver(&self) -> Result<&Inventory, Verdict> {
        let inventory = self.driver.as_ref().map_err(Clone::clone)?;
        inventory.fault.clone().map_or(Ok(inventory), Err)
    }

    /// How a new container would be held to its limit.
    pub(super) fn enforcement(&self) -> Result<Enforcement, Verdict> {
        let version = &self.usable_driver()?.driver_version;
        let settings = self
            .record
            .settings
            .ok_or_else(|| Reason::AgentNotReady.because("the agent is waiting for its GpuNode"))?;
        self.record.proofs.choose(version, settings.backend).unwrap_or_else(|| {
            Err(match &self.proof_obstacle {
                Some(obstacle) => Reason::ProofFailed
                    .because(format_args!("the cap cannot be tried: {obstacle}; the agent keeps trying")),
                None => Reason::AgentNotReady.because("the agent is proving that its cap holds"),
            })
        })
    }

    pub(super) fn readiness(&self) -> Verdict {
        match (self.enforcement(), &self.nri) {
            (Ok(enforcement), Ok(())) => Reason::AgentReady.because(enforcement),
            (Err(fault), _) if fault.reason != Reason::AgentNotReady => fault,
            (_, Err(fault)) => fault.clone(),
            (Err(starting), Ok(())) => starting,
        }
    }

    /// The containers that are ours to hold to their grants, with their ids.
    pub(super) fn held(&self) -> impl Iterator<Item = (&str, &Grant)> {
        let adjusted = self.tenants.iter().filter(|(_, tenant)| tenant.adjusted);
        adjusted.filter_map(|(id, tenant)| Some((id.as_str(), self.grants.get(&tenant.key)?)))
    }

    pub(super) fn booked_on(&self, gpu: &GpuUuid) -> Mebibytes {
        self.grants.values().filter(|grant| grant.gpus.contains(gpu)).map(|grant| grant.request).sum()
    }

    pub(super) fn tenant(&self, id: &str) -> Option<(&Tenant, &Grant)> {
        self.tenants.get(id).and_then(|tenant| Some((tenant, self.grants.get(&tenant.key)?)))
    }

    /// Changes a grant, on the disk and for its running container too.
    pub(super) fn amend(&mut self, key: &GrantKey, change: impl FnOnce(&mut Grant)) {
        if let Some(grant) = self.grants.get_mut(key) {
            change(grant);
            log_failure(self.store.save(grant));
        }
    }

    pub(super) fn amend_record(&mut self, change: impl FnOnce(&mut NodeRecord)) {
        let before = self.record.clone();
        change(&mut self.record);
        if self.record != before {
            log_failure(self.store.save_record(&self.record));
        }
    }

    pub(super) fn remove_stray_folders(&self) -> anyhow::Result<()> {
        self.store.remove_all_but(self.grants.keys().chain(self.tenants.values().map(|tenant| &tenant.key)))
    }

    /// Drops the grants for which `ended` is true, with their files.
    pub(super) fn revoke(&mut self, ended: impl Fn(&Grant) -> bool) {
        for (key, _) in self.grants.extract_if(.., |_, grant| ended(grant)) {
            tracing::info!(
                namespace = key.namespace,
                pod = key.pod,
                container = key.container,
                "grant ended"
            );
            log_failure(self.store.remove(&key));
        }
    }
}

/// For a write that the agent can go on without: what it holds in memory stays right.
pub(super) fn log_failure(result: anyhow::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error:#}");
    }
}
