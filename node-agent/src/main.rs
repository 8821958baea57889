//! Aliquot's node programs. The agent and the MPS supervisor run as separate DaemonSets, so that replacing the
//! agent never touches a running sm-sharing workload.

mod agent;
mod backoff;
mod cuda;
mod files;
mod hook;
mod http;
mod leftovers;
mod mps;
mod processes;

use aliquot_crds::config::LogFormat;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    role: Role,
    /// The least severe messages to log.
    #[arg(long, global = true, default_value = "info")]
    log_level: tracing::Level,
    /// text or json.
    #[arg(long, global = true, default_value_t)]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Role {
    /// Hold each fractional container on this node to its limit.
    Agent(Box<agent::Options>),
    /// Keep MPS running for this node's sm-sharing containers.
    Mps(mps::Options),
    /// Run by the OCI runtime before a fractional container starts.
    #[command(hide = true)]
    Hook(hook::Options),
    #[command(flatten)]
    Cuda(cuda::Program),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let log = tracing_subscriber::fmt().with_max_level(arguments.log_level);
    match arguments.log_format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    match arguments.role {
        Role::Agent(options) => Box::pin(agent::run(*options)).await,
        Role::Mps(options) => mps::run(options).await,
        Role::Hook(options) => hook::run(&options),
        Role::Cuda(program) => program.run(),
    }
}
