//! Looks at a container as its program will see it. Asking the runtime for a mount proves nothing: a volume, or a
//! link in the image, can put something else at that path.

use std::{
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use aliquot_host::store::GrantFolder;
use aliquot_ledger::{CONTAINER_FOLDER, GUARD_FILE, LEDGER_FILE, LIMITS_FILE};
use anyhow::{Context, bail, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstatvfs, openat2};
use serde::Deserialize;

pub(crate) const PRELOAD_LIST: &str = "/etc/ld.so.preload";

/// The parts of the container's OCI spec that the hook reads.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Spec {
    pub(super) root: Root,
    mounts: Vec<Mount>,
    process: Process,
}

#[derive(Default, Deserialize)]
pub(super) struct Root {
    pub(super) path: PathBuf,
}

#[derive(Deserialize)]
struct Mount {
    destination: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    user: User,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct User {
    uid: u32,
    gid: u32,
    additional_gids: Vec<u32>,
}

pub(super) struct View<'a> {
    root: File,
    spec: &'a Spec,
}

impl<'a> View<'a> {
    /// When the hook runs, the container's mounts are in place under `image` in its own mount namespace, but that
    /// folder is not yet its root.
    pub(super) fn of(pid: u32, image: &Path, spec: &'a Spec) -> anyhow::Result<Self> {
        let open = || File::open(format!("/proc/{pid}/root{}", fs::canonicalize(image)?.display()));
        Ok(Self { root: open().context("cannot look into the container")?, spec })
    }

    /// Checks that each of the grant's files is the one that the container finds at its path, and can use.
    pub(super) fn check_grant(&self, grant: &GrantFolder, has_preload_list: bool) -> anyhow::Result<()> {
        let libraries = grant.preloaded().context("the container's files are missing from the node")?;
        let ledger = libraries.iter().any(|name| name == GUARD_FILE).then_some(LEDGER_FILE);
        for name in libraries.iter().map(String::as_str).chain([LIMITS_FILE]).chain(ledger) {
            let file =
                self.check_file(&Path::new(CONTAINER_FOLDER).join(name), &grant.shared().join(name))?;
            let flags = fstatvfs(&file)?.f_flag;
            ensure!(
                !libraries.iter().any(|library| library == name)
                    || !flags.contains(StatVfsMountFlags::NOEXEC),
                "the container cannot load {name}, because the agent's folder on the node is mounted noexec; mount \
                 it without that option"
            );
            ensure!(
                name != LEDGER_FILE || !flags.contains(StatVfsMountFlags::RDONLY),
                "the container cannot write its ledger; check that the agent's folder on the node is writable"
            );
        }
        if has_preload_list {
            self.check_file(Path::new(PRELOAD_LIST), &grant.preload_list())?;
        }
        Ok(())
    }

    pub(super) fn check_gpu(&self, minor: u32) -> anyhow::Result<()> {
        for device in ["/dev/nvidiactl".to_owned(), format!("/dev/nvidia{minor}")] {
            ensure!(
                self.open(Path::new(&device)).is_some(),
                "the container did not get its GPU, as it has no {device}; run it with the NVIDIA runtime class and \
                 no volume over /dev, and set deviceListStrategy if that runtime ignores NVIDIA_VISIBLE_DEVICES"
            );
        }
        Ok(())
    }

    fn check_file(&self, path: &Path, source: &Path) -> anyhow::Result<File> {
        let expected =
            fs::metadata(source).with_context(|| format!("{} is missing from the node", source.display()))?;
        let is_expected = |file: &File| file.metadata().is_ok_and(|found| is_same(&found, &expected));
        let Some(file) = self.open(path).filter(is_expected) else {
            let covered: Vec<_> = path.ancestors().filter_map(|part| self.metadata(part)).collect();
            let is_over = |Mount { destination }: &&Mount| {
                let is_ours =
                    destination.starts_with(CONTAINER_FOLDER) || destination == Path::new(PRELOAD_LIST);
                let mounted = self.metadata(destination).filter(|_| !is_ours);
                mounted.is_some_and(|mounted| covered.iter().any(|part| is_same(part, &mounted)))
            };
            match self.spec.mounts.iter().rev().find(is_over) {
                Some(mount) => bail!(
                    "the volume at {} hides {}, which holds the container to its limit; mount it at another path",
                    mount.destination.display(),
                    path.display()
                ),
                None => bail!(
                    "a volume or a link in the image hides {}, which holds the container to its limit; remove it",
                    path.display()
                ),
            }
        };
        let mut folders =
            path.ancestors().skip(1).filter_map(|folder| Some((folder, self.metadata(folder)?)));
        let user = &self.spec.process.user;
        if let Some((folder, _)) = folders.find(|(_, folder)| !user.can_enter(folder)) {
            bail!(
                "user {} cannot enter {}, so its programs would not find their limit; let that user enter it",
                user.uid,
                folder.display()
            );
        }
        Ok(file)
    }

