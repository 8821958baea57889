//! The node's GPUs, as NVML reports them. NVML blocks, so it has a thread of its own.

use std::{thread, time::Duration};

use aliquot_crds::{GpuUuid, Mebibytes, Reason, condition::Verdict, gpu_node::Gpu};
use anyhow::{Context, bail};
use nvml_wrapper::{Nvml, error::NvmlError};
use tokio::sync::mpsc;

use super::node::Shared;

/// The guard knows the kernel driver's interface from this branch on.
const OLDEST_DRIVER: u32 = 535;
const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Inventory {
    pub(super) driver_version: String,
    /// With nothing booked.
    pub(super) gpus: Vec<Gpu>,
    /// Why no limit can be held here, although NVML works.
    pub(super) fault: Option<Verdict>,
}

impl Inventory {
    pub(super) fn gpu(&self, uuid: &GpuUuid) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| &gpu.uuid == uuid)
    }
}

pub(super) async fn run(node: Shared) -> anyhow::Result<()> {
    let (sender, mut readings) = mpsc::channel(1);
    thread::Builder::new().name("nvml".into()).spawn(move || {
        let mut nvml = None;
        while sender.blocking_send(read_with(&mut nvml)).is_ok() {
            thread::sleep(INTERVAL);
        }
    })?;
    while let Some(reading) = readings.recv().await {
        let reading = reading.map_err(|error| {
            Reason::NvmlUnavailable.because(format_args!(
                "{error:#}; check the node's NVIDIA driver, and that spec.runtimeClassName names the NVIDIA runtime"
            ))
        });
        if node.lock().driver != reading {
            node.update(|node| node.driver = reading);
        }
    }
    bail!("the NVML thread ended")
}

/// After a failure the library is loaded anew, as it must be once a driver has been replaced.
fn read_with(loaded: &mut Option<Nvml>) -> anyhow::Result<Inventory> {
    let nvml = loaded
        .take()
        .map_or_else(Nvml::init, Ok)
        .map_err(|error| anyhow::anyhow!("cannot load NVML: {error}"))?;
    let inventory = read(&nvml).context("cannot read the GPUs from NVML")?;
    *loaded = Some(nvml);
    Ok(inventory)
}

fn read(nvml: &Nvml) -> anyhow::Result<Inventory> {
    let driver_version = nvml.sys_driver_version()?;
    let (mut gpus, mut in_mig_mode) = (vec![], vec![]);
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        let (memory, reserved) = match device.memory_info() {
            Ok(memory) => (memory.total, memory.reserved),
            Err(NvmlError::NotSupported | NvmlError::NoPermission) => (0, 0),
            Err(error) => return Err(error.into()),
        };
        if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
            in_mig_mode.push(index);
        }
        gpus.push(Gpu {
            uuid: device.uuid()?.parse()?,
            index,
            model: device.name()?,
            memory: Mebibytes::from_bytes_rounding_down(memory),
            allocatable: Mebibytes::from_bytes_rounding_down(memory.saturating_sub(reserved)),
            booked: Mebibytes(0),
        });
    }
    Ok(Inventory { fault: fault(&driver_version, &gpus, &in_mig_mode), driver_version, gpus })
}

fn fault(driver_version: &str, gpus: &[Gpu], in_mig_mode: &[u32]) -> Option<Verdict> {
    let branch = driver_version.split('.').next().and_then(|branch| branch.parse::<u32>().ok());
    let unsupported = |problem: String| {
        Some(
            Reason::UnsupportedGpu
                .because(format_args!("{problem}, or take the node out of spec.nodeSelector")),
        )
    };
    if branch.is_none_or(|branch| branch < OLDEST_DRIVER) {
        Some(
            Reason::DriverTooOld.because(format_args!(
                "the driver is {driver_version}; upgrade it to r{OLDEST_DRIVER} or later"
            )),
        )
    } else if gpus.is_empty() {
        unsupported("NVML finds no GPU; check the node with nvidia-smi".into())
    } else if let Some(index) = in_mig_mode.first() {
        unsupported(format!("GPU {index} is in MIG mode; turn MIG off"))
    } else {
        let gpu = gpus.iter().find(|gpu| gpu.memory == Mebibytes(0))?;
        unsupported(format!("GPU {} reports no memory of its own; check it with nvidia-smi", gpu.index))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::agent) fn gpu(index: u32, mebibytes: u64) -> Gpu {
        let uuid = format!("GPU-00000000-0000-0000-0000-{index:012}").parse().unwrap();
        let memory = Mebibytes(mebibytes);
        Gpu { uuid, index, model: "H100".into(), memory, allocatable: memory, booked: Mebibytes(0) }
    }

    #[test]
    fn a_node_on_which_no_limit_can_hold_says_why() {
        let (good, empty) = ([gpu(0, 81920)], [gpu(0, 81920), gpu(1, 0)]);
        assert_eq!(fault("535.104.05", &good, &[]), None);
        for (version, gpus, mig, reason, cause) in [
            ("530.41.03", &good[..], &[][..], Reason::DriverTooOld, "upgrade it to r535"),
            ("580.1", &[], &[], Reason::UnsupportedGpu, "no GPU"),
            ("580.1", &good, &[0], Reason::UnsupportedGpu, "GPU 0 is in MIG mode"),
            ("580.1", &empty, &[], Reason::UnsupportedGpu, "GPU 1 reports no memory"),
        ] {
            let fault = fault(version, gpus, mig).unwrap();
            assert!(fault.reason == reason && fault.message.contains(cause), "{fault:?}");
        }
    }
}
