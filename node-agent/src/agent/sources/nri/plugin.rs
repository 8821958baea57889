//! Answers the runtime's calls. None of them waits for the API server, and a creation does not wait for NVML.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use aliquot_crds::ComputeMode;
use aliquot_host::{cgroups, processes::FirstProcesses};
use aliquot_model::{Admission, Asked, GrantId, Granted, NewContainer, Observation, RuntimeContainer, Terms};
use aliquot_nri::{Adjustment, Container, ContainerState, Event, Plugin, Pod};
use anyhow::{Context, anyhow};

use super::{
    adjustment::{self, Paths},
    inspect,
};
use crate::agent::{
    shared::{Agent, log_failure, text},
    takeover,
};

/// How long to wait for the driver to release a stopped container's reservation. The runtime waits meanwhile, and then
/// removes the cgroup.
const RELEASE_DEADLINE: Duration = Duration::from_millis(100);

pub(super) struct Connection<'a> {
    agent: &'a Arc<Agent>,
    pub(super) was_synchronized: bool,
}

impl<'a> Connection<'a> {
    pub(super) fn new(agent: &'a Arc<Agent>) -> Self {
        Self { agent, was_synchronized: false }
    }
}

impl Plugin for Connection<'_> {
    fn prepare(&mut self) -> Result<(), String> {
        text(takeover::take_over(self.agent))
    }

    fn synchronize(&mut self, pods: Vec<Pod>, containers: Vec<Container>) {
        tracing::info!(pods = pods.len(), containers = containers.len(), "connected to NRI");
        let pods: BTreeMap<_, _> = pods.iter().map(|pod| (&pod.id, pod)).collect();
        let live = containers.iter().filter(|container| container.state() != ContainerState::Stopped);
        let first = FirstProcesses::default();
        let found = live.filter_map(|container| {
            Some(describe(self.agent, pods.get(&container.sandbox_id)?, container, &first))
        });
        self.agent.observe([Observation::Synchronized(found.collect())]);
        self.was_synchronized = true;
    }

    fn create_container(&mut self, pod: &Pod, container: &Container) -> Result<Option<Adjustment>, String> {
        let started = Instant::now();
        let new = inspect::new_container(&self.agent.options.annotation_prefix, pod, container);
        let adjustment = create(self.agent, &new, container);
        self.agent.creation_seconds.observe(started.elapsed().as_secs_f64());
        adjustment.map_err(|error| {
            tracing::warn!(
                namespace = pod.namespace,
                pod = pod.name,
                container = container.name,
                "refused: {error:#}"
            );
            let message = format!("aliquot: {error:#}");
            self.agent.observe([
                Observation::ContainerEnded(new.grant.clone(), new.id),
                Observation::ContainerRefused(new.grant, message.clone()),
            ]);
            message
        })
    }

    fn observe(&mut self, event: Event, pod: &Pod, container: Option<&Container>) {
        match (event, container) {
            (Event::ContainerStarted, Some(container)) => {
                let found = describe(self.agent, pod, container, &FirstProcesses::default());
                self.agent.observe([Observation::ContainerStarted(Box::new(found))]);
            }
            (Event::ContainerStopped | Event::ContainerRemoved, Some(container)) => {
                on_stopped(self.agent, inspect::grant_id(pod, container), container.id.clone());
            }
            // NRI's pod is only one sandbox of a pod. Its containers end with it, and their grants do not.
            (Event::PodStopped | Event::PodRemoved, _) => {
                for (id, container_id) in self.agent.with_model(|model, _| model.containers_in(&pod.id)) {
                    on_stopped(self.agent, id, container_id);
                }
            }
            (_, None) => {}
        }
    }
}

fn create(
    agent: &Arc<Agent>,
    new: &NewContainer,
    container: &Container,
) -> anyhow::Result<Option<Adjustment>> {
    // The last poll of MPS may be two seconds old.
    let may_need_mps = match &new.asked {
        Asked::Fraction(fraction) => fraction.mode == ComputeMode::SmSharing,
        Asked::Invalid { .. } => true,
        Asked::Nothing | Asked::AwaitsKai | Asked::OnlySiblings => new.has_gate,
    };
    if may_need_mps {
        agent.observe([Observation::Mps(agent.options.mps_folder.observe())]);
    }

    let mut adjustment = match agent
        .with_model(|model, now| model.admit(new, now))
        .map_err(|refusal| anyhow!(refusal))?
    {
        Admission::Granted(granted) => Some(make_fractional(agent, container, *granted)?),
        Admission::Plain { hide_gpus } => hide_gpus.then(|| adjustment::hide_gpus(container)).transpose()?,
    };
    if new.has_gate {
        adjustment::open_gate(adjustment.get_or_insert_default(), &agent.store.open_gate());
    }
    Ok(adjustment)
}

