//! The agent: an NRI plugin that answers from memory, and the tasks that keep that memory true and act on it.

mod adjustment;
mod audit;
mod charge;
mod compute;
mod driver_limits;
mod events;
mod eviction;
mod grant;
mod metrics;
mod node;
mod notices;
mod nvml;
mod patrol;
mod plugin;
mod pods;
mod programs;
mod proof;
mod resize;
mod sanctions;
mod shared;
mod status;
mod store;
mod under_mps;
mod uninstall;
mod upkeep;
mod usage;
mod watchdog;

use std::{convert::Infallible, path::PathBuf, sync::Arc};

use aliquot_crds::annotations::DEFAULT_PREFIX;
use anyhow::Context;
use axum::{Json, routing::get};
use k8s_openapi::api::core::v1::Event;
use kube::Client;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use self::{
    charge::{Charge, HAND_OVER},
    events::Events,
    node::Node,
    nvml::NvmlThread,
    shared::Shared,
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
    charge: Charge,
    node: Shared,
    nvml: NvmlThread,
    meter: Meter,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    // It keeps each container's ledger open.
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    let client = Client::try_default().await.context("cannot find the Kubernetes API server")?;
    let (stop, mut hand_over) =
        (signal(SignalKind::terminate())?, signal(SignalKind::from_raw(HAND_OVER.as_raw()))?);
    let (events, outbox) = Events::new(&options.node_name);
    let agent = Arc::new(Agent {
        charge: Charge::open(&options.state_folder)?,
        node: Shared::new(Node::new(Store::at(&options.state_folder, &options.guard)?, events)),
        nvml: NvmlThread::start()?,
        meter: Meter::default(),
        options,
    });
    agent.try_for_charge()?;

    let life = async {
        tokio::select! {
            result = plugin::run(&agent) => result?,
            result = pods::run(&agent, client.clone()) => result?,
            never = nvml::keep_inventory(&agent) => match never {},
            result = Box::pin(act_on_the_node(&agent, client.clone(), outbox)) => result?,
            _ = hand_over.recv() => tracing::info!("handing over to a new agent"),
        }
        agent.charge.release();
        // If it exited now, the kubelet would start it again, and it would take the node back.
        agent.charge.until_vacant().await;
        anyhow::Ok(())
    };
    tokio::select! {
        result = life => result,
        result = answer_probes(agent.clone()) => result,
        result = uninstall::until_stopped(&agent, client.clone(), stop) => result,
    }
}

/// The tasks that only the agent in charge may run.
async fn act_on_the_node(
    agent: &Arc<Agent>,
    client: Client,
    outbox: mpsc::Receiver<Event>,
) -> anyhow::Result<()> {
    agent.wait_for_charge().await?;
    let never: Infallible = tokio::select! {
        result = driver_limits::answer_hooks(agent) => return result,
        result = status::run(agent, client.clone()) => return result,
        result = events::send(outbox, client) => return result,
        never = metrics::serve(agent.clone()) => never,
        never = proof::run(agent) => never,
        never = resize::run(agent) => never,
        never = compute::run(agent) => never,
        never = compute::keep_survey(agent) => never,
        never = under_mps::run(agent) => never,
        never = under_mps::detach_departing(agent) => never,
        never = audit::run(agent) => never,
        never = patrol::run(agent) => never,
        never = upkeep::run(agent) => never,
    };
    match never {}
}

async fn answer_probes(agent: Arc<Agent>) -> anyhow::Result<()> {
    let (address, probed) = (format!(":{}", agent.options.readiness_port), agent.clone());
    let check = move || {
        let verdict = probed.node.lock().readiness();
        if verdict.reason.is_good() { Ok(()) } else { Err(verdict.message) }
    };
    let usage = async move || Json(agent.meter.read(&agent).await);
    http::serve(&address, http::probes(check).route(aliquot_crds::usage::PATH, get(usage))).await
}
