//! Removing the node's files after an uninstallation. Running containers still need theirs, so each container's
//! `poststop` hook removes that container's files. The last container's hook also removes everything else.

use std::{fs, io, path::Path};

use crate::files::{self, ignore_missing};

pub const GRANTS: &str = "grants";
const MARK: &str = "uninstalled";

pub fn mark(root: &Path) -> io::Result<()> {
    files::write(&root.join(MARK), 0o600, b"")
}

pub fn unmark(root: &Path) -> io::Result<()> {
    ignore_missing(fs::remove_file(root.join(MARK)))
}

pub fn after_stop(grant_folder: &Path) -> io::Result<()> {
    match grant_folder.ancestors().nth(2) {
        Some(root) if root.join(MARK).exists() => {
            ignore_missing(fs::remove_dir_all(grant_folder)).and_then(|()| sweep(root))
        }
        _ => Ok(()),
    }
}

/// Empties the state folder if no grant is left. The folder itself stays, because a pod may have it mounted.
pub fn sweep(root: &Path) -> io::Result<()> {
    if fs::remove_dir(root.join(GRANTS)).is_err() {
        return Ok(());
    }
    fs::read_dir(root)?.try_for_each(|entry| {
        let path = entry?.path();
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    })
}
