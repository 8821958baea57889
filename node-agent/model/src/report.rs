//! Describes the node for its `GpuNode`. A grant is shown as its container's files have it, not as it was decided.

use aliquot_crds::{
    Reason,
    condition::{
        DRA_READY, GPUS_HEALTHY, MEMORY_ACCOUNTED, MPS_READY, READY, REQUESTS_FIT, SPILL_READY, Verdict,
    },
    gpu_node::{self, GpuNodeStatus, LOWERED_LIMIT_NOTE},
};

use crate::{
    prelude::*,
    rules::{compute, fit, health, memory, mps, offers, options, proofs, sickness, spill, unenforced},
    state::{Grant, Known, State},
    values::{Description, Enforcement, GrantId, Terms},
};

#[derive(Debug, PartialEq)]
pub struct Report {
    /// Its conditions are empty. The caller adds them, because their timestamps need the wall clock.
    pub status: GpuNodeStatus,
    /// Each condition's type and verdict.
    pub conditions: Vec<(&'static str, Verdict)>,
}

impl State {
    pub fn report(&self) -> Report {
        let gpus = self.gpus_in_status();
        let [requests_fit, memory_accounted, gpus_healthy] = self.warnings(&gpus);
        let (ready, mps_ready) = ((READY, self.readiness()), (MPS_READY, mps::readiness(self)));
        let driver = self.gpus.driver.as_ref().filter(|_| self.gpus.driver_fault.is_none());
        // A container that is being created has no grant until its files exist.
        let is_pending = |grant: &Grant| {
            grant.held().is_some() && grant.written.is_none() && grant.write_failure.is_none()
        };
        let grants = self.grants.values().filter(|grant| !is_pending(grant));
        let status = GpuNodeStatus {
            driver_version: driver.map(|driver| driver.version.clone()),
            backend: proofs::enforcement(self).ok().map(Enforcement::backend),
            memory: gpus.iter().filter(|gpu| gpu.problem.is_none()).map(|gpu| gpu.memory).sum(),
            booked: gpus.iter().map(|gpu| gpu.booked).sum(),
            gpus,
            grants: grants.map(|grant| describe(self, grant)).collect(),
            refused_containers: self.record.refusals.iter().cloned().collect(),
            unbooked_containers: self.gpus.known.values().flat_map(|gpu| gpu.unbooked.clone()).collect(),
            whole_gpus: Some(self.whole_gpus()).filter(|&count| count > 0),
            conditions: vec![],
        };
        let mut conditions = vec![ready, requests_fit, memory_accounted, mps_ready, gpus_healthy];
        conditions.extend(offers::readiness(self).map(|verdict| (DRA_READY, verdict)));
        conditions.extend(spill::round_trips::readiness(self).map(|verdict| (SPILL_READY, verdict)));
        Report { status, conditions }
    }

    /// Whether a new container can be held to its limit. A real fault is named before anything that is still starting.
    pub fn readiness(&self) -> Verdict {
        match (proofs::enforcement(self), &self.runtime) {
            (Ok(enforcement), Known::Seen(())) => Reason::AgentReady.because(enforcement),
            (Err(fault), _) if fault.reason != Reason::AgentNotReady => fault,
            (_, Known::Failed(problem)) => Reason::NriUnavailable.because(problem),
            (_, Known::NotYet) => Reason::AgentNotReady.because("the agent is still connecting to NRI"),
            (Err(starting), Known::Seen(())) => starting,
        }
    }

    /// The UID of the node's `GpuNode`.
    pub fn installation(&self) -> &str {
        &self.record.installation
    }

    fn whole_gpus(&self) -> u32 {
        let pods = self.pods.seen().into_iter().flat_map(BTreeMap::values);
        pods.filter(|pod| !pod.has_ended).map(|pod| pod.whole_gpus).fold(0, u32::saturating_add)
    }

    pub(crate) fn gpus_in_status(&self) -> Vec<gpu_node::Gpu> {
        let listed = self.gpus.in_order().into_iter().filter(|_| self.gpus.driver_fault.is_none());
        let describe = |Description { uuid, index, model, memory, allocatable, .. }| gpu_node::Gpu {
            booked: fit::booked_on(self, &uuid),
            mps_server_memory: self.gpus.known.get(&uuid).and_then(|gpu| gpu.mps_server_memory),
            problem: self.gpus.problem(&uuid),
            sickness: sickness::describe(self, &uuid),
            cordon: sickness::cordon(self, &uuid),
            offer: offers::offer(self, &uuid),
            uuid,
            index,
            model,
            memory,
            allocatable,
        };
        listed.map(|gpu| describe(gpu.description.clone())).collect()
    }

    pub(crate) fn warnings(&self, gpus: &[gpu_node::Gpu]) -> [(&'static str, Verdict); 3] {
        [
            (REQUESTS_FIT, fit::requests_fit(self, gpus)),
            (MEMORY_ACCOUNTED, memory::memory_accounted(self)),
            (GPUS_HEALTHY, health::gpus_healthy(self)),
        ]
    }
}

fn describe(state: &State, grant: &Grant) -> gpu_node::Grant {
    let terms @ Terms { id, gpus, request, limit, mode, .. } = grant.in_force();
    let GrantId { namespace, pod, pod_uid, container } = id.clone();
    let compute =
        grant.held().map(|container| compute::describe(state, terms, container)).unwrap_or_default();
    let unenforced = unenforced::explain(state, grant);
    let (options, unmet_option) = options::in_force(state, grant);
    gpu_node::Grant {
        options,
        namespace,
        pod,
        pod_uid,
        container,
        gpus: gpus.clone(),
        request: *request,
        limit: *limit,
        mode: *mode,
        note: note(state, grant, unmet_option, unenforced.is_none()),
        unenforced,
        share: compute.share,
        sms: compute.sms,
        asked_share: terms.compute.share,
        compute_problem: compute.problem,
        gpu_problem: gpus.iter().find_map(|gpu| state.gpus.problem(gpu)),
        claim: terms.bookings.first().map(|booking| booking.claim_name.clone()),
    }
}

/// The most serious way in which the grant differs from the annotations.
fn note(state: &State, grant: &Grant, unmet_option: Option<String>, is_enforced: bool) -> Option<String> {
    let write_error = grant.write_failure.as_ref().map(|(_, error)| error);
    let driver_error = grant.held().and_then(|container| container.driver_limit_error.as_ref());
    if let Some(error) = write_error.or(driver_error) {
        Some(format!(
            "the new terms could not be written ({error}); the agent keeps trying, or restart the container"
        ))
    } else if grant.shortfall.is_some() {
        grant.shortfall.clone()
    } else if grant.terms.is_unbooked() {
        let uses_dra = state.settings().is_ok_and(|settings| settings.dra.is_enabled());
        let GrantId { pod_uid, container, .. } = &grant.terms.id;
        let is_booked_sibling =
            |other: &Grant| other.terms.id.pod_uid == *pod_uid && !other.terms.gpus.is_empty();
        let advice = if !uses_dra && state.grants.values().any(is_booked_sibling) {
            &format!("give container {container} a pod of its own, as KAI books one container of a pod")
        } else if uses_dra {
            "create the pod again, with no nodeName"
        } else {
            "set schedulerName: kai-scheduler"
        };
        Some(format!("nobody booked the request, so it counts as a burst; {advice}"))
    } else {
        let is_lowered = grant.in_force().previous_limit.is_some_and(|limit| limit != Terms::UNKNOWN_LIMIT);
        unmet_option.or_else(|| (is_lowered && is_enforced).then(|| LOWERED_LIMIT_NOTE.into()))
    }
}