    fn metadata(&self, path: &Path) -> Option<Metadata> {
        self.open(path)?.metadata().ok()
    }

    /// Links are followed as inside the container, and nothing is really opened.
    fn open(&self, path: &Path) -> Option<File> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // The kernel gives up on a path with `..` whenever anything on the node is mounted or renamed meanwhile.
        let mut attempts = (0..100).map(|_| openat2(&self.root, path, OFlags::PATH, Mode::empty(), resolve));
        attempts.find(|result| !matches!(result, Err(rustix::io::Errno::AGAIN)))?.ok().map(File::from)
    }
}

impl User {
    fn can_enter(&self, folder: &Metadata) -> bool {
        let is_in_group = self.gid == folder.gid() || self.additional_gids.contains(&folder.gid());
        let bit = if self.uid == folder.uid() {
            0o100
        } else if is_in_group {
            0o010
        } else {
            0o001
        };
        self.uid == 0 || folder.mode() & bit != 0
    }
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

#[cfg(test)]
mod tests {
    use std::{
        fs::Permissions,
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;

    /// Checks a container in which hard links stand in for the mounts, after `change` has altered its root.
    fn check(change: impl FnOnce(&Path)) -> anyhow::Result<()> {
        let node = tempfile::tempdir().unwrap();
        let (grant, root) = (GrantFolder(node.path().join("grant")), node.path().join("root"));
        for folder in [grant.shared(), root.join("run/aliquot"), root.join("etc"), root.join("var")] {
            fs::create_dir_all(folder).unwrap();
        }
        for name in [GUARD_FILE, LEDGER_FILE, LIMITS_FILE] {
            fs::write(grant.shared().join(name), "").unwrap();
            fs::hard_link(grant.shared().join(name), root.join("run/aliquot").join(name)).unwrap();
        }
        fs::write(grant.preload_list(), format!("{CONTAINER_FOLDER}/{GUARD_FILE}\n")).unwrap();
        fs::hard_link(grant.preload_list(), root.join("etc/ld.so.preload")).unwrap();
        symlink("../run", root.join("var/run")).unwrap();
        for folder in ["", "run", "run/aliquot", "etc"] {
            fs::set_permissions(root.join(folder), Permissions::from_mode(0o755)).unwrap();
        }
        change(&root);
        let spec = serde_json::json!({
            "mounts": [{ "destination": "/var/run" }, { "destination": "/run/aliquot" }],
            "process": { "user": { "uid": 54321, "gid": 54321 } },
        });
        let spec = serde_json::from_value(spec).unwrap();
        View::of(std::process::id(), &root, &spec)?.check_grant(&grant, true)
    }

    #[test]
    fn a_container_that_would_not_find_its_limit_is_told_the_cause() {
        check(|_| {}).unwrap();
        let hide: fn(&Path) = |root| fs::remove_dir_all(root.join("run/aliquot")).unwrap();
        let imitate: fn(&Path) = |root| {
            fs::write(root.join("copy"), "").unwrap();
            fs::rename(root.join("copy"), root.join("etc/ld.so.preload")).unwrap();
        };
        let close: fn(&Path) =
            |root| fs::set_permissions(root.join("etc"), Permissions::from_mode(0o700)).unwrap();
        for (change, cause) in [
            (hide, "the volume at /var/run hides"),
            (imitate, "hides /etc/ld.so.preload"),
            (close, "user 54321 cannot enter /etc"),
        ] {
            let error = check(change).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
