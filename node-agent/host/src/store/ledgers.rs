//! The ledgers of running containers. They are read with `pread` and never mapped, because a tenant can cut its
//! ledger short. They have a lock of their own, so that a slow disk does not hold up the readers.

use std::{
    collections::BTreeMap,
    fs::File,
    mem,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use aliquot_ledger::{Context, LEDGER_FILE, Notices, ReclaimRequest, ThreadReport};
use aliquot_model::{GrantId, Hints};
use rustix::fs::OFlags;

use super::folder::GrantFolder;
use crate::{files, lock};

/// The most contexts that are read from one ledger, however many its tenant lists.
const MOST_CONTEXTS: usize = 1024;

#[derive(Default)]
pub struct Ledgers(Mutex<BTreeMap<GrantId, Arc<Ledger>>>);

pub(super) struct Ledger {
    id: GrantId,
    file: File,
    last_reported: Mutex<Notices>,
}

impl Ledgers {
    /// Waits, and then returns the ledgers that have changed since they were last reported.
    pub fn changes_after(&self, pause: Duration) -> Vec<(GrantId, Hints)> {
        thread::sleep(pause);
        let all: Vec<_> = lock(&self.0).values().cloned().collect();
        all.iter()
            .filter_map(|ledger| Some((ledger.change()?, ledger)))
            .map(|(hints, ledger)| (ledger.id.clone(), hints))
            .collect()
    }

    /// Reads one ledger at once, and returns it if it has changed since it was last reported.
    pub fn change(&self, id: &GrantId) -> Option<Hints> {
        self.get(id)?.change()
    }

    pub fn read(&self, id: &GrantId) -> Hints {
        self.get(id).map(|ledger| ledger.hints(ledger.notices())).unwrap_or_default()
    }

    pub fn contexts(&self, id: &GrantId) -> Vec<Context> {
        let ledger = self.get(id);
        Context::read_all(|bytes, offset| ledger.as_ref()?.read_at(bytes, offset))
            .take(MOST_CONTEXTS)
            .collect()
    }

    pub fn reports(&self, id: &GrantId) -> Vec<ThreadReport> {
        let ledger = self.get(id);
        ThreadReport::read_all(|bytes, offset| ledger.as_ref()?.read_at(bytes, offset)).collect()
    }

    /// Opens the container's ledger unless it is open already.
    pub(super) fn open(&self, id: &GrantId, folder: &GrantFolder) -> Option<Arc<Ledger>> {
        self.get(id).or_else(|| {
            self.insert(
                id,
                files::open_nonblocking(&folder.shared().join(LEDGER_FILE), OFlags::RDONLY).ok()?,
            );
            self.get(id)
        })
    }

    pub(super) fn insert(&self, id: &GrantId, file: File) {
        let ledger = Ledger { id: id.clone(), file, last_reported: Mutex::default() };
        lock(&self.0).insert(id.clone(), Arc::new(ledger));
    }

    pub(super) fn close(&self, id: &GrantId) {
        lock(&self.0).remove(id);
    }

    pub(super) fn get(&self, id: &GrantId) -> Option<Arc<Ledger>> {
        lock(&self.0).get(id).cloned()
    }
}

impl Ledger {
    pub(super) fn notices(&self) -> Notices {
        let mut bytes = [0; Notices::SIZE];
        self.read_at(&mut bytes, 0).map(|()| Notices::from_bytes(&bytes)).unwrap_or_default()
    }

    /// A container keeps the guard that it started with, and an older one has a shorter ledger.
    pub(super) fn size(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.len())
    }

    fn change(&self) -> Option<Hints> {
        let notices = self.notices();
        (mem::replace(&mut *lock(&self.last_reported), notices) != notices).then(|| self.hints(notices))
    }

    fn hints(&self, notices: Notices) -> Hints {
        let reclaim_requests =
            ReclaimRequest::read_all(|bytes, offset| self.read_at(bytes, offset)).collect();
        Hints { notices, reclaim_requests }
    }

    fn read_at(&self, bytes: &mut [u8], offset: u64) -> Option<()> {
        self.file.read_exact_at(bytes, offset).ok()
    }
}
