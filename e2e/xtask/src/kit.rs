//! `cargo xtask gpu-kit`: the test bed as archives that unpack into one folder, whose `run` starts the checks.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;
use testbed::{Assets, Run, workspace};

const LARGEST_ARCHIVE: u64 = 50_000_000;

/// The fetched programs, by archive. They take minutes to compress, so an archive is made again only if one is newer.
const FETCHED: [(&str, &[&str]); 5] = [
    ("api-server", &["etcd", "kube-apiserver"]),
    ("controllers", &["kube-controller-manager", "kube-scheduler"]),
    ("kubelet", &["kubelet", "kube-proxy"]),
    ("clients", &["kubectl", "helm"]),
    (
        "runtime",
        &["containerd", "containerd-shim-runc-v2", "ctr", "runc", "bridge", "host-local", "loopback"],
    ),
];

pub(crate) fn pack() -> anyhow::Result<()> {
    let output = workspace().join("target/gpu-kit");
    let assets = Assets::at(workspace().join("target/gpu-kit-assets")).build(true)?;
    fs::create_dir_all(&output)?;

    for (name, programs) in FETCHED {
        let archive = output.join(format!("{name}.tar.xz"));
        let sources = programs
            .iter()
            .map(|program| fs::canonicalize(assets.path("bin").join(program)))
            .collect::<Result<Vec<_>, _>>()?;
        let packed_at = fs::metadata(&archive).and_then(|archive| archive.modified()).ok();
        // A fetched program keeps its package's modification time, so only its creation time shows that it is new.
        let is_packed = |source| {
            fs::metadata(source).and_then(|file| file.created()).is_ok_and(|time| Some(time) < packed_at)
        };
        if !sources.iter().all(is_packed) {
            compress(&archive, |stage| {
                sources.iter().zip(programs).try_for_each(|(source, name)| stage_program(source, name, stage))
            })?;
        }
    }
    compress(&output.join("aliquot.tar.xz"), |stage| stage_the_rest(&assets, stage))?;

    println!(
        "On the GPU machine, as root, unpack every archive in {} into one folder, and start ./run there.",
        output.display()
    );
    Ok(())
}

fn compress(archive: &Path, fill: impl FnOnce(&Path) -> anyhow::Result<()>) -> anyhow::Result<()> {
    eprintln!("Packing {}", archive.display());
    let (stage, partial) = (archive.with_file_name("stage"), archive.with_file_name("partial"));
    _ = fs::remove_dir_all(&stage);
    fs::create_dir_all(stage.join("bin")).and_then(|()| fs::create_dir(stage.join("lib")))?;
    fill(&stage)?;
    Command::new("tar")
        .args(["--create", "--use-compress-program=xz -T0 -3", "--file"])
        .arg(&partial)
        .arg("--directory")
        .arg(&stage)
        .arg(".")
        .run()?;
    let size = fs::metadata(&partial)?.len();
    ensure!(size < LARGEST_ARCHIVE, "{} would be {size} bytes; split it", archive.display());
    Ok(fs::rename(partial, archive).and_then(|()| fs::remove_dir_all(stage))?)
}

/// Copies a program, and the libraries that came with it.
fn stage_program(source: &Path, name: &str, stage: &Path) -> anyhow::Result<()> {
    fs::copy(source, stage.join("bin").join(name))?;
    // ldd fails on a static program.
    let listing = Command::new("ldd").arg(source).read().unwrap_or_default();
    for library in listing.split_whitespace().map(PathBuf::from).filter(|path| path.starts_with(workspace()))
    {
        fs::copy(&library, stage.join("lib").join(library.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

fn stage_the_rest(assets: &Assets, stage: &Path) -> anyhow::Result<()> {
    let folders = ["lib", "images", "chart", "gpu", "examples"].map(|folder| assets.path(folder));
    Command::new("cp").args(["--recursive", "--dereference"]).args(folders).arg(stage).run()?;
    for entry in fs::read_dir(assets.path("bin"))? {
        let (name, source) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let (target, copy) = (fs::read_link(&source)?, stage.join("bin").join(&name));
        if target.is_relative() {
            symlink(target, copy)?;
        } else if !FETCHED.iter().any(|(_, programs)| programs.iter().any(|program| name == *program)) {
            fs::copy(source, copy)?;
        }
    }
    fs::write(stage.join("run"), include_str!("../../gpu/run.sh"))?;
    Ok(fs::set_permissions(stage.join("run"), fs::Permissions::from_mode(0o755))?)
}
