//! The agent's side of NRI. It never waits on the API server, and answers creations without NVML.

use std::time::Instant;

use aliquot_crds::{Annotations, ComputeMode, Fraction, Mebibytes, Reason};
use aliquot_nri::{Adjustment, Container, ContainerState, Event, Identity, Plugin, Pod};
use anyhow::{Context, anyhow, bail, ensure};
use tokio::net::UnixStream;

use super::{
    Agent, adjustment,
    compute::{self, Seat},
    driver_limits,
    grant::{Grant, GrantKey},
    metrics,
    node::{Node, Tenant, log_failure},
    notices, under_mps,
};

/// Late in the order, so that it sees what other plugins have done.
const IDENTITY: Identity = Identity { name: "aliquot", index: "90" };

/// Stays connected to the runtime, through its restarts.
pub(super) async fn run(mut agent: &Agent) -> anyhow::Result<()> {
    let mut backoff = agent.options.backoff.clone();
    loop {
        agent.wait_until_fit().await;
        let started = Instant::now();
        let problem = match UnixStream::connect(&agent.options.nri_socket).await {
            Ok(stream) => {
                let Err(error) = aliquot_nri::serve(stream, IDENTITY, &mut agent).await;
                format!("the NRI connection ended ({error}); the agent is connecting again")
            }
            Err(error) => format!(
                "cannot connect to NRI ({error}); turn it on in the container runtime (containerd 1.7: \
                 disable = false under [plugins.\"io.containerd.nri.v1.nri\"]), or set \
                 fractioningAgent.nriSocketPath"
            ),
        };
        tracing::warn!("{problem}");
        if agent.node.lock().nri.is_ok() {
            // The runtime is probably restarting, and will soon create containers with or without us.
            backoff.hurry();
        }
        agent.node.update(|node| node.nri = Err(Reason::NriUnavailable.because(&problem)));
        let wait = backoff
            .after_failure(started.elapsed())
            .with_context(|| format!("fractioningAgent.maxRetries is used up: {problem}"))?;
        tokio::time::sleep(wait).await;
    }
}

impl Plugin for &Agent {
    fn prepare(&mut self) -> Result<(), String> {
        self.take_over().map_err(|error| format!("{error:#}"))
    }

    fn synchronize(&mut self, pods: Vec<Pod>, containers: Vec<Container>) {
        tracing::info!(pods = pods.len(), containers = containers.len(), "connected to NRI");
        self.node.update(|node| {
            node.revoke(|grant| pods.iter().all(|pod| pod.id != grant.sandbox_id));
            node.tenants.clear();
            for container in
                containers.iter().filter(|container| container.state() != ContainerState::Stopped)
            {
                if let Some(pod) = pods.iter().find(|pod| pod.id == container.sandbox_id) {
                    self.adopt(node, pod, container);
                }
            }
            log_failure(node.remove_stray_folders());
            node.nri = Ok(());
        });
    }

    fn create_container(&mut self, pod: &Pod, container: &Container) -> Result<Option<Adjustment>, String> {
        let started = Instant::now();
        let adjustment = self.adjust(pod, container);
        metrics::CREATION_SECONDS.observe(started.elapsed().as_secs_f64());
        adjustment.map_err(|error| {
            tracing::warn!(
                namespace = pod.namespace,
                pod = pod.name,
                container = container.name,
                "refused: {error:#}"
            );
            format!("aliquot: {error:#}")
        })
    }

    fn observe(&mut self, event: Event, pod: &Pod, container: Option<&Container>) {
        // Most of a node's pods are none of ours, and wake no task.
        let is_known = self.node.lock().grants.keys().any(|key| key.pod_uid == pod.uid);
        if !is_known
            && !Annotations::new(&self.options.annotation_prefix, &pod.annotations).asks_for_fraction()
        {
            return;
        }
        self.node.update(|node| match (event, container) {
            (Event::PodStopped | Event::PodRemoved, _) => {
                node.tenants.retain(|_, tenant| tenant.sandbox_id != pod.id);
                node.revoke(|grant| grant.sandbox_id == pod.id);
            }
            (Event::ContainerStarted, Some(container)) => match node.tenants.get_mut(&container.id) {
                Some(tenant) => tenant.pid = container.pid,
                None => self.adopt(node, pod, container),
            },
            (Event::ContainerStopped | Event::ContainerRemoved, Some(container)) => {
                self.dismiss(node, &container.id);
            }
            (_, None) => {}
        });
    }
}

impl Agent {
    fn adjust(&self, pod: &Pod, container: &Container) -> anyhow::Result<Option<Adjustment>> {
        let fraction = self.fraction(&self.node.lock(), pod, container)?;
        let admit = |fraction| self.node.update(|node| self.admit(node, pod, container, &fraction));
        let mut adjustment = fraction.map(admit).transpose()?;
        if adjustment::has_gate(container) {
            // Otherwise a gated container with no fraction is a copy of one, or has been let off by failOpen.
            let annotations = Annotations::new(&self.options.annotation_prefix, &pod.annotations);
            ensure!(
                adjustment.is_some() || !annotations.awaits_kai(),
                "only KAI Scheduler turns gpu-fraction and gpu-memory into a limit; set schedulerName: kai-scheduler"
            );
            adjustment::open_gate(adjustment.get_or_insert_default(), &self.node.lock().store.open_gate());
        }
        Ok(adjustment)
    }

