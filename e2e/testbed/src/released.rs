//! The last release, built from git history for the test of upgrades.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Run, cargo, workspace};

const COMMIT: &str = "ad53f71";
const IMAGE_NAME: &str = "aliquot.local/aliquot:0.1.0";
/// The large crates that this build cannot share with the current one. They are not optimized, which saves minutes.
const UNSHARED: [&str; 6] =
    ["aliquot-operator", "aliquot-node", "aliquot-crds", "k8s-openapi", "kube-client", "kube-core"];

pub struct Released {
    pub image: PathBuf,
    pub chart: PathBuf,
}

impl Released {
    /// What [`Released::build`] has left. The error says why there is nothing.
    pub fn find() -> Result<Self, String> {
        let released = Self::paths();
        if released.image.exists() {
            return Ok(released);
        }
        Err(format!("commit {COMMIT} was not built, as this copy of the source has no git history with it"))
    }

    /// Builds it once, if the git history has it. Call this before building the current programs: both builds use the
    /// same target folder, so that dependencies compile once, and the later build replaces the programs there.
    pub fn build() -> anyhow::Result<()> {
        let git = |arguments: &[&str]| Command::new("git").args(arguments).current_dir(workspace()).read();
        if Self::find().is_ok() || git(&["cat-file", "commit", COMMIT]).is_err() {
            return Ok(());
        }
        eprintln!("Building the last release, {COMMIT}");
        let (folder, image) = (Self::folder(), Self::paths().image);
        fs::create_dir_all(&folder)?;
        git(&["archive", &format!("--output={}/source.tar", folder.display()), COMMIT])?;
        Command::new("tar").args(["--extract", "--file=source.tar"]).current_dir(&folder).run()?;
        let mut programs =
            cargo("build --locked --release --workspace --bin aliquot-operator --bin aliquot-node");
        let unoptimized = UNSHARED.map(|name| format!("--config=profile.release.package.{name}.opt-level=0"));
        programs.args(unoptimized).current_dir(&folder).run()?;
        // Cargo puts no hash in a shared library's file name. In a shared target folder, it would take the released
        // library for the current one.
        let libraries = "build --locked --profile tenant --package aliquot-guard --package aliquot-partition";
        cargo(libraries).arg("--target-dir=target").current_dir(&folder).run()?;
        fs::create_dir_all(folder.join("target/release"))?;
        for program in ["aliquot-operator", "aliquot-node"].map(|name| Path::new("target/release").join(name))
        {
            fs::copy(workspace().join(&program), folder.join(&program))?;
        }
        aliquot_image::product_named(IMAGE_NAME, &folder.join("target"))?.write(&image)
    }

    fn paths() -> Self {
        Self { image: Self::folder().join("image.tar"), chart: Self::folder().join("charts/aliquot") }
    }

    fn folder() -> PathBuf {
        workspace().join("target/released").join(COMMIT)
    }
}
