//! The agent: an NRI plugin that answers from memory, and the tasks that keep that memory true.

mod adjustment;
mod gpus;
mod grant;
mod node;
mod plugin;
mod status;
mod store;

use std::path::PathBuf;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use self::{node::Shared, store::Store};
use crate::{backoff::Backoff, readiness};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// This node's name in the cluster.
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Where grants are kept. The path must be the same on the node.
    #[arg(long)]
    state_folder: PathBuf,
    /// The guard library to give to containers.
    #[arg(long, default_value = "/usr/lib/aliquot/libaliquot_guard.so")]
    guard: PathBuf,
    /// The container runtime's NRI socket.
    #[arg(long, default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
    /// The port that answers /readyz.
    #[arg(long, default_value_t = 8093)]
    readiness_port: u16,
    #[command(flatten)]
    plugin: plugin::Settings,
    #[command(flatten)]
    backoff: Backoff,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let node = Shared::new(Store::open(&options.state_folder, &options.guard)?)?;
    let client = kube::Client::try_default().await.context("cannot find the Kubernetes API server")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let probed = node.clone();
    let check = move || {
        Some(probed.lock().readiness()).filter(|v| !v.reason.is_good()).map_or(Ok(()), |v| Err(v.message))
    };
    tokio::select! {
        result = plugin::run(&options.nri_socket, options.plugin, options.backoff, node.clone()) => result,
        result = gpus::run(node.clone()) => result,
        result = status::run(client, &options.node_name, node.clone()) => result,
        result = readiness::serve(options.readiness_port, check) => result,
        _ = terminate.recv() => Ok(()),
    }
}
