//! Resizes the time slices of running contexts, when their share changes or a container gains or loses one.
//!
//! A computing process makes no call for its guard to see, so the agent borrows its descriptor and tells the driver.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    mem,
    os::unix::fs::MetadataExt,
};

use aliquot_crds::{ComputeMode, Share};
use aliquot_ledger::{Context, DEFAULT_SLICE, time_slice};
use anyhow::{Context as _, ensure};
use rustix::ioctl::{Updater, ioctl, opcode};

use crate::{
    agent::{Agent, nvml::GpuSample},
    processes::{Process, own_pid},
};

const CONTROL_DEVICE: &str = "/dev/nvidiactl";
const SET_TIME_SLICE: u32 = 0xA06C_0103;

#[derive(Default)]
pub(in crate::agent) struct Slices {
    /// The last slice that each context was sent, by its container, and its process's PID on the node.
    sent: BTreeMap<(String, u32, Context), u64>,
    /// Containers that have had a share. One that loses it gets libcuda's slice back.
    known: BTreeSet<String>,
    /// Each process's PID in its container, by its PID on the node.
    own_pids: BTreeMap<u32, u32>,
}

impl Slices {
    pub(in crate::agent) async fn catch_up(&mut self, agent: &Agent, sample: &[GpuSample]) {
        let (earlier, mut due) = (mem::take(self), vec![]);
        {
            let node = agent.node.lock();
            for (id, grant) in node.held().filter(|(_, grant)| grant.mode == ComputeMode::TimeSlicing) {
                if grant.compute.share.is_some() || earlier.known.contains(id) {
                    let pids = sample.iter().flat_map(|gpu| gpu.pids_of(id));
                    let own = |pid| earlier.own_pids.get(&pid).copied().or_else(|| own_pid(pid));
                    let pids: BTreeMap<_, _> = pids.filter_map(|pid| Some((own(pid)?, pid))).collect();
                    self.own_pids.extend(pids.iter().map(|(&own, &pid)| (pid, own)));
                    let slices = plan(grant.compute.share, node.store.contexts(&grant.key), &pids);
                    due.extend(slices.map(|(pid, context, slice)| ((id.to_owned(), pid, context), slice)));
                    self.known.insert(id.into());
                }
            }
        }
        self.sent.extend(due.iter().cloned());
        due.retain(|(context, slice)| earlier.sent.get(context) != Some(slice));
        if due.is_empty() {
            return;
        }
        // The driver may block, so this goes where NVML's calls do. A refusal is final; only a stall is tried again.
        let sending = agent.nvml.call(move |_| {
            for ((container, pid, context), slice) in due {
                if let Err(error) = send(&container, pid, context, slice) {
                    tracing::warn!(container, pid, "cannot resize a running context's time slice: {error:#}");
                }
            }
            Ok(())
        });
        if sending.await.is_err() {
            self.sent.clear();
        }
    }
}

/// Each live context's PID on the node, and its slice. `pids` maps the PIDs that the container sees to the node's.
fn plan(
    share: Option<Share>,
    mut contexts: Vec<Context>,
    pids: &BTreeMap<u32, u32>,
) -> impl Iterator<Item = (u32, Context, u64)> {
    contexts.retain(|context| pids.contains_key(&context.pid));
    let mut counts = BTreeMap::new();
    for context in &contexts {
        *counts.entry(context.gpu).or_default() += 1;
    }
    contexts.into_iter().map(move |context| {
        let slice =
            share.map_or(DEFAULT_SLICE, |share| time_slice(share.ten_thousandths(), counts[&context.gpu]));
        (pids[&context.pid], context, slice)
    })
}

/// The driver's `NVOS54_PARAMETERS`.
#[repr(C)]
struct Control<'a> {
    client: u32,
    object: u32,
    command: u32,
    flags: u32,
    params: &'a mut u64,
    params_size: u32,
    status: u32,
}

/// The tenant wrote `context`. At worst it names another of its own objects: the driver ties a client to its descriptor.
fn send(container: &str, pid: u32, context: Context, mut slice: u64) -> anyhow::Result<()> {
    let process = Process::open(pid, container).context("the process has ended")?;
    let device = File::from(process.descriptor(context.fd)?);
    let identity = |file: fs::Metadata| (file.file_type(), file.rdev());
    ensure!(
        identity(device.metadata()?) == identity(fs::metadata(CONTROL_DEVICE)?),
        "its descriptor is not the driver's"
    );
    let (client, object, params) = (context.client, context.channel_group, &mut slice);
    let mut control =
        Control { client, object, command: SET_TIME_SLICE, flags: 0, params, params_size: 8, status: 0 };
    // SAFETY: the descriptor is the driver's control device, whose call 0x2A takes this structure.
    #[expect(unsafe_code)]
    unsafe {
        ioctl(&device, Updater::<{ opcode::read_write::<Control<'_>>(b'F', 0x2A) }, _>::new(&mut control))?;
    }
    ensure!(control.status == 0, "the driver answered {:#x}", control.status);
    Ok(())
}

#[cfg(test)]
mod tests {
    use aliquot_ledger::Gpu;

    use super::*;

    #[test]
    fn a_share_is_divided_among_the_live_contexts_on_each_gpu() {
        let context =
            |pid, gpu| Context { pid, fd: 3, client: 1, channel_group: 2, gpu: Gpu::new(gpu).unwrap() };
        let (contexts, live) =
            (vec![context(1, 0), context(2, 0), context(2, 1), context(9, 0)], [(1, 101), (2, 102)].into());
        let slices = |share: &str| -> Vec<_> {
            plan(share.parse().ok(), contexts.clone(), &live).map(|(pid, _, slice)| (pid, slice)).collect()
        };
        assert_eq!(slices("50%"), [(101, 1068), (102, 1068), (102, 2048)]);
        assert_eq!(slices("none"), [(101, 2048), (102, 2048), (102, 2048)]);
    }
}
