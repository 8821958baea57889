//! Chooses each step at random, from those that make sense on the node as it is.

use aliquot_crds::{
    ComputeClass, ComputeMode, Mebibytes, Options, Reclaim, Share,
    config::ComputeConfig,
    gpu_node::{GpuNodeSpec, Response, SpillSetting},
};
use fastrand::Rng;

use super::step::{Annotations, Step};
use crate::{
    agent::Startup,
    node::{Disk, Health, MEMORY, Mover, Node, Pod, Sizes, Traits},
};

const MOST_PODS: usize = 7;

type Choose = fn(&mut Rng, &Node) -> Option<Step>;

/// Each kind of step with its weight. Every sequence has these.
const ORDINARY: [(Choose, usize); 5] = [(bind, 3), (burst, 6), (claim, 4), (exit, 2), (resize, 3)];
/// A sequence has only some of these, and so has each of them often enough to meet its rare cases.
const TROUBLE: [(Choose, usize); 16] = [
    (bind_spilling, 4),
    (|rng, node| Some(Step::ToggleWork { pod: running(rng, node)? }), 4),
    (bind_plain, 1),
    (edit_oddly, 1),
    (resize, 5),
    (delete, 2),
    (restart_container, 3),
    (use_wrong_gpu, 2),
    (go_round_guard, 4),
    (forge, 2),
    (configure, 1),
    (set_disk, 2),
    (set_health, 2),
    (|_, _| Some(Step::LoseMps), 1),
    (lose_runtime, 1),
    (restart_agent, 2),
];

pub(crate) struct Chooser {
    rng: Rng,
    kinds: Vec<Choose>,
}

impl Chooser {
    pub(crate) fn new(mut rng: Rng) -> Self {
        let kinds = ORDINARY.into_iter().chain(TROUBLE.into_iter().filter(|_| rng.bool()));
        let kinds = kinds.flat_map(|(choose, weight)| vec![choose; weight]).collect();
        Self { rng, kinds }
    }

    pub(crate) fn pod(&mut self, node: &Node) -> Option<Step> {
        if one_in(&mut self.rng, 4) { bind_spilling(&mut self.rng, node) } else { bind(&mut self.rng, node) }
    }

    pub(crate) fn any(&mut self, node: &Node) -> Option<Step> {
        let choose = *self.rng.choice(&self.kinds)?;
        choose(&mut self.rng, node)
    }
}

fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

fn pods_where(node: &Node, is_fit: impl Fn(&Pod) -> bool) -> Vec<usize> {
    (0..node.pods.len()).filter(|&index| is_fit(&node.pods[index])).collect()
}

fn running(rng: &mut Rng, node: &Node) -> Option<usize> {
    rng.choice(pods_where(node, |pod| pod.container.is_some()))
}

fn held(rng: &mut Rng, node: &Node) -> Option<usize> {
    rng.choice(pods_where(node, |pod| pod.held().is_some()))
}

fn editable(rng: &mut Rng, node: &Node) -> Option<usize> {
    rng.choice(pods_where(node, |pod| pod.is_in_api && pod.bound.is_some()))
}

fn own_gpu(rng: &mut Rng, node: &Node, pod: usize) -> usize {
    rng.choice(&node.pods[pod].gpus).copied().unwrap_or_else(|| rng.usize(..node.gpus.len()))
}

fn sized(rng: &mut Rng, mode: ComputeMode) -> Annotations {
    let request = if one_in(rng, 8) { MEMORY / 2 } else { rng.u64(2..12) * 500 };
    let limit = [request, request + 1500, MEMORY, MEMORY][rng.usize(..4)];
    let share = (!one_in(rng, 3)).then(|| Share::of(rng.u64(1..8), 10));
    let compute_limit = one_in(rng, 8).then(|| Share::of(rng.u64(7..10), 10));
    let compute_class = (mode == ComputeMode::TimeSlicing && one_in(rng, 8)).then_some(ComputeClass::Latency);
    Annotations {
        sizes: Sizes { request, limit },
        mode,
        share,
        options: Options { compute_limit, compute_class, reclaim: None },
    }
}

fn other_mode(mode: ComputeMode) -> ComputeMode {
    if mode == ComputeMode::SmSharing { ComputeMode::TimeSlicing } else { ComputeMode::SmSharing }
}

