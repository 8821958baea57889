//! Tries a back end's cap: a small program asks for more memory than the cap allows.
//! Under the guard, another one checks that the GPU looks no larger than the cap, and a third that memory can spill.

use std::{path::Path, time::Duration};

use aliquot_crds::{GpuUuid, Mebibytes, gpu_node::Backend};
use aliquot_ledger::{CONTAINER_FOLDER, Thread};
use aliquot_model::{Driver, Proof};
use anyhow::{Context, bail, ensure};
use tokio::process::Command;

use crate::{
    block_on, cgroups,
    cuda::{self, Program, round_trip, trial, view::View},
    nvml::{self, Nvml, Sizes},
    store,
};

const TRIAL_DEADLINE: Duration = Duration::from_mins(1);

/// An error means that nothing was learned.
pub fn prove(nvml: &Nvml, guard: &Path, backend: Backend, gpus: u32) -> anyhow::Result<Proof> {
    if backend == Backend::Driver && !nvml::is_offered(&*nvml.library()?) {
        return Ok(Proof::Failed("it needs driver r615 or later".into()));
    }
    // A full card refuses too. So the same allocation must succeed with no cap, both before and after.
    let device = device_with_room(gpus)?;
    let capped = match backend {
        Backend::Guard => under_guard(guard, device)?,
        Backend::Driver => under_driver_limit(nvml, gpus, device)?,
    };
    ensure!(is_granted(trial_command(device))?, "the GPU filled up meanwhile");
    Ok(capped.map_or_else(|error| Proof::Failed(format!("{error:#}")), |()| Proof::Passed))
}

/// An error means that nothing was learned.
pub fn try_round_trip(guard: &Path, gpu: &GpuUuid, driver: &Driver) -> anyhow::Result<Proof> {
    let driver_branch = driver.branch().context("the driver's version does not start with a number")?;
    let limits =
        store::write_empty_budget(Path::new(CONTAINER_FOLDER)).context("cannot write the trial's limit")?;
    limits.set(0, round_trip::CAP);
    limits.set_thread(Some(Thread::PausesAndSpills { driver_branch }));
    let mut trial = Program::RoundTrip.command();
    trial.env("LD_PRELOAD", guard).env("CUDA_VISIBLE_DEVICES", gpu.to_string());
    block_on(cuda::finding(trial, 2 * TRIAL_DEADLINE))
}

fn device_with_room(gpus: u32) -> anyhow::Result<u32> {
    let mut failure = String::new();
    for device in 0..gpus {
        match is_granted(trial_command(device)) {
            Ok(true) => return Ok(device),
            Ok(false) => failure = "it is full".into(),
            Err(error) => failure = format!("{error:#}"),
        }
    }
    bail!("no GPU gives 160Mi to a program with no cap ({failure})")
}

/// The outer error means that the trial could not be set up. The inner one means that the cap did not hold.
fn under_guard(guard: &Path, device: u32) -> anyhow::Result<anyhow::Result<()>> {
    let limits =
        store::write_empty_budget(Path::new(CONTAINER_FOLDER)).context("cannot write the trial's limit")?;
    limits.set(0, trial::CAP);
    let guarded = |mut command: Command| {
        command.env("LD_PRELOAD", guard);
        command
    };
    let view = Program::View { device: device.cast_signed() }.command();
    Ok(check_refusal(guarded(trial_command(device))).and_then(|()| check_view(guarded(view))))
}

/// The limit goes on the agent's own cgroup, which the trial inherits, so nothing on the node is made or changed.
fn under_driver_limit(nvml: &Nvml, gpus: u32, device: u32) -> anyhow::Result<anyhow::Result<()>> {
    let cgroup = match cgroups::path_of("self") {
        Ok(cgroup) => Path::new("/sys/fs/cgroup").join(cgroup),
        Err(error) => return Ok(Err(error)),
    };
    let library = nvml.library()?;
    // CUDA numbers the GPUs in its own way, so each gets the limit. One that has failed must not spoil the proof.
    let set = |index, sizes| nvml::set_limit(&library.device_by_index(index)?, &cgroup, sizes);
    let (capped, refused): (Vec<_>, Vec<_>) = (0..gpus)
        .map(|index| set(index, Sizes { soft: 0, hard: trial::CAP }).map(|_| index))
        .partition(Result::is_ok);
    if let Some(Err(refusal)) = refused.into_iter().next().filter(|_| capped.is_empty()) {
        return Ok(Err(refusal));
    }
    let outcome = check_refusal(trial_command(device));
    for index in capped.into_iter().flatten() {
        set(index, Sizes::UNLIMITED)?;
    }
    Ok(outcome)
}

fn check_refusal(trial: Command) -> anyhow::Result<()> {
    ensure!(!is_granted(trial)?, "an allocation above the cap was granted");
    Ok(())
}

/// From r550 the driver also publishes a GPU's size in a mapped page, which the guard cannot rewrite. If a library
/// read it there, frameworks would size their pools for the whole card.
fn check_view(view: Command) -> anyhow::Result<()> {
    let View { cuda, nvml } = block_on(cuda::finding(view, TRIAL_DEADLINE))?;
    for (library, total) in [("CUDA", Some(cuda)), ("NVML", nvml)] {
        if let Some(total) = total.filter(|&total| total > trial::CAP) {
            let [total, cap] = [total, trial::CAP].map(Mebibytes::from_bytes_rounding_up);
            bail!("{library} shows a GPU of {total} under a cap of {cap}");
        }
    }
    Ok(())
}

fn trial_command(device: u32) -> Command {
    Program::Trial { device: device.cast_signed() }.command()
}

fn is_granted(trial: Command) -> anyhow::Result<bool> {
    block_on(cuda::finding(trial, TRIAL_DEADLINE))
}
