//! The agent's folder on the node.
//!
//! ```text
//! libaliquot_guard.so                this release's guard
//! grants/<pod UID>_<container>/
//!     grant.json                     the grant, for the agent
//!     ld.so.preload                  mounted at /etc/ld.so.preload
//!     shared/                        mounted read-only at /run/aliquot
//!         limits, ledger, libaliquot_guard.so
//! ```

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use aliquot_ledger::{
    CONTAINER_FOLDER, GUARD_FILE, LEDGER_FILE, LEDGER_SIZE, LIMITS_FILE, LIMITS_SIZE, Limits,
};
use anyhow::{Context, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::grant::{Grant, GrantKey};

const GRANT_FILE: &str = "grant.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    #[serde(flatten)]
    grant: Grant,
}

pub(super) struct Store {
    guard: PathBuf,
    grants: PathBuf,
}

/// The node's paths of what a container mounts.
pub(super) struct ContainerFiles {
    pub(super) shared: PathBuf,
    pub(super) preload: PathBuf,
}

impl Store {
    pub(super) fn open(root: &Path, guard: &Path) -> anyhow::Result<Self> {
        let store = Self { guard: root.join(GUARD_FILE), grants: root.join("grants") };
        let library =
            fs::read(guard).with_context(|| format!("cannot read the guard at {}", guard.display()))?;
        // Running containers have their own links to the guard, so replacing it leaves them the old one.
        let prepared = folder(&store.grants, 0o755)
            .and_then(|()| replace(&store.guard, 0o755, |mut file| file.write_all(&library)));
        prepared.with_context(|| format!("cannot write to {}", root.display()))?;
        Ok(store)
    }

    /// The grants of an earlier run. One that cannot be read is logged and left on the disk.
    pub(super) fn load(&self) -> anyhow::Result<BTreeMap<GrantKey, Grant>> {
        let mut grants = BTreeMap::new();
        for entry in
            fs::read_dir(&self.grants).with_context(|| format!("cannot list {}", self.grants.display()))?
        {
            let path = entry?.path().join(GRANT_FILE);
            match read_grant(&path) {
                Ok(grant) => _ = grants.insert(grant.key(), grant),
                Err(error) => tracing::warn!(path = %path.display(), "cannot read a grant: {error:#}"),
            }
        }
        Ok(grants)
    }

    /// Writes a grant, and fresh files for a container that is about to start under it.
    pub(super) fn prepare(&self, grant: &Grant) -> anyhow::Result<()> {
        let files = self.files(&grant.key())?;
        let write = || -> io::Result<()> {
            folder(&files.shared, 0o755)?;
            let guard = files.shared.join(GUARD_FILE);
            ignore_missing(fs::remove_file(&guard))?;
            fs::hard_link(&self.guard, &guard)?;
            replace(&files.preload, 0o644, |mut file| writeln!(file, "{CONTAINER_FOLDER}/{GUARD_FILE}"))?;
            // Processes of any user share the ledger.
            replace(&files.shared.join(LEDGER_FILE), 0o666, |file| allocate(file, LEDGER_SIZE))?;
            replace(&files.shared.join(LIMITS_FILE), 0o644, |file| allocate(file, LIMITS_SIZE))
        };
        write()
            .with_context(|| format!("cannot write the container's files in {}", files.shared.display()))?;
        self.save(grant)
    }

    /// Writes a grant, and puts its figures in force for the container's running processes.
    pub(super) fn save(&self, grant: &Grant) -> anyhow::Result<()> {
        let path = self.folder(&grant.key())?.join(GRANT_FILE);
        let text = serde_json::to_vec_pretty(&Stored { format: FORMAT, grant: grant.clone() })?;
        replace(&path, 0o600, |mut file| file.write_all(&text))
            .with_context(|| format!("cannot write {}", path.display()))?;
        self.limits(&grant.key())?.set(grant.request.bytes(), grant.limit.bytes());
        Ok(())
    }

    pub(super) fn remove(&self, key: &GrantKey) -> anyhow::Result<()> {
        let folder = self.folder(key)?;
        ignore_missing(fs::remove_dir_all(&folder))
            .with_context(|| format!("cannot remove {}", folder.display()))
    }

    pub(super) fn files(&self, key: &GrantKey) -> anyhow::Result<ContainerFiles> {
        let folder = self.folder(key)?;
        Ok(ContainerFiles { shared: folder.join("shared"), preload: folder.join("ld.so.preload") })
    }