fn next_pod(node: &Node) -> Option<usize> {
    (node.pods.iter().filter(|pod| pod.is_in_api).count() < MOST_PODS).then_some(node.pods.len())
}

/// The scheduler checks room and modes against the annotations, except when it races with another change.
fn bind(rng: &mut Rng, node: &Node) -> Option<Step> {
    let first = if rng.bool() { 0 } else { rng.usize(..node.gpus.len()) };
    let gpus = match rng.u8(..12) {
        0 => vec![],
        1 | 2 => vec![first, (first + 1) % node.gpus.len()],
        _ => vec![first],
    };
    let neighbours = |gpu| {
        let on_gpu = node.pods.iter().filter(move |pod| pod.is_in_api && pod.gpus.contains(&gpu));
        on_gpu.filter_map(|pod| pod.annotations.as_ref())
    };
    let races = one_in(rng, 6);
    let any_mode = if one_in(rng, 4) { ComputeMode::SmSharing } else { ComputeMode::TimeSlicing };
    let mode = neighbours(first).next().filter(|_| !races).map_or(any_mode, |neighbour| neighbour.mode);
    let annotations = sized(rng, mode);
    let fits = |&gpu: &usize| {
        neighbours(gpu).all(|neighbour| neighbour.mode == mode)
            && neighbours(gpu).map(|neighbour| neighbour.request.0).sum::<u64>() + annotations.sizes.request
                <= MEMORY
    };
    let traits = Traits {
        priority: rng.i32(0..2),
        from_device_plugin: gpus.is_empty() && rng.bool(),
        has_gate: rng.bool(),
        has_old_guard: one_in(rng, 6),
        ..Traits::default()
    };
    let pod = next_pod(node).filter(|_| races || gpus.iter().all(fits))?;
    Some(Step::Bind { pod, gpus, annotations: Some(annotations), traits })
}

fn bind_spilling(rng: &mut Rng, node: &Node) -> Option<Step> {
    let mut step = bind(rng, node)?;
    if let Step::Bind { annotations: Some(annotations), traits, .. } = &mut step {
        annotations.options.reclaim = Some(Reclaim::Spill);
        traits.has_old_guard = false;
        traits.memory_limit = [None, Some(2000), Some(100_000), Some(100_000), Some(100_000)][rng.usize(..5)];
        traits.mover = *[Mover::Immovable, Mover::Stalls].get(rng.usize(..8)).unwrap_or(&Mover::Complies);
    }
    Some(step)
}

fn bind_plain(_: &mut Rng, node: &Node) -> Option<Step> {
    Some(Step::Bind { pod: next_pod(node)?, gpus: vec![], annotations: None, traits: Traits::default() })
}

fn resize(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pod = editable(rng, node)?;
    let bound = node.pods[pod].bound.as_ref()?;
    let mut annotations = sized(rng, bound.mode);
    annotations.options.reclaim = bound.options.reclaim;
    Some(Step::Edit { pod, annotations: Some(annotations) })
}

/// Removes the annotations, or changes their mode.
fn edit_oddly(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pod = editable(rng, node)?;
    let bound = node.pods[pod].bound.as_ref().filter(|bound| bound.options.reclaim.is_none())?;
    let mode = other_mode(bound.mode);
    Some(Step::Edit { pod, annotations: rng.bool().then(|| sized(rng, mode)) })
}

fn delete(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pod = rng.choice(pods_where(node, |pod| pod.killed_at.is_none()))?;
    Some(Step::Delete { pod, grace: rng.u64(..2500), by_force: one_in(rng, 3) })
}

fn restart_container(rng: &mut Rng, node: &Node) -> Option<Step> {
    Some(Step::RestartContainer { pod: running(rng, node)?, in_new_sandbox: rng.bool() })
}

/// Mostly takes all that the guard and the GPU allow, so that GPUs are often full.
fn allocation(rng: &mut Rng, node: &Node, pod: usize, gpu: usize) -> Step {
    let allowed = node.pods[pod].held().map_or(MEMORY, |(container, folder)| {
        folder.sizes.limit.saturating_sub(container.used(|process| process.gpu == gpu))
    });
    let total = if one_in(rng, 4) { rng.u64(100..6000) } else { allowed.min(node.free(gpu)) };
    let count = rng.usize(1..5);
    Step::Allocate { pod, gpu, amounts: vec![total / count as u64; count] }
}

