//! What the simulated driver and the kernel say of each node.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::json;
use testbed::{Cluster, Process};

use crate::{GPUS, NODES};

pub(crate) const AGENT: &str = "aliquot-node agent";
pub(crate) const MPS_SERVER: &str = "nvidia-cuda-mps-server";
/// What an agent is allowed for connecting to NRI.
const AGENT_START: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Books {
    pub(crate) holdings: Vec<Holding>,
    /// By node.
    pub(crate) mps_servers: BTreeMap<u32, u32>,
    /// The PID of the agent, by node and GPU, where it is awake and NVML answers for that GPU.
    pub(crate) watchdogs: BTreeMap<(u32, u32), u32>,
    /// The nodes whose container runtime is awake.
    pub(crate) runtimes: BTreeSet<u32>,
}

/// One process on one GPU.
#[derive(Clone, Default)]
pub(crate) struct Holding {
    /// Empty unless it is one of the workload's.
    pub(crate) pod: String,
    /// Tells one run of a container from the next.
    pub(crate) cgroup: String,
    pub(crate) pid: u32,
    pub(crate) node: u32,
    pub(crate) gpu: u32,
    pub(crate) mebibytes: u64,
    /// The SM groups that its last kernel ran on.
    pub(crate) pieces: u64,
    /// Whether it has a mount from a grant's folder on the node. Any pod can use the same destinations.
    pub(crate) has_our_mounts: bool,
    /// A pod that has found its data changed starts a process that says so.
    pub(crate) reports_wrong_result: bool,
    /// Whether the driver has some of its memory pinned in the host's.
    pub(crate) has_spilled: bool,
}

pub(crate) fn read(cluster: &Cluster) -> anyhow::Result<Books> {
    let (mut books, processes) = (Books::default(), cluster.processes()?);
    for node in NODES {
        let ask = |request| cluster.ask_driver_on(node, &request);
        let launches: Vec<(u32, u32, u64)> = serde_json::from_value(ask(json!("Launches"))?)?;
        let spilled: Vec<u32> = serde_json::from_value(ask(json!("Spilled"))?)?;
        for gpu in GPUS {
            let users: Vec<(u32, u64)> =
                serde_json::from_value(ask(json!({ "Processes": { "gpu": gpu } }))?)?;
            books.holdings.extend(users.into_iter().map(|(pid, bytes)| {
                let process = cluster.process(pid);
                // These are read before the pod's name, so a process that exits meanwhile belongs to no pod.
                let (cgroup, mounts) = (process.read("cgroup"), process.read("mountinfo"));
                Holding {
                    pod: process.variable("POD").unwrap_or_default(),
                    cgroup,
                    pid,
                    node,
                    gpu,
                    mebibytes: bytes >> 20,
                    pieces: launches.iter().find(|launch| launch.0 == pid).map_or(0, |launch| launch.2),
                    has_our_mounts: mounts.contains("/grants/"),
                    reports_wrong_result: process.variable("WRONG_RESULT").is_some(),
                    has_spilled: spilled.contains(&pid),
                }
            }));
        }

        let running = |command| processes.iter().filter(move |process| process.runs(command, node));
        books.mps_servers.extend(running(MPS_SERVER).map(|server| (node, server.pid)));
        let is_awake = |process: &&Process| !process.is_stopped() && process.age() > AGENT_START;
        books.runtimes.extend(running("containerd").find(is_awake).map(|_| node));
        let (driver, agents) = (ask(json!("Describe"))?, running(AGENT).collect::<Vec<_>>());
        let nvml_stalls = driver["faults"].to_string().contains("NvmlStalls");
        if let Some(agent) = agents.first().filter(|_| !nvml_stalls && agents.iter().all(is_awake)) {
            let answering = GPUS.into_iter().filter(|gpu| driver["gpu_faults"][gpu.to_string()].is_null());
            books.watchdogs.extend(answering.map(|gpu| ((node, gpu), agent.pid)));
        }
    }
    Ok(books)
}
