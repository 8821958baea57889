//! The folder through which the supervisor, the agent, the hook and containers meet. MPS keeps its own sockets there.

use std::{
    fs, io,
    os::unix::net::{UnixDatagram, UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use aliquot_model::{MpsState, MpsStatus};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::files;

/// The supervisor's answer on its socket when a client has just attached. Any other is the reason why none could.
pub const WORKING: &str = "ok";

#[derive(Clone)]
pub struct Folder(PathBuf);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// Commands are lines of input.
    #[default]
    Two,
    /// From driver r615 on. Commands are arguments.
    Three,
}

/// What the supervisor says of MPS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub state: MpsState,
    pub protocol: Protocol,
    pub restarts: u64,
    /// What went wrong last.
    pub fault: String,
    /// When MPS was last lost, as the time since the node's boot. No client's context from before then is alive.
    pub lost_at: Duration,
    /// The server's PID, once a client has attached to it.
    pub server: Option<u32>,
}

impl From<std::ffi::OsString> for Folder {
    fn from(path: std::ffi::OsString) -> Self {
        Self(path.into())
    }
}

impl Folder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// What a container mounts. It holds a link to the one socket that a client needs, renewed with each daemon.
    pub fn for_clients(&self) -> PathBuf {
        self.0.join("clients")
    }

    pub fn supervisor_socket(&self) -> PathBuf {
        self.0.join("supervisor.sock")
    }

    pub fn status(&self) -> Status {
        let written =
            fs::read(self.0.join("status.json")).ok().and_then(|text| serde_json::from_slice(&text).ok());
        match written {
            Some(status) if is_listening(&self.supervisor_socket()) => status,
            // This is an older release's supervisor, which links no socket for clients. After a rollback, the status
            // file is still that of the newer one, so it is ignored.
            _ if is_listening(&self.0.join("control"))
                && !is_listening(&self.for_clients().join("control")) =>
            {
                Status { state: MpsState::Unreported, ..Status::default() }
            }
            last => Status { state: MpsState::Down, ..last.unwrap_or_default() },
        }
    }

    /// The status, with the other facts that the agent goes by.
    pub fn observe(&self) -> MpsStatus {
        let Status { state, restarts, fault, lost_at, server, .. } = self.status();
        MpsStatus {
            state,
            restarts,
            fault,
            lost_at,
            server,
            has_daemon: self.has_daemon(),
            is_wanted: self.is_wanted(),
        }
    }

    /// Whether a control daemon listens. That is still so while a stopping supervisor waits for the clients to finish.
    pub fn has_daemon(&self) -> bool {
        [self.for_clients(), self.0.clone()].iter().any(|folder| is_listening(&folder.join("control")))
    }

    pub fn publish(&self, status: &Status) -> io::Result<()> {
        files::write(&self.0.join("status.json"), 0o600, &serde_json::to_vec(status)?)
    }

    /// Tells the supervisor whether the node has an sm-sharing container. It is a file, so that it lasts while the
    /// agent is away.
    pub fn set_wanted(&self, wanted: bool) -> io::Result<()> {
        let path = self.0.join("wanted");
        if wanted { fs::write(path, "") } else { files::ignore_missing(fs::remove_file(path)) }
    }

    pub fn is_wanted(&self) -> bool {
        self.0.join("wanted").exists()
    }

    /// Has the supervisor start MPS if need be and attach a client to it, and waits for the outcome.
    pub fn wait_until_working(&self, deadline: Duration) -> anyhow::Result<()> {
        let supervisor = UnixStream::connect(self.supervisor_socket())?;
        supervisor.set_read_timeout(Some(deadline))?;
        let answer = io::read_to_string(supervisor).unwrap_or_default();
        anyhow::ensure!(!answer.is_empty(), "its supervisor gave no answer");
        anyhow::ensure!(answer == WORKING, "{answer}");
        Ok(())
    }

    /// Asks for the same check as [`Self::wait_until_working`], without waiting for the outcome.
    pub fn ask_for_check(&self) {
        // With no supervisor there is nobody to ask, and the status says so.
        _ = UnixStream::connect(self.supervisor_socket());
    }
}

/// Whether a program is listening at a socket file. The file outlives the program, so its existence proves nothing.
/// Connecting a datagram socket always fails, but the error differs if a listener is there. Unlike a real connection,
/// that cannot block and does not show in the program's log.
pub fn is_listening(socket: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    attempt.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::PROTOTYPE))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_status_counts_only_while_its_supervisor_listens() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder(root.path().into());
        assert_eq!(folder.status().state, MpsState::Down);

        let supervisor = UnixListener::bind(folder.supervisor_socket()).unwrap();
        let _daemon = UnixListener::bind(root.path().join("control")).unwrap();
        fs::create_dir(folder.for_clients()).unwrap();
        fs::hard_link(root.path().join("control"), folder.for_clients().join("control")).unwrap();
        folder.publish(&Status { state: MpsState::Serving, restarts: 3, ..Status::default() }).unwrap();
        assert_eq!(folder.status().state, MpsState::Serving);
        drop(supervisor);
        assert_eq!(folder.status(), Status { state: MpsState::Down, restarts: 3, ..Status::default() });
    }

    #[test]
    fn an_older_supervisors_mps_is_not_taken_for_down_even_after_a_rollback() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder(root.path().into());
        let _daemon = UnixListener::bind(root.path().join("control")).unwrap();
        assert_eq!(folder.status().state, MpsState::Unreported);
        folder.publish(&Status { state: MpsState::Idle, ..Status::default() }).unwrap();
        assert_eq!(folder.status().state, MpsState::Unreported);
    }
}
