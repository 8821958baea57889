//! Starts and stops the cluster's daemons by name, and inspects any of its processes through /proc.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::ensure;

use super::Cluster;
use crate::{Run, until};

/// A process in the cluster. Once it has exited, its files read as empty.
pub struct Process {
    /// The PID in the cluster's own PID namespace.
    pub pid: u32,
    folder: PathBuf,
}

impl Cluster {
    /// Starts a program in the background, on a node or beside the control plane, with a log and a PID file.
    pub fn daemon(&self, name: &str, node: Option<u32>, words: &[&str]) -> anyhow::Result<()> {
        self.write(&format!("{name}.command"), &serde_json::json!([node, words]))?;
        let setsid = node.map_or_else(|| self.command("setsid"), |node| self.node_command(node, "setsid"));
        Self::detach(setsid, name, words)
    }

    pub(super) fn detach(mut setsid: Command, name: &str, words: &[&str]) -> anyhow::Result<()> {
        // Each script writes the PID file before it closes its output, so the file exists when `read` returns.
        let script = if name.starts_with("kubelet") {
            // Kubelet 1.34 can panic on races of its own: at its start with DRA, and at a forced deletion when pods
            // have no cgroups. On a real node systemd restarts it.
            include_str!("../../cluster/supervise.sh")
        } else {
            r#"echo $$ >"$0.pid"; exec "$@" </dev/null >>"logs/$0.log" 2>&1"#
        };
        setsid.args(["--fork", "sh", "-c", script, name]).args(words).read().map(drop)
    }

    /// Everything that a daemon has printed, over all of its restarts.
    pub fn daemon_log(&self, daemon: &str) -> anyhow::Result<String> {
        Ok(fs::read_to_string(self.folder.join(format!("logs/{daemon}.log")))?)
    }

    /// Sends a signal to one of the cluster's own programs, such as `containerd1` or `api-server`.
    pub fn signal(&self, daemon: &str, signal: &str) -> anyhow::Result<()> {
        self.signal_process(self.pid_of(daemon)?, signal)
    }

    pub fn signal_process(&self, pid: u32, signal: &str) -> anyhow::Result<()> {
        self.command("busybox").args(["kill", "-s", signal, &pid.to_string()]).read().map(drop)
    }

    pub fn stop_daemon(&self, daemon: &str, signal: &str) -> anyhow::Result<()> {
        self.signal(daemon, signal)?;
        until(&format!("{daemon} has stopped"), || {
            ensure!(!self.is_running(daemon), "it is still running");
            Ok(())
        })
    }

    pub fn is_running(&self, daemon: &str) -> bool {
        self.pid_of(daemon).is_ok_and(|pid| self.process(pid).folder.exists())
    }

    pub fn start_again(&self, daemon: &str) -> anyhow::Result<()> {
        let record = fs::read(self.folder.join(format!("{daemon}.command")))?;
        let (node, words): (Option<u32>, Vec<String>) = serde_json::from_slice(&record)?;
        self.daemon(daemon, node, &words.iter().map(String::as_str).collect::<Vec<_>>())
    }

    pub fn process(&self, pid: u32) -> Process {
        Process { pid, folder: self.proc().join(pid.to_string()) }
    }

    pub fn processes(&self) -> anyhow::Result<Vec<Process>> {
        let pids =
            fs::read_dir(self.proc())?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(pids.map(|pid| self.process(pid)).collect())
    }

    /// Translates a path on a node into one that works outside the cluster.
    pub fn on_node_path(&self, node: u32, path: &str) -> anyhow::Result<PathBuf> {
        Ok(self.process(self.pid_of(&format!("node{node}"))?).folder.join(format!("root{path}")))
    }

    fn pid_of(&self, daemon: &str) -> anyhow::Result<u32> {
        Ok(fs::read_to_string(self.folder.join(format!("{daemon}.pid")))?.trim().parse()?)
    }

    fn proc(&self) -> PathBuf {
        Path::new("/proc").join(&self.init).join("root/proc")
    }
}

impl Process {
    /// One of its files in /proc.
    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join(file)).unwrap_or_default()).into()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.read("environ")
            .split('\0')
            .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    /// Whether its command starts with these words, and it is on this node. The control plane is node 0.
    pub fn runs(&self, command: &str, node: u32) -> bool {
        let place = if node == 0 { "/control".into() } else { format!("/node{node}/") };
        self.read("cmdline").replace('\0', " ").starts_with(&format!("{command} "))
            && self.read("cgroup").contains(&place)
    }

    pub fn is_stopped(&self) -> bool {
        self.read("status").contains("State:\tT")
    }

    pub fn age(&self) -> Duration {
        let stat = self.read("stat");
        let ticks = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(19)?.parse::<u64>().ok());
        let now = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime))
            .unwrap_or_default();
        ticks.map_or(Duration::ZERO, |ticks| now.saturating_sub(Duration::from_millis(ticks * 10)))
    }

    /// The CPU time that it has used, to a hundredth of a second. Threads that have ended count too.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.read("stat");
        let user_and_system = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        user_and_system.flat_map(str::parse::<u64>).map(|ticks| Duration::from_millis(ticks * 10)).sum()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(self.folder.join("fd")).map_or(0, Iterator::count)
    }
}
