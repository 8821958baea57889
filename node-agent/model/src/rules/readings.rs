//! When the driver and each GPU are read, and what becomes of the readings.

use core::mem;

use aliquot_crds::GpuUuid;

use crate::{
    action::{Action, Plan, ReadGpu},
    observation::DriverFault,
    prelude::*,
    state::{Gpu, Gpus, Grant, Slot, Spilled, State, TimedSample},
    values::{Description, Driver, GrantId, Sample, Time},
};

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const UTILIZATION_WINDOW: Duration = Duration::from_secs(5);
/// Where turns or spilling follow the figures, each sample covers little more than the time since the last one.
const SHORT_UTILIZATION_WINDOW: Duration = Duration::from_millis(1250);
/// For a GPU from which memory is spilled, so that a container that wakes gets it back soon.
const FAST_PERIOD: Duration = Duration::from_millis(500);
/// A container that computes on spilled memory is many times slower, so room for it must be seen at once.
const FASTEST_PERIOD: Duration = Duration::from_millis(125);
/// For a GPU on which the watchdog waits for a later sample. At the usual pace, one sample that is lost because NVML's
/// indexes have moved would cost it a whole second.
const SUSPECT_PERIOD: Duration = Duration::from_millis(250);
/// The driver's utilization figures change only five times a second, so faster samples do without them.
const SHORT_UTILIZATION_PERIOD: Duration = Duration::from_millis(450);
/// For facts that rarely change, and for the GPUs of a node with no fractional container.
const SLOW_PERIOD: Duration = Duration::from_secs(5);
/// A busy driver can stall for several seconds and then recover.
const HUNG_AFTER: Duration = Duration::from_secs(20);
/// How long a GPU that is slow to answer may hold up the node's readiness or its metrics.
const SLOW_GPU_TIMEOUT: Duration = Duration::from_secs(2);
/// Anyone may ask for the metrics, so their readings are reused for this long.
const UTILIZATION_LIFETIME: Duration = Duration::from_secs(1);
/// Samples come each second, so this makes it every fifth.
const UTILIZATION_PERIOD: Duration = Duration::from_millis(4500);
/// NVIDIA's runtime mounts the driver's files only when it creates a container. This is long enough for the status
/// to say why the agent is leaving.
const EXIT_WITHOUT_LIBRARY_AFTER: Duration = Duration::from_secs(40);
const NO_ANSWER: &str = "NVML does not answer";

pub(crate) fn plan(state: &mut State, now: Time, plan: &mut Plan) {
    let gpus = &mut state.gpus;
    let mut has_changed = false;
    if (gpus.have_moved && gpus.driver_job.start(now)) || gpus.driver_job.start_every(SLOW_PERIOD, now, plan)
    {
        gpus.have_moved = false;
        let reload = gpus.driver_fault.is_some() || gpus.slots.iter().all(|slot| slot.fault.is_some());
        plan.actions.push(Action::ReadDriver { reload });
    }
    if gpus.driver_job.has_run_for(HUNG_AFTER, now, plan) {
        has_changed |= gpus.driver_fault.replace(NO_ANSWER.into()).is_none();
    }
    if gpus.library_missing_since.is_some_and(|since| plan.has_come(since + EXIT_WITHOUT_LIBRARY_AFTER, now))
    {
        plan.actions.push(Action::Exit(
            "this container has no NVML library; the agent exits, so that its next container gets the driver's \
             files if they have arrived"
                .into(),
        ));
    }

    let period = if state.has_containers { SAMPLE_PERIOD } else { SLOW_PERIOD };
    for (index, slot) in (0..).zip(&mut gpus.slots) {
        let gpu = slot.gpu.as_ref().and_then(|uuid| gpus.known.get_mut(uuid));
        if let Some(mut reading) = next_reading(index, slot, gpu, gpus.usage_wanted_at, period, now, plan) {
            add_threads(&mut reading, &state.grants, slot.gpu.as_ref());
            plan.actions.push(Action::ReadGpu(reading));
        }
        if slot.fault.is_none() && slot.job.has_run_for(HUNG_AFTER, now, plan) {
            slot.fault = Some(NO_ANSWER.into());
            has_changed = true;
        }
        if slot.is_unread() && slot.job.has_run_for(SLOW_GPU_TIMEOUT, now, plan) {
            has_changed |= !mem::replace(&mut gpus.has_waited_for_unread, true);
        }
    }
    if has_changed {
        note_change(state, now);
    }
}

