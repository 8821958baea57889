//! The node agent. This module only connects things: `aliquot_model` decides, and `aliquot_host` does the work.
//!
//! - `sources` tell the model what the runtime, the guards, the kubelet and the API server say.
//! - `planner` asks the model what is due, and gives each action to `workers`, which report the result.
//! - `publish` writes the status, Events and metrics.
// A blocking call here would hold up the watchdog. clippy.toml lists them.
#![warn(clippy::disallowed_methods)]

mod options;
mod planner;
mod publish;
mod shared;
mod sources;
mod takeover;
mod uninstall;
mod workers;

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use aliquot_host::agent_lock::HAND_OVER;
use aliquot_model::State;
use anyhow::Context;
use kube::Client;
pub(crate) use options::Options;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
};

use self::shared::Agent;

/// More Events than this are only logged while the API server is away.
const WAITING_EVENTS: usize = 256;

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    // The agent keeps each container's ledger open, so it needs many descriptors.
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    let client = Client::try_default().await.context("cannot find the Kubernetes API server")?;
    let (stop, mut hand_over) =
        (signal(SignalKind::terminate())?, signal(SignalKind::from_raw(HAND_OVER.as_raw()))?);
    let agent = Arc::new(Agent::new(options, client.default_namespace().into())?);
    let (events, waiting_events) = mpsc::channel(WAITING_EVENTS);
    agent.blocking(takeover::try_take_charge).await??;

    let life = async {
        let mut nri = sources::nri::Thread::start(agent.clone());
        // The planner wakes several times a second. As a task of its own, it does not poll everything else each time.
        let mut planning = JoinSet::new();
        planning.spawn(planner::run(agent.clone(), events));
        tokio::select! {
            result = nri.failed() => result?,
            Some(result) = planning.join_next() => result??,
            result = sources::pods::run(&agent, client.clone()) => result?,
            result = Box::pin(while_in_charge(&agent, client.clone(), waiting_events)) => result?,
            _ = hand_over.recv() => tracing::info!("handing over to a new agent"),
        }
        planning.shutdown().await;
        nri.stop().await?;
        takeover::hand_over(&agent).await
    };
    tokio::select! {
        result = life => result,
        result = publish::probes::serve(agent.clone()) => result,
        result = uninstall::until_stopped(&agent, client.clone(), stop) => result,
    }
}

/// The tasks that only the agent in charge may run.
async fn while_in_charge(
    agent: &Arc<Agent>,
    client: Client,
    events: mpsc::Receiver<aliquot_model::Event>,
) -> anyhow::Result<()> {
    takeover::wait_until_in_charge(agent).await?;
    let never: Infallible = tokio::select! {
        result = sources::hooks::answer(agent) => return result,
        result = publish::gpu_node::run(agent, client.clone()) => return result,
        result = Box::pin(serve_dra(agent, client.clone())) => return result,
        result = publish::events::send(events, &agent.options.node_name, client) => return result,
        result = workers::catch_up_on_store(agent) => return result,
        result = agent.blocking(sources::ledgers::poll) => result?,
        never = publish::metrics::serve(agent.clone()) => never,
    };
    match never {}
}

/// Once the DRA plugin has started it never stops, because the kubelet must be able to release the claims of a node
/// that has left DRA.
async fn serve_dra(agent: &Arc<Agent>, client: Client) -> anyhow::Result<()> {
    let Some(folder) = &agent.options.dra.plugin_folder else { return pending().await };
    agent.wait_until(Duration::from_mins(1), State::serves_claims).await;
    tokio::select! {
        result = sources::kubelet::serve(agent, folder, client.clone()) => result,
        result = publish::slice::run(agent, client) => result,
    }
}
