//! `nvidia-cuda-mps-control`, as a daemon and as the client of that daemon.

use std::{
    io,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process_group},
};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

const PROGRAM: &str = "nvidia-cuda-mps-control";
/// How much longer than it was told the daemon may take to quit.
const QUIT_MARGIN: Duration = Duration::from_secs(5);

pub(super) struct Daemon {
    child: Child,
    group: Option<Pid>,
    folder: PathBuf,
}

impl Daemon {
    pub(super) fn start(folder: &Path) -> anyhow::Result<Self> {
        // One server takes clients of every user, and its own process group lets us find it afterwards.
        let child =
            command(folder).args(["-f", "-multiuser-server"]).stdin(Stdio::null()).process_group(0).spawn();
        let child = child.with_context(|| {
            format!(
                "cannot run {PROGRAM}, which the NVIDIA runtime provides; check spec.runtimeClassName \
                     in the GpuFractioningConfig"
            )
        })?;
        tracing::info!(pid = child.id(), "started MPS");
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self { child, group, folder: folder.into() })
    }

    /// Waits for the daemon, then ends any server that it left: a new daemon could not reach that one.
    pub(super) async fn exited(&mut self) -> io::Result<ExitStatus> {
        let status = self.child.wait().await;
        self.kill_group();
        status
    }

    pub(super) async fn stop(mut self, grace: Duration) -> anyhow::Result<()> {
        tracing::info!(?grace, "stopping MPS");
        let quit = async {
            send(&self.folder, &format!("quit -t {}\n", grace.as_secs())).await?;
            self.child.wait().await
        };
        match tokio::time::timeout(grace + QUIT_MARGIN, quit).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(status) => tracing::info!(%status, "MPS stopped"),
            Err(error) => tracing::warn!(%error, "MPS did not quit; killing it"),
        }
        self.kill_group();
        Ok(())
    }

    fn kill_group(&mut self) {
        // An empty group, the usual case, is an error too.
        _ = self.group.take().map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Whether a daemon holds the control socket, which outlives it. A datagram socket cannot connect to it either
/// way, but the kernel's error tells which, without waiting on the daemon or adding to its log.
pub(crate) fn is_listening(folder: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|socket| socket.connect(folder.join("control")));
    attempt.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::PROTOTYPE))
}

/// Ends a client's work on the GPU. Killing a client with work in flight can hang the server for its neighbours.
pub(crate) async fn terminate_client(folder: &Path, client: u32) -> io::Result<()> {
    for server in send(folder, "get_server_list\n").await?.split_whitespace() {
        let answer = send(folder, &format!("terminate_client {server} {client}\n")).await?;
        tracing::info!(server, client, answer = answer.trim(), "told MPS to terminate a client");
    }
    Ok(())
}

async fn send(folder: &Path, line: &str) -> io::Result<String> {
    let mut client =
        command(folder).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    if let Some(mut input) = client.stdin.take() {
        input.write_all(line.as_bytes()).await?;
    }
    let output = client.wait_with_output().await?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{PROGRAM}: {}", output.status)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn command(folder: &Path) -> Command {
    let mut command = Command::new(PROGRAM);
    // In the foreground MPS logs to our own output, but it still wants a folder that it could write.
    command.env("CUDA_MPS_PIPE_DIRECTORY", folder).env("CUDA_MPS_LOG_DIRECTORY", "/tmp");
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_outlived_its_daemon_is_not_listening() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!is_listening(folder.path()));
        let daemon = std::os::unix::net::UnixListener::bind(folder.path().join("control")).unwrap();
        assert!(is_listening(folder.path()));
        drop(daemon);
        assert!(!is_listening(folder.path()));
    }
}