    fn limits(&self, key: &GrantKey) -> anyhow::Result<Limits> {
        let path = self.files(key)?.shared.join(LIMITS_FILE);
        let limits = Limits::open_for_writing(&CString::new(path.as_os_str().as_bytes())?);
        limits
            .map_err(|errno| io::Error::from_raw_os_error(errno.0))
            .with_context(|| format!("cannot open {}", path.display()))
    }

    fn folder(&self, key: &GrantKey) -> anyhow::Result<PathBuf> {
        // Any client of the runtime can make a sandbox, with any text for a UID.
        let name = format!("{}_{}", key.pod_uid, key.container);
        ensure!(!name.contains('/'), "{name:?} is not a pod UID and a container name");
        Ok(self.grants.join(name))
    }
}

fn read_grant(path: &Path) -> anyhow::Result<Grant> {
    let stored: Stored = serde_json::from_slice(&fs::read(path)?)?;
    ensure!(stored.format == FORMAT, "its format is {}, and this release reads {FORMAT}", stored.format);
    Ok(stored.grant)
}

fn folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}

/// Puts a new file in place of the old one at once, so that a reader sees one or the other whole.
fn replace(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let new = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fill(new.as_file())?;
    new.as_file().set_permissions(Permissions::from_mode(mode))?;
    new.persist(path).map(drop).map_err(|failure| failure.error)
}

/// Takes the disk blocks now: writing to a hole in a mapped file on a full disk would kill the tenant.
fn allocate(file: &File, size: u64) -> io::Result<()> {
    fallocate(file, FallocateFlags::empty(), 0, size)
        .or_else(|_| io::copy(&mut io::Read::take(io::repeat(0), size), &mut &*file).map(drop))
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
pub(super) mod tests {
    use aliquot_crds::{ComputeMode, Mebibytes};

    use super::*;

    /// Never edit this: nodes hold files like it, and every later release must read them.
    const FORMAT_1: &str = r#"{
        "format": 1, "namespace": "team", "pod": "trainer", "podUid": "0a1b", "container": "main", "sandboxId": "f00",
        "gpus": ["GPU-11111111-2222-3333-4444-555555555555"], "request": "954Mi", "limit": "8Gi", "mode": "sm-sharing"
    }"#;

    pub(in crate::agent) fn store_in(root: &Path, guard: &str) -> Store {
        fs::write(root.join("shipped"), guard).unwrap();
        Store::open(root, &root.join("shipped")).unwrap()
    }

    fn grant() -> Grant {
        serde_json::from_str::<Stored>(FORMAT_1).unwrap().grant
    }

    #[test]
    fn a_grant_in_format_1_opens_whole_beside_a_damaged_one() {
        let root = tempfile::tempdir().unwrap();
        let store = store_in(root.path(), "guard");
        for (name, text) in [("0a1b_main", FORMAT_1), ("damaged_main", "{\"format\": 1, ")] {
            fs::create_dir(store.grants.join(name)).unwrap();
            fs::write(store.grants.join(name).join(GRANT_FILE), text).unwrap();
        }
        let grants: Vec<_> = store.load().unwrap().into_values().collect();
        let [grant] = &grants[..] else { panic!("{grants:?}") };
        assert_eq!(
            (grant.request, grant.limit, grant.mode),
            (Mebibytes(954), Mebibytes(8192), ComputeMode::SmSharing)
        );
        assert_eq!((grant.gpus.len(), grant.sandbox_id.as_str()), (1, "f00"));
    }

    #[test]
    fn an_upgrade_keeps_grants_and_leaves_running_containers_the_old_guard() {
        let (root, grant) = (tempfile::tempdir().unwrap(), grant());
        store_in(root.path(), "old").prepare(&grant).unwrap();
        let store = store_in(root.path(), "new");
        let guard =
            || fs::read_to_string(store.files(&grant.key()).unwrap().shared.join(GUARD_FILE)).unwrap();
        assert_eq!(store.load().unwrap()[&grant.key()], grant);
        assert_eq!(store.limits(&grant.key()).unwrap().limit(), 8 << 30);
        assert_eq!(guard(), "old");
        store.prepare(&grant).unwrap();
        assert_eq!(guard(), "new");
    }

    #[test]
    fn a_missing_guard_or_a_uid_that_is_a_path_prepares_nothing() {
        let root = tempfile::tempdir().unwrap();
        let store = store_in(root.path(), "guard");
        assert!(store.prepare(&Grant { pod_uid: "../../etc".into(), ..grant() }).is_err());
        fs::remove_file(&store.guard).unwrap();
        assert!(store.prepare(&grant()).is_err());
        assert!(store.load().unwrap().is_empty());
    }
}
