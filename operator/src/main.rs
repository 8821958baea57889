//! Aliquot's control plane: three controllers, each the only writer of what it keeps.

mod cluster;
mod daemons;
mod fractions;
mod nodes;
mod uninstall;

use std::net::Ipv4Addr;

use anyhow::{Context, bail};
use axum::{Router, routing::get};
use clap::{Args, Parser};
use kube::Client;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Run the controllers.
    Run(RunOptions),
    /// Stop the node daemons and take the Ready condition off every node.
    Uninstall,
}

#[derive(Args)]
struct RunOptions {
    #[command(flatten)]
    installation: daemons::Installation,
    /// The port that answers /healthz.
    #[arg(long, default_value_t = 8081)]
    health_port: u16,
    /// The least severe messages to log.
    #[arg(long, default_value = "info")]
    log_level: tracing::Level,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    let client = Client::try_default().await.context("cannot find the Kubernetes API server")?;
    match command {
        Command::Run(options) => {
            tracing_subscriber::fmt().with_max_level(options.log_level).init();
            run(client, options).await
        }
        Command::Uninstall => {
            tracing_subscriber::fmt().init();
            uninstall::run(client).await
        }
    }
}

async fn run(client: Client, options: RunOptions) -> anyhow::Result<()> {
    let port = options.health_port;
    let health = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
        .await
        .with_context(|| format!("cannot listen on port {port}"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let namespace = options.installation.namespace.clone();
    tokio::select! {
        () = daemons::run(client.clone(), options.installation) => bail!("the DaemonSet controller stopped"),
        () = nodes::run(client.clone(), &namespace) => bail!("the node controller stopped"),
        () = fractions::run(client) => bail!("the GpuFraction controller stopped"),
        result = axum::serve(health, Router::new().route("/healthz", get("ok"))) => Ok(result?),
        _ = terminate.recv() => Ok(()),
    }
}
