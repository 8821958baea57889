//! The MPS supervisor, and what the agent and the hook need to work with it.

mod control;
mod daemon;
mod folder;
mod supervisor;

use std::time::Duration;

use aliquot_crds::config::GoDuration;
pub(crate) use control::Control;
pub(crate) use folder::{Folder, State, Status};

use crate::{backoff::Backoff, http};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where MPS keeps its sockets.
    #[arg(long)]
    mps_folder: Folder,
    /// How long MPS waits for its clients when it is stopped.
    #[arg(long, default_value = "60s", value_parser = GoDuration::parse)]
    graceful_stop_delay: Duration,
    /// How often MPS is checked while it runs.
    #[arg(long, default_value = "10s", value_parser = GoDuration::parse)]
    probe_interval: Duration,
    /// How long a check may take.
    #[arg(long, default_value = "20s", value_parser = GoDuration::parse)]
    probe_timeout: Duration,
    /// Have MPS log its memory accounting, under protocol 3.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    audit_log: bool,
    /// The port that answers /readyz.
    #[arg(long)]
    readiness_port: u16,
    #[command(flatten)]
    backoff: Backoff,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let folder = options.mps_folder.clone();
    let check = move || match folder.status() {
        Status { state: State::Idle | State::Serving, .. } => Ok(()),
        Status { state, fault, .. } => Err(format!("{state:?}: {fault}")),
    };
    let address = format!(":{}", options.readiness_port);
    tokio::select! {
        result = http::serve(&address, http::probes(check)) => result,
        result = supervisor::run(&options) => result,
    }
}