fn next_reading(
    index: u32,
    slot: &mut Slot,
    gpu: Option<&mut Gpu>,
    usage_wanted_at: Option<Time>,
    period: Duration,
    now: Time,
    plan: &mut Plan,
) -> Option<ReadGpu> {
    let works = slot.fault.is_none();
    let utilization =
        works && usage_wanted_at.is_some_and(|wanted| !covers(slot.utilization_asked_at, wanted));
    let has_new_reclaim_request = gpu.as_ref().is_some_and(|gpu| gpu.has_new_reclaim_request);
    let is_urgent = works && (utilization || has_new_reclaim_request || slot.gpu.is_none());
    let has_containers = period == SAMPLE_PERIOD && works;
    let is_scheduled = works && gpu.as_ref().is_some_and(|gpu| gpu.needs_utilization);
    let period = match gpu.as_ref().map(|gpu| gpu.spilled) {
        _ if !works => SAMPLE_PERIOD,
        Some(Spilled::OfBusyContainer) => FASTEST_PERIOD,
        _ if gpu.as_ref().is_some_and(|gpu| gpu.has_suspect) => SUSPECT_PERIOD,
        Some(Spilled::OfIdleContainers) => FAST_PERIOD,
        Some(Spilled::Nothing) | None => period,
    };
    let has_started = if is_urgent { slot.job.start(now) } else { slot.job.start_every(period, now, plan) };
    if !has_started {
        return None;
    }
    let describe = !works || slot.gpu.is_none() || now >= slot.described_at + SLOW_PERIOD;
    if describe {
        slot.described_at = now;
    }
    // A reading covers the last few seconds, so at this pace no container's work goes unseen.
    let pace = if is_scheduled { SHORT_UTILIZATION_PERIOD } else { UTILIZATION_PERIOD };
    let utilization = utilization
        || ((is_scheduled || has_containers)
            && slot.utilization_asked_at.is_none_or(|asked| now >= asked + pace));
    if utilization {
        slot.utilization_asked_at = Some(now);
    }
    let ledgers = gpu.map_or(vec![], |gpu| {
        gpu.has_new_reclaim_request = false;
        gpu.reclaiming.iter().cloned().collect()
    });
    let window = if is_scheduled { SHORT_UTILIZATION_WINDOW } else { UTILIZATION_WINDOW };
    Some(ReadGpu {
        index,
        describe,
        utilization: utilization.then_some(window),
        ledgers,
        reports: vec![],
        host_memory: vec![],
    })
}

fn add_threads(reading: &mut ReadGpu, grants: &BTreeMap<GrantId, Grant>, gpu: Option<&GpuUuid>) {
    for (id, grant) in grants.iter().filter(|(_, grant)| grant.terms.thread.is_some()) {
        let Some((gpu, container)) = gpu.zip(grant.held()) else { continue };
        if grant.terms.gpus.contains(gpu) || container.seen_on.contains(gpu) {
            reading.reports.push(id.clone());
            let spills = grant.terms.has_thread_that_spills() && container.pid != 0;
            reading.host_memory.extend(spills.then(|| (id.clone(), container.id.clone(), container.pid)));
        }
    }
}

fn covers(utilization_asked_at: Option<Time>, wanted_at: Time) -> bool {
    utilization_asked_at.is_some_and(|asked| wanted_at < asked + UTILIZATION_LIFETIME)
}

/// Whether every GPU that answers has been read for a request for usage that came at `wanted_at`.
pub(crate) fn has_usage(gpus: &Gpus, wanted_at: Time) -> bool {
    gpus.slots.iter().filter(|slot| slot.fault.is_none()).all(|slot| {
        let running_since = slot.job.running_since();
        let is_stalled = running_since.is_some_and(|since| since + SLOW_GPU_TIMEOUT < wanted_at);
        is_stalled
            || (covers(slot.utilization_asked_at, wanted_at) && running_since != slot.utilization_asked_at)
    })
}

