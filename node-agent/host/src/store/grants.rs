//! Writes and reads the grants.
//!
//! Each change is made under one lock, which is held for one grant at a time. So a creation waits for little, and no
//! grant is written once the store has been closed for another agent.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    mem,
    path::{Path, PathBuf},
    sync::Mutex,
};

use aliquot_crds::{GpuUuid, Mebibytes, gate};
use aliquot_ledger::{Context as GpuContext, Limits, PARTITION_FILE, ThreadReport};
use aliquot_model::{FoundFiles, GrantId, GrantWrite, NodeRecord, Terms};
use anyhow::{Context, anyhow};

use super::{
    folder::{self, GrantFolder},
    json,
    ledgers::Ledgers,
    programs::Programs,
    spares::{Spare, Spares},
};
use crate::{
    files::{self, ignore_missing},
    leftovers::{self, GRANTS},
    lock,
};

pub(super) const RECORD_FILE: &str = "node.json";
pub(super) const OPEN_GATE: &str = "open-gate";
pub(super) const NOT_IN_CHARGE: &str = "another agent is in charge of the node";

pub struct Store {
    pub(super) root: PathBuf,
    pub(super) programs: Programs,
    pub(super) spares: Spares,
    pub ledgers: Ledgers,
    /// Directions do not wait for the lock on the contents, which a slow disk can hold for long.
    pub(super) directing: Mutex<()>,
    /// `None` unless this agent is in charge of the node.
    contents: Mutex<Option<Contents>>,
}

/// What the folder should hold.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) record: NodeRecord,
    pub(super) grants: BTreeMap<GrantFolder, Entry>,
    /// The files that may not have reached the disk yet.
    unsynced: Vec<PathBuf>,
}

pub(super) struct Entry {
    pub(super) write: GrantWrite,
    /// While the agent has the file mapped for writing, no tenant can take a lease on it.
    limits: Option<Limits>,
}

impl Store {
    pub fn at(root: &Path, guard: &Path) -> anyhow::Result<Self> {
        let (programs, spares) = (Programs::find(root, guard)?, Spares::new(root));
        Ok(Self {
            root: root.into(),
            programs,
            spares,
            ledgers: Ledgers::default(),
            directing: Mutex::default(),
            contents: Mutex::default(),
        })
    }

    /// Puts this release's programs on the node, and reads what the last agent left. A grant that cannot be read is
    /// left out, and is rebuilt when the runtime names its container.
    pub fn open(&self) -> anyhow::Result<(NodeRecord, Vec<(Terms, FoundFiles)>)> {
        self.make_folders()?;
        self.spares.clear()?;
        self.programs.install()?;
        let path = self.root.join(RECORD_FILE);
        let record: NodeRecord = path.exists().then(|| json::read(&path)).flatten().unwrap_or_default();
        let (mut contents, mut grants) = (Contents { record: record.clone(), ..Contents::default() }, vec![]);
        for folder in self.grant_folders()? {
            let Some(terms) = json::read::<Terms>(&folder.grant_file()) else { continue };
            let limits = terms.container_id.as_ref().and_then(|_| folder.open_limits().ok());
            let found = terms.container_id.as_ref().map(|_| self.find_files(&terms.id, &terms.gpus));
            grants.push((terms.clone(), found.unwrap_or_default()));
            contents.grants.insert(folder, Entry { write: GrantWrite { terms, revision: 0 }, limits });
        }
        *lock(&self.contents) = Some(contents);
        Ok((record, grants))
    }

    /// Fails if the node cannot run what [`Self::open`] has put there, as no fractional container could then start.
    pub fn try_programs(&self) -> anyhow::Result<()> {
        self.programs.try_hook().map_err(|error| {
            anyhow!(
                "the node cannot run programs in {} ({error}); set fractioningAgent.stateFolder to a folder that is \
                 not mounted noexec",
                self.root.display()
            )
        })
    }

