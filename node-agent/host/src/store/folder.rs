//! The files of one grant. docs/architecture.md lists them.
//!
//! A tenant that runs as root can take a lease on the files that it has mounted, which would block a plain `open`.
//! So nothing here waits for one.

use std::{
    ffi::{CStr, CString},
    fs,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use aliquot_crds::{ComputeMode, GpuUuid, Share};
use aliquot_ledger::{CONTAINER_FOLDER, Errno, LEDGER_FILE, LEDGER_SIZE, LIMITS_FILE, LIMITS_SIZE, Limits};
use aliquot_model::{Damage, GrantId, Terms};
use anyhow::{Context, ensure};
use rustix::fs::OFlags;

use crate::{
    files::{self, ignore_missing},
    leftovers::GRANTS,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GrantFolder(pub PathBuf);

impl GrantFolder {
    /// The folder of a grant under the state folder `root`.
    pub fn of(root: &Path, id: &GrantId) -> anyhow::Result<Self> {
        // Any client of the runtime can make a sandbox, with any text for a UID.
        let name = format!("{}_{}", id.pod_uid, id.container);
        ensure!(!name.contains('/'), "{name:?} is not a pod UID and a container name");
        Ok(Self(root.join(GRANTS).join(name)))
    }

    /// The part that the container mounts.
    pub fn shared(&self) -> PathBuf {
        self.0.join("shared")
    }

    /// The container's `/etc/ld.so.preload`.
    pub fn preload_list(&self) -> PathBuf {
        self.0.join("ld.so.preload")
    }

    pub(super) fn grant_file(&self) -> PathBuf {
        self.0.join("grant.json")
    }

    pub(super) fn open_limits(&self) -> anyhow::Result<Limits> {
        with_limits_file(&self.shared(), Limits::open_for_writing)
    }

    pub(super) fn occupied_pieces(&self, gpu: &GpuUuid) -> anyhow::Result<u64> {
        with_limits_file(&self.shared(), |path| {
            Limits::open_for_writing(path)?.occupied_pieces(path, gpu.number())
        })
    }

    /// Has the container's new processes load one of the libraries in the state folder `root`.
    pub(super) fn preload(&self, root: &Path, library: &str) -> io::Result<()> {
        if !self.preloaded()?.iter().any(|name| name == library) {
            let link = self.shared().join(library);
            ignore_missing(fs::remove_file(&link))?;
            fs::hard_link(root.join(library), link)?;
            // It is changed in place, because the container may have it mounted.
            let mut list = files::open_nonblocking(&self.preload_list(), OFlags::WRONLY | OFlags::APPEND)?;
            list.write_all(format!("{CONTAINER_FOLDER}/{library}\n").as_bytes())?;
        }
        Ok(())
    }

    /// The names of our libraries in the preload list. The hook puts the image's own entries before them.
    pub fn preloaded(&self) -> io::Result<Vec<String>> {
        let mut list = vec![];
        files::open_nonblocking(&self.preload_list(), OFlags::RDONLY)?.read_to_end(&mut list)?;
        let ours = |line: &str| Some(line.strip_prefix(CONTAINER_FOLDER)?.strip_prefix('/')?.to_owned());
        Ok(String::from_utf8_lossy(&list).lines().rev().map_while(ours).collect())
    }

    /// A running container's files cannot be replaced under its mounts, so damage to them lasts.
    pub(super) fn damage(&self) -> Option<Damage> {
        let error = self.open_limits().err();
        let lacks = |name: &String| !self.shared().join(name).exists();
        match error.and_then(|error| rustix::io::Errno::from_io_error(error.downcast_ref()?)) {
            Some(rustix::io::Errno::PROTO) => Some(Damage::UnknownFormat),
            Some(rustix::io::Errno::NOENT) => Some(Damage::Deleted),
            _ => {
                self.preloaded().is_ok_and(|libraries| libraries.iter().any(lacks)).then_some(Damage::Deleted)
            }
        }
    }
}

/// Puts the terms in force for running processes. A full disk cannot prevent it.
pub(super) fn apply(limits: &Limits, terms: &Terms) {
    limits.set(terms.request.bytes(), terms.limit.bytes());
    let time_share = terms.compute.share.filter(|_| terms.mode == ComputeMode::TimeSlicing);
    limits.set_time_share(time_share.map(Share::ten_thousandths));
    limits.set_thread(terms.thread.map(Into::into));
    limits.set_compute_limit(terms.time_limit().map(Share::ten_thousandths));
    let partitions = terms.compute.sms.iter().map(|(gpu, &assignment)| (gpu.number(), assignment.into()));
    limits.set_partitions(&partitions.collect::<Vec<_>>());
}

/// Writes the two files that a guard needs, with a limit of 0.
pub(crate) fn write_empty_budget(folder: &Path) -> anyhow::Result<Limits> {
    files::make_folder(folder)?;
    // Processes of any user share the ledger.
    files::write_zeros(&folder.join(LEDGER_FILE), 0o666, LEDGER_SIZE)?;
    files::write_zeros(&folder.join(LIMITS_FILE), 0o644, LIMITS_SIZE)?;
    with_limits_file(folder, Limits::open_for_writing)
}

fn with_limits_file<T>(folder: &Path, work: impl FnOnce(&CStr) -> Result<T, Errno>) -> anyhow::Result<T> {
    let path = folder.join(LIMITS_FILE);
    work(&CString::new(path.as_os_str().as_bytes())?)
        .map_err(|errno| io::Error::from_raw_os_error(errno.0))
        .with_context(|| format!("cannot open {}", path.display()))
}