fn burst(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pod = running(rng, node)?;
    let gpu = own_gpu(rng, node, pod);
    Some(allocation(rng, node, pod, gpu))
}

fn use_wrong_gpu(rng: &mut Rng, node: &Node) -> Option<Step> {
    let (pod, gpu) = (running(rng, node)?, rng.usize(..node.gpus.len()));
    Some(allocation(rng, node, pod, gpu))
}

fn claim(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pods = if rng.bool() { vec![held(rng, node)?] } else { pods_where(node, |pod| pod.held().is_some()) };
    Some(Step::ClaimRequests { pods })
}

fn exit(rng: &mut Rng, node: &Node) -> Option<Step> {
    Some(Step::ExitProcesses { pod: running(rng, node)?, count: rng.usize(1..8) })
}

fn go_round_guard(rng: &mut Rng, node: &Node) -> Option<Step> {
    let pod = rng
        .choice(pods_where(node, |pod| pod.held().is_some_and(|(_, folder)| folder.sizes.limit < MEMORY)))?;
    let (gpu, limit) = (own_gpu(rng, node, pod), node.pods[pod].held()?.1.sizes.limit);
    let amount = rng.u64(limit / 2..limit + 2000).min(node.free(gpu));
    Some(Step::GoRoundGuard { pod, gpu, amount, again_and_again: one_in(rng, 3) })
}

fn forge(rng: &mut Rng, node: &Node) -> Option<Step> {
    let bytes = if one_in(rng, 4) { u64::MAX } else { Mebibytes(rng.u64(1..MEMORY / 2)).bytes() };
    Some(Step::Forge {
        pod: held(rng, node)?,
        gpu: rng.usize(..node.gpus.len()),
        bytes,
        duration: rng.u64(..4000),
    })
}

fn configure(rng: &mut Rng, node: &Node) -> Option<Step> {
    let [watchdog, eviction, retroactive_enforcement] =
        [(); 3].map(|()| if one_in(rng, 3) { Response::Report } else { Response::Enforce });
    let compute =
        ComputeConfig { share_from_memory: rng.bool(), strict: one_in(rng, 4), guarantees: rng.bool() };
    let spill = if one_in(rng, 4) { SpillSetting::Disabled } else { SpillSetting::default() };
    let settings =
        GpuNodeSpec { watchdog, eviction, retroactive_enforcement, compute, spill, ..node.settings };
    (settings != node.settings).then_some(Step::Configure(settings))
}

fn set_disk(rng: &mut Rng, node: &Node) -> Option<Step> {
    let disk = if node.disk == Disk::Works { rng.choice([Disk::Slow, Disk::Fails])? } else { Disk::Works };
    Some(Step::SetDisk(disk))
}

/// At most one GPU has failed at a time.
fn set_health(rng: &mut Rng, node: &Node) -> Option<Step> {
    if let Some(gpu) = node.gpus.iter().position(|gpu| gpu.health != Health::Works) {
        return one_in(rng, 3).then_some(Step::SetHealth { gpu, health: Health::Works });
    }
    let health = rng.choice([Health::Errs, Health::Hangs, Health::Hangs, Health::Lost])?;
    let has_recovered = (0..node.gpus.len()).all(|gpu| node.is_readable(gpu));
    has_recovered.then(|| Step::SetHealth { gpu: rng.usize(..node.gpus.len()), health })
}

fn lose_runtime(rng: &mut Rng, node: &Node) -> Option<Step> {
    node.link.has_runtime.then(|| Step::LoseRuntime { duration: rng.u64(100..4000) })
}

fn restart_agent(rng: &mut Rng, node: &Node) -> Option<Step> {
    node.link.loaded_at?;
    let [start, api, synchronize] =
        [1500, 5000, 8000].map(|most| if one_in(rng, 3) { rng.u64(..most) } else { 0 });
    let loses_files = one_in(rng, 3);
    let without_grant_json = (0..node.pods.len()).filter(|_| loses_files && rng.bool()).collect();
    Some(Step::RestartAgent { startup: Startup { start, api, synchronize }, without_grant_json })
}
