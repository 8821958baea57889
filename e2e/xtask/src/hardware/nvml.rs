//! The judge of the hardware checks: NVML, sampled from outside the cluster by `e2e/gpu/nvml_watch.py`.

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::Context;
use testbed::{Assets, Pod, figure};

pub(super) struct NvmlWatch(RefCell<(Child, BufReader<ChildStdout>)>);

/// While this exists, NVML is sampled without pause. That slows other calls to the driver, so no timed check has one.
pub(super) struct Peaks<'a>(&'a NvmlWatch);

/// One container's processes together, in MiB.
pub(super) struct Usage {
    pub(super) now: u64,
    /// All that is in use on the card, by anyone.
    pub(super) card: u64,
}

impl NvmlWatch {
    /// The sampler ends when its input does.
    pub(super) fn start(assets: &Assets) -> anyhow::Result<Self> {
        let mut child = Command::new("python3")
            .arg(assets.path("gpu/nvml_watch.py"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the sampler has no output")?);
        Ok(Self(RefCell::new((child, answers))))
    }

    pub(super) fn track_peaks(&self) -> anyhow::Result<Peaks<'_>> {
        self.ask("track").map(|_| Peaks(self))
    }

    pub(super) fn usage(&self, pod: &Pod<'_>) -> anyhow::Result<Usage> {
        Usage::from_answer(&self.ask_about(pod)?)
    }

    pub(super) fn card(&self) -> anyhow::Result<u64> {
        figure(&self.ask("none")?, "card_mib")
    }

    fn ask_about(&self, pod: &Pod<'_>) -> anyhow::Result<String> {
        let object = pod.object()?;
        let id = object["status"]["containerStatuses"][0]["containerID"]
            .as_str()
            .and_then(|id| id.rsplit('/').next());
        self.ask(id.context("the pod has no container")?)
    }

    fn ask(&self, line: &str) -> anyhow::Result<String> {
        let (child, answers) = &mut *self.0.borrow_mut();
        writeln!(child.stdin.as_mut().context("the sampler has no input")?, "{line}")?;
        let mut answer = String::new();
        answers.read_line(&mut answer)?;
        Ok(answer)
    }
}

impl Usage {
    fn from_answer(answer: &str) -> anyhow::Result<Self> {
        Ok(Self { now: figure(answer, "now_mib")?, card: figure(answer, "card_mib")? })
    }
}

impl Peaks<'_> {
    /// The most that the container has held since the last question about it, in MiB, and what it holds now.
    pub(super) fn of(&self, pod: &Pod<'_>) -> anyhow::Result<(u64, Usage)> {
        let answer = self.0.ask_about(pod)?;
        Ok((figure(&answer, "peak_mib")?, Usage::from_answer(&answer)?))
    }
}

impl Drop for Peaks<'_> {
    fn drop(&mut self) {
        // If the sampler has died, the next question fails.
        _ = self.0.ask("stop");
    }
}
