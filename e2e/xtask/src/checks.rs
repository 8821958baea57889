//! `cargo xtask test`: the quickest checks first.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use testbed::{Packages, Released, Run, Source, cargo, workspace};

/// Every test that takes a kube-scheduler cluster from the pool has this in its name.
const STOCK_SCHEDULER: &str = "stock_scheduler";

pub(crate) fn run(filters: &[String]) -> anyhow::Result<()> {
    testbed::host::check()?;
    if filters.is_empty() {
        lint()?;
        install_plugin_from_git()?;
    }
    Released::build()?;
    let assets = crate::build()?;
    if filters.is_empty() {
        step(
            "helm lint",
            Command::new(assets.path("bin/helm")).args(["lint", "--strict", "charts/aliquot"]),
        )?;
        crate::generate::check(&assets)?;
        step("unit tests", &mut cargo("test --locked --release --workspace"))?;
    }
    if !filters.is_empty() {
        return step("cluster tests", cluster_tests().args(filters));
    }
    // There are two runs because in a single one, each thread would keep two clusters alive: one for each scheduler.
    step("cluster tests under the stock scheduler", cluster_tests().arg(STOCK_SCHEDULER))?;
    step("the other cluster tests", cluster_tests().args(["--skip", STOCK_SCHEDULER]))
}

fn cluster_tests() -> Command {
    let mut command = cargo("test --locked --release --workspace --test cluster -- --test-threads=5");
    // Most of a cluster is written in Go. With several clusters on few cores, these settings save much of the time that
    // it spends on collecting garbage and on waking threads.
    command.envs([("GOGC", "400"), ("GOMAXPROCS", "1")]);
    command
}

fn lint() -> anyhow::Result<()> {
    step("rustfmt", &mut cargo("fmt --all --check"))?;

    let tool =
        |name, package| Packages::in_workspace().program(name, Source::Conda(package)).map(Command::new);
    let mut scripts = files_named(&workspace().join("e2e"), "sh")?;
    scripts.push(".ci/run".into());
    step("shellcheck", tool("shellcheck", &["shellcheck=0.11"])?.args(scripts))?;
    step("ruff", tool("ruff", &["ruff=0.16"])?.arg("check"))?;
    step("ruff format", tool("ruff", &["ruff=0.16"])?.args(["format", "--check"]))?;
    step("mypy", &mut tool("mypy", &["mypy=2.3"])?)?;

    step("actionlint", tool("actionlint", &["actionlint=1.7"])?.arg(".github/workflows/release.yaml"))?;
    step(
        "cargo-deny",
        tool("cargo-deny", &["cargo-deny=0.19"])?.args(["--locked", "check", "licenses", "bans", "sources"]),
    )?;

    step("clippy", &mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    // Cargo leaves this target out of `--all-targets`, even if it is named beside it.
    step(
        "clippy, the cluster tests",
        &mut cargo("clippy --locked --workspace --test cluster -- -D warnings"),
    )?;
    step(
        "clippy, the preloaded libraries as shipped",
        &mut cargo(
            "clippy --locked --profile tenant --package aliquot-guard --package aliquot-partition -- -D warnings",
        ),
    )
}

/// Builds the last commit's plugin as a user's `cargo install` would. It is a debug build, to save minutes.
fn install_plugin_from_git() -> anyhow::Result<()> {
    let root = workspace().join("target/installed");
    let mut install = cargo("install --debug --locked --force kubectl-aliquot --git");
    step("cargo install", install.arg(format!("file://{}", workspace().display())).arg("--root").arg(&root))?;
    let help = Command::new(root.join("bin/kubectl-aliquot")).arg("--help").read()?;
    anyhow::ensure!(help.contains("doctor"), "the installed plugin says {help}");
    Ok(())
}

fn step(name: &str, command: &mut Command) -> anyhow::Result<()> {
    eprintln!("==> {name}");
    command.current_dir(workspace()).run()
}

pub(crate) fn files_named(folder: &Path, extension: &str) -> anyhow::Result<Vec<PathBuf>> {
    let mut found = vec![];
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files_named(&path, extension)?);
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    Ok(found)
}
