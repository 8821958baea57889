//! What the guard and compute shares cost: the same short runs without and with them, taking turns on one core.

use std::slice::Chunks;

use anyhow::{Context, ensure};
use testbed::{Estimate, Session, Table, figure};

use super::{Rig, guarantees};

/// A process's memory layout alone shifts its timings by a few percent, so each turn of the driver's measures is a
/// new process. PyTorch starts too slowly for that, so each of its processes has several turns, which count as one
/// measurement.
const DRIVER_TURNS: usize = 56;
const DECODE_PAIRS: usize = 21;
const DECODE_TURNS: usize = 9;
const THREAD_TURNS: usize = 21;
const SHARE_TURNS: usize = 200;

/// The answers of the plain pod and of the guarded one.
type Turn = [String; 2];

#[derive(Clone, Copy)]
enum Goal {
    Percent(f64),
    Microseconds(f64),
}

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let pods = [rig.python_pod("plain").start()?, rig.python_pod("guarded").limit("32Gi").start()?];
    let start = |script: &str, pairs| {
        let command = format!("python3 /checks/{script}");
        (0..pairs)
            .map(|_| Ok([pods[0].session(&command)?, pods[1].session(&command)?]))
            .collect::<anyhow::Result<Vec<_>>>()
    };

    let turns = take_turns(start("time_driver.py", 1)?, [0, 1], DRIVER_TURNS)?;
    for (name, what, goal) in [
        ("kernel", "kernel launch", Goal::Percent(1.0)),
        ("graph", "graph launch", Goal::Percent(1.0)),
        ("malloc", "16 MiB malloc and free", Goal::Percent(3.0)),
        ("start", "CUDA start", Goal::Percent(3.0)),
        ("spawn", "start of a program that uses no GPU", Goal::Microseconds(300.0)),
    ] {
        compare(table, turns.chunks(1), name, what, goal)?;
    }
    let turns = take_turns(start("time_decode.py", DECODE_PAIRS)?, [0, 1], DECODE_TURNS)?;
    compare(table, turns.chunks(DECODE_TURNS), "token", "one token of a decode loop", Goal::Percent(1.0))
}

/// Both sides have the guard. The second also has its thread, may spill, and is in the latency class.
pub(super) fn of_the_thread(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let without = rig.python_pod("without").limit("16Gi").start()?;
    guarantees::switch(rig, true)?;
    let with =
        rig.python_pod("with").request("8Gi").limit("16Gi").spilling("16Gi").in_latency_class().start()?;
    let command = "python3 /checks/time_driver.py";
    let turns = take_turns(vec![[without.session(command)?, with.session(command)?]], [1, 1], THREAD_TURNS)?;
    for (name, what, most) in [
        ("kernel", "kernel launch", 1.0),
        ("graph", "graph launch", 1.0),
        ("malloc", "16 MiB malloc and free", 5.0),
    ] {
        compare(table, turns.chunks(1), name, what, Goal::Percent(most))?;
    }
    guarantees::switch(rig, false)
}

/// One process can do without its share for a moment, so here both sides have the same memory layout.
pub(super) fn of_shares(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    for mode in ["time-slicing", "sm-sharing"] {
        let pod = rig.python_pod("timed").limit("4Gi").mode(mode).share("25%").start()?;
        let mut session = pod.session(&format!("python3 /checks/time_share.py {mode}"))?;
        session.answer()?;
        let turn = |_| {
            let answer = session.ask("")?;
            Ok(<[&str; 2]>::from(answer.split_once('|').context("the answer has one side")?).map(Into::into))
        };
        let turns = (0..SHARE_TURNS).map(turn).collect::<anyhow::Result<Vec<Turn>>>()?;
        for name in ["kernel", "graph"] {
            compare(table, turns.chunks(1), name, &format!("{mode}: {name} launch"), Goal::Percent(1.0))?;
        }
    }
    Ok(())
}

/// Returns all turns of the first pair, then those of the second, and so on. The side that goes first is drawn by lot.
fn take_turns(mut pairs: Vec<[Session; 2]>, guarded: [u8; 2], turns: usize) -> anyhow::Result<Vec<Turn>> {
    for (session, is_guarded) in pairs.iter_mut().flat_map(|pair| pair.iter_mut().zip(guarded)) {
        ensure!(
            session.answer()? == format!("guarded={is_guarded}"),
            "a pod is not the one that it should be"
        );
    }
    let (mut answers, mut random) = (vec![], fastrand::Rng::with_seed(1));
    for pair in &mut pairs {
        for _ in 0..turns {
            let (mut both, first) = (Turn::default(), usize::from(random.bool()));
            for side in [first, 1 - first] {
                both[side] = pair[side].ask("")?;
            }
            answers.push(both);
        }
    }
    Ok(answers)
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
