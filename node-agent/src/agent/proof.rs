//! No back end is used until a real allocation above a small cap has been seen to fail under it, on this driver.

use std::{convert::Infallible, fmt, path::Path, time::Duration};

use aliquot_crds::{
    Reason,
    condition::Verdict,
    gpu_node::{Backend, BackendChoice},
};
use aliquot_ledger::CONTAINER_FOLDER;
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::{
    Agent,
    node::Node,
    nvml::{CgroupLimit, Sizes},
    store,
};
use crate::{
    cuda::{self, Program, trial},
    hook,
};

const TRIAL_DEADLINE: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Proofs {
    driver_version: String,
    guard: Option<Proof>,
    driver: Option<Proof>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Proof {
    Passed,
    Failed(String),
}

/// What holds a container to its limit. At least one is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Enforcement {
    pub(super) driver: bool,
    /// Under the driver's limit too, where it works: the driver tells nobody of a refusal or a claim.
    pub(super) guard: bool,
}

impl Enforcement {
    pub(super) fn backend(self) -> Backend {
        if self.driver { Backend::Driver } else { Backend::Guard }
    }
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {:?} back end has been seen to hold a limit on this driver", self.backend())?;
        if self.guard {
            Ok(())
        } else {
            f.write_str("; the guard has not, so no room is taken back from bursting containers")
        }
    }
}

impl Proofs {
    /// `None` while a proof that matters is missing.
    pub(super) fn choose(
        &self,
        driver_version: &str,
        choice: BackendChoice,
    ) -> Option<Result<Enforcement, Verdict>> {
        if self.missing(driver_version, choice).is_some() {
            return None;
        }
        let passed = |proof: &Option<Proof>| *proof == Some(Proof::Passed);
        let enforcement = Enforcement {
            driver: choice != BackendChoice::Guard && passed(&self.driver),
            guard: passed(&self.guard),
        };
        let (name, needed) =
            if choice == BackendChoice::Driver { ("Driver", &self.driver) } else { ("Guard", &self.guard) };
        Some(match needed {
            Some(Proof::Failed(why)) if !enforcement.driver => Err(Reason::ProofFailed.because(format_args!(
                "the {name} back end does not hold on driver {driver_version}: {why}; use another driver or \
                 back end, or remove node.json from the agent's folder on the node and restart it to try \
                 again"
            ))),
            _ => Ok(enforcement),
        })
    }

    fn missing(&self, driver_version: &str, choice: BackendChoice) -> Option<Backend> {
        if self.driver_version != driver_version || self.guard.is_none() {
            Some(Backend::Guard)
        } else {
            (self.driver.is_none() && choice != BackendChoice::Guard).then_some(Backend::Driver)
        }
    }

    fn add(&mut self, driver_version: String, backend: Backend, proof: Proof) {
        if self.driver_version != driver_version {
            *self = Self { driver_version, ..Self::default() };
        }
        match backend {
            Backend::Guard => self.guard = Some(proof),
            Backend::Driver => self.driver = Some(proof),
        }
    }
}

