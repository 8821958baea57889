//! `cargo xtask bench`: the benchmarks that need no GPU. Each prints what it measured beside its goal.

mod agent;
mod api;
mod burst;
mod history;
mod population;
mod relay;
mod scale;
mod start;
mod tenants;
mod watchdog;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use testbed::Table;

#[derive(Parser)]
struct Arguments {
    /// Run only these.
    names: Vec<Benchmark>,
    /// Measure this many nodes from inside the cluster that the caller has started.
    #[arg(long, hide = true)]
    scale_inside: Option<usize>,
    /// Relay and time NRI, on a node.
    #[arg(long, hide = true)]
    relay: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// The start of a fractional pod against that of a plain one.
    Start,
    /// The agent with 250 pods, over 2,000 container lifetimes.
    Agent,
    /// The watchdog's delay on a calm node, and while another GPU hangs and five evictions run.
    Watchdog,
    /// The operator and the plugin, at 100 and 1,000 nodes.
    Scale,
    /// `usage` and `advise` over a month of 1,000 workloads.
    History,
    /// Under the stock scheduler: a fractional pod's start against that of a pod with a whole-GPU claim.
    DraStart,
    /// Under the stock scheduler: 300 pods at once on 8 GPUs.
    DraBurst,
    /// Under the stock scheduler: the operator at 1,000 nodes.
    DraScale,
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> anyhow::Result<()> {
    let Arguments { names, scale_inside, relay } = Arguments::parse();
    if relay {
        return relay::run();
    }
    if let Some(nodes) = scale_inside {
        return scale::measure(nodes);
    }
    let mut table = Table::default();
    for benchmark in Benchmark::value_variants().iter().filter(|one| names.is_empty() || names.contains(one))
    {
        match benchmark {
            Benchmark::Start => start::run(&mut table)?,
            Benchmark::Agent => agent::run(&mut table)?,
            Benchmark::Watchdog => watchdog::run(&mut table)?,
            Benchmark::Scale => scale::run(&mut table)?,
            Benchmark::History => history::run(&mut table)?,
            Benchmark::DraStart => start::run_under_dra(&mut table)?,
            Benchmark::DraBurst => burst::run(&mut table)?,
            Benchmark::DraScale => scale::run_under_dra(&mut table)?,
        }
    }
    table.conclude()
}

/// The given percentile of `times`, in milliseconds.
fn quantile(mut times: Vec<std::time::Duration>, percent: usize) -> f64 {
    times.sort();
    times[(times.len() * percent).div_ceil(100).max(1) - 1].as_secs_f64() * 1e3
}
