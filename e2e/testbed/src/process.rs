//! Running programs, and waiting for what they bring about.

use std::{
    io::Write,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

/// Generous, because it only decides how long a failure takes.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(200);

pub trait Run {
    /// Runs with its output shown.
    fn run(&mut self) -> anyhow::Result<()>;

    /// Runs with this input, and returns the trimmed output. An error carries all that the program said.
    fn feed(&mut self, input: &str) -> anyhow::Result<String>;

    fn read(&mut self) -> anyhow::Result<String> {
        self.feed("")
    }
}

impl Run for Command {
    fn run(&mut self) -> anyhow::Result<()> {
        let status = self.status().with_context(|| format!("cannot run {}", self.get_program().display()))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn feed(&mut self, input: &str) -> anyhow::Result<String> {
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", self.get_program().display()))?;
        // A program that stops reading says why in its status.
        _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        let output = child.wait_with_output()?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(
            output.status.success(),
            "`{}` failed ({}):\n{stdout}{stderr}",
            describe(self),
            output.status
        );
        Ok(stdout.trim().into())
    }
}

/// The command without the wrappers that take it into the cluster, each of which ends in `--`.
fn describe(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    let last_wrapper = words.iter().rposition(|word| word.starts_with("--wdns"));
    words[last_wrapper.map_or(0, |position| position + 2)..].join(" ")
}

/// Tries until `attempt` succeeds. On a timeout its last error says what was still wrong.
pub fn until<T>(goal: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(POLL),
            result => return result.with_context(|| format!("timed out waiting until {goal}")),
        }
    }
}
