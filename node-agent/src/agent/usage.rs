//! Live figures, read from NVML when somebody asks.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use aliquot_crds::{
    ComputeMode, GpuUuid, Mebibytes,
    gpu_node::Gpu,
    usage::{ContainerUsage, GpuUsage, NodeUsage},
};
use tokio::sync::Mutex;

use super::{
    Agent, compute,
    grant::GrantKey,
    node::Node,
    nvml::{self, GpuSample},
};

/// Anyone may ask, and must not crowd the watchdog out of NVML.
const SHELF_LIFE: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(2);

type Reading = Result<(Vec<GpuSample>, BTreeMap<GpuUuid, nvml::Utilization>), String>;

/// The last reading, and when it was taken.
#[derive(Default)]
pub(super) struct Meter(Mutex<Option<(Instant, Arc<Reading>)>>);

impl Meter {
    pub(super) async fn read(&self, agent: &Agent) -> NodeUsage {
        let mut last = self.0.lock().await;
        let fresh = last.as_ref().filter(|(taken, _)| taken.elapsed() < SHELF_LIFE);
        let reading = if let Some((_, reading)) = fresh {
            reading.clone()
        } else {
            let call = agent.nvml.call(|nvml| Ok((nvml::sample(nvml)?, nvml::utilization(nvml)?)));
            let reading = match tokio::time::timeout(DEADLINE, call).await {
                Ok(reading) => reading.map_err(|error| format!("{error:#}")),
                Err(_) => Err("NVML does not answer".into()),
            };
            last.insert((Instant::now(), Arc::new(reading))).1.clone()
        };
        let mut node = agent.node.lock();
        if let Ok((sample, _)) = &*reading {
            note_peaks(&mut node, sample);
        }
        describe(&node, &reading)
    }
}

pub(super) fn note_peaks(node: &mut Node, sample: &[GpuSample]) {
    for (id, tenant) in &mut node.tenants {
        for (gpu, used) in sample.iter().map(|gpu| (gpu, gpu.used_by(id))).filter(|(_, used)| used.0 > 0) {
            let peak = tenant.history.peaks.entry(gpu.uuid.clone()).or_default();
            *peak = used.max(*peak);
        }
    }
}

fn describe(node: &Node, reading: &Reading) -> NodeUsage {
    let mut usage = NodeUsage { nvml_error: reading.as_ref().err().cloned(), ..NodeUsage::default() };
    for gpu in &node.last_known_gpus {
        let sample =
            reading.as_ref().ok().and_then(|(all, _)| all.iter().find(|sample| sample.uuid == gpu.uuid));
        let busy = reading.as_ref().ok().and_then(|(_, all)| all.get(&gpu.uuid));
        usage.gpus.push(GpuUsage {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            memory: gpu.memory,
            booked: node.booked_on(&gpu.uuid),
            used: sample.map(|sample| sample.used),
            unaccounted: sample.map(GpuSample::unaccounted),
        });
        usage
            .containers
            .extend(node.tenants.keys().filter_map(|id| container_on(node, id, gpu, sample, busy)));
    }
    usage
}

fn container_on(
    node: &Node,
    id: &str,
    gpu: &Gpu,
    sample: Option<&GpuSample>,
    busy: Option<&nvml::Utilization>,
) -> Option<ContainerUsage> {
    let (tenant, grant) = node.tenant(id)?;
    let peak = tenant.history.peaks.get(&gpu.uuid).copied();
    // One that KAI did not place is shown on the GPUs that it has been seen on.
    if !grant.gpus.contains(&gpu.uuid) && peak.is_none() {
        return None;
    }
    let GrantKey { namespace, pod, pod_uid, container } = grant.key.clone();
    let utilization = sample.zip(busy).filter(|_| grant.mode == ComputeMode::TimeSlicing);
    Some(ContainerUsage {
        namespace,
        pod,
        pod_uid,
        container,
        gpu: gpu.uuid.clone(),
        gpu_index: gpu.index,
        request: grant.request,
        limit: grant.limit,
        share: compute::describe(node, tenant, grant).share,
        used: sample.map(|sample| sample.used_by(id)),
        peak: peak.unwrap_or(Mebibytes(0)),
        utilization: utilization
            .map(|(sample, busy)| sample.pids_of(id).filter_map(|pid| busy.get(&pid)).sum::<u32>().min(100)),
    })
}
