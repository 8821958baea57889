//! One sequence: a node starts, takes random steps, and is then left alone until it is quiet.

use aliquot_crds::{
    GpuUuid,
    gpu_node::{GpuNodeSpec, Response},
};
use aliquot_model::{MpsStatus, NodeRecord};
use fastrand::Rng;

use crate::{
    agent::{Agent, Startup},
    judge,
    node::{Disk, Gpu, Health, Kind, Link, Node, Snapshot, TICK},
    outcome::{Detail, Invariant, Outcome, Situation},
    steps::{self, Chooser, Step},
};

const STEPS: usize = 40;
const QUIET_FOR: u64 = 2500;
const TIME_TO_SETTLE: u64 = 25_000;

struct Sequence {
    node: Node,
    agent: Agent,
}

pub(crate) fn run(seed: u64, detail: Detail) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let mut chooser = Chooser::new(rng.fork());
    let mut node = new_node(rng.fork(), detail);
    let mut sequence = Sequence { agent: Agent::start(&mut node, Startup::default()), node };
    sequence.wait(1000);
    for _ in 0..4 {
        sequence.take(chooser.pod(&sequence.node));
    }
    for _ in 0..STEPS {
        let pause = match rng.u8(..20) {
            0..8 => rng.u64(..150),
            8..19 => rng.u64(..1000),
            _ => rng.u64(..5000),
        };
        sequence.wait(pause);
        sequence.take(chooser.any(&sequence.node));
    }
    // Few sequences are long enough by themselves for a GPU to count as hung.
    if sequence.node.gpus.iter().any(|gpu| gpu.health == Health::Hangs) && rng.u8(..4) == 0 {
        sequence.wait(Health::Hangs.time_to_notice());
    }
    sequence.settle();
    sequence.node.outcome
}

fn new_node(mut rng: Rng, detail: Detail) -> Node {
    let gpu = |number| Gpu {
        uuid: GpuUuid::from_number(number),
        number,
        health: Health::Works,
        health_shows_at: 0,
        last_sampled: Snapshot::default(),
    };
    Node {
        now: 0,
        outcome: Outcome::new(detail),
        driver_version: if rng.u8(..4) == 0 { "615.1" } else { "580.1" },
        gpus: (1..=rng.u128(2..=3)).map(gpu).collect(),
        pods: vec![],
        settings: GpuNodeSpec::default(),
        mps: MpsStatus::default(),
        disk: Disk::Works,
        record: NodeRecord::default(),
        last_pid: 100,
        slowness: [0, 50, 200][rng.usize(..3)],
        pending: vec![],
        link: Link::default(),
        rng,
    }
}

impl Sequence {
    fn take(&mut self, step: Option<Step>) {
        let Some(step) = step.filter(|_| self.node.outcome.violation.is_none()) else { return };
        self.node.outcome.note(Detail::Steps, self.node.now, format_args!("{step:?}"));
        steps::apply(step, &mut self.node, &mut self.agent);
        judge::requests::follow(&mut self.node);
    }

    fn wait(&mut self, duration: u64) {
        let end = self.node.now + duration;
        while self.node.now < end && self.node.outcome.violation.is_none() {
            self.tick();
        }
    }

    fn tick(&mut self) {
        let Self { node, agent } = self;
        node.now = (node.now / TICK + 1) * TICK;
        judge::limits::check(node);
        node.free_ended_processes();
        node.supervise_mps();
        node.move_memory();
        judge::spills::follow(node);
        for ended in node.retry_allocations() {
            judge::requests::check_end(node, &ended);
        }
        node.misbehave();
        for index in 0..node.pods.len() {
            if let Some(new) = node.sync_pod(index) {
                agent.admit(node, &new);
            }
        }
        agent.run(node);

        judge::requests::follow(node);
        judge::grants::check_files(node);
        if let Some(report) = &agent.report {
            judge::status::check_gpus(node, report);
        }
        let is_unenforced = node.containers().any(|(_, container)| container.kind == Kind::Unenforced);
        let only_reports =
            node.link.settings.is_some_and(|told| told.retroactive_enforcement == Response::Report);
        node.outcome
            .reach(Situation::UnenforcedInReportMode, is_unenforced && only_reports && node.link.has_runtime);
    }

    fn settle(&mut self) {
        self.take(Some(Step::SetDisk(Disk::Works)));
        let failed = self.node.gpus.iter().position(|gpu| gpu.health != Health::Works);
        self.take(failed.map(|gpu| Step::SetHealth { gpu, health: Health::Works }));
        let start = self.node.now;
        while self.node.outcome.violation.is_none() {
            self.wait(500);
            let Self { node, agent } = self;
            let is_quiet = node.now >= agent.acted_at.max(start) + QUIET_FOR;
            let unfinished = judge::convergence::unfinished(node, agent.report.as_ref());
            if is_quiet && unfinished.is_none() {
                return;
            }
            if node.now > start + TIME_TO_SETTLE {
                let what = format_args!("the agent still acted at {} ms", agent.acted_at);
                node.outcome.require(is_quiet, Invariant::PlanGoesQuiet, what);
                node.outcome.require(
                    unfinished.is_none(),
                    Invariant::NodeConverges,
                    format_args!("{unfinished:?}"),
                );
            }
        }
    }
}
