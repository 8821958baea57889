//! Small CUDA programs that the daemons run as child processes, so that a hung driver holds up only the child.
//!
//! Only the round trip makes a context. The others need little room on a busy card, and work in any compute mode.
#![allow(unsafe_code)]

pub mod attach;
mod library;
pub(crate) mod round_trip;
mod sm_count;
pub(crate) mod trial;
pub(crate) mod view;

use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Serialize, de::DeserializeOwned};
use tokio::process::Command;

use self::library::Cuda;

#[derive(Clone, Copy, clap::Subcommand)]
pub enum Program {
    /// See whether a cap holds.
    #[command(hide = true)]
    Trial { device: i32 },
    /// See how large a GPU looks.
    #[command(hide = true)]
    View { device: i32 },
    /// See whether a client can attach to MPS.
    #[command(hide = true)]
    Attach,
    /// See how each GPU's SMs split into groups.
    #[command(hide = true)]
    CountSms,
    /// See whether memory of the first visible GPU comes back whole from the host.
    #[command(hide = true)]
    RoundTrip,
}

impl Program {
    /// Runs in this process, and prints the finding.
    pub fn run(self) -> anyhow::Result<()> {
        fn print(finding: impl Serialize) -> anyhow::Result<()> {
            Ok(serde_json::to_writer(std::io::stdout(), &finding)?)
        }
        let cuda = Cuda::load()?;
        match self {
            Self::Trial { device } => print(trial::is_granted(&cuda, device)?),
            Self::View { device } => print(view::read(&cuda, device)?),
            Self::RoundTrip => print(round_trip::attempt(&cuda)?),
            Self::Attach => print(attach::attempt(&cuda)?),
            Self::CountSms => print(sm_count::splits(&cuda)?),
        }
    }

    pub fn command(self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        match self {
            Self::Trial { device } => command.args(["trial", &device.to_string()]),
            Self::View { device } => command.args(["view", &device.to_string()]),
            Self::RoundTrip => command.arg("round-trip"),
            Self::Attach => command.arg("attach"),
            Self::CountSms => command.arg("count-sms"),
        };
        command.kill_on_drop(true);
        command
    }
}

/// Runs a [`Program::command`], and returns what it found.
pub async fn finding<T: DeserializeOwned>(mut command: Command, deadline: Duration) -> anyhow::Result<T> {
    let output = tokio::time::timeout(deadline, command.output()).await;
    let output = output.ok().with_context(|| format!("CUDA did not answer within {deadline:?}"))??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{} ({})",
        complaint.trim().trim_start_matches("Error: "),
        output.status
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Learns how each GPU's SMs split into groups.
pub fn count_sms() -> anyhow::Result<aliquot_model::Splits> {
    crate::block_on(finding(Program::CountSms.command(), Duration::from_mins(1)))
}
