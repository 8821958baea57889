//! Tracks sick and cordoned GPUs. A sick GPU still answers, but its driver has reported a hardware fault, for example
//! with an Xid error. A cordoned GPU takes no new pods.

use aliquot_crds::{
    GpuUuid, Reason,
    cordon::Cordons,
    gpu_node::{HealthResponse, Sickness},
};

use super::xid::{self, Meaning, Remedy};
use crate::{
    prelude::*,
    state::State,
    values::{Cause, GrantId, HealthFields, SickGpu, Time},
};

/// A program that faults in a loop gets one Event in this many seconds.
const FAULT_EVENT_PERIOD: u64 = 600;

pub(crate) fn on_read(state: &mut State, index: u32, xids: &[u64], fields: Option<HealthFields>, now: Time) {
    let slot = state.gpus.slots.get(index as usize);
    let Some(uuid) = slot.and_then(|slot| slot.gpu.clone()).filter(|_| state.is_loaded) else { return };
    let before = state.record.sick_gpus.get(&uuid).cloned();
    for &code in xids {
        match xid::meaning(code) {
            Meaning::ProgramFault(what) => announce_program_fault(state, &uuid, code, what, now),
            Meaning::Sick(..) => mark_sick(state, &uuid, Cause::Xid(code), now),
            Meaning::Other => {}
        }
    }
    if let Some(fields) = fields {
        take_fields(state, &uuid, fields, now);
    }
    if state.record.sick_gpus.get(&uuid) != before.as_ref() {
        state.review_soon(now);
    }
}

fn take_fields(state: &mut State, uuid: &GpuUuid, fields: HealthFields, now: Time) {
    let recovery = fields.recovery_action.filter(|&action| action != 0);
    let is_cured = |sick: &SickGpu| match sick.cause {
        Cause::RemapPending => fields.remap_is_pending == Some(false),
        Cause::RemapFailed => fields.remap_has_failed == Some(false),
        Cause::Xid(code) if matches!(xid::meaning(code), Meaning::Sick(_, Remedy::Investigate)) => false,
        // Right after an Xid, the driver may not have reached its verdict yet.
        Cause::Xid(_) | Cause::Recovery(_) => {
            fields.recovery_action == Some(0) && (sick.was_confirmed || sick.boot != state.config.boot)
        }
    };
    if state.record.sick_gpus.get(uuid).is_some_and(is_cured) {
        state.record.sick_gpus.remove(uuid);
    }
    let standing = [
        fields.remap_has_failed.filter(|&has| has).map(|_| Cause::RemapFailed),
        recovery.map(Cause::Recovery),
        fields.remap_is_pending.filter(|&is| is).map(|_| Cause::RemapPending),
    ];
    // An Xid that an administrator has dismissed must not hide what the driver says later.
    let is_unconfirmed_xid = |sick: &SickGpu| matches!(sick.cause, Cause::Xid(_)) && !sick.was_confirmed;
    if state.record.sick_gpus.get(uuid).is_some_and(is_unconfirmed_xid) && current(state, uuid).is_none() {
        state.record.sick_gpus.remove(uuid);
    }
    if let Some(cause) = standing.into_iter().flatten().next()
        && state.record.sick_gpus.get(uuid).is_none_or(|sick| sick.cause < cause)
    {
        mark_sick(state, uuid, cause, now);
    }
    if let Some(sick) = state.record.sick_gpus.get_mut(uuid) {
        sick.was_confirmed |= recovery.is_some();
    }
}

/// Keeps the most serious cause. One fault often brings several Xids, and the first is kept because it says most.
fn mark_sick(state: &mut State, uuid: &GpuUuid, cause: Cause, now: Time) {
    if current(state, uuid).is_none_or(|sick| {
        sick.cause < cause && !matches!((sick.cause, cause), (Cause::Xid(_), Cause::Xid(_)))
    }) {
        let (id, boot) = (format!("{:x}", now.as_nanos()), state.config.boot.clone());
        state.record.sick_gpus.insert(uuid.clone(), SickGpu { id, cause, boot, was_confirmed: false });
    }
}

/// An Xid names no process, so a pod is told only if no other can have caused it.
fn announce_program_fault(state: &mut State, uuid: &GpuUuid, code: u64, what: &str, now: Time) {
    let key = format!("{uuid} {code} {}", now.as_secs() / FAULT_EVENT_PERIOD);
    if let Some(id) = only_user(state, uuid) {
        let message = format!(
            "the GPU stopped a program of container {} with Xid {code}: {what}; the card is well, so look at the program",
            id.container
        );
        state.events.on_pod(&id, key, Reason::GpuProgramFault.because(message));
    } else {
        let message = format!("{uuid} stopped one of its programs with Xid {code}: {what}; the card is well");
        state.events.on_gpu_node(&state.record.installation, Reason::GpuProgramFault.because(message));
    }
}

