//! What the agent copies to the node: the two libraries, and the hook.
//!
//! The hook is this program. It runs on the node, whose glibc may be older, so its loader and libraries go with it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use aliquot_ledger::{GUARD_FILE, PARTITION_FILE};
use anyhow::{Context, ensure};
use rustix::fs::OFlags;

use crate::{files, lock};

pub(super) const HOOK_FOLDER: &str = "hook";

pub(super) struct Programs {
    /// Each file's place on the node, and where it comes from.
    sources: BTreeMap<PathBuf, PathBuf>,
    /// Every container has a link to the same copy of a library. While that is open here, no tenant can take a lease
    /// on it, which would stall the start of every other tenant's programs.
    installed: Mutex<Vec<File>>,
    pub(super) hook_command: Vec<String>,
}

impl Programs {
    /// Must be called before NVML is loaded. Every library loaded by then is copied for the hook, which does not need
    /// NVML.
    pub(super) fn find(root: &Path, guard: &Path) -> anyhow::Result<Self> {
        let (maps, program, folder) =
            (fs::read_to_string("/proc/self/maps")?, std::env::current_exe()?, root.join(HOOK_FOLDER));
        let libraries =
            maps.lines().filter_map(|line| line.get(line.find('/')?..)).filter(|path| path.contains(".so"));
        let loader = libraries
            .clone()
            .find(|path| path.contains("/ld-linux"))
            .context("this program has no loader")?;
        let place = |source: &Path| folder.join(source.file_name().unwrap_or_default());
        let words =
            [place(loader.as_ref()), "--library-path".into(), folder.clone(), place(&program), "hook".into()];

        let hook =
            libraries.map(PathBuf::from).chain([program.clone()]).map(|source| (place(&source), source));
        let preloaded = [
            (root.join(GUARD_FILE), guard.into()),
            (root.join(PARTITION_FILE), guard.with_file_name(PARTITION_FILE)),
        ];
        Ok(Self {
            sources: hook.chain(preloaded).collect(),
            installed: Mutex::default(),
            hook_command: words.iter().map(|word| word.display().to_string()).collect(),
        })
    }

    /// Running containers have their own links to the libraries, so replacing these leaves them the old ones.
    pub(super) fn install(&self) -> anyhow::Result<()> {
        let install = |(place, source): (&PathBuf, &PathBuf)| {
            let installed = files::make_folder(place.parent().unwrap_or(place))
                .and_then(|()| files::install(source, place));
            (installed.and_then(|()| files::open_nonblocking(place, OFlags::RDONLY)))
                .with_context(|| format!("cannot copy {} to the node", source.display()))
        };
        *lock(&self.installed) = self.sources.iter().map(install).collect::<anyhow::Result<_>>()?;
        Ok(())
    }

    /// Runs the installed hook through the node's own mounts, as the runtime will. The agent's mount of the folder may
    /// have other flags than the node's, so the path goes through the root of the agent's parent process, which belongs
    /// to the runtime.
    pub(super) fn try_hook(&self) -> anyhow::Result<()> {
        let node = format!("/proc/{}/root", std::os::unix::process::parent_id());
        let on_node =
            |word: &String| if word.starts_with('/') { format!("{node}{word}") } else { word.clone() };
        let mut words = self.hook_command.iter().map(on_node);
        let output = Command::new(words.next().unwrap_or_default()).args(words).arg("--help").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Goes by sizes alone, which is cheap enough to do often.
    pub(super) fn are_in_place(&self) -> bool {
        let size = |path| fs::metadata(path).ok().map(|file| file.len());
        self.sources.iter().all(|(place, source)| size(place) == size(source))
    }
}
