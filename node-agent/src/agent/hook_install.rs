//! Copies the hook to the node.

use std::{collections::BTreeSet, fs, io, path::Path};

use anyhow::Context;

use crate::files;

/// The hook is this program. It runs on the node, whose glibc may be older, so its loader and libraries go with it.
/// Returns the command that starts it.
pub(super) fn install_hook(folder: &Path) -> anyhow::Result<Vec<String>> {
    files::make_folder(folder)?;
    let (maps, program) = (fs::read_to_string("/proc/self/maps")?, std::env::current_exe()?);
    let mapped: BTreeSet<_> =
        maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).collect();
    let copy = |source: &Path| {
        let destination = folder.join(source.file_name().unwrap_or_default());
        files::install(source, &destination).map(|()| destination.display().to_string())
    };
    let libraries = mapped
        .into_iter()
        .filter(|path| path.to_string_lossy().contains(".so"))
        .map(copy)
        .collect::<io::Result<Vec<_>>>()?;
    let loader = libraries
        .into_iter()
        .find(|path| path.contains("/ld-linux"))
        .context("this program has no loader")?;
    Ok(vec![loader, "--library-path".into(), folder.display().to_string(), copy(&program)?, "hook".into()])
}