fn only_user(state: &State, uuid: &GpuUuid) -> Option<GrantId> {
    let gpu = state.gpus.known.get(uuid)?;
    // The program may have ended since its fault, so the sample before counts too.
    let seen = gpu.latest.iter().chain(&gpu.previous).flat_map(|timed| timed.sample.processes.keys());
    let is_daemon = |id: &&String| {
        state.plain_containers.get(*id).is_some_and(|own| own.namespace == state.config.namespace)
    };
    let seen: BTreeSet<_> = seen.filter(|id| !is_daemon(id)).collect();
    let mut suspects = state.grants.values().filter(|grant| match &grant.container {
        Some(container) if !seen.is_empty() => seen.contains(&container.id),
        _ => seen.is_empty() && grant.terms.may_be_on(uuid),
    });
    let first = suspects.next().filter(|_| seen.len() <= 1)?;
    suspects.next().is_none().then(|| first.terms.id.clone())
}

pub(crate) fn on_cordons(state: &mut State, cordons: Cordons, now: Time) {
    if state.record.cordons != cordons {
        state.record.cordons = cordons;
        state.review_soon(now);
    }
}

/// Tells the pods of each sick GPU.
pub(crate) fn review(state: &mut State) {
    for uuid in state.record.sick_gpus.keys() {
        let Some(sick) = current(state, uuid).filter(|sick| sick.cause != Cause::RemapPending) else {
            continue;
        };
        let (key, what) = (sick.id.clone(), explain(sick.cause).0);
        for id in
            state.grants.values().filter(|grant| grant.terms.gpus.contains(uuid)).map(|grant| &grant.terms.id)
        {
            let message = format!(
                "the GPU of container {} is sick: {what}; save your work, and create the pod again",
                id.container
            );
            state.events.on_pod(id, key.clone(), Reason::GpuSick.because(message));
        }
    }
}

fn current<'a>(state: &'a State, uuid: &GpuUuid) -> Option<&'a SickGpu> {
    state.record.sick_gpus.get(uuid).filter(|sick| state.record.cordons.recovered.get(uuid) != Some(&sick.id))
}

pub(crate) fn describe(state: &State, uuid: &GpuUuid) -> Option<Sickness> {
    let sick = current(state, uuid)?;
    let (what, advice) = explain(sick.cause);
    Some(Sickness { id: sick.id.clone(), message: format!("{uuid} is sick: {what}; {advice}") })
}

/// Why the GPU takes no new pods.
pub(crate) fn cordon(state: &State, uuid: &GpuUuid) -> Option<String> {
    if state.record.cordons.cordoned.contains(uuid) {
        return Some(format!("an administrator has cordoned {uuid}; `kubectl aliquot uncordon` ends that"));
    }
    state.record.settings.filter(|settings| settings.health == HealthResponse::Cordon)?;
    // Work goes on safely while a remapping is pending.
    current(state, uuid).filter(|sick| sick.cause != Cause::RemapPending)?;
    describe(state, uuid).map(|sickness| sickness.message)
}

pub(crate) fn check_open(state: &State, uuid: &GpuUuid) -> Result<(), String> {
    cordon(state, uuid)
        .map_or(Ok(()), |_| Err(format!("{uuid} is cordoned; delete the pod, so that it is placed again")))
}

/// What is wrong, and what to do.
fn explain(cause: Cause) -> (String, &'static str) {
    match cause {
        Cause::RemapPending => (
            "a faulty row of its memory waits to be remapped".into(),
            "reset the GPU when that is convenient",
        ),
        Cause::RemapFailed => {
            ("a faulty row of its memory could not be remapped".into(), "drain the GPU, and have it replaced")
        }
        Cause::Recovery(2) => ("the driver asks for a reboot".into(), Remedy::Reboot.advice()),
        Cause::Recovery(1 | 4) => ("the driver asks for a reset".into(), Remedy::Reset.advice()),
        Cause::Recovery(action) => {
            (format!("the driver asks for recovery action {action}"), "drain the GPU, and see nvidia-smi -q")
        }
        Cause::Xid(code) => match xid::meaning(code) {
            Meaning::Sick(what, remedy) => (format!("{what} (Xid {code})"), remedy.advice()),
            _ => (format!("it reported Xid {code}"), Remedy::Investigate.advice()),
        },
    }
}

#[cfg(test)]
mod tests;
