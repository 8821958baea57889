//! Resizes the time slices of running contexts, when their share changes or a container gains or loses one.
//!
//! A computing process makes no call for its guard to see, so the agent tells the driver on its behalf.

use aliquot_crds::{ComputeMode, Share};
use aliquot_ledger::{
    Context, DEFAULT_GRAPHICS_SLICE, DEFAULT_SLICE, GpuTag, SHORTEST_SLICE, SWITCH, time_slice,
};

use crate::{
    action::{Action, Plan, Slice},
    prelude::*,
    state::{Container, Gpus, SlicePlan, State},
    values::{GrantId, Pid, Time},
};

const PERIOD: Duration = Duration::from_secs(1);
/// The tenant writes the list of its contexts, and must not keep the agent busy with it.
const MOST_CALLS_IN_A_PERIOD: usize = 64;

pub(crate) fn plan(state: &mut State, now: Time, plan: &mut Plan) {
    let jobs = &mut state.jobs;
    if !state.has_containers
        || !(jobs.contexts_are_due && jobs.contexts.start(now)
            || jobs.contexts.start_every(PERIOD, now, plan))
    {
        return;
    }
    jobs.contexts_are_due = false;
    let sized = state.held().filter(|(grant, container)| {
        // A container that has lost its share gets the default slice back.
        let has_had_share = grant.terms.compute.share.is_some()
            || container.slices.is_some()
            || container.tenancies.values().any(|tenancy| tenancy.schedule.slice.is_some());
        grant.terms.mode == ComputeMode::TimeSlicing
            && has_had_share
            && !pids(&state.gpus, container).is_empty()
    });
    match sized.map(|(grant, _)| grant.terms.id.clone()).collect::<Vec<_>>() {
        ids if ids.is_empty() => _ = state.jobs.contexts.finish(),
        ids => plan.actions.push(Action::ReadContexts(ids)),
    }
}

pub(crate) fn on_contexts(state: &mut State, found: Vec<(GrantId, Vec<Context>)>, now: Time) {
    state.jobs.contexts.finish();
    for (id, contexts) in found {
        let Some(grant) = state.grants.get_mut(&id) else { continue };
        let share = grant.in_force().compute.share;
        let Some(container) =
            grant.container.as_mut().filter(|container| container.slices_job.running_since().is_none())
        else {
            continue;
        };
        let earlier = container.slices.take().unwrap_or_default();
        let was_sent = |slice: &Slice| earlier.get(&(slice.pid, slice.context)) == Some(&slice.microseconds);
        let (sent, mut due): (Vec<_>, Vec<_>) =
            slices(share, contexts, &pids(&state.gpus, container), |context| {
                planned(&state.gpus, container, context)
            })
            .partition(was_sent);
        due.truncate(MOST_CALLS_IN_A_PERIOD);
        let all = sent.iter().chain(&due).map(|slice| ((slice.pid, slice.context), slice.microseconds));
        container.slices = Some(all.collect());
        if !due.is_empty() && container.slices_job.start(now) {
            state.outbox.push(Action::SetTimeSlices(id, container.id.clone(), due));
        }
    }
}

/// Maps the PIDs that the container's GPU processes see to those of the node.
fn pids(gpus: &Gpus, container: &Container) -> BTreeMap<u32, Pid> {
    let processes = gpus.samples().flat_map(|sample| sample.processes_of(&container.id));
    processes.map(|process| (process.own_pid, process.pid)).collect()
}

/// The slice that the schedule has planned for a context. A context does not give its GPU's UUID, so for a process that
/// uses several GPUs, the report of its guard thread tells which one it is.
fn planned(gpus: &Gpus, container: &Container, context: &Context) -> Option<SlicePlan> {
    let report =
        container.reports.iter().find(|report| (report.pid, report.gpu) == (context.pid, context.gpu));
    let sample = gpus.samples().find(|sample| {
        sample.processes_of(&container.id).iter().any(|process| process.own_pid == context.pid)
            && report.is_none_or(|report| report.tag == GpuTag::of(sample.gpu.number()))
    })?;
    container.on(&sample.gpu).schedule.slice
}

/// Divides the share among the live contexts on each GPU, unless a slice is planned for them.
fn slices(
    share: Option<Share>,
    mut contexts: Vec<Context>,
    pids: &BTreeMap<u32, Pid>,
    planned: impl Fn(&Context) -> Option<SlicePlan>,
) -> impl Iterator<Item = Slice> {
    contexts.retain(|context| pids.contains_key(&context.pid));
    let (mut counts, mut in_process, mut drawing) =
        (BTreeMap::new(), BTreeMap::<_, u64>::new(), BTreeSet::new());
    for context in &contexts {
        if !context.is_graphics || drawing.insert((context.pid, context.gpu)) {
            *counts.entry(context.gpu).or_default() += 1;
            *in_process.entry((context.pid, context.gpu)).or_default() += 1;
        }
    }
    contexts.into_iter().map(move |context| Slice {
        pid: pids[&context.pid],
        context,
        microseconds: match (planned(&context), share) {
            (Some(SlicePlan::Fixed(slice)), _) => slice,
            (Some(SlicePlan::Work(work)), _) => {
                (work / in_process[&(context.pid, context.gpu)] + SWITCH).max(SHORTEST_SLICE)
            }
            (None, Some(share)) => time_slice(share.ten_thousandths(), counts[&context.gpu]),
            (None, None) if context.is_graphics => DEFAULT_GRAPHICS_SLICE,
            (None, None) => DEFAULT_SLICE,
        },
    })
}

#[cfg(test)]
mod tests {
    use aliquot_ledger::Gpu;

    use super::*;

    fn context(pid: u32, gpu: u32) -> Context {
        Context { pid, fd: 3, client: 1, channel_group: 2, gpu: Gpu::new(gpu).unwrap(), is_graphics: false }
    }

    #[test]
    fn the_graphics_channel_groups_of_a_process_count_as_one_context() {
        let graphics = |pid, channel_group| Context { channel_group, is_graphics: true, ..context(pid, 0) };
        let contexts = vec![graphics(1, 3), graphics(1, 4), graphics(1, 5), context(1, 0), graphics(2, 3)];
        let live = [(1, 101), (2, 102)].into();
        let sizes = |share: &str| -> Vec<_> {
            slices(share.parse().ok(), contexts.clone(), &live, |_| None)
                .map(|slice| slice.microseconds)
                .collect()
        };
        assert_eq!(sizes("60%"), [872; 5]);
        assert_eq!(sizes("none"), [1024, 1024, 1024, 2048, 1024]);
    }

    #[test]
    fn a_share_is_divided_among_the_live_contexts_on_each_gpu() {
        let contexts = vec![context(1, 0), context(2, 0), context(2, 1), context(9, 0)];
        let live = [(1, 101), (2, 102)].into();
        let sizes = |share: &str| -> Vec<_> {
            slices(share.parse().ok(), contexts.clone(), &live, |_| None)
                .map(|slice| (slice.pid, slice.microseconds))
                .collect()
        };
        assert_eq!(sizes("50%"), [(101, 1068), (102, 1068), (102, 2048)]);
        assert_eq!(sizes("none"), [(101, 2048), (102, 2048), (102, 2048)]);
    }
}
