//! `cargo xtask`: the project's commands.

mod checks;
mod demo;
mod generate;
mod hardware;
mod kit;
mod manual;
#[cfg(test)]
mod module_cycles;

use std::{
    ffi::OsString,
    path::PathBuf,
    process::{Command, ExitCode},
    time::Duration,
};

use anyhow::Context;
use clap::{Parser, Subcommand};
use testbed::{Assets, Cluster, Gpus, Plan, Run, Scheduler, Table, Variant, host, workspace};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show two pods sharing a GPU, on a cluster that lasts for the demonstration.
    Demo {
        #[command(flatten)]
        choice: SchedulerChoice,
    },
    /// Run the formatter, the linters, the unit tests and the cluster tests.
    Test {
        /// Run only the cluster tests whose names contain one of these.
        filters: Vec<String>,
    },
    /// Run the benchmarks that need no GPU.
    Bench {
        /// Run only these.
        names: Vec<String>,
    },
    /// Inflict random faults on a busy cluster, and check every promise throughout.
    Chaos {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 50)]
        faults: usize,
        /// Break enforcement on purpose, to see the judge catch it.
        #[arg(long)]
        sabotage: bool,
        #[command(flatten)]
        choice: SchedulerChoice,
    },
    /// A cluster with the chart installed, to try things on.
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Write the image, the chart, the plugin, a bill of materials and their checksums to target/dist.
    Package,
    /// Build only the image, into target/dist.
    Image,
    /// Write the CRDs into the chart and the manual, and the chart into deploy/manifests.
    Crds,
    /// Pack the hardware checks for a GPU machine with no network and no cargo, into target/gpu-kit.
    GpuKit,
    /// Run the hardware checks from an unpacked GPU kit.
    #[command(hide = true)]
    GpuCheck { kit: PathBuf, names: Vec<String> },
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start it, with two simulated GPUs on each node.
    Up {
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=8))]
        nodes: u32,
        /// The branch of the simulated driver, such as 535, 550 or 615. Before 555 it cannot do sm-sharing, and
        /// from 615 on it has cgroup memory limits.
        #[arg(long, default_value_t = 580)]
        driver: u32,
        /// The OCI runtime beneath containerd.
        #[arg(long, default_value = "runc", value_parser = ["runc", "crun"])]
        runtime: String,
        #[command(flatten)]
        choice: SchedulerChoice,
    },
    /// Run a command with kubectl and helm pointing at it.
    Exec {
        /// Run the command on this node, as root.
        #[arg(long, value_name = "NUMBER")]
        node: Option<u32>,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Stop it.
    Down,
}

#[derive(clap::Args)]
struct SchedulerChoice {
    /// kai for the stand-in for KAI Scheduler, or kube for the real kube-scheduler with DRA.
    #[arg(long, default_value = "kai")]
    scheduler: Scheduler,
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> anyhow::Result<ExitCode> {
    match task {
        Task::Demo { choice } => demo::run(choice.scheduler)?,
        Task::Test { filters } => checks::run(&filters)?,
        Task::Bench { names } => {
            build()?;
            Command::new(workspace().join("target/release/bench")).args(names).run()?;
        }
        Task::Chaos { seed, faults, sabotage, choice } => {
            let (cluster, mut table) = (
                start_bare(build()?, &chaos::plan(&format!("chaos-{seed}"), choice.scheduler))?,
                Table::default(),
            );
            chaos::prepare(&cluster)?;
            if sabotage {
                chaos::sabotage(&cluster)?;
            }
            chaos::run(
                &cluster,
                &chaos::Options { seed, faults, watchdog_delay: Duration::from_secs(3) },
                &mut table,
            )?;
            table.conclude()?;
        }
        Task::Cluster(task) => return cluster(task),
        Task::Package => {
            let folder = workspace().join("target/dist");
            Assets::in_workspace().build(false)?.package(&folder)?;
            println!("The package is in {}", folder.display());
        }
        Task::Image => {
            let archive = workspace().join("target/dist/aliquot-image.tar");
            testbed::build_product(&archive)?;
            println!("Wrote {} to {}", aliquot_image::NAME, archive.display());
        }
        Task::Crds => generate::write()?,
        Task::GpuKit => kit::pack()?,
        Task::GpuCheck { kit, names } => hardware::run(&Assets::at(kit), &names)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn cluster(task: ClusterTask) -> anyhow::Result<ExitCode> {
    let plan = Plan::named("dev");
    let running = Cluster::find(Assets::in_workspace(), &plan.folder);
    match task {
        ClusterTask::Up { nodes, driver, runtime, choice: SchedulerChoice { scheduler } } => {
            anyhow::ensure!(
                running.is_none(),
                "the cluster is already up; run `cargo xtask cluster down` first"
            );
            let variant = (runtime == "crun").then_some(Variant::Crun);
            start(
                build()?,
                &Plan { nodes, gpus: Gpus::Simulated { branch: driver }, variant, scheduler, ..plan },
            )?
            .keep()?;
            println!("The cluster is Ready. Try: cargo xtask cluster exec -- kubectl get gpunodes");
        }
        ClusterTask::Exec { node, command } => {
            let cluster = running.context("no cluster is up; run `cargo xtask cluster up` first")?;
            let mut entered = match node {
                Some(node) => cluster.node_command(node, &command[0]),
                None => cluster.command_in(&std::env::current_dir()?, &command[0]),
            };
            let code = entered.args(&command[1..]).status()?.code();
            return Ok(code
                .and_then(|code| u8::try_from(code).ok())
                .map_or(ExitCode::FAILURE, ExitCode::from));
        }
        ClusterTask::Down => running.map_or(Ok(()), |cluster| cluster.stop())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Checks the machine first, so that nobody waits for a build that could not be used.
fn build() -> anyhow::Result<Assets> {
    host::check()?;
    Assets::in_workspace().build(false)
}

/// Starts a cluster and installs the chart.
fn start(assets: Assets, plan: &Plan) -> anyhow::Result<Cluster> {
    let cluster = start_bare(assets, plan)?;
    eprintln!("Installing the chart");
    cluster.install(&[]).map(|()| cluster)
}

fn start_bare(assets: Assets, plan: &Plan) -> anyhow::Result<Cluster> {
    // The cluster would end with this process anyway. This way it is gone before the prompt comes back.
    let (found_with, folder) = (assets.clone(), plan.folder.clone());
    let handled = ctrlc::set_handler(move || {
        _ = Cluster::find(found_with.clone(), &folder).map(|cluster| cluster.stop());
        std::process::exit(130);
    });
    // A command's second cluster is in the same folder as its first, so the first handler serves it too.
    if !matches!(handled, Err(ctrlc::Error::MultipleHandlers)) {
        handled?;
    }
    eprintln!("Starting a cluster with {}", plan.gpus.description());
    Cluster::start(assets, plan)
}
