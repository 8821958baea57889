//! The agent's side of NRI. It never waits on the API server or on NVML.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use aliquot_crds::{Annotations, ComputeMode, Fraction, Reason, annotations::DEFAULT_PREFIX};
use aliquot_nri::{Adjustment, Container, Event, Identity, Plugin, Pod};
use anyhow::{Context, anyhow, bail, ensure};
use tokio::net::UnixStream;

use super::{
    adjustment,
    grant::Grant,
    node::{Node, Shared},
};
use crate::{backoff::Backoff, mps};

const IDENTITY: Identity = Identity { name: "aliquot", index: "10" };

#[derive(Clone, clap::Args)]
pub(super) struct Settings {
    /// What precedes the container's name in an annotation key.
    #[arg(long, default_value = DEFAULT_PREFIX)]
    annotation_prefix: String,
    /// Start containers whose annotations are invalid.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    fail_open: bool,
    /// Where MPS keeps its sockets. The path must be the same on the node.
    #[arg(long)]
    mps_folder: PathBuf,
}

struct Agent {
    settings: Settings,
    node: Shared,
}

/// Stays connected to the runtime, through its restarts.
pub(super) async fn run(
    socket: &Path,
    settings: Settings,
    mut backoff: Backoff,
    node: Shared,
) -> anyhow::Result<()> {
    let mut agent = Agent { settings, node };
    loop {
        let started = Instant::now();
        let problem = match UnixStream::connect(socket).await {
            Ok(stream) => {
                let Err(error) = aliquot_nri::serve(stream, IDENTITY, &mut agent).await;
                format!("the NRI connection ended ({error}); the agent is connecting again")
            }
            Err(error) => format!(
                "cannot connect to NRI ({error}); turn it on in the container runtime (containerd 1.7: disable = false \
                 under [plugins.\"io.containerd.nri.v1.nri\"]), or set fractioningAgent.nriSocketPath"
            ),
        };
        tracing::warn!("{problem}");
        agent.node.update(|node| node.nri = Err(Reason::NriUnavailable.because(&problem)));
        let wait = backoff
            .after_failure(started.elapsed())
            .with_context(|| format!("fractioningAgent.maxRetries is used up: {problem}"))?;
        tokio::time::sleep(wait).await;
    }
}

impl Plugin for Agent {
    fn synchronize(&mut self, pods: Vec<Pod>, containers: Vec<Container>) {
        tracing::info!(pods = pods.len(), containers = containers.len(), "connected to NRI");
        self.node.update(|node| {
            node.revoke(|grant| pods.iter().all(|pod| pod.id != grant.sandbox_id));
            node.nri = Ok(());
        });
    }

    fn create_container(&mut self, pod: &Pod, container: &Container) -> Result<Option<Adjustment>, String> {
        let _span = tracing::info_span!(
            "create",
            namespace = pod.namespace,
            pod = pod.name,
            container = container.name
        )
        .entered();
        let admit = |fraction| self.node.update(|node| self.admit(node, pod, container, &fraction));
        self.fraction(pod, container).and_then(|fraction| fraction.map(admit).transpose()).map_err(|error| {
            tracing::warn!("refused: {error:#}");
            format!("aliquot: {error:#}")
        })
    }

    fn observe(&mut self, event: Event, pod: &Pod, _: Option<&Container>) {
        if matches!(event, Event::PodStopped | Event::PodRemoved) {
            self.node.update(|node| node.revoke(|grant| grant.sandbox_id == pod.id));
        }
    }
}

impl Agent {
    fn fraction(&self, pod: &Pod, container: &Container) -> anyhow::Result<Option<Fraction>> {
        let annotations = Annotations::new(&self.settings.annotation_prefix, &pod.annotations);
        if !self.settings.fail_open {
            return Ok(annotations.fraction(&container.name)?);
        }
        let (fraction, errors) = annotations.salvage_fraction(&container.name);
        for error in errors {
            tracing::warn!("ignored, because failOpen is set: {error}");
        }
        Ok(fraction)
    }

    fn admit(
        &self,
        node: &mut Node,
        pod: &Pod,
        container: &Container,
        fraction: &Fraction,
    ) -> anyhow::Result<Adjustment> {
        let inventory = node
            .usable_driver()
            .map_err(|fault| anyhow!("the node cannot hold a limit: {}", fault.message))?;
        if let Some(missing) = fraction.gpus.iter().find(|gpu| inventory.gpu(&gpu.uuid).is_none()) {
            bail!("this node has no {}; delete the pod, so that KAI Scheduler places it again", missing.uuid);
        }
        ensure!(
            fraction.mode != ComputeMode::SmSharing || mps::is_listening(&self.settings.mps_folder),
            "sm-sharing needs MPS, which is not running on this node; see the log of its aliquot-mps pod"
        );

        let grant = Grant::new(pod, &container.name, fraction);
        let adjustment = adjustment::plan(
            container,
            fraction,
            &node.store.files(&grant.key())?,
            &self.settings.mps_folder,
        )?;
        node.store.prepare(&grant)?;
        tracing::info!(request = %grant.request, limit = %grant.limit, mode = %grant.mode, "granted");
        node.grants.insert(grant.key(), grant);
        Ok(adjustment)
    }
}
