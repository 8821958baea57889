//! Live figures, for the metrics and `/usage`. A figure that is not known is left out, and never shown as zero.

use aliquot_crds::{
    ComputeMode,
    usage::{ContainerUsage, GpuUsage, NodeUsage},
};

use crate::{
    prelude::*,
    rules::{activity, compute, fit, options, readings, sickness},
    state::{Container, Gpu, Grant, State},
    values::{Description, GrantId, MpsStatus, Sample, Time},
};

/// A sample that is older than this is from a GPU that has stopped answering.
const SAMPLE_LIFETIME: Duration = Duration::from_millis(1900);

#[derive(Debug)]
pub struct Usage {
    pub node: NodeUsage,
    pub counters: Vec<Counters>,
    pub is_ready: bool,
    pub uptime: Duration,
    pub mps: MpsStatus,
}

/// What has happened to one container since it, or the agent, started.
#[derive(Debug)]
pub struct Counters {
    pub id: GrantId,
    pub workload: String,
    pub refusals: u64,
    pub evictions: u64,
    pub watchdog_stops: u64,
}

impl State {
    /// Whether the readings that `UsageWanted` asked for at this time have come.
    pub fn has_usage(&self, wanted_at: Time) -> bool {
        readings::has_usage(&self.gpus, wanted_at)
    }

    pub fn usage(&self, now: Time) -> Usage {
        let containers = || self.grants.values().filter_map(|grant| Some((grant, grant.container.as_ref()?)));
        let mut node = NodeUsage::default();
        for gpu in self.gpus.in_order() {
            let latest = gpu.latest.as_ref().filter(|latest| now < latest.at + SAMPLE_LIFETIME);
            let sample = latest.map(|latest| &latest.sample);
            let Description { uuid, index, memory, .. } = &gpu.description;
            node.gpus.push(GpuUsage {
                uuid: uuid.clone(),
                index: *index,
                memory: *memory,
                booked: fit::booked_on(self, uuid),
                used: sample.map(|sample| sample.used),
                unaccounted: sample.map(Sample::unaccounted),
                is_sick: sickness::describe(self, uuid).is_some(),
                is_cordoned: sickness::cordon(self, uuid).is_some(),
            });
            node.containers.extend(
                containers()
                    .filter_map(|(grant, container)| on_gpu(self, grant, container, gpu, sample, now)),
            );
        }
        if node.gpus.iter().all(|gpu| gpu.used.is_none()) {
            let fault = self.gpus.slots.iter().find_map(|slot| slot.fault.clone());
            node.nvml_error =
                self.gpus.driver_fault.clone().or(fault).or_else(|| Some("NVML does not answer".into()));
        }
        let counters = containers().map(|(grant, container)| Counters {
            id: grant.terms.id.clone(),
            workload: workload(self, grant),
            refusals: container.refusals,
            evictions: container.evictions,
            watchdog_stops: container.watchdog_stops,
        });
        Usage {
            node,
            counters: counters.collect(),
            is_ready: self.readiness().reason.is_good(),
            uptime: now,
            mps: self.mps.status.clone(),
        }
    }
}

fn workload(state: &State, grant: &Grant) -> String {
    state.pod(&grant.terms.id.pod_uid).map(|pod| pod.workload.clone()).unwrap_or_default()
}

fn on_gpu(
    state: &State,
    grant: &Grant,
    container: &Container,
    gpu: &Gpu,
    sample: Option<&Sample>,
    now: Time,
) -> Option<ContainerUsage> {
    let (terms, uuid) = (grant.in_force(), &gpu.description.uuid);
    let activity = activity::of(state, &container.id, uuid);
    // A container is also shown on each GPU on which it has been seen without a booking.
    if !terms.gpus.contains(uuid) && activity.is_none() {
        return None;
    }
    let GrantId { namespace, pod, pod_uid, container: name } = terms.id.clone();
    let utilization = sample.zip(gpu.utilization.as_ref()).filter(|_| terms.mode == ComputeMode::TimeSlicing);
    Some(ContainerUsage {
        namespace,
        pod,
        pod_uid,
        container: name,
        workload: workload(state, grant),
        gpu: uuid.clone(),
        gpu_index: gpu.description.index,
        request: terms.request,
        limit: terms.limit,
        share: compute::describe(state, terms, container).share,
        used: sample.map(|sample| sample.used_by(&container.id)),
        options: options::in_force(state, grant).0,
        spilled: sample.map(|sample| container.spilled(sample)).unwrap_or_default(),
        paused_milliseconds: container.on(uuid).paused_for.as_millis().try_into().unwrap_or(u64::MAX),
        peak: activity.unwrap_or_default().peak,
        idle_seconds: utilization
            .and(activity)
            .map(|activity| now.saturating_sub(activity.idle_since.unwrap_or(now)).as_secs()),
        utilization: utilization.and_then(|_| gpu.utilization_by(&container.id)),
    })
}
