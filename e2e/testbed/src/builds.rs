//! Finds the workspace, and runs cargo in it.

use std::{env, ffi::OsString, fs, path::Path, process::Command};

use crate::process::Run;

pub fn workspace() -> &'static Path {
    let testbed = Path::new(env!("CARGO_MANIFEST_DIR"));
    testbed.ancestors().nth(2).unwrap_or(testbed)
}

/// Cargo, in the workspace, with arguments that hold no spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new("cargo");
    command
        .args(arguments.split(' '))
        .current_dir(workspace())
        .env("CARGO_TARGET_DIR", workspace().join("target"));
    // `cargo run` sets these for us. Some build scripts watch them, and would run again for each caller.
    let set_by_cargo = |name: &OsString| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
    };
    for name in env::vars_os().map(|(name, _)| name).filter(set_by_cargo) {
        command.env_remove(name);
    }
    command
}

/// Builds the workspace, and writes the product's image to `archive`.
pub fn build_product(archive: &Path) -> anyhow::Result<()> {
    cargo("build --locked --release --workspace").run()?;
    cargo("build --locked --profile tenant --package aliquot-guard --package aliquot-partition").run()?;
    archive.parent().map_or(Ok(()), fs::create_dir_all)?;
    aliquot_image::product(&workspace().join("target"))?.write(archive)
}
