//! Notebooks that take turns on a card that is too small for them, with moves that take as long as on an H200.
//!
//! A move is not one step. The guard reports it when it begins, and NVML shows it later, so the agent gives several
//! orders on readings that are half way through one.

use aliquot_crds::Mebibytes;
use aliquot_ledger::{Gpu, GpuTag, Order, ThreadReport};

use super::tests::{HOST, spilling};
use crate::{
    fixtures::{Node, fraction, id, uuid},
    prelude::*,
    *,
};

/// Sizes are in mebibytes, and times in milliseconds.
const CARD: u64 = 80 << 10;
const CONTEXT: u64 = 600;
const DATA: u64 = 16 << 10;
const BLOCK: u64 = 256;
const TICK: u64 = 25;
const OUT_PER_SECOND: u64 = 6500;
const BACK_PER_SECOND: u64 = 12_000;
/// How long a move back runs before it has taken its room on the card.
const TIME_TO_ALLOCATE: u64 = 200;
/// How long work takes to show in NVML's utilization.
const TIME_TO_SHOW: u64 = 200;

#[derive(Clone, Copy)]
enum Move {
    Out(u64),
    Allocate(u64),
    CopyBack,
}

#[derive(Default)]
struct Notebook {
    name: String,
    on_card: u64,
    reported_spilled: u64,
    /// The step that is under way, and when it ends.
    step: Option<(Move, u64)>,
    computed_at: Vec<u64>,
}

struct Card {
    node: Node,
    notebooks: Vec<Notebook>,
    now: u64,
    moved_out: u64,
}

impl Card {
    fn with_idle_notebooks(count: u64) -> Self {
        let mut card = Self { node: Node::new(), notebooks: vec![], now: 0, moved_out: 0 };
        for number in 0..count {
            let name = number.to_string();
            card.node.start(&name, &spilling(fraction(1024, 20 << 10))).unwrap();
            let on_card = CONTEXT + BLOCK;
            card.notebooks.push(Notebook {
                name,
                on_card,
                reported_spilled: DATA - BLOCK,
                ..Notebook::default()
            });
        }
        (0..20_000 / TICK).for_each(|_| card.tick(None));
        card
    }

    fn free(&self) -> u64 {
        CARD - self.notebooks.iter().map(|notebook| notebook.on_card).sum::<u64>()
    }

    fn tick(&mut self, awake: Option<usize>) {
        self.now += TICK;
        self.node.now = Time::from_millis(self.now);
        for action in self.node.state.plan(self.node.now).actions {
            match action {
                Action::ReadGpu(reading) => self.show(&reading),
                Action::ReadDriver { .. } => {
                    self.node
                        .observe(Observation::Driver(Ok(Driver { version: "580.1".into(), gpu_count: 1 })));
                }
                Action::Direct(all) => {
                    self.node.directions.extend(all.into_iter().map(|(id, own)| (id.pod, own)));
                }
                Action::Kill(kill) => panic!("{kill:?}"),
                _ => {}
            }
        }
        for index in 0..self.notebooks.len() {
            let (free, order) = (self.free(), self.node.order(&self.notebooks[index].name));
            let notebook = &mut self.notebooks[index];
            self.moved_out += notebook.follow(order, free, self.now);
            let is_paused = notebook.step.is_some() || notebook.waits_for_room(order, free);
            notebook.computed_at.extend((awake == Some(index) && !is_paused).then_some(self.now));
        }
    }

