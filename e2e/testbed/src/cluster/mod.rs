//! Starts and stops a cluster, and runs commands inside it.
//!
//! All of it lives in one private PID namespace. The control plane and each node have their own network and mounts.

mod api;
mod control_plane;
mod driver;
mod node;
mod processes;
mod product;

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::{
        fs::{DirBuilderExt, symlink},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{ChildStdin, Command, Stdio},
};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};

pub use self::{processes::Process, product::aliquots_condition};
use crate::{Assets, Gpus, Run, Scheduler, Variant, host, until};

const NAMESPACES: &str = include_str!("../../cluster/namespaces.sh");

pub struct Plan {
    /// Holds the cluster's configuration and logs.
    pub folder: PathBuf,
    pub nodes: u32,
    pub gpus: Gpus,
    pub variant: Option<Variant>,
    pub scheduler: Scheduler,
}

pub struct Cluster {
    assets: Assets,
    folder: PathBuf,
    cgroup: PathBuf,
    scheduler: Scheduler,
    /// The PID, outside the cluster, of its first process.
    init: String,
    /// The standard input of the first process. The cluster ends when this closes.
    init_stdin: Option<ChildStdin>,
}

impl Plan {
    /// One node with simulated GPUs, kept under target/clusters.
    pub fn named(name: &str) -> Self {
        Self {
            folder: crate::workspace().join("target/clusters").join(name),
            nodes: 1,
            gpus: Gpus::SIMULATED,
            variant: None,
            scheduler: Scheduler::Kai,
        }
    }
}

impl Cluster {
    /// Starts a cluster without Aliquot. It ends with this value, or with this process.
    pub fn start(assets: Assets, plan: &Plan) -> anyhow::Result<Self> {
        host::check()?;
        host::check_visible_from_nodes(&plan.folder).and(host::check_visible_from_nodes(assets.folder()))?;
        ensure!(
            Self::find(assets.clone(), &plan.folder).is_none(),
            "a cluster is already running in {}",
            plan.folder.display()
        );
        _ = fs::remove_dir_all(&plan.folder);
        // The folder holds the cluster's credentials.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(plan.folder.join("logs"))?;
        fs::create_dir(plan.folder.join("bin"))?;
        for (name, program) in plan.variant.map_or(Ok(vec![]), Variant::programs)? {
            symlink(program, plan.folder.join("bin").join(name))?;
        }

        let cluster = Self::make_namespaces(assets, plan)?;
        let started = control_plane::start(&cluster, plan)
            .and_then(|()| (1..=plan.nodes).try_for_each(|number| node::start(&cluster, plan, number)))
            .and_then(|()| control_plane::finish(&cluster, plan));
        started.with_context(|| {
            format!("cannot start the cluster; its logs are in {}", plan.folder.join("logs").display())
        })?;
        Ok(cluster)
    }

    /// The cluster that is running in this folder, if there is one. Dropping the result leaves it running.
    pub fn find(assets: Assets, folder: &Path) -> Option<Self> {
        let record = fs::read_to_string(folder.join("init")).ok()?;
        let [init, scheduler, cgroup] = record.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        // The PID may have gone to another process since.
        let members = fs::read_to_string(Path::new(cgroup).join("control/cgroup.procs")).ok()?;
        let cluster = Self {
            assets,
            folder: folder.into(),
            cgroup: cgroup.into(),
            scheduler: scheduler.parse().ok()?,
            init: init.into(),
            init_stdin: None,
        };
        members.lines().any(|member| member == init).then_some(cluster)
    }

    /// Lets the cluster outlive this process.
    pub fn keep(mut self) -> anyhow::Result<()> {
        Ok(self.init_stdin.take().map_or(Ok(()), |mut init_stdin| init_stdin.write_all(b"stay\n"))?)
    }

    /// Ends every process of the cluster, and waits until its cgroups are gone.
    pub fn stop(&self) -> anyhow::Result<()> {
        if let Some(cluster) = Self::find(self.assets.clone(), &self.folder) {
            kill_process(Pid::from_raw(cluster.init.parse()?).context("init has no PID")?, Signal::KILL)?;
        }
        until("the cluster is gone", || {
            ensure!(!self.cgroup.exists(), "{} is still in use", self.cgroup.display());
            Ok(())
        })
    }

    pub fn scheduler(&self) -> Scheduler {
        self.scheduler
    }

    pub fn assets(&self) -> &Assets {
        &self.assets
    }

