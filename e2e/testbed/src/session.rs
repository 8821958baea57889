//! A program in a pod that answers each line of input with a line.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
};

use anyhow::{Context, ensure};

use crate::{Pod, assets::UNGUARDING_LIBRARY, process::PATIENCE};

/// Dropping it ends the program's input, and waits for the program.
pub struct Session {
    kubectl: Child,
    answers: Receiver<String>,
}

impl Pod<'_> {
    /// Starts a command whose words hold no spaces.
    pub fn session(&self, command: &str) -> anyhow::Result<Session> {
        // Over a WebSocket, kubectl cannot close an input that has been quiet for a minute.
        let mut exec = self.exec();
        exec.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "false");
        let mut kubectl =
            exec.args(command.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(kubectl.stdout.take().context("kubectl has no output")?);
        let (sender, answers) = mpsc::sync_channel(1);
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Session { kubectl, answers })
    }

    /// Starts a `probe shell`, and has it take these steps.
    pub fn probe(&self, steps: &[&str]) -> anyhow::Result<Session> {
        let mut session = self.session("probe shell")?;
        session.take(steps).map(|()| session)
    }

    /// The same, in a process whose calls to the driver the guard does not see.
    pub fn unguarded_probe(&self, steps: &[&str]) -> anyhow::Result<Session> {
        let mut session = self.session(&format!("env LD_PRELOAD={UNGUARDING_LIBRARY} probe shell"))?;
        session.take(steps).map(|()| session)
    }
}

impl Session {
    pub fn ask(&mut self, line: &str) -> anyhow::Result<String> {
        self.tell(line).and_then(|()| self.answer()).with_context(|| format!("no answer to {line:?}"))
    }

    pub fn tell(&mut self, line: &str) -> anyhow::Result<()> {
        Ok(writeln!(self.kubectl.stdin.as_mut().context("the session has ended")?, "{line}")?)
    }

    pub fn answer(&mut self) -> anyhow::Result<String> {
        Ok(self.answers.recv_timeout(PATIENCE)?)
    }

    /// Takes steps that must all succeed.
    pub fn take(&mut self, steps: &[&str]) -> anyhow::Result<()> {
        steps.iter().try_for_each(|step| {
            let answer = self.ask(step)?;
            ensure!(answer == "ok", "{step}: {answer}");
            Ok(())
        })
    }

    /// Waits until something else has ended the program with SIGKILL.
    pub fn wait_until_killed(mut self) -> anyhow::Result<()> {
        ensure!(
            self.answers.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected),
            "the program is still running"
        );
        let input = self.kubectl.stdin.take();
        let status = self.kubectl.wait()?;
        drop(input);
        ensure!(status.code() == Some(137), "the program ended with {status}");
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.kubectl.stdin.take());
        while self.answers.recv_timeout(PATIENCE).is_ok() {}
    }
}