    fn show(&mut self, reading: &ReadGpu) {
        let (free, now) = (self.free(), self.now);
        let (mut processes, mut busy) = (BTreeMap::new(), BTreeMap::new());
        for (pid, Notebook { name, on_card, reported_spilled, computed_at, .. }) in (1..).zip(&self.notebooks)
        {
            let (gpu, tag, spilled) =
                (Gpu::new(0).unwrap(), GpuTag::of(uuid(0).number()), reported_spilled << 20);
            let report = ThreadReport {
                pid,
                gpu,
                tag,
                spilled,
                pinned: spilled,
                paused_for: Duration::ZERO,
                obstacle: None,
            };
            self.node.observe(Observation::Reports(id(name), vec![report]));
            self.node.observe(Observation::HostMemory(id(name), Some(HOST)));
            let process =
                GpuProcess { pid, own_pid: pid, used: Mebibytes(*on_card), kind: ProcessKind::Compute };
            processes.insert(name.clone(), vec![process]);
            let shows = |time: &u64| {
                time + TIME_TO_SHOW <= now && Some(Duration::from_millis(now - time)) <= reading.utilization
            };
            busy.extend(computed_at.iter().any(shows).then_some((pid, 100)));
        }
        let (free, used, utilization) =
            (Mebibytes(free), Mebibytes(CARD - free), reading.utilization.map(|_| busy));
        let sample = Sample { gpu: uuid(0), free, used, processes, utilization };
        self.node.observe(Observation::GpuSampled { index: 0, sample: Ok(sample), ledgers: vec![] });
    }
}

impl Notebook {
    fn waits_for_room(&self, order: Option<Order>, free: u64) -> bool {
        matches!(order, Some(Order::Grow(target)) if target >> 20 >= self.on_card + free + 1024)
    }

    /// Does what the guard would. Returns how much has just left the card.
    fn follow(&mut self, order: Option<Order>, free: u64, now: u64) -> u64 {
        match (self.step.take_if(|&mut (_, end)| now >= end).map(|(step, _)| step), order) {
            (Some(Move::Out(amount)), _) => {
                self.on_card -= amount;
                return amount;
            }
            (Some(Move::Allocate(amount)), _) if amount > free => self.reported_spilled += amount,
            (Some(Move::Allocate(amount)), _) => {
                self.on_card += amount;
                self.step = Some((Move::CopyBack, now + amount * 1000 / BACK_PER_SECOND));
            }
            (None, Some(Order::Shrink(target))) if self.step.is_none() => {
                let amount = self.on_card.saturating_sub(target >> 20).next_multiple_of(BLOCK);
                self.reported_spilled += amount;
                self.step = (amount > 0).then_some((Move::Out(amount), now + amount * 1000 / OUT_PER_SECOND));
            }
            (None, Some(Order::Grow(target))) if self.step.is_none() => {
                let most = (target >> 20).saturating_sub(self.on_card).min(self.reported_spilled);
                let amount = most.min(free.saturating_sub(32)) / BLOCK * BLOCK;
                self.reported_spilled -= amount;
                self.step = (amount > 0).then_some((Move::Allocate(amount), now + TIME_TO_ALLOCATE));
            }
            _ => {}
        }
        0
    }
}

#[test]
fn a_notebook_that_wakes_gets_its_memory_back_in_time_and_no_more_leaves_than_it_needs() {
    let mut card = Card::with_idle_notebooks(8);
    let mut longest = 0;
    for awake in (0..8).chain(0..8) {
        let (woke_at, needed) = (card.now, card.notebooks[awake].reported_spilled);
        let mut whole_after = None;
        card.moved_out = 0;
        while card.now < woke_at + 7100 {
            card.tick(Some(awake));
            let Notebook { on_card, step, .. } = card.notebooks[awake];
            whole_after =
                whole_after.or((on_card == CONTEXT + DATA && step.is_none()).then_some(card.now - woke_at));
        }
        assert!(whole_after.is_some_and(|time| time <= 6000), "notebook {awake}: {whole_after:?}");
        assert!(
            card.moved_out <= needed + BLOCK,
            "{} left for the {needed} of notebook {awake}",
            card.moved_out
        );
        longest = longest.max(needed);
    }
    assert!(longest >= DATA - BLOCK, "no notebook had spilled all of its burst");
}
