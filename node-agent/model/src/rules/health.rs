//! Whether a limit can hold on this node's driver and GPUs.

use aliquot_crds::{GpuUuid, Mebibytes, Reason, condition::Verdict};

use super::sickness;
use crate::{
    prelude::*,
    state::{Gpus, Slot, State},
    values::Driver,
};

/// The guard knows the kernel driver's interface from this branch on.
const OLDEST_BRANCH: u32 = 535;
/// In earlier releases of that branch, NVML's process lists have another layout or are missing.
const OLDEST_RELEASE: [u32; 3] = [OLDEST_BRANCH, 104, 5];

impl State {
    /// Whether connecting to the runtime can do no harm. Connecting takes the node over, and an agent that cannot use
    /// the driver must not replace one that can.
    pub fn may_connect(&self) -> bool {
        self.is_loaded || usable_driver(&self.gpus).is_ok()
    }
}

/// Returns the driver if at least one GPU works and all are of a kind on which a limit can hold.
pub(crate) fn usable_driver(gpus: &Gpus) -> Result<&Driver, Verdict> {
    let unavailable = |fault: &str| {
        Reason::NvmlUnavailable.because(format_args!(
            "{fault}; check the node's NVIDIA driver, and that spec.runtimeClassName names the NVIDIA runtime"
        ))
    };
    let loading = || Reason::AgentNotReady.because("the agent is still loading NVML");
    if let Some(fault) = &gpus.driver_fault {
        return Err(unavailable(fault));
    }
    let driver = gpus.driver.as_ref().ok_or_else(loading)?;
    if driver.branch().is_none_or(|branch| branch < OLDEST_BRANCH) {
        return Err(Reason::DriverTooOld.because(format_args!(
            "the driver is {}; upgrade it to r{OLDEST_BRANCH} or later",
            driver.version
        )));
    }
    if !driver.is_at_least(OLDEST_RELEASE) {
        let [branch, release, patch] = OLDEST_RELEASE;
        return Err(Reason::DriverTooOld.because(format_args!(
            "the driver is {}, whose list of GPU processes the agent cannot read; upgrade it to \
             {branch}.{release}.{patch:02} or later",
            driver.version
        )));
    }
    if let Some(problem) = unsupported(gpus) {
        return Err(Reason::UnsupportedGpu
            .because(format_args!("{problem}, or take the node out of spec.nodeSelector")));
    }
    let has_unread = gpus.slots.iter().any(Slot::is_unread);
    let none_works = gpus.healthy().next().is_none();
    match gpus.slots.iter().find_map(|slot| slot.fault.as_ref()) {
        _ if gpus.are_loading() || (has_unread && none_works) => Err(loading()),
        Some(fault) if none_works => Err(unavailable(fault)),
        _ => Ok(driver),
    }
}

fn unsupported(gpus: &Gpus) -> Option<String> {
    if gpus.slots.is_empty() {
        return Some("NVML finds no GPU; check the node with nvidia-smi".into());
    }
    // NVML may refuse to sample a GPU of these kinds, which must not pass for a failure of that GPU.
    if let Some(gpu) = gpus.listed().find(|gpu| gpu.is_in_mig_mode) {
        return Some(format!("GPU {} is in MIG mode; turn MIG off", gpu.index));
    }
    let gpu = gpus.listed().find(|gpu| gpu.memory == Mebibytes(0))?;
    Some(format!(
        "GPU {} reports no memory of its own, and GPUs that use the system's memory, such as GB10, are not \
         supported; move fractional pods to a GPU with its own memory",
        gpu.index
    ))
}

/// Refuses a new container on a GPU that is not known to work.
pub(crate) fn check_gpu(gpus: &Gpus, uuid: &GpuUuid) -> Result<(), String> {
    let is_known = gpus.known.contains_key(uuid);
    match gpus.problem(uuid) {
        Some(_) if !is_known && gpus.slots.iter().all(|slot| slot.gpu.is_some()) => {
            Err(format!("this node has no {uuid}; delete the pod, so that it is placed again"))
        }
        Some(problem) => Err(problem),
        None if is_known => Ok(()),
        None => {
            Err(format!("the agent is still waiting for NVML to name {uuid}; the kubelet will try again"))
        }
    }
}

/// The `GpusHealthy` condition. A GPU that vanished before this agent started is known only from its grants.
pub(crate) fn gpus_healthy(state: &State) -> Verdict {
    let gpus = &state.gpus;
    let unnamed = gpus.slots.iter().enumerate().filter(|(_, slot)| slot.gpu.is_none());
    let unnamed = unnamed.filter_map(|(index, slot)| {
        Some(format!("GPU {index} has failed ({}); {}", slot.fault.as_ref()?, Gpus::ADVICE))
    });
    let granted = state.grants.values().flat_map(|grant| &grant.terms.gpus);
    let missing = granted.filter(|uuid| !gpus.known.contains_key(uuid));
    let named = gpus.known.keys().chain(missing).filter_map(|uuid| gpus.problem(uuid));
    match named.chain(unnamed).next() {
        Some(problem) => Reason::GpuUnavailable.because(problem),
        None => match gpus.known.keys().find_map(|uuid| sickness::describe(state, uuid)) {
            Some(sickness) => Reason::GpuSick.because(sickness.message),
            None => Reason::AllGpusHealthy.because("no GPU is sick, is lost, returns errors or hangs"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{Node, description},
        observation::Observation,
        values::Description,
    };

    #[test]
    fn a_node_on_which_no_limit_can_hold_says_why() {
        let good = description(0);
        let (mig, empty) = (
            Description { is_in_mig_mode: true, ..good.clone() },
            Description { memory: Mebibytes(0), ..description(1) },
        );
        for version in ["535.104.05", "535.104.12", "535.179", "545.23.06", "550.54.14"] {
            assert!(usable_driver(&Node::with(version, &[description(0)]).state.gpus).is_ok(), "{version}");
        }
        for (version, gpus, reason, cause) in [
            ("530.41.03", vec![good.clone()], Reason::DriverTooOld, "upgrade it to r535"),
            ("535.86.10", vec![good.clone()], Reason::DriverTooOld, "upgrade it to 535.104.05"),
            ("535.98", vec![good.clone()], Reason::DriverTooOld, "upgrade it to 535.104.05"),
            ("580.1", vec![], Reason::UnsupportedGpu, "no GPU"),
            ("580.1", vec![mig], Reason::UnsupportedGpu, "GPU 0 is in MIG mode"),
            ("580.1", vec![good, empty], Reason::UnsupportedGpu, "GPU 1 reports no memory"),
        ] {
            let fault = usable_driver(&Node::with(version, &gpus).state.gpus).unwrap_err();
            assert!(fault.reason == reason && fault.message.contains(cause), "{fault:?}");
        }
    }

    #[test]
    fn an_unsupported_gpu_is_named_as_such_although_nvml_refuses_to_sample_it() {
        for (gpu, cause) in [
            (Description { memory: Mebibytes(0), ..description(0) }, "such as GB10, are not supported"),
            (Description { is_in_mig_mode: true, ..description(0) }, "turn MIG off"),
        ] {
            let mut node = Node::with("580.1", &[gpu]);
            node.observe(Observation::GpuSampled {
                index: 0,
                sample: Err("refused".into()),
                ledgers: vec![],
            });
            let fault = node.state.readiness();
            assert!(fault.reason == Reason::UnsupportedGpu && fault.message.contains(cause), "{fault:?}");
        }
    }
}