    pub fn is_open(&self) -> bool {
        lock(&self.contents).is_some()
    }

    pub fn close(&self) {
        *lock(&self.contents) = None;
    }

    /// Reads the files of a container that is running on these GPUs.
    pub fn find_files(&self, id: &GrantId, gpus: &[GpuUuid]) -> FoundFiles {
        let Ok(folder) = self.folder(id) else { return FoundFiles::default() };
        let (limits, ledger) = (folder.open_limits().ok(), self.ledgers.open(id, &folder));
        let limits = limits.as_ref().filter(|limits| limits.limit() > 0);
        let assignment = |gpu: &GpuUuid| Some((gpu.clone(), limits?.partition(gpu.number())?.into()));
        let mebibytes = Mebibytes::from_bytes_rounding_up;
        let ledger_size = ledger.as_ref().map_or(0, |ledger| ledger.size());
        FoundFiles {
            sizes: limits.map(|limits| (mebibytes(limits.request()), mebibytes(limits.limit()))),
            sms: gpus.iter().filter_map(assignment).collect(),
            refusals: ledger.as_ref().map_or(0, |ledger| ledger.notices().refusals),
            guard_sizes_slices: GpuContext::are_listed(ledger_size),
            guard_follows_directions: ThreadReport::are_listed(ledger_size),
            thread: limits.and_then(Limits::thread).map(Into::into),
        }
    }

    /// Writes a grant, with fresh files for a container that is about to start under it.
    pub fn create(&self, write: &GrantWrite, with_guard: bool) -> anyhow::Result<()> {
        let folder = self.folder(&write.terms.id)?;
        let result = self.change(|contents| {
            let place = |spare| self.place(spare, &write.terms, &folder);
            // A spare may have been deleted from the node, and a new folder is then still worth a try.
            let limits = match with_guard.then(|| self.spares.take()).flatten().map(place) {
                Some(Ok(limits)) => limits,
                _ => self.make_folders().and_then(|()| place(self.spares.make(with_guard)?))?,
            };
            contents.unsynced.push(folder.grant_file());
            contents.grants.insert(folder.clone(), Entry { write: write.clone(), limits: Some(limits) });
            Ok(())
        });
        result.with_context(|| format!("cannot write the container's files in {}", folder.0.display()))
    }

    fn place(&self, mut spare: Spare, terms: &Terms, folder: &GrantFolder) -> anyhow::Result<Limits> {
        // This comes first, so that whoever finds the new limits file also finds the new ledger.
        self.ledgers.insert(&terms.id, spare.ledger);
        let mut fill_and_rename = || {
            folder::apply(&spare.limits, terms);
            self.preload_partition_library(&spare.folder, terms)?;
            spare.grant_file.write_all(&json::encode(terms)?)?;
            if fs::rename(&spare.folder.0, &folder.0).is_err() {
                // The container is restarting, and the folder of its last run is still there.
                ignore_missing(self.spares.move_away(folder))?;
                fs::rename(&spare.folder.0, &folder.0)?;
            }
            anyhow::Ok(())
        };
        fill_and_rename().inspect_err(|_| self.spares.discard(&spare.folder))?;
        Ok(spare.limits)
    }

    /// Changes a grant. `Ok` means that its container, if it has one, now sees the terms.
    pub fn update(&self, write: &GrantWrite) -> anyhow::Result<()> {
        let (terms, folder) = (&write.terms, self.folder(&write.terms.id)?);
        self.change(|contents| {
            let entry = contents
                .grants
                .entry(folder.clone())
                .or_insert_with(|| Entry { write: write.clone(), limits: None });
            if entry.write.revision > write.revision {
                return Ok(());
            }
            entry.write.clone_from(write);
            let in_force = if terms.container_id.is_some() {
                self.ledgers.open(&terms.id, &folder);
                let library = self.preload_partition_library(&folder, terms);
                // It is opened anew, because that shows if the file has been deleted or changed its format.
                folder
                    .open_limits()
                    .map(|limits| folder::apply(entry.limits.insert(limits), terms))
                    .and(library)
            } else {
                self.ledgers.close(&terms.id);
                entry.limits = None;
                Ok(())
            };
            // The limits file wins when the two differ, and the next repair tries again.
            if let Err(error) = json::write_if_different(&folder.grant_file(), terms) {
                tracing::warn!("{error:#}");
            }
            contents.unsynced.push(folder.grant_file());
            in_force
        })
    }

