//! The command that runs the hook on the node, and the socket at which the hook reaches the agent.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::PathBuf,
};

use anyhow::Context;

use super::{grants::Store, programs::HOOK_FOLDER};
use crate::files::ignore_missing;

impl Store {
    pub fn hook_command(&self) -> &[String] {
        &self.programs.hook_command
    }

    pub fn hook_socket(&self) -> PathBuf {
        self.root.join(HOOK_FOLDER).join("agent.sock")
    }

    /// With `replace`, always returns a new socket. Otherwise it returns one only if the last was deleted and a repair
    /// has put its folder back.
    pub fn listen_for_hooks(&self, replace: bool) -> anyhow::Result<Option<UnixListener>> {
        let socket = self.hook_socket();
        if !replace && (socket.exists() || !socket.with_file_name("").exists()) {
            return Ok(None);
        }
        ignore_missing(fs::remove_file(&socket))?;
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot listen at {}", socket.display()))?;
        fs::set_permissions(socket, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(Some(listener))
    }
}
