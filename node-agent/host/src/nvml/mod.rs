//! NVML. Each call is about one GPU, so a GPU that is lost or hangs fails only its own calls.
#![allow(unsafe_code)]

mod health;
mod limits;
mod owners;
mod sample;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use aliquot_crds::Mebibytes;
use aliquot_model::{Description, Driver, DriverFault, HealthFields, Sample};
use anyhow::Context;
pub(crate) use limits::{Sizes, is_offered, set_limit};
use nvml_wrapper::error::NvmlError;

use self::{health::XidQueue, sample::Sampler};
use crate::lock;

#[derive(Default)]
pub struct Nvml {
    /// A call that hangs keeps its own reference, so no lock is held across one.
    library: Mutex<Option<Arc<nvml_wrapper::Nvml>>>,
    /// For each of NVML's indexes.
    samplers: Mutex<BTreeMap<u32, Sampler>>,
    xid_queues: Mutex<BTreeMap<u32, XidQueue>>,
}

impl Nvml {
    pub fn read_driver(&self, reload: bool) -> Result<Driver, DriverFault> {
        let loaded = lock(&self.library).take_if(|_| reload);
        // The queues keep the library loaded too.
        let queues = reload.then(|| std::mem::take(&mut *lock(&self.xid_queues)));
        drop((queues, loaded));
        let library =
            self.library().or_else(|_| nvml_wrapper::Nvml::init().map(Arc::new)).map_err(|error| {
                DriverFault {
                    library_is_missing: matches!(error, NvmlError::LibloadingError(_)),
                    message: format!("cannot load NVML: {error}"),
                }
            })?;
        *lock(&self.library) = Some(library.clone());
        let read =
            || Ok(Driver { version: library.sys_driver_version()?, gpu_count: library.device_count()? });
        read()
            .map_err(|error: NvmlError| DriverFault { message: error.to_string(), library_is_missing: false })
    }

    pub fn describe(&self, index: u32) -> anyhow::Result<Description> {
        let library = self.library()?;
        let device = library.device_by_index(index)?;
        let (memory, reserved) = match device.memory_info() {
            Ok(memory) => (memory.total, memory.reserved),
            Err(NvmlError::NotSupported | NvmlError::NoPermission) => (0, 0),
            Err(error) => return Err(error.into()),
        };
        Ok(Description {
            uuid: device.uuid()?.parse()?,
            index,
            minor: device.minor_number().ok(),
            model: device.name()?,
            memory: Mebibytes::from_bytes_rounding_down(memory),
            allocatable: Mebibytes::from_bytes_rounding_down(memory.saturating_sub(reserved)),
            is_in_mig_mode: device.mig_mode().is_ok_and(|mode| mode.current != 0),
            // The kernel driver's answer for an ordinary GPU is -1.
            is_numa_node: device.numa_node_id().is_ok_and(|node| node.cast_signed() >= 0),
        })
    }

    pub fn sample(&self, index: u32, utilization_window: Option<Duration>) -> anyhow::Result<Sample> {
        let library = self.library()?;
        let mut sampler = lock(&self.samplers).remove(&index).unwrap_or_default();
        let sample = sampler.take(&library.device_by_index(index)?, utilization_window);
        lock(&self.samplers).insert(index, sampler);
        sample
    }

    /// Returns the Xids since the last call. A GPU that has failed still gives those that came before.
    pub fn health(&self, index: u32, with_fields: bool) -> (Vec<u64>, Option<HealthFields>) {
        let Ok(library) = self.library() else { return (vec![], None) };
        let mut queue =
            lock(&self.xid_queues).remove(&index).filter(|queue| Arc::ptr_eq(&queue.library, &library));
        let mut xids = queue.as_ref().map(XidQueue::take).unwrap_or_default();
        let device = (with_fields || !xids.is_empty()).then(|| library.device_by_index(index).ok()).flatten();
        if let Some(device) = &device
            && let Ok(uuid) = device.uuid()
            && queue.as_ref().is_none_or(|queue| queue.uuid != uuid)
        {
            // Any events were those of another GPU that had this index.
            (queue, xids) = (XidQueue::open(&library, device), vec![]);
        }
        lock(&self.xid_queues).extend(queue.map(|queue| (index, queue)));
        (xids, device.map(|device| health::read_fields(&device)))
    }

    /// Puts a limit on a cgroup under `root`, and returns whether it is all in force.
    pub fn set_driver_limit(
        &self,
        root: &std::path::Path,
        limit: &aliquot_model::DriverLimit,
    ) -> anyhow::Result<bool> {
        let (library, mut in_force) = (self.library()?, true);
        let sizes = Sizes { soft: limit.reserved.bytes(), hard: limit.limit.bytes() };
        anyhow::ensure!(!limit.gpus.is_empty(), "none of its GPUs works");
        for (index, uuid) in &limit.gpus {
            let device = library.device_by_index(*index)?;
            anyhow::ensure!(*uuid == device.uuid()?.parse()?, "{uuid} is no longer GPU {index}");
            in_force &= set_limit(&device, &root.join(&limit.cgroup), sizes)?;
        }
        Ok(in_force)
    }

    pub(crate) fn library(&self) -> anyhow::Result<Arc<nvml_wrapper::Nvml>> {
        lock(&self.library).clone().context("NVML is not loaded")
    }
}
