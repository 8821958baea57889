//! The MPS supervisor: keeps the driver's control daemon running, and lets its clients finish before it stops.

mod control;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use aliquot_crds::config::GoDuration;
use anyhow::Context;
pub(crate) use control::{is_listening, terminate_client};
use tokio::signal::unix::{SignalKind, signal};

use self::control::Daemon;
use crate::{backoff::Backoff, readiness};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where MPS keeps its sockets.
    #[arg(long)]
    mps_folder: PathBuf,
    /// How long MPS waits for its clients when it is stopped.
    #[arg(long, default_value = "60s", value_parser = GoDuration::parse)]
    graceful_stop_delay: Duration,
    /// The port that answers /readyz.
    #[arg(long)]
    readiness_port: u16,
    #[command(flatten)]
    backoff: Backoff,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let folder = options.mps_folder.clone();
    let check = move || is_listening(&folder).then_some(()).ok_or_else(|| "MPS is not listening".into());
    tokio::select! {
        result = readiness::serve(options.readiness_port, check) => result,
        result = supervise(options) => result,
    }
}

async fn supervise(mut options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    loop {
        let started = Instant::now();
        let mut daemon = Daemon::start(&options.mps_folder)?;
        let status = tokio::select! {
            status = daemon.exited() => status?,
            _ = terminate.recv() => return daemon.stop(options.graceful_stop_delay).await,
        };
        let wait = options.backoff.after_failure(started.elapsed());
        let wait = wait
            .with_context(|| format!("MPS keeps exiting ({status}), and mpsDaemon.maxRetries is used up"))?;
        tracing::warn!(%status, ?wait, "MPS exited; starting it again");
        if tokio::time::timeout(wait, terminate.recv()).await.is_ok() {
            return Ok(());
        }
    }
}
