//! Grant folders that are made ahead of time. The runtime waits while a container's files are written, and with a
//! spare folder that takes one write and one rename.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use aliquot_ledger::{GUARD_FILE, LEDGER_FILE, Limits};
use anyhow::Context;

use super::folder::{GrantFolder, write_empty_budget};
use crate::{
    files::{self, ignore_missing},
    lock,
};

/// More than a pod usually has containers.
const POOL_SIZE: usize = 16;

pub(super) struct Spares {
    root: PathBuf,
    ready: Mutex<Vec<Spare>>,
    /// Folders that have been moved out of the way, and are yet to be deleted.
    discarded: Mutex<Vec<PathBuf>>,
    next_name: AtomicU64,
}

/// A folder with fresh files, some of them open.
pub(super) struct Spare {
    pub(super) folder: GrantFolder,
    pub(super) limits: Limits,
    pub(super) ledger: File,
    pub(super) grant_file: File,
}

impl Spares {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), ready: Mutex::default(), discarded: Mutex::default(), next_name: 0.into() }
    }

    /// Returns a folder whose container will load the guard, if one is ready.
    pub(super) fn take(&self) -> Option<Spare> {
        lock(&self.ready).pop()
    }

    pub(super) fn make(&self, with_guard: bool) -> anyhow::Result<Spare> {
        let folder = GrantFolder(self.new_path());
        let make = || {
            let limits = write_empty_budget(&folder.shared())?;
            files::write(&folder.preload_list(), 0o644, b"")?;
            if with_guard {
                (folder.preload(&self.root, GUARD_FILE))
                    .context("the guard is missing from the node; the agent puts it back if it can")?;
            }
            let grant_file =
                File::options().write(true).create_new(true).mode(0o600).open(folder.grant_file())?;
            Ok(Spare {
                folder: folder.clone(),
                limits,
                ledger: File::open(folder.shared().join(LEDGER_FILE))?,
                grant_file,
            })
        };
        make().inspect_err(|_| self.discard(&folder))
    }

    /// Makes one more folder if one is needed, and returns whether it did.
    pub(super) fn add_one(&self) -> bool {
        let is_needed = lock(&self.ready).len() < POOL_SIZE;
        // On a full disk there are no spares. A creation then tries for itself, and reports the error.
        is_needed && self.make(true).map(|spare| lock(&self.ready).push(spare)).is_ok()
    }

    /// Frees a grant folder's name at once, and leaves the slow deletion for later.
    pub(super) fn move_away(&self, folder: &GrantFolder) -> io::Result<()> {
        let moved = GrantFolder(self.new_path());
        fs::create_dir_all(self.folder())?;
        fs::rename(&folder.0, &moved.0).map(|()| self.discard(&moved))
    }

    pub(super) fn discard(&self, folder: &GrantFolder) {
        lock(&self.discarded).push(folder.0.clone());
    }

    pub(super) fn delete_discarded(&self) {
        let discarded = std::mem::take(&mut *lock(&self.discarded));
        for folder in discarded {
            _ = fs::remove_dir_all(folder);
        }
    }

    /// Drops the spares, as is needed once the libraries that they link to have been replaced.
    pub(super) fn discard_all(&self) {
        let ready = std::mem::take(&mut *lock(&self.ready));
        for spare in ready {
            self.discard(&spare.folder);
        }
    }

    /// Deletes what this agent or an earlier one has left.
    pub(super) fn clear(&self) -> io::Result<()> {
        lock(&self.ready).clear();
        ignore_missing(fs::remove_dir_all(self.folder()))
    }

    fn folder(&self) -> PathBuf {
        self.root.join("spare")
    }

    fn new_path(&self) -> PathBuf {
        self.folder().join(self.next_name.fetch_add(1, Relaxed).to_string())
    }
}
