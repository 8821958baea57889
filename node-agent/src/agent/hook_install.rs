//! The hook is this program. It runs on the node, whose glibc may be older, so its loader and libraries go with it.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::Context;

use crate::files;

pub(super) struct HookFiles {
    program: PathBuf,
    loader: PathBuf,
    /// The loader is one of them.
    libraries: BTreeSet<PathBuf>,
}

impl HookFiles {
    /// To be called before NVML is loaded, which the hook does not need.
    pub(super) fn of_this_program() -> anyhow::Result<Self> {
        let maps = fs::read_to_string("/proc/self/maps")?;
        let paths =
            maps.lines().filter_map(|line| line.get(line.find('/')?..)).filter(|path| path.contains(".so"));
        let loader =
            paths.clone().find(|path| path.contains("/ld-linux")).context("this program has no loader")?;
        Ok(Self {
            program: std::env::current_exe()?,
            loader: loader.into(),
            libraries: paths.map(Into::into).collect(),
        })
    }

    pub(super) fn install(&self, folder: &Path) -> io::Result<()> {
        files::make_folder(folder)?;
        self.libraries
            .iter()
            .chain([&self.program])
            .try_for_each(|source| files::install(source, &copy_in(folder, source)))
    }

    pub(super) fn command(&self, folder: &Path) -> Vec<String> {
        let words = [
            copy_in(folder, &self.loader),
            "--library-path".into(),
            folder.into(),
            copy_in(folder, &self.program),
            "hook".into(),
        ];
        words.iter().map(|word| word.display().to_string()).collect()
    }
}

fn copy_in(folder: &Path, source: &Path) -> PathBuf {
    folder.join(source.file_name().unwrap_or_default())
}