pub(crate) fn on_driver(state: &mut State, reading: Result<Driver, DriverFault>, now: Time) {
    let gpus = &mut state.gpus;
    gpus.driver_job.finish();
    // Once the library has been loaded, this container is known to get the driver's files.
    let lacks_library =
        gpus.driver.is_none() && reading.as_ref().is_err_and(|fault| fault.library_is_missing);
    gpus.library_missing_since = lacks_library.then(|| gpus.library_missing_since.unwrap_or(now));

    let fault = reading.as_ref().err().map(|fault| fault.message.clone());
    let mut has_changed = gpus.driver_fault != fault;
    gpus.driver_fault = fault;
    if let Some(driver) = reading.ok().filter(|driver| gpus.driver.as_ref() != Some(driver)) {
        if gpus.driver.as_ref().is_some_and(|earlier| earlier.version != driver.version) {
            gpus.known.clear();
        }
        // A change in the number of GPUs may have moved the indexes of the others.
        gpus.slots.resize_with(driver.gpu_count as usize, Slot::default);
        for slot in &mut gpus.slots {
            (slot.gpu, slot.fault) = (None, None);
        }
        (gpus.driver, gpus.has_waited_for_unread, has_changed) = (Some(driver), false, true);
    }
    if has_changed {
        note_change(state, now);
    }
}

pub(crate) fn on_described(state: &mut State, description: Description, now: Time) {
    let (gpus, uuid) = (&mut state.gpus, description.uuid.clone());
    let Some(slot) = gpus.slots.get(description.index as usize) else { return };
    let is_unchanged = gpus.known.get(&uuid).is_some_and(|gpu| gpu.description == description);
    if is_unchanged && slot.gpu.as_ref() == Some(&uuid) {
        return;
    }
    // This includes an index's first GPU, because the indexes may have moved since the GPUs were counted.
    gpus.have_moved |= slot.gpu.as_ref() != Some(&uuid);
    for (index, slot) in (0..).zip(&mut gpus.slots) {
        if index == description.index {
            slot.gpu = Some(uuid.clone());
        } else if slot.gpu.as_ref() == Some(&uuid) {
            slot.gpu = None;
        }
    }
    let gpu = gpus.known.entry(uuid).or_insert_with(|| Gpu::new(description.clone()));
    gpu.description = description;
    note_change(state, now);
}

/// Returns the GPU if it has a new sample.
pub(crate) fn on_sampled(
    state: &mut State,
    index: u32,
    sample: Result<Sample, String>,
    now: Time,
) -> Option<GpuUuid> {
    let slot = state.gpus.slots.get_mut(index as usize)?;
    let at = slot.job.finish();
    let fault = sample.as_ref().err().cloned();
    let has_moved = sample.as_ref().is_ok_and(|sample| slot.gpu.as_ref() != Some(&sample.gpu));
    let has_utilization = slot.utilization_asked_at == Some(at);
    if has_moved || slot.fault != fault {
        slot.gpu.take_if(|_| has_moved);
        slot.fault = fault;
        state.gpus.have_moved |= has_moved;
        note_change(state, now);
    }

    let mut sample = sample.ok().filter(|_| !has_moved)?;
    let gpu = state.gpus.known.get_mut(&sample.gpu)?;
    if has_utilization {
        (gpu.utilization, gpu.utilization_at) = (sample.utilization.take(), at);
    }
    gpu.previous = gpu.latest.replace(TimedSample { sample, at });
    Some(gpu.description.uuid.clone())
}

/// Drops the samples of GPUs that have failed, so that no rule goes by them.
fn note_change(state: &mut State, now: Time) {
    let failed: Vec<_> =
        state.gpus.known.keys().filter(|uuid| state.gpus.problem(uuid).is_some()).cloned().collect();
    for (_, gpu) in state.gpus.known.iter_mut().filter(|(uuid, _)| failed.contains(uuid)) {
        (gpu.latest, gpu.previous, gpu.unaccounted) = (None, None, None);
        gpu.unbooked.clear();
    }
    state.review_soon(now);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{Node, description},
        observation::Observation,
    };

    #[test]
    fn the_gpus_are_counted_again_once_an_index_has_been_described() {
        let mut node = Node::new();
        let mut counts_after = |observation| {
            node.observe(observation);
            node.state.plan(node.now).actions.iter().any(|action| matches!(action, Action::ReadDriver { .. }))
        };
        let count = |gpu_count| Observation::Driver(Ok(Driver { version: "580.1".into(), gpu_count }));
        counts_after(count(1));
        assert!(!counts_after(count(2)));
        // A GPU may have come back between the count and this, and would otherwise go unseen for seconds.
        assert!(counts_after(Observation::GpuDescribed(description(1))));
    }
}