fn make_fractional(
    agent: &Arc<Agent>,
    container: &Container,
    granted: Granted,
) -> anyhow::Result<Adjustment> {
    let (Agent { options, store, .. }, terms) = (&**agent, &granted.write.terms);
    let paths = Paths {
        grant: store.folder(&terms.id)?,
        hook_command: store.hook_command(),
        hook_socket: &store.hook_socket(),
        mps: &options.mps_folder,
    };
    let mut adjustment = adjustment::plan(container, &granted, &paths)?;
    for gpu in terms.gpus.iter().filter(|_| options.cdi_devices && !terms.is_claimed()) {
        adjustment.add_cdi_device(gpu.cdi_name());
    }
    if options.device_mounts {
        adjustment::add_device_mounts(&mut adjustment, &terms.devices);
    }
    if granted.mps.is_some() {
        options.mps_folder.set_wanted(true).context("cannot ask for MPS")?;
    }
    store.create(&granted.write, granted.enforcement.guard)?;
    let Terms { id: GrantId { namespace, pod, container, .. }, request, limit, mode, .. } = terms.clone();
    let (written, backend) =
        (Observation::GrantWritten(Box::new(granted.write), Ok(())), granted.enforcement.backend());
    agent.with_model(|model, now| model.observe(written, now));

    // Each of these wakes another thread, which on a busy node can take this one's core. The task runs on this thread
    // once the runtime has its answer.
    let agent = agent.clone();
    tokio::spawn(async move {
        tracing::info!(namespace, pod, container, %request, %limit, %mode, ?backend, "granted");
        agent.store_changed.notify_one();
        agent.model_changed.notify_one();
    });
    Ok(adjustment)
}

fn describe(agent: &Agent, pod: &Pod, container: &Container, first: &FirstProcesses) -> RuntimeContainer {
    // CRI-O before 1.36 gives no PID.
    let lacks_pid = container.pid == 0 && container.state() != ContainerState::Created;
    let pid = if lacks_pid { first.of(&container.id).unwrap_or(0) } else { container.pid };
    let (grant, asked) =
        (inspect::grant_id(pod, container), inspect::asked(&agent.options.annotation_prefix, pod, container));
    let requests = inspect::requests(container);
    let gpus = match &asked {
        _ if !requests.is_empty() => agent.with_model(|model, _| model.claimed_gpus(&requests)),
        Asked::Fraction(fraction) => fraction.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
        _ => vec![],
    };
    let mut files = inspect::has_mounts_of(container, &grant).then(|| agent.store.find_files(&grant, &gpus));
    if let Some(files) = &mut files {
        files.guard_sizes_slices &= inspect::has_guard(container);
        files.guard_follows_directions &= inspect::has_guard(container);
    }
    // The search is slow, so it is made only for a container that has lost the record of its cgroup.
    let has_lost_cgroup = files.is_some()
        && pid != 0
        && inspect::has_limit_variable(container)
        && agent.with_model(|model, _| model.last_driver_limit(&grant, &container.id).is_none());
    RuntimeContainer {
        id: container.id.clone(),
        grant,
        sandbox_id: pod.id.clone(),
        asked,
        requests,
        pid,
        files,
        cgroup: has_lost_cgroup.then(|| cgroups::find(&agent.options.cgroup_folder, pid)).flatten(),
        memory_limit: container.memory_limit().map(aliquot_crds::Mebibytes::from_bytes_rounding_down),
        other_limiter: inspect::other_limiter(container),
    }
}

fn on_stopped(agent: &Arc<Agent>, id: GrantId, container_id: String) {
    // A program that was refused may have exited before its ledger was next read.
    let ledger = agent.store.ledgers.change(&id).map(|hints| Observation::Ledger(id.clone(), hints));
    let last_limit = agent.with_model(|model, _| model.last_driver_limit(&id, &container_id));
    agent.observe(ledger.into_iter().chain([Observation::ContainerEnded(id, container_id)]));
    if let Some(limit) = last_limit {
        let (agent, (done, finished)) = (agent.clone(), mpsc::channel());
        std::thread::spawn(move || {
            let released = agent.nvml.set_driver_limit(&agent.options.cgroup_folder, &limit);
            _ = done.send(log_failure(released.context("cannot release a reservation in the driver")));
        });
        _ = finished.recv_timeout(RELEASE_DEADLINE);
    }
}
