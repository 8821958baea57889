//! The faults. Two are under way at a time, never on the same thing.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
    thread::{self, sleep},
    time::Duration,
};

use fastrand::Rng;
use serde_json::json;
use testbed::{Cluster, Run};

use crate::{
    GPUS, Trial, VALUES,
    books::{AGENT, MPS_SERVER},
};

const GPU_FAULTS: [&str; 3] = ["Lost", "Errs", "Hangs"];
/// The agent calls a GPU hung after 20 s of silence, so some faults of a GPU have to last longer than that.
const GPU_FAULT_STRETCH: u32 = 5;

/// Shell commands, each run in a state folder.
const DAMAGE: [&str; 6] = [
    "for file in grants/*/grant.json; do echo '{\"format' >$file; done",
    "rm -f grants/*/grant.json",
    "head -c 200 /dev/urandom >node.json",
    "rm -f libaliquot_guard.so libaliquot_partition.so",
    "rm -rf hook",
    "mkdir -p grants/stray_main && touch grants/stray_main/grant.json",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Program {
    Agent,
    MpsSupervisor,
    MpsServer,
    Operator,
    Containerd,
    Kubelet,
    ApiServer,
    Scheduler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Kill(Program),
    Pause(Program),
    Restart(Program),
    /// Every process of the node's kubelet, runtime and pods is killed at once.
    RestartNode,
    StallNvml,
    /// The GPU's index, and one of [`GPU_FAULTS`].
    FailGpu(u32, &'static str),
    FillStateFolder,
    DamageStateFolder(usize),
    HelmUpgrade,
}

#[derive(Debug)]
struct Fault {
    kind: Kind,
    node: u32,
    lasts: Duration,
    /// The calm after it.
    rest: Duration,
}

pub(crate) fn inflict(trial: &Trial<'_>, rng: &mut Rng, count: usize) {
    let faults: Vec<_> = (0..count).map(|_| Fault::random(rng, trial.uses_dra())).collect();
    let (queue, taken) = (Mutex::new((1..).zip(faults)), Mutex::new(BTreeSet::new()));
    let lane = || {
        let next = || queue.lock().ok()?.next().filter(|_| !trial.has_failed());
        while let Some((number, fault)) = next() {
            while !taken.lock().unwrap_or_else(PoisonError::into_inner).insert(fault.subject()) {
                sleep(Duration::from_millis(100));
            }
            eprintln!("{number}: {:?}, node{}, {:.1?}", fault.kind, fault.node, fault.lasts);
            trial.note(fault.inflict(trial, number));
            taken.lock().unwrap_or_else(PoisonError::into_inner).remove(&fault.subject());
            sleep(fault.rest);
        }
    };
    thread::scope(|scope| _ = [scope.spawn(lane), scope.spawn(lane)]);
}

/// What systemd does. A kubelet also exits by itself, if it starts while containerd is away.
pub(crate) fn revive_daemons(trial: &Trial<'_>) -> anyhow::Result<()> {
    let kept_down = trial.kept_down();
    let daemons =
        ["api-server", "scheduler", "containerd1", "containerd2", "kubelet1", "kubelet2"].into_iter();
    let mut dead = daemons.filter(|&daemon| !kept_down.contains(daemon) && !trial.cluster.is_running(daemon));
    dead.try_for_each(|daemon| trial.cluster.start_again(daemon))
}

pub(crate) fn set_in_driver(cluster: &Cluster, node: u32, faults: &[&str]) -> anyhow::Result<()> {
    cluster.ask_driver_on(node, &json!({ "Change": { "faults": faults } })).map(drop)
}

impl Fault {
    fn random(rng: &mut Rng, uses_dra: bool) -> Self {
        use Program::{Agent, ApiServer, Containerd, Kubelet, MpsServer, MpsSupervisor, Operator};
        let mut programs =
            vec![Agent, Agent, MpsSupervisor, MpsServer, Operator, Containerd, Kubelet, ApiServer];
        programs.extend(uses_dra.then_some(Program::Scheduler));
        let program = programs[rng.usize(..programs.len())];
        let kind = match rng.u8(..24) {
            0..5 => Kind::Kill(program),
            5..10 => Kind::Pause(program),
            10..14 => Kind::Restart(program),
            14..16 => Kind::StallNvml,
            16 => Kind::FillStateFolder,
            17..19 => Kind::DamageStateFolder(rng.usize(..DAMAGE.len())),
            19..22 => Kind::FailGpu(GPUS[rng.usize(..GPUS.len())], GPU_FAULTS[rng.usize(..GPU_FAULTS.len())]),
            22 => Kind::HelmUpgrade,
            _ => Kind::RestartNode,
        };
        let [lasts, rest] = [500..5000, 0..4000].map(|range| Duration::from_millis(rng.u64(range)));
        let lasts = if matches!(kind, Kind::FailGpu(..)) { lasts * GPU_FAULT_STRETCH } else { lasts };
        Self { kind, node: rng.u32(1..=2), lasts, rest }
    }

    fn subject(&self) -> (Kind, u32) {
        match self.kind {
            // An upgrade that is cut off from the API server would block all later ones.
            Kind::HelmUpgrade
            | Kind::Kill(Program::ApiServer)
            | Kind::Pause(Program::ApiServer)
            | Kind::Restart(Program::ApiServer) => (Kind::HelmUpgrade, 0),
            Kind::Kill(program) | Kind::Pause(program) | Kind::Restart(program) => {
                (Kind::Kill(program), if program == Program::Scheduler { 0 } else { self.node })
            }
            Kind::RestartNode => (Kind::Kill(Program::Containerd), self.node),
            // Lifting a fault lifts those of all the node's GPUs.
            Kind::FailGpu(..) => (Kind::FailGpu(0, ""), self.node),
            other => (other, self.node),
        }
    }

    fn inflict(&self, trial: &Trial<'_>, number: u64) -> anyhow::Result<()> {
        let (cluster, node) = (trial.cluster, self.node);
        let in_state_folder = |script: &str| {
            cluster
                .node_command(node, "sh")
                .args(["-c", &format!("cd /var/lib/aliquot; {script}; :")])
                .read()
                .map(drop)
        };
        match self.kind {
            Kind::Kill(program) => self.end(trial, program, "KILL"),
            Kind::Restart(program) => self.end(trial, program, "TERM"),
            Kind::Pause(program) => {
                let paused = program.signal(cluster, node, "STOP")?;
                sleep(self.lasts);
                for pid in paused {
                    _ = cluster.signal_process(pid, "CONT");
                }
                Ok(())
            }
            Kind::RestartNode => self.restart_node(trial),
            Kind::StallNvml => {
                set_in_driver(cluster, node, &["NvmlStalls"])?;
                sleep(self.lasts);
                set_in_driver(cluster, node, &[])
            }
            Kind::FailGpu(gpu, fault) => cluster.with_gpu_fault(node, gpu, fault, || {
                sleep(self.lasts);
                Ok(())
            }),
            Kind::FillStateFolder => {
                trial.judge().note_damage(node);
                in_state_folder("cat /dev/zero >filler")?;
                sleep(self.lasts);
                in_state_folder("rm filler")
            }
            Kind::DamageStateFolder(way) => {
                trial.judge().note_damage(node);
                in_state_folder(DAMAGE[way])
            }
            Kind::HelmUpgrade => {
                // New values for both daemons. Another fault may make it fail, as it could for a user.
                let values = format!(
                    "--set=fractioningAgent.stableThreshold={number}m,mpsDaemon.stableThreshold={number}m"
                );
                let mut helm = cluster.command("helm");
                helm.args(["upgrade", "aliquot", "--namespace=aliquot", "--timeout=30s", VALUES, &values]);
                let result =
                    helm.arg(cluster.assets().path("chart")).args(cluster.scheduler().chart_values()).read();
                _ = result.inspect_err(|error| eprintln!("{number}: {error}"));
                Ok(())
            }
        }
    }

    fn restart_node(&self, trial: &Trial<'_>) -> anyhow::Result<()> {
        let (cluster, node) = (trial.cluster, self.node);
        let daemons = [format!("kubelet{node}"), format!("containerd{node}")];
        for daemon in &daemons {
            trial.kept_down().insert(daemon.clone());
            _ = cluster.stop_daemon(daemon, "KILL");
        }
        // All are noted first, because the end of a shared process namespace takes the pod's other containers with it.
        let mut doomed = vec![];
        for process in cluster.processes()? {
            let cgroup = process.read("cgroup");
            if cgroup.contains(&format!("/node{node}/")) && cgroup.contains("/k8s.io/") {
                trial.judge().expect_cgroup_to_end(cgroup);
                doomed.push(process.pid);
            }
        }
        for pid in doomed {
            _ = cluster.signal_process(pid, "KILL");
        }
        sleep(self.lasts);
        trial.kept_down().retain(|daemon| !daemons.contains(daemon));
        Ok(())
    }

    /// The kubelet starts a pod's program again. The others stay away for as long as the fault lasts.
    fn end(&self, trial: &Trial<'_>, program: Program, signal: &str) -> anyhow::Result<()> {
        let cluster = trial.cluster;
        let daemon = match program {
            Program::Containerd => format!("containerd{}", self.node),
            Program::Kubelet => format!("kubelet{}", self.node),
            Program::ApiServer => "api-server".into(),
            Program::Scheduler => "scheduler".into(),
            _ => return program.signal(cluster, self.node, signal).map(drop),
        };
        trial.kept_down().insert(daemon.clone());
        _ = cluster.stop_daemon(&daemon, signal);
        sleep(self.lasts);
        trial.kept_down().remove(&daemon);
        Ok(())
    }
}

impl Program {
    /// Returns the PIDs that got the signal. There may be none at the moment.
    fn signal(self, cluster: &Cluster, node: u32, signal: &str) -> anyhow::Result<Vec<u32>> {
        let (command, node) = match self {
            Self::Agent => (AGENT, node),
            Self::MpsSupervisor => ("aliquot-node mps", node),
            Self::MpsServer => (MPS_SERVER, node),
            Self::Operator => ("aliquot-operator run", node),
            Self::Containerd => ("containerd", node),
            Self::Kubelet => ("kubelet", node),
            Self::ApiServer => ("kube-apiserver", 0),
            Self::Scheduler => ("kube-scheduler", 0),
        };
        let processes = cluster.processes()?;
        let pids = processes.iter().filter(|process| process.runs(command, node)).map(|process| process.pid);
        Ok(pids.filter(|&pid| cluster.signal_process(pid, signal).is_ok()).collect())
    }
}
