//! What the guard and compute shares cost: the same short runs without and with them, taking turns on one core.

use std::slice::Chunks;

use anyhow::{Context, ensure};
use testbed::{Estimate, Pod, Session, Table, figure};

use super::{Rig, guarantees};

/// A process's memory layout alone shifts its timings by a few percent, so each measurement is of a new pair of
/// processes. A virtual machine's speed drifts by more than that within a second, so the two take many short turns.
const DRIVER_PAIRS: usize = 135;
const THREAD_PAIRS: usize = 45;
const DRIVER_TURNS: usize = 21;
const DECODE_BATCHES: usize = 5;
const DECODE_PAIRS_IN_A_BATCH: usize = 21;
const DECODE_TURNS: usize = 41;
const SHARE_PROCESSES: usize = 21;
const SHARE_TURNS: usize = 40;

/// The answers of the plain pod and of the guarded one.
type Turn = [String; 2];

#[derive(Clone, Copy)]
enum Goal {
    Percent(f64),
    Microseconds(f64),
}

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let pods = [rig.python_pod("plain").start()?, rig.python_pod("guarded").limit("32Gi").start()?];
    let starts = time_driver(table, &pods, [0, 1], DRIVER_PAIRS, 3.0)?;
    compare(table, starts.chunks(1), "start", "CUDA start", Goal::Percent(3.0))?;
    compare(
        table,
        starts.chunks(1),
        "spawn",
        "start of a program that uses no GPU",
        Goal::Microseconds(300.0),
    )?;

    let mut turns = vec![];
    for _ in 0..DECODE_BATCHES {
        // PyTorch is slow to start, so a batch starts at once, and none of it is timed until all of it is ready.
        let pairs = (0..DECODE_PAIRS_IN_A_BATCH).map(|_| Pair::start(&pods, "time_decode.py"));
        let pairs = pairs.collect::<anyhow::Result<Vec<_>>>()?.into_iter().map(|pair| pair.checked([0, 1]));
        for pair in &mut pairs.collect::<anyhow::Result<Vec<_>>>()? {
            turns.extend(pair.take_turns("", DECODE_TURNS)?);
        }
    }
    compare(table, turns.chunks(DECODE_TURNS), "token", "one token of a decode loop", Goal::Percent(1.0))
}

/// Both sides have the guard. The second also has its thread, may spill, and is in the latency class.
pub(super) fn of_the_thread(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let without = rig.python_pod("without").limit("16Gi").start()?;
    guarantees::switch(rig, true)?;
    let with =
        rig.python_pod("with").request("8Gi").limit("16Gi").spilling("16Gi").in_latency_class().start()?;
    let pods = [without, with];
    time_driver(table, &pods, [1, 1], THREAD_PAIRS, 5.0)?;
    guarantees::switch(rig, false)
}

/// One process can do without its share for a moment, so here each process is both sides.
pub(super) fn of_shares(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    for mode in ["time-slicing", "sm-sharing"] {
        let pod = rig.python_pod("timed").limit("4Gi").mode(mode).share("25%").start()?;
        let mut turns: Vec<Turn> = vec![];
        for _ in 0..SHARE_PROCESSES {
            let mut session = pod.session(&format!("python3 /checks/time_share.py {mode}"))?;
            session.answer()?;
            for _ in 0..SHARE_TURNS {
                let answer = session.ask("")?;
                let (without, with) = answer.split_once('|').context("the answer has one side")?;
                turns.push([without.into(), with.into()]);
            }
        }
        for name in ["kernel", "graph"] {
            let what = format!("{mode}: {name} launch");
            compare(table, turns.chunks(SHARE_TURNS), name, &what, Goal::Percent(1.0))?;
        }
    }
    Ok(())
}

/// Compares launches and allocations, and returns the start of each pair of processes. `malloc_goal` is in percent.
fn time_driver(
    table: &mut Table,
    pods: &[Pod<'_>; 2],
    guarded: [u8; 2],
    pairs: usize,
    malloc_goal: f64,
) -> anyhow::Result<Vec<Turn>> {
    let mut pair = Pair::start(pods, "time_driver.py")?.checked(guarded)?;
    let (mut starts, mut turns) = (vec![], vec![]);
    for _ in 0..pairs {
        starts.extend(pair.take_turns("start", 1)?);
        turns.extend(pair.take_turns("", DRIVER_TURNS)?);
    }
    for (name, what, most) in [
        ("kernel", "kernel launch", 1.0),
        ("graph", "graph launch", 1.0),
        ("malloc", "16 MiB malloc and free", malloc_goal),
    ] {
        compare(table, turns.chunks(DRIVER_TURNS), name, what, Goal::Percent(most))?;
    }
    Ok(starts)
}

/// The same script in two pods.
struct Pair([Session; 2]);

impl Pair {
    fn start([first, second]: &[Pod<'_>; 2], script: &str) -> anyhow::Result<Self> {
        let command = format!("python3 /checks/{script}");
        Ok(Self([first.session(&command)?, second.session(&command)?]))
    }

    /// Waits until both are ready, and checks which of them has the guard.
    fn checked(mut self, guarded: [u8; 2]) -> anyhow::Result<Self> {
        for (session, is_guarded) in self.0.iter_mut().zip(guarded) {
            ensure!(
                session.answer()? == format!("guarded={is_guarded}"),
                "a pod is not the one that it should be"
            );
        }
        Ok(self)
    }

    /// The side that goes first in a turn is drawn by lot.
    fn take_turns(&mut self, line: &str, count: usize) -> anyhow::Result<Vec<Turn>> {
        let turn = |_| {
            let (mut both, first) = (Turn::default(), usize::from(fastrand::bool()));
            for side in [first, 1 - first] {
                both[side] = self.0[side].ask(line)?;
            }
            Ok(both)
        };
        (0..count).map(turn).collect()
    }
}

/// Each group of turns gives one measurement, which is its median.
fn compare(
    table: &mut Table,
    groups: Chunks<'_, Turn>,
    name: &str,
    what: &str,
    goal: Goal,
) -> anyhow::Result<()> {
    let (most, unit, extra): (_, _, fn([f64; 2]) -> f64) = match goal {
        Goal::Percent(most) => (most, "%", |[plain, guarded]| (guarded / plain - 1.0) * 100.0),
        Goal::Microseconds(most) => (most, "µs", |[plain, guarded]| guarded - plain),
    };
    let (mut bases, mut extras) = (vec![], vec![]);
    for group in groups {
        let times = group.iter().map(|[plain, guarded]| Ok([figure(plain, name)?, figure(guarded, name)?]));
        let times = times.collect::<anyhow::Result<Vec<[f64; 2]>>>()?;
        bases.extend(times.iter().map(|both| both[0]));
        extras.push(Estimate::of(times.into_iter().map(extra))?.median);
    }
    let (count, base, extra) = (extras.len(), Estimate::of(bases)?.median, Estimate::of(extras)?);
    table.row(
        format_args!("{what}, {base:.2} µs without, {count} measurements: the difference in {unit}"),
        extra,
        format_args!("at most {most}"),
        extra.median <= most,
    );
    Ok(())
}
