//! Decides which containers lose processes, or must spill, because of the memory that they hold. [`judge`] does so for
//! one sample of one GPU.
//!
//! Only NVML's figures count. The files beside this one find the facts, and kill nothing themselves.

mod eviction;
mod holders;
pub(crate) mod ledger;
mod lowered_limits;
mod reclaim;
mod watchdog;

use aliquot_crds::{
    GpuUuid, Mebibytes, Reason,
    gpu_node::{GpuNodeSpec, Response},
};
pub(crate) use holders::memory_accounted;

use self::{eviction::Eviction, watchdog::Offence};
use super::{kills, mps, spill};
use crate::{
    prelude::*,
    state::{Gpu, State},
    values::{GrantId, Hints, Sample, Time},
};

/// A sample that took longer than this to arrive says too little about which GPU is short now.
const FRESH_FOR: Duration = Duration::from_secs(2);

pub(crate) fn judge(state: &mut State, uuid: &GpuUuid, ledgers: &[(GrantId, Hints)], now: Time) {
    let Some((sample, at)) = state.gpus.known.get_mut(uuid).and_then(after_kills) else { return };
    // Nothing is killed until the settings are known, because they may ask for reports only.
    let report_only =
        GpuNodeSpec { watchdog: Response::Report, eviction: Response::Report, ..GpuNodeSpec::default() };
    let settings = state.settings().unwrap_or(report_only);
    holders::note(state, uuid, now);
    mps::server_memory::measure(state, uuid, now);
    spill::progress::note(state, &sample, now);
    lowered_limits::settle(state, uuid, now);

    for offence in watchdog::offences(state, &sample, at) {
        let outcome = match settings.watchdog {
            Response::Report => "the watchdog only reports on this node".into(),
            Response::Enforce => enforce_limit(state, &offence, now),
        };
        offence.announce(state, &outcome);
    }

    if now > at + FRESH_FOR {
        return;
    }
    // What the watchdog has just ended needs no eviction.
    let Some((sample, _)) = state.gpus.known.get_mut(uuid).and_then(after_kills) else { return };
    let (demands, wishes) = reclaim::open_demands(state, &sample, ledgers, now);
    let mut eviction = eviction::plan(state, &sample, demands, now);
    reclaim::keep_lasting_shortages(state, uuid, &mut eviction.unmet, now);
    let unmet_wishes = spill::orders::give(state, &sample, &eviction.needs, &wishes, now);
    let waiting = eviction.met.iter().filter(|_| !eviction.needs.shrinks.is_empty());
    let waiting = waiting.filter_map(|demand| Some((demand.grant.as_ref()?, demand.ahead)));
    for (id, ahead) in waiting.chain(wishes.iter().map(|(id, _)| (id, Mebibytes(0)))) {
        reclaim::await_spill(state, id, uuid, ahead, now);
    }
    eviction.announce(state, &sample, settings.eviction);
    let has_evicted = settings.eviction == Response::Enforce && !eviction.victims.is_empty();
    if has_evicted {
        evict(state, &eviction);
    }
    let is_only_reported = !has_evicted && !eviction.victims.is_empty();
    let hopeless = eviction.unmet.iter().chain(eviction.met.iter().filter(|_| is_only_reported));
    let hopeless: Vec<_> = hopeless.filter_map(|demand| demand.grant.as_ref()).chain(&unmet_wishes).collect();
    reclaim::answer(state, uuid, ledgers, &hopeless);
}

/// Returns what was done, in the words of the Event.
fn enforce_limit(state: &mut State, offence: &Offence, now: Time) -> String {
    let reason = Reason::GpuMemoryOverLimit;
    let is_repeated = watchdog::count_offence(state, &offence.grant, now);
    let outcome = if is_repeated && kills::stop_container(state, &offence.grant, reason, now) {
        "the container is stopped, because it has done so again and again".into()
    } else {
        kills::end_processes(state, &offence.grant, offence.pids.clone(), reason);
        format!("{} of its GPU processes were ended", offence.pids.len())
    };
    format!("{outcome}. Its memory is not going through the guard, as with a static or musl program")
}

fn evict(state: &mut State, eviction: &Eviction) {
    for victim in &eviction.victims {
        kills::end_processes(state, &victim.grant, victim.pids.clone(), Reason::GpuMemoryEvicted);
        if let Some(container) = state.container_mut(&victim.grant) {
            container.evictions += 1;
        }
    }
}

/// The latest sample as it will be once the processes that are being killed have gone, and its time.
fn after_kills(gpu: &mut Gpu) -> Option<(Sample, Time)> {
    let latest = gpu.latest.as_ref()?;
    gpu.dying.retain(|_, process| process.ended_at.is_none_or(|ended| ended >= latest.at));
    let mut sample = latest.sample.clone();
    // NVML stops listing a process a moment before its memory is free.
    let unlisted = gpu.dying.iter().filter(|(pid, _)| sample.all_processes().all(|other| other.pid != **pid));
    let leaving = sample.unaccounted().min(unlisted.map(|(_, process)| process.used).sum());
    sample.free = [sample.free, leaving].into_iter().sum();
    sample.release(&gpu.dying.keys().copied().collect::<Vec<_>>());
    Some((sample, latest.at))
}
