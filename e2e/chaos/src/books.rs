//! What the simulated driver and the kernel say of each node.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;
use testbed::{Cluster, Process};

use crate::NODES;

pub(crate) const AGENT: &str = "aliquot-node agent";
pub(crate) const MPS_SERVER: &str = "nvidia-cuda-mps-server";
/// What an agent is allowed for connecting to NRI.
const AGENT_START: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Books {
    pub(crate) holdings: Vec<Holding>,
    /// By node.
    pub(crate) mps_servers: BTreeMap<u32, u32>,
    /// The PID of each node's agent, where one is able to act.
    pub(crate) watchdogs: BTreeMap<u32, u32>,
}

/// One process on one GPU.
#[derive(Clone, Default)]
pub(crate) struct Holding {
    /// Empty unless it is one of the workload's.
    pub(crate) pod: String,
    pub(crate) pid: u32,
    pub(crate) node: u32,
    pub(crate) gpu: u32,
    pub(crate) mebibytes: u64,
    /// The SM groups that its last kernel ran on.
    pub(crate) pieces: u64,
    pub(crate) has_our_mounts: bool,
}

pub(crate) fn read(cluster: &Cluster) -> anyhow::Result<Books> {
    let (mut books, processes) = (Books::default(), cluster.processes()?);
    for node in NODES {
        let ask = |request| cluster.ask_driver_on(node, &request);
        let launches: Vec<(u32, u32, u64)> = serde_json::from_value(ask(json!("Launches"))?)?;
        for gpu in [0, 1] {
            let users: Vec<(u32, u64)> =
                serde_json::from_value(ask(json!({ "Processes": { "gpu": gpu } }))?)?;
            books.holdings.extend(users.into_iter().map(|(pid, bytes)| {
                let process = cluster.process(pid);
                Holding {
                    pod: process.variable("POD").unwrap_or_default(),
                    pid,
                    node,
                    gpu,
                    mebibytes: bytes >> 20,
                    pieces: launches.iter().find(|launch| launch.0 == pid).map_or(0, |launch| launch.2),
                    has_our_mounts: process.read("mountinfo").contains("/run/aliquot"),
                }
            }));
        }

        let running = |command| processes.iter().filter(move |process| process.runs(command, node));
        books.mps_servers.extend(running(MPS_SERVER).map(|server| (node, server.pid)));
        let is_awake = |process: &&Process| !process.is_stopped() && process.age() > AGENT_START;
        let nvml_stalls = ask(json!("Describe"))?["faults"].to_string().contains("NvmlStalls");
        // An agent learns which containers exist from the runtime.
        if !nvml_stalls && running("containerd").any(|runtime| is_awake(&runtime)) {
            let agents: Vec<_> = running(AGENT).collect();
            let awake = agents.first().filter(|_| agents.iter().all(is_awake));
            books.watchdogs.extend(awake.map(|agent| (node, agent.pid)));
        }
    }
    Ok(books)
}
