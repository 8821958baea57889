//! What the guard and compute shares cost: the same short runs without and with them, taking turns on one core.

use anyhow::{Context, ensure};
use testbed::{Session, Table, figure};

use super::Rig;

/// A process's memory layout alone shifts its timings by a few percent, so each turn of the driver's measures is a
/// new process. PyTorch starts too slowly for that, so its turns go round several.
const DRIVER_TURNS: usize = 56;
const DECODE_PAIRS: usize = 8;
const DECODE_TURNS: usize = 16;
const SHARE_TURNS: usize = 200;

/// The answers of the plain pod and of the guarded one.
type Turn = [String; 2];

#[derive(Clone, Copy)]
enum Goal {
    Percent(f64),
    Microseconds(f64),
}

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let pods = [rig.python_pod("plain").start()?, rig.python_pod("guarded").limit("16Gi").start()?];
    let start = |script: &str, pairs| {
        let command = format!("python3 /checks/{script}");
        (0..pairs)
            .map(|_| Ok([pods[0].session(&command)?, pods[1].session(&command)?]))
            .collect::<anyhow::Result<Vec<_>>>()
    };

    let turns = take_turns(start("time_driver.py", 1)?, DRIVER_TURNS)?;
    for (name, what, goal) in [
        ("kernel", "kernel launch", Goal::Percent(1.0)),
        ("graph", "graph launch", Goal::Percent(1.0)),
        ("malloc", "16 MiB malloc and free", Goal::Percent(3.0)),
        ("start", "CUDA start", Goal::Percent(3.0)),
        ("spawn", "start of a program that uses no GPU", Goal::Microseconds(300.0)),
    ] {
        compare(table, &turns, name, what, goal)?;
    }
    let turns = take_turns(start("time_decode.py", DECODE_PAIRS)?, DECODE_TURNS)?;
    compare(table, &turns, "token", "one token of a decode loop", Goal::Percent(1.0))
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
            compare(table, &turns, name, &format!("{mode}: {name} launch"), Goal::Percent(1.0))?;
        }
    }
    Ok(())
}

fn take_turns(mut pairs: Vec<[Session; 2]>, turns: usize) -> anyhow::Result<Vec<Turn>> {
    for (is_guarded, session) in pairs.iter_mut().flat_map(|pair| pair.iter_mut().enumerate()) {
        ensure!(
            session.answer()? == format!("guarded={is_guarded}"),
            "a pod is not the one that it should be"
        );
    }
    let mut answers = vec![];
    for turn in 0..turns {
        for pair in &mut pairs {
            let mut both = Turn::default();
            for side in [turn % 2, 1 - turn % 2] {
                both[side] = pair[side].ask("")?;
            }
            answers.push(both);
        }
    }
    Ok(answers)
}

fn compare(table: &mut Table, turns: &[Turn], name: &str, what: &str, goal: Goal) -> anyhow::Result<()> {
    let times =
        turns.iter().map(|[plain, guarded]| Ok((figure::<f64>(plain, name)?, figure::<f64>(guarded, name)?)));
    let times = times.collect::<anyhow::Result<Vec<_>>>()?;
    let extra = |&(plain, guarded): &(f64, f64)| match goal {
        Goal::Percent(_) => (guarded / plain - 1.0) * 100.0,
        Goal::Microseconds(_) => guarded - plain,
    };
    let (most, unit) = match goal {
        Goal::Percent(most) => (most, "%"),
        Goal::Microseconds(most) => (most, " µs"),
    };
    let ([_, base, _], [low, median, high]) =
        (quartiles(times.iter().map(|both| both.0)), quartiles(times.iter().map(extra)));
    table.row(
        format_args!("{what}, {base:.2} µs without, {} turns", times.len()),
        format_args!("{median:+.2}{unit} (quartiles {low:+.2}, {high:+.2})"),
        format_args!("at most {most}{unit}"),
        median <= most,
    );
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