    fn preload_partition_library(&self, folder: &GrantFolder, terms: &Terms) -> anyhow::Result<()> {
        let preloaded = terms.compute.confines().then(|| folder.preload(&self.root, PARTITION_FILE));
        preloaded.unwrap_or(Ok(())).context("the partition library is missing from the node")
    }

    pub fn remove(&self, id: &GrantId, revision: u64) -> anyhow::Result<()> {
        let folder = self.folder(id)?;
        self.change(|contents| {
            if contents.grants.get(&folder).is_some_and(|entry| entry.write.revision > revision) {
                return Ok(());
            }
            contents.grants.remove(&folder);
            self.ledgers.close(id);
            self.remove_folder(&folder)
        })
    }

    pub fn save_record(&self, record: NodeRecord) -> anyhow::Result<()> {
        self.change(|contents| {
            contents.record = record;
            json::write_if_different(&self.root.join(RECORD_FILE), &contents.record)
        })
    }

    pub fn occupied_pieces(&self, id: &GrantId, gpu: &GpuUuid) -> anyhow::Result<u64> {
        self.folder(id)?.occupied_pieces(gpu)
    }

    /// Does the slow work that creations and changes have left for later.
    pub fn catch_up(&self) {
        while self.is_open() && self.spares.add_one() {}
        self.spares.delete_discarded();
        // A grant must survive a power cut. A lost one is rebuilt from the pod's annotations, which may ask for a
        // larger request than was granted.
        for path in self.change(|contents| Ok(mem::take(&mut contents.unsynced))).unwrap_or_default() {
            _ = File::open(path).and_then(|file| file.sync_all());
        }
    }

    pub fn folder(&self, id: &GrantId) -> anyhow::Result<GrantFolder> {
        GrantFolder::of(&self.root, id)
    }

    /// The folder that opens a gate, if it is mounted in place of the outer volume.
    pub fn open_gate(&self) -> PathBuf {
        self.root.join(OPEN_GATE)
    }

    pub(super) fn change<T>(
        &self,
        change: impl FnOnce(&mut Contents) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        change(lock(&self.contents).as_mut().context(NOT_IN_CHARGE)?)
    }

    pub(super) fn make_folders(&self) -> anyhow::Result<()> {
        let folders = [self.root.join(GRANTS), self.open_gate().join(gate::INNER_NAME)];
        (leftovers::unmark(&self.root)
            .and_then(|()| folders.iter().try_for_each(|path| files::make_folder(path))))
        .with_context(|| format!("cannot write to {}", self.root.display()))
    }

    pub(super) fn remove_folder(&self, folder: &GrantFolder) -> anyhow::Result<()> {
        // On a full disk the move can fail, and the deletion is needed most.
        let removed =
            self.spares.move_away(folder).or_else(|_| ignore_missing(fs::remove_dir_all(&folder.0)));
        removed.with_context(|| format!("cannot remove {}", folder.0.display()))
    }

    pub(super) fn grant_folders(&self) -> anyhow::Result<Vec<GrantFolder>> {
        let entries = fs::read_dir(self.root.join(GRANTS));
        let folders =
            entries.and_then(|entries| entries.map(|entry| Ok(GrantFolder(entry?.path()))).collect());
        folders.with_context(|| format!("cannot list the grants in {}", self.root.display()))
    }
}
