//! The agent's side of MPS: says when it is needed, and lets sm-sharing containers in only while it can take them.

mod clients;
mod departures;

use std::{convert::Infallible, mem, path::PathBuf, time::Duration};

use aliquot_crds::{ComputeMode, GpuUuid, Reason, condition::Verdict, gpu_node::MpsSetting};
use anyhow::{Context, bail, ensure};
pub(super) use clients::Clients;
pub(super) use departures::{detach, detach_departing};

use super::{
    Agent,
    grant::Grant,
    node::{Node, Tenant, log_failure},
};
use crate::mps::{Folder, State};

const INTERVAL: Duration = Duration::from_millis(500);
const ADVICE: &str = "see the log of the node's aliquot-mps pod";

/// How a new container reaches MPS.
pub(super) struct Access {
    pub(super) mount: PathBuf,
    /// The folder in which the hook finds the supervisor.
    pub(super) supervisor: Option<PathBuf>,
}

pub(super) async fn run(agent: &Agent) -> Infallible {
    let (folder, mut updates) = (&agent.options.mps_folder, agent.node.updates());
    loop {
        agent.node.update_if(|node| {
            // Until the runtime has named its containers, none seem to need MPS.
            let wanted = tenants(node).next().is_some();
            if node.nri.is_ok() && wanted != folder.is_wanted() {
                log_failure(
                    folder.set_wanted(wanted).context("cannot tell the MPS supervisor what is needed"),
                );
            }
            refresh(node, folder)
        });
        let interval = if tenants(&agent.node.lock()).next().is_some() { INTERVAL } else { 4 * INTERVAL };
        _ = tokio::time::timeout(interval, updates.next()).await;
    }
}

/// Returns whether the supervisor's status changed.
fn refresh(node: &mut Node, folder: &Folder) -> bool {
    let earlier = mem::replace(&mut node.mps, folder.status());
    if node.mps.restarts > earlier.restarts && earlier.state != State::Down {
        let verdict = Reason::MpsRestarted.because(format_args!("MPS was restarted: {}", node.mps.fault));
        node.events.on_gpu_node(&node.record.installation, &verdict);
    }
    node.mps != earlier
}

/// The `MpsReady` condition.
pub(super) fn readiness(node: &Node) -> Verdict {
    let is_needed = node.nri.is_err() || (tenants(node).next().is_some() && node.mps.state != State::Down);
    match (node.record.settings.unwrap_or_default().mps, node.mps.state) {
        (MpsSetting::Disabled, _) => Reason::MpsDisabled
            .because("MPS is turned off; use time-slicing, or set the chart's supportSmSharing to true"),
        // The operator replaces the pod on seeing this, and no container can come in between.
        (MpsSetting::Outdated, _) if !is_needed => Reason::MpsUpdating
            .because("the node's aliquot-mps pod is being replaced, which takes a few seconds"),
        (_, State::Down) => {
            Reason::MpsDown.because(format_args!("the MPS supervisor is not running; {ADVICE}"))
        }
        (_, State::Failing) => Reason::MpsFailing.because(format_args!("{}; {ADVICE}", node.mps.fault)),
        (_, State::Idle) => Reason::MpsIdle.because("MPS starts when an sm-sharing container needs it"),
        (_, State::Serving | State::Unreported) => Reason::MpsServing.because("MPS takes clients"),
    }
}

pub(super) fn admit(node: &mut Node, folder: &Folder, grant: &Grant) -> anyhow::Result<Access> {
    refresh(node, folder);
    let verdict = readiness(node);
    ensure!(verdict.reason.is_good(), "sm-sharing needs MPS, and {}", verdict.message);
    let most = node.usable_driver().map_or(usize::MAX, |inventory| most_clients(&inventory.driver_version));
    if let Some(full) = grant.gpus.iter().find(|gpu| places_taken(node, gpu) >= most) {
        bail!("MPS is full: it takes {most} processes on {full}; end one, or move the pod");
    }
    folder.set_wanted(true).context("cannot ask for MPS")?;
    Ok(match node.mps.state {
        State::Unreported => Access { mount: folder.path().into(), supervisor: None },
        _ => Access { mount: folder.for_clients(), supervisor: Some(folder.path().into()) },
    })
}

/// The sm-sharing containers, with their ids.
fn tenants(node: &Node) -> impl Iterator<Item = (&str, &Tenant, &Grant)> {
    let sharing = node.held().filter(|(_, grant)| grant.mode == ComputeMode::SmSharing);
    sharing.filter_map(|(id, grant)| Some((id, node.tenants.get(id)?, grant)))
}

/// A container with no process on its GPU is about to have one.
fn places_taken(node: &Node, gpu: &GpuUuid) -> usize {
    let places = |(_, tenant, grant): (_, &Tenant, &Grant)| {
        tenant.sharing.processes_on.get(gpu).copied().unwrap_or(0).max(grant.gpus.contains(gpu).into())
    };
    tenants(node).map(places).sum()
}

/// For each GPU. The figure rose after CUDA 13.0, which is driver r580.
fn most_clients(driver_version: &str) -> usize {
    let branch = driver_version.split('.').next().and_then(|branch| branch.parse().ok());
    if branch > Some(580) { 60 } else { 48 }
}
