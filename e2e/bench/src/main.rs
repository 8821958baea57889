//! `cargo xtask bench`: the benchmarks that need no GPU. Each prints what it measured beside its goal.

mod api;
mod population;
mod scale;

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use testbed::Table;

#[derive(Parser)]
struct Arguments {
    /// Run only these.
    names: Vec<Benchmark>,
    /// Measure this many nodes from inside the cluster that the caller has started.
    #[arg(long, hide = true)]
    scale_inside: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// The operator and the plugin, at 100 and 1,000 nodes.
    Scale,
}

fn main() -> anyhow::Result<()> {
    let Arguments { names, scale_inside } = Arguments::parse();
    if let Some(nodes) = scale_inside {
        return scale::measure(nodes);
    }
    let mut table = Table::default();
    for benchmark in Benchmark::value_variants().iter().filter(|one| names.is_empty() || names.contains(one))
    {
        match benchmark {
            Benchmark::Scale => scale::run(&mut table)?,
        }
    }
    println!("\n{table}");
    ensure!(table.all_passed(), "some goals were missed");
    Ok(())
}

/// In milliseconds.
fn p99(mut times: Vec<std::time::Duration>) -> f64 {
    times.sort();
    times[times.len() * 99 / 100].as_secs_f64() * 1e3
}
