//! What the guard costs: the same short runs in a fractional pod and a plain one, taking turns on one core.

use testbed::Session;

use super::{Rig, table::Table};

/// A process's memory layout alone shifts its timings by about 1%, so several pairs take part.
const PAIRS: usize = 8;

enum Goal {
    Percent(f64),
    Microseconds(f64),
}

/// The name in e2e/gpu/overhead.py, what it times, the turns for each pair, and the most that the guard may add.
const MEASURES: [(&str, &str, usize, Goal); 6] = [
    ("kernel", "kernel launch", 16, Goal::Percent(1.0)),
    ("graph", "graph launch", 16, Goal::Percent(1.0)),
    ("decode", "one token of a decode loop", 16, Goal::Percent(1.0)),
    ("malloc", "16 MiB malloc and free", 16, Goal::Percent(3.0)),
    ("start", "CUDA start", 4, Goal::Percent(3.0)),
    ("spawn", "start of a program that uses no GPU", 4, Goal::Microseconds(300.0)),
];

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let (plain, guarded) =
        (rig.python_pod("plain").start()?, rig.python_pod("guarded").limit("16Gi").start()?);
    let start = |_| {
        Ok([plain.session("python3 /checks/overhead.py")?, guarded.session("python3 /checks/overhead.py")?])
    };
    let mut pairs: Vec<[Session; 2]> = (0..PAIRS).map(start).collect::<anyhow::Result<_>>()?;
    for (is_guarded, session) in pairs.iter_mut().flat_map(|pair| pair.iter_mut().enumerate()) {
        anyhow::ensure!(
            session.answer()? == format!("guarded={is_guarded}"),
            "a pod is not the one that it should be"
        );
    }

    for (name, what, turns, goal) in MEASURES {
        let mut times = vec![];
        for turn in 0..turns {
            for pair in &mut pairs {
                let mut both = [0.0; 2];
                for side in [turn % 2, 1 - turn % 2] {
                    both[side] = pair[side].ask(name)?.parse()?;
                }
                times.push(both);
            }
        }
        let (extra, unit, most): (fn(&[f64; 2]) -> f64, _, _) = match goal {
            Goal::Percent(most) => (|[plain, guarded]| (guarded / plain - 1.0) * 100.0, "%", most),
            Goal::Microseconds(most) => (|[plain, guarded]| guarded - plain, " µs", most),
        };
        let ([_, base, _], [low, median, high]) =
            (quartiles(times.iter().map(|both| both[0])), quartiles(times.iter().map(extra)));
        table.row(
            format_args!("{what}, {base:.2} µs unguarded, {} turns", times.len()),
            format_args!("{median:+.2}{unit} (quartiles {low:+.2}, {high:+.2})"),
            format_args!("at most {most}{unit}"),
            median <= most,
        );
    }
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
