//! The judge of the hardware checks: NVML, sampled from outside the cluster by `e2e/gpu/nvml_watch.py`.

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::Context;
use testbed::{Assets, Pod, figure};

pub(super) struct NvmlWatch(RefCell<(Child, BufReader<ChildStdout>)>);

/// One container's processes together, in MiB.
pub(super) struct Usage {
    /// The most at any sample since the last question.
    pub(super) peak: u64,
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

    pub(super) fn usage(&self, pod: &Pod<'_>) -> anyhow::Result<Usage> {
        let object = pod.object()?;
        let id = object["status"]["containerStatuses"][0]["containerID"]
            .as_str()
            .and_then(|id| id.rsplit('/').next());
        self.ask(id.context("the pod has no container")?)
    }

    pub(super) fn card(&self) -> anyhow::Result<u64> {
        self.ask("none").map(|usage| usage.card)
    }

    fn ask(&self, container: &str) -> anyhow::Result<Usage> {
        let (child, answers) = &mut *self.0.borrow_mut();
        writeln!(child.stdin.as_mut().context("the sampler has no input")?, "{container}")?;
        let mut answer = String::new();
        answers.read_line(&mut answer)?;
        Ok(Usage {
            peak: figure(&answer, "peak_mib")?,
            now: figure(&answer, "now_mib")?,
            card: figure(&answer, "card_mib")?,
        })
    }
}
