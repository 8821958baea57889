//! The agent: an NRI plugin that answers from memory, and the tasks that keep that memory true and act on it.

mod adjustment;
mod audit;
mod compute;
mod driver_limits;
mod events;
mod eviction;
mod grant;
mod hook_install;
mod metrics;
mod node;
mod notices;
mod nvml;
mod patrol;
mod plugin;
mod pods;
mod proof;
mod resize;
mod sanctions;
mod status;
mod store;
mod under_mps;
mod usage;
mod watchdog;

use std::{path::PathBuf, sync::Arc};

use aliquot_crds::annotations::DEFAULT_PREFIX;
use anyhow::Context;
use axum::{Json, routing::get};
use tokio::signal::unix::{SignalKind, signal};

use self::{
    events::Events,
    node::{Node, Shared},
    nvml::NvmlThread,
    store::Store,
    usage::Meter,
};
use crate::{backoff::Backoff, http, mps};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// This node's name in the cluster.
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Where grants are kept. The path must be the same on the node.
    #[arg(long)]
    state_folder: PathBuf,
    /// Where MPS keeps its sockets. The path must be the same on the node.
    #[arg(long)]
    mps_folder: mps::Folder,
    /// Where the node's /sys/fs/cgroup is mounted.
    #[arg(long, default_value = "/sys/fs/cgroup")]
    cgroup_folder: PathBuf,
    /// The guard library to give to containers. The partition library is beside it.
    #[arg(long, default_value = "/usr/lib/aliquot/libaliquot_guard.so")]
    guard: PathBuf,
    /// The container runtime's NRI socket.
    #[arg(long, default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
    /// What precedes the container's name in an annotation key.
    #[arg(long, default_value = DEFAULT_PREFIX)]
    annotation_prefix: String,
    /// Start containers whose annotations are invalid.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    fail_open: bool,
    /// Give containers their GPUs as CDI devices, for a GPU Operator that has no runtime class.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    cdi_devices: bool,
    /// The port that answers /readyz, /healthz and /usage.
    #[arg(long, default_value_t = 8093)]
    readiness_port: u16,
    #[command(flatten)]
    metrics: metrics::Options,
    #[command(flatten)]
    backoff: Backoff,
}

/// What each task is given.
struct Agent {
    options: Options,
    node: Shared,
    nvml: NvmlThread,
    meter: Meter,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("cannot find the Kubernetes API server")?;
    let (events, outbox) = Events::new(&options.node_name);
    let node = Shared::new(Node::load(Store::open(&options.state_folder, &options.guard)?, events)?);
    let agent = Arc::new(Agent { options, node, nvml: NvmlThread::start()?, meter: Meter::default() });

    let probed = agent.clone();
    let check = move || {
        let verdict = probed.node.lock().readiness();
        if verdict.reason.is_good() { Ok(()) } else { Err(verdict.message) }
    };
    let asked = agent.clone();
    let usage = async move || Json(asked.meter.read(&asked).await);
    let routes = http::probes(check).route(aliquot_crds::usage::PATH, get(usage));
    let address = format!(":{}", agent.options.readiness_port);
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = plugin::run(&agent) => result,
        result = driver_limits::answer_hooks(&agent) => result,
        result = pods::run(&agent, client.clone()) => result,
        result = status::run(&agent, client.clone()) => result,
        result = events::send(outbox, client) => result,
        result = http::serve(&address, routes) => result,
        never = metrics::serve(agent.clone()) => match never {},
        never = nvml::keep_inventory(&agent) => match never {},
        never = proof::run(&agent) => match never {},
        never = resize::run(&agent) => match never {},
        never = compute::run(&agent) => match never {},
        never = compute::keep_survey(&agent) => match never {},
        never = under_mps::run(&agent) => match never {},
        never = under_mps::detach_departing(&agent) => match never {},
        never = audit::run(&agent) => match never {},
        never = patrol::run(&agent) => match never {},
        _ = terminate.recv() => Ok(()),
    }
}