    /// Holds the cluster's configuration and logs.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A program beside the control plane, with kubectl and helm on its PATH.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_in(&self.folder, program)
    }

    pub fn command_in(&self, directory: &Path, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.enter("control", directory);
        command.arg(program);
        command
    }

    /// A program on a node, as root.
    pub fn node_command(&self, node: u32, program: impl AsRef<OsStr>) -> Command {
        let holder = fs::read_to_string(self.folder.join(format!("node{node}.pid"))).unwrap_or_default();
        let mut command = self.enter(&format!("node{node}/system"), &self.folder);
        command.args([
            "nsenter",
            "--target",
            holder.trim(),
            "--net",
            "--mount",
            "--uts",
            "--ipc",
            "--cgroup",
        ]);
        command.arg(format!("--wdns={}", self.folder.display())).arg("--").arg(program);
        command
    }

    /// Runs kubectl with arguments that hold no spaces.
    pub fn kubectl(&self, arguments: &str) -> anyhow::Result<String> {
        self.command("kubectl").args(arguments.split(' ')).read()
    }

    /// Runs Helm in Aliquot's namespace, with arguments that hold no spaces.
    pub fn helm(&self, arguments: &str) -> anyhow::Result<String> {
        self.command("helm").arg("--namespace=aliquot").args(arguments.split(' ')).read()
    }

    pub fn apply(&self, manifest: &str) -> anyhow::Result<()> {
        self.command("kubectl").args(["apply", "--filename=-"]).feed(manifest).map(drop)
    }

    pub fn restart_containerd(&self, node: u32) -> anyhow::Result<()> {
        self.stop_daemon(&format!("containerd{node}"), "TERM")?;
        node::start_containerd(self, node)
    }

    pub fn restart_kubelet(&self, node: u32) -> anyhow::Result<()> {
        node::restart_kubelet(self, node)
    }

    /// Kills a pod's sandbox. The kubelet then makes a new one, as it does after a reboot.
    pub fn kill_sandbox(&self, node: u32, pod: &str) -> anyhow::Result<()> {
        let ctr =
            |words: &[&str]| self.node_command(node, "ctr").arg("--namespace=k8s.io").args(words).read();
        let filter =
            format!(r#"labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"==sandbox"#);
        // The pod's earlier sandboxes are listed too, but have no task left.
        let sandboxes = ctr(&["containers", "list", "--quiet", &filter])?;
        let killed =
            sandboxes.lines().filter(|id| ctr(&["tasks", "kill", "--signal=KILL", id]).is_ok()).count();
        ensure!(killed > 0, "{pod} has no running sandbox on node{node}");
        Ok(())
    }

    fn make_namespaces(assets: Assets, &Plan { ref folder, scheduler, .. }: &Plan) -> anyhow::Result<Self> {
        let name = folder.file_name().unwrap_or_default().display();
        let cgroup = host::own_cgroup()?.join(format!("aliquot-{name}-{}", std::process::id()));
        let advice = "the cluster needs a writable cgroup; in a container, use --privileged, or use a VM";
        fs::create_dir_all(cgroup.join("control"))
            .with_context(|| format!("cannot make {}: {advice}", cgroup.display()))?;

        // The script gets a session of its own, so that it survives Ctrl-C and can remove the cgroups.
        let mut script = Command::new("setsid");
        script.args(["--fork", "sh", "-c", NAMESPACES, "namespaces.sh"]).arg(&cgroup).process_group(0);
        let log = folder.join("logs/namespaces.log");
        let mut script =
            script.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        let (init_stdin, output) = (script.stdin.take(), script.stdout.take().context("no output")?);
        script.wait()?;
        let init = BufReader::new(output).lines().next();
        let init = init.with_context(|| {
            format!("cannot make namespaces; use a VM: {}", fs::read_to_string(log).unwrap_or_default())
        })??;
        fs::write(folder.join("init"), format!("{init} {scheduler:?} {}", cgroup.display()))?;
        Ok(Self { assets, folder: folder.into(), cgroup, scheduler, init, init_stdin })
    }

    /// A command prefix that joins one of the cluster's cgroups and the control plane's namespaces. The caller adds the
    /// program to run.
    fn enter(&self, cgroup: &str, directory: &Path) -> Command {
        let mut command = Command::new("sh");
        let inherited = ["TERM", "GOGC", "GOMAXPROCS"]
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.env_clear().envs(inherited);
        command
            .env("PATH", self.assets.search_path(self.folder.join("bin")))
            .env("HOME", &self.folder)
            .env("KUBECONFIG", self.folder.join("admin.kubeconfig"));
        command.args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#]).arg(self.cgroup.join(cgroup));
        command.args(["nsenter", "--target", &self.init, "--pid", "--net", "--mount", "--uts", "--ipc"]);
        command.arg(format!("--wdns={}", directory.display())).arg("--");
        command
    }

    fn write(&self, name: &str, content: &impl ToString) -> anyhow::Result<()> {
        let path = self.folder.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(fs::write(path, content.to_string())?)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.init_stdin.is_some()
            && let Err(error) = self.stop()
        {
            eprintln!("{error:#}");
        }
    }
}