pub(super) async fn run(agent: &Agent) -> Infallible {
    let mut updates = agent.node.updates();
    loop {
        let due = next_proof(&agent.node.lock());
        let Some((version, backend, gpus)) = due else {
            updates.next().await;
            continue;
        };
        match prove(agent, backend, gpus).await {
            Ok(proof) => agent.node.update(|node| {
                tracing::info!(?backend, driver = version, ?proof, "tried the cap");
                node.proof_obstacle = None;
                node.amend_record(|record| record.proofs.add(version, backend, proof));
            }),
            Err(obstacle) => {
                tracing::warn!(?backend, "cannot try the cap: {obstacle:#}");
                agent.node.update(|node| node.proof_obstacle = Some(format!("{obstacle:#}")));
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

fn next_proof(node: &Node) -> Option<(String, Backend, usize)> {
    let inventory = node.usable_driver().ok()?;
    let backend = node.record.proofs.missing(&inventory.driver_version, node.record.settings?.backend)?;
    Some((inventory.driver_version.clone(), backend, inventory.gpus.len()))
}

/// An error means that nothing was learned.
async fn prove(agent: &Agent, backend: Backend, gpus: usize) -> anyhow::Result<Proof> {
    if backend == Backend::Driver && !agent.nvml.call(|nvml| Ok(CgroupLimit::is_offered(nvml))).await? {
        return Ok(Proof::Failed("it needs driver r615 or later".into()));
    }
    // A full card refuses too. So the same allocation must succeed with no cap, both before and after.
    let device = device_with_room(gpus).await?;
    let capped = match backend {
        Backend::Guard => under_guard(agent, device).await?,
        Backend::Driver => under_driver_limit(agent, device).await?,
    };
    ensure!(is_granted(trial_command(device)).await?, "the GPU filled up meanwhile");
    Ok(match capped {
        Ok(false) => Proof::Passed,
        Ok(true) => Proof::Failed("an allocation above the cap was granted".into()),
        Err(error) => Proof::Failed(format!("{error:#}")),
    })
}

async fn device_with_room(gpus: usize) -> anyhow::Result<usize> {
    let mut failure = String::new();
    for device in 0..gpus {
        match is_granted(trial_command(device)).await {
            Ok(true) => return Ok(device),
            Ok(false) => failure = "it is full".into(),
            Err(error) => failure = format!("{error:#}"),
        }
    }
    bail!("no GPU gives 160Mi to a program with no cap ({failure})")
}

/// The outer result is the setting up, and the inner one the trial.
async fn under_guard(agent: &Agent, device: usize) -> anyhow::Result<anyhow::Result<bool>> {
    let folder = Path::new(CONTAINER_FOLDER);
    store::write_empty_budget(folder).context("cannot write the trial's limit")?;
    store::open_limits(folder)?.set(0, trial::CAP);
    let mut command = trial_command(device);
    command.env("LD_PRELOAD", &agent.options.guard);
    Ok(is_granted(command).await)
}

/// The limit goes on the agent's own cgroup, which the trial inherits, so nothing on the node is made or changed.
async fn under_driver_limit(agent: &Agent, device: usize) -> anyhow::Result<anyhow::Result<bool>> {
    let limit = match hook::cgroup_of("self") {
        Ok(cgroup) => CgroupLimit { folder: Path::new("/sys/fs/cgroup").join(cgroup), gpus: vec![] },
        Err(error) => return Ok(Err(error)),
    };
    let to_set = limit.clone();
    if let Err(refusal) =
        agent.nvml.call(move |nvml| Ok(to_set.set(nvml, Sizes { soft: 0, hard: trial::CAP }))).await?
    {
        return Ok(Err(refusal));
    }
    let granted = is_granted(trial_command(device)).await;
    agent.nvml.call(move |nvml| limit.set(nvml, Sizes::UNLIMITED)).await?;
    Ok(granted)
}

fn trial_command(device: usize) -> Command {
    Program::Trial { device: device.try_into().unwrap_or(i32::MAX) }.command()
}

async fn is_granted(trial: Command) -> anyhow::Result<bool> {
    cuda::finding(trial, TRIAL_DEADLINE).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_driver_is_preferred_and_no_back_end_is_used_unproven() {
        use BackendChoice::{Auto, Driver, Guard};
        let proof = |passed| Some(if passed { Proof::Passed } else { Proof::Failed("no".into()) });
        for (choice, driver, guard, expected) in [
            (Auto, true, true, Some((true, true))),
            (Auto, true, false, Some((true, false))),
            (Auto, false, true, Some((false, true))),
            (Auto, false, false, None),
            (Guard, true, true, Some((false, true))),
            (Guard, true, false, None),
            (Driver, false, true, None),
        ] {
            let proofs =
                Proofs { driver_version: "615.1".into(), guard: proof(guard), driver: proof(driver) };
            let chosen =
                proofs.choose("615.1", choice).unwrap().ok().map(|chosen| (chosen.driver, chosen.guard));
            assert_eq!(chosen, expected, "{choice:?} with driver {driver} and guard {guard}");
            assert_eq!(proofs.choose("615.2", choice), None, "another driver has proved nothing");
        }
    }
}
