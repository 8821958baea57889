//! One run of the MPS control daemon, with the server that it starts.

use std::{fs, future, path::PathBuf, time::Duration};

use aliquot_host::{
    mps::{Control, PROGRAM, Protocol, is_listening},
    processes::Process,
};
use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    process::{Child, ChildStdin},
    time::{sleep, timeout},
};

const CONFIG_FILE: &str = "/tmp/mps.toml";
const START_DEADLINE: Duration = Duration::from_secs(20);
const QUIT_DEADLINE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(10);
const DRAIN_POLL: Duration = Duration::from_millis(250);
const TIME_TO_DIE: Duration = Duration::from_millis(250);

/// Dropping it kills the daemon and its server, which a new daemon could not reach.
pub(super) struct Daemon<'a> {
    pub(super) control: Control<'a>,
    child: Child,
    pid: u32,
    /// Under protocol 3 the daemon ends when this closes.
    _input: Option<ChildStdin>,
    server: Option<Process>,
}

impl<'a> Daemon<'a> {
    pub(super) fn start(control: Control<'a>, audit_log: bool) -> anyhow::Result<Self> {
        let mut command = control.command();
        // One server takes the clients of every user.
        match control.protocol {
            Protocol::Two => command.args(["-f", "-multiuser-server"]),
            Protocol::Three => {
                fs::write(CONFIG_FILE, config(audit_log))?;
                command.args(["-p", "3", "-m", "-f", "-a", CONFIG_FILE])
            }
        };
        let mut child = command.process_group(0).spawn().with_context(|| format!("cannot run {PROGRAM}"))?;
        let pid = child.id().context("the MPS control daemon has no PID")?;
        tracing::info!(pid, protocol = ?control.protocol, "started MPS");
        Ok(Self { control, _input: child.stdin.take(), child, pid, server: None })
    }

    /// Waits until the daemon listens, and puts its socket where containers look for it.
    pub(super) async fn open_to_clients(&mut self) -> anyhow::Result<()> {
        let (socket, clients) = (self.socket(), self.control.folder.for_clients());
        let listening = async {
            while !is_listening(&socket) {
                sleep(POLL).await;
            }
        };
        tokio::select! {
            listening = timeout(START_DEADLINE, listening) => listening.context("the MPS control daemon does not listen")?,
            death = self.death() => return Err(death),
        }
        let new = self.control.folder.path().join("control.new");
        _ = fs::remove_file(&new);
        Ok(fs::hard_link(socket, &new).and_then(|()| fs::rename(new, clients.join("control")))?)
    }

    /// To be called once a client has attached.
    pub(super) fn find_server(&mut self) {
        self.server = self.server.take().or_else(|| Process::child_of(self.pid));
    }

    pub(super) fn server_pid(&self) -> Option<u32> {
        self.server.as_ref().map(|server| server.pid)
    }

    /// Waits until the daemon or its server ends.
    pub(super) async fn death(&mut self) -> anyhow::Error {
        let server_ended = async {
            match &self.server {
                Some(server) if server.ended().await.is_ok() => {}
                _ => future::pending().await,
            }
        };
        tokio::select! {
            biased;
            exit = exit_of(&mut self.child) => exit,
            () = server_ended => anyhow!("the MPS server exited"),
        }
    }

    /// Ends it, and returns the cause to report. A dying daemon takes its server along, which may be seen first.
    pub(super) async fn end_after(mut self, fault: anyhow::Error) -> anyhow::Error {
        timeout(TIME_TO_DIE, exit_of(&mut self.child)).await.unwrap_or(fault)
    }

    /// Gives its clients `grace` to finish.
    pub(super) async fn stop(mut self, grace: Duration) {
        tracing::info!(?grace, "stopping MPS");
        let drained = async {
            while self.control.clients().await.is_ok_and(|clients| !clients.is_empty()) {
                sleep(DRAIN_POLL).await;
            }
        };
        _ = timeout(grace, drained).await;
        let quit = async {
            self.control.quit().await?;
            anyhow::Ok(self.child.wait().await?)
        };
        match timeout(QUIT_DEADLINE, quit).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(status) => tracing::info!(%status, "MPS stopped"),
            Err(error) => tracing::warn!(%error, "MPS did not quit; killing it"),
        }
    }

    fn socket(&self) -> PathBuf {
        let place = if self.control.protocol == Protocol::Two { "control" } else { "shared/default/control" };
        self.control.folder.path().join(place)
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        // The error is ignored, because the process group is usually empty by now.
        _ = Pid::from_raw(self.pid.cast_signed()).map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Contexts are shared only under the server named `shared`.
fn config(audit_log: bool) -> String {
    format!(
        "[features.memacct]\nenabled = true\naudit_log = {audit_log}\n\n\
         [features.context-share]\nenabled = true\ndefault_socket = \"off\"\n\n\
         [servers.shared]\n"
    )
}

async fn exit_of(daemon: &mut Child) -> anyhow::Error {
    match daemon.wait().await {
        Ok(status) => anyhow!("the MPS control daemon exited ({status})"),
        Err(error) => error.into(),
    }
}
