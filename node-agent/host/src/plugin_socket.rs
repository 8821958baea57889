//! The socket at which the kubelet reaches its DRA plugin.

use std::{fs, os::unix::net::UnixListener, path::Path};

use aliquot_crds::dra::DRIVER;
use tempfile::TempPath;

use crate::files::ignore_missing;

/// Listens under a new name, and removes the sockets of earlier agents. Dropping the path removes this one.
pub fn listen(folder: &Path) -> anyhow::Result<(UnixListener, TempPath)> {
    // The kubelet sends the socket's percent-encoded path as the HTTP/2 authority. That parses only if an `@` follows
    // the last `%`, because the path is then read as the user part of `user@host`.
    let prefix = format!("{DRIVER}@");
    for entry in fs::read_dir(folder)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            ignore_missing(fs::remove_file(entry.path()))?;
        }
    }
    let socket = tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(".sock")
        .make_in(folder, |path| UnixListener::bind(path))?;
    socket.as_file().set_nonblocking(true)?;
    Ok(socket.into_parts())
}