    fn fraction(&self, node: &Node, pod: &Pod, container: &Container) -> anyhow::Result<Option<Fraction>> {
        let annotations = Annotations::new(&self.options.annotation_prefix, &pod.annotations);
        let error = match annotations.fraction(&container.name) {
            Ok(fraction) => return Ok(fraction),
            Err(error) => error,
        };
        // NRI never shows an edit, so this is how a user's correction reaches us.
        if let Some(corrected) = node.pods.get(&pod.uid).and_then(|pod| pod.fractions.get(&container.name)) {
            return Ok(Some(corrected.clone()));
        }
        ensure!(self.options.fail_open, error);
        tracing::warn!(
            namespace = pod.namespace,
            pod = pod.name,
            container = container.name,
            "ignored, because failOpen is set: {error}"
        );
        Ok(annotations.salvage_fraction(&container.name).0)
    }

    fn admit(
        &self,
        node: &mut Node,
        pod: &Pod,
        container: &Container,
        fraction: &Fraction,
    ) -> anyhow::Result<Adjustment> {
        let unable = |fault: aliquot_crds::condition::Verdict| {
            anyhow!("the node cannot hold a limit: {}", fault.message)
        };
        let (enforcement, inventory) =
            (node.enforcement().map_err(unable)?, node.usable_driver().map_err(unable)?);
        if let Some(missing) = fraction.gpus.iter().find(|gpu| inventory.gpu(&gpu.uuid).is_none()) {
            bail!("this node has no {}; delete the pod, so that KAI Scheduler places it again", missing.uuid);
        }

        // A restarted container keeps what it was resized to.
        let mut grant = Grant::new(pod, &container.name, fraction);
        if let Some(earlier) = node.grants.get(&grant.key) {
            (grant.request, grant.limit) = (earlier.request, earlier.limit);
            (grant.priority, grant.share) = (earlier.priority, earlier.share);
        }
        let tenant = Tenant { guard_sizes_slices: enforcement.guard, ..tenant(pod, container, true) };
        compute::admit(node, &tenant, &mut grant)?;
        let mps = (grant.mode == ComputeMode::SmSharing)
            .then(|| under_mps::admit(node, &self.options.mps_folder, &grant));
        let granted = Fraction { request: grant.request, limit: grant.limit, ..fraction.clone() };
        let files = node.store.files(&grant.key)?;
        let mut adjustment =
            adjustment::plan(container, &granted, enforcement, &files, mps.transpose()?.as_ref())?;
        for gpu in grant.gpus.iter().filter(|_| self.options.cdi_devices) {
            adjustment.add_cdi_device(gpu.cdi_name());
        }
        node.store.prepare(&grant, enforcement.guard)?;
        let Fraction { request, limit, mode, .. } = granted;
        let GrantKey { namespace, pod, container: name, .. } = &grant.key;
        tracing::info!(namespace, pod, container = name, %request, %limit, %mode, backend = ?enforcement.backend(), "granted");
        node.tenants.insert(container.id.clone(), tenant);
        node.grants.insert(grant.key.clone(), grant);
        Ok(adjustment)
    }

    /// Takes on a container that the agent did not see created, or has forgotten.
    fn adopt(&self, node: &mut Node, pod: &Pod, container: &Container) {
        let key = GrantKey::new(pod, &container.name);
        let adjusted = adjustment::was_applied(container);
        let fraction = self.fraction(node, pod, container);
        // A mount alone must not make a container ours: any pod could imitate it.
        if matches!(fraction, Ok(None)) && !node.grants.contains_key(&key) {
            return;
        }
        // Refusals from before may have been under another limit.
        let refusals_seen = node.store.notices(&key).map_or(0, |notices| notices.refusals);
        let guard_sizes_slices = adjustment::has_guard(container) && node.store.lists_contexts(&key);
        let tenant = Tenant { guard_sizes_slices, refusals_seen, ..tenant(pod, container, adjusted) };
        node.tenants.insert(container.id.clone(), tenant);
        if let Ok(Some(fraction)) = fraction
            && !node.grants.contains_key(&key)
        {
            let cgroup = driver_limits::recover_cgroup(self, container);
            let grant = rebuild(node, Grant { cgroup, ..Grant::new(pod, &container.name, &fraction) });
            node.grants.insert(key, grant);
        }
    }

    fn dismiss(&self, node: &mut Node, id: &str) {
        let Some(key) = node.tenants.get(id).map(|tenant| tenant.key.clone()) else { return };
        // A program that was refused may have exited before the patrol came round.
        notices::report_refusals(node, &key);
        node.tenants.remove(id);
        if let Some(grant) = node.grants.get(&key).filter(|grant| grant.cgroup.is_some()) {
            driver_limits::release(self, grant);
            node.amend(&key, |grant| grant.cgroup = None);
        }
    }
}

fn tenant(pod: &Pod, container: &Container, adjusted: bool) -> Tenant {
    let key = GrantKey::new(pod, &container.name);
    Tenant {
        key,
        sandbox_id: pod.id.clone(),
        pid: container.pid,
        adjusted,
        rival: adjustment::rival(container),
        ..Tenant::default()
    }
}

/// The sandbox's annotations may be from before a resize. The limits file knows better if it has survived, and the
/// API server's pod corrects either.
fn rebuild(node: &Node, mut grant: Grant) -> Grant {
    tracing::info!(
        namespace = grant.key.namespace,
        pod = grant.key.pod,
        container = grant.key.container,
        "rebuilding a grant"
    );
    grant.tolerated = Some(Grant::ANY_SIZE);
    log_failure(match node.store.limits(&grant.key) {
        Ok(limits) if limits.limit() > 0 => {
            [grant.request, grant.limit] =
                [limits.request(), limits.limit()].map(Mebibytes::from_bytes_rounding_up);
            for gpu in node.record.survey.iter().flat_map(|survey| survey.splits.keys()) {
                let seat = limits.partition(gpu.number()).map(Seat::from);
                grant.compute.seats.extend(seat.map(|seat| (gpu.clone(), seat)));
            }
            node.store.save(&grant)
        }
        _ => node.store.prepare(&grant, true),
    });
    grant
}
