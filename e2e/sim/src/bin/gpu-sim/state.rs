//! The simulated kernel module's state: its clients, the video memory that they hold, and the kernels that they run.
//!
//! Shared memory changes owner as the real driver's does in e2e/recordings.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    os::fd::AsRawFd,
    sync::{Arc, Mutex},
    time::Instant,
};

use gpu_sim::{
    protocol::{Fault, MIB, Machine, RESERVED},
    rm::{CHANNEL_GROUP_CLASS, ENGINE_3D_CLASS, ENGINE_COMPUTE_CLASS, INVALID, OUT_OF_MEMORY, Status},
};

use crate::{
    channels::{Channels, HISTORY},
    memory::{AddressSpace, Content},
};

const INVALID_CLIENT: Status = 0x23;
const NOT_SUPPORTED: Status = 0x56;
const OBJECT_NOT_FOUND: Status = 0x57;

/// The time slice of a channel group whose program sets none, in microseconds.
const DEFAULT_SLICE: u32 = 1024;

pub(crate) struct State {
    pub(crate) machine: Machine,
    control_device: File,
    clients: BTreeMap<u32, Client>,
    last_client: u32,
    allocations: Vec<Allocation>,
    /// The address space of each process's CUDA contexts, by the open file that made it.
    pub(crate) contexts: BTreeMap<u64, AddressSpace>,
    /// The (soft, hard) limits of r615, by GPU and the cgroup's inode.
    pub(crate) limits: BTreeMap<(u32, u64), (u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Client {
    pid: u32,
    /// Identifies the open file of the control device that created the client. Closing it frees the client.
    description: u64,
    /// The devices, subdevices, channel groups, channels and engines, by handle.
    pub(crate) objects: BTreeMap<u32, Object>,
    pub(crate) channels: Channels,
    /// What its copy channel sees. A mapping here ends with its handle.
    pub(crate) own_space: AddressSpace,
    /// The time slice of each channel group, in microseconds.
    slices: BTreeMap<u32, u32>,
    /// The GPU and the SM groups of the last kernel.
    last_launch: Option<(u32, u64)>,
    /// The GPU on which it runs an endless kernel.
    busy_on: Option<u32>,
}

pub(crate) struct Object {
    pub(crate) class: u32,
    pub(crate) gpu: u32,
    parent: u32,
}

pub(crate) struct Allocation {
    /// `None` for host memory.
    pub(crate) gpu: Option<u32>,
    pub(crate) content: Arc<Content>,
    pub(crate) bytes: u64,
    /// The inode of a cgroup. Memory that was allocated before the cgroup had a limit is never charged to it.
    charged_to: Option<u64>,
    /// The references to this memory, each with its own tag. A duplicate is listed right after its source. NVML counts
    /// the memory against the first reference that is not an exported descriptor.
    holders: Vec<(Holder, u32)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Handle {
        client: u32,
        handle: u32,
    },
    Exported {
        description: u64,
    },
    /// The unified memory driver's own handle, which belongs to no process.
    Mapped {
        description: u64,
        base: u64,
    },
}

impl State {
    pub(crate) fn new(machine: Machine, control_device: File) -> Self {
        Self {
            machine,
            control_device,
            clients: BTreeMap::new(),
            last_client: 0xC1D0_0000,
            allocations: vec![],
            contexts: BTreeMap::new(),
            limits: BTreeMap::new(),
        }
    }

    pub(crate) fn add_client(&mut self, pid: u32, description: u64) -> u32 {
        self.last_client += 1;
        self.clients.insert(self.last_client, Client { pid, description, ..Client::default() });
        self.last_client
    }

    pub(crate) fn client(&mut self, client: u32) -> Result<&mut Client, Status> {
        self.clients.get_mut(&client).ok_or(INVALID)
    }

    pub(crate) fn has_copy_channel(&self) -> bool {
        self.clients.values().any(|client| client.channels.copy_channel.is_some())
    }

    /// A channel that faults is stopped, and its process waits in vain.
    pub(crate) fn run_copies(&mut self) {
        self.release_closed_files();
        let lost = if self.machine.has(Fault::CopiesFallShort) { 8 } else { 0 };
        for Client { channels, own_space, .. } in self.clients.values_mut() {
            if channels.run_copies(own_space, lost).is_err() {
                channels.copy_channel = None;
            }
        }
    }

    pub(crate) fn add_object(
        &mut self,
        client: u32,
        parent: u32,
        handle: u32,
        class: u32,
        gpu: u32,
    ) -> Result<(), Status> {
        self.client(client)?.objects.insert(handle, Object { class, gpu, parent });
        Ok(())
    }

    pub(crate) fn gpu_of(&self, client: u32, handle: u32) -> Result<u32, Status> {
        Ok(self.clients.get(&client).and_then(|client| client.objects.get(&handle)).ok_or(INVALID)?.gpu)
    }

    /// Checks that a control call's object is of this class, and returns its GPU. Like the real driver, it
    /// accepts a client's calls from any process, but only through the open file that created the client.
    pub(crate) fn control_target(
        &self,
        client: u32,
        description: u64,
        handle: u32,
        class: u32,
    ) -> Result<u32, Status> {
        let client = self.clients.get(&client).filter(|client| client.description == description);
        let object = client.ok_or(INVALID_CLIENT)?.objects.get(&handle).ok_or(OBJECT_NOT_FOUND)?;
        if object.class == class { Ok(object.gpu) } else { Err(NOT_SUPPORTED) }
    }

    pub(crate) fn set_slice(
        &mut self,
        client: u32,
        description: u64,
        group: u32,
        slice: u32,
    ) -> Result<(), Status> {
        self.control_target(client, description, group, CHANNEL_GROUP_CLASS)?;
        self.clients.get_mut(&client).ok_or(INVALID)?.slices.insert(group, slice);
        Ok(())
    }

    pub(crate) fn start_drawing(&mut self, client: u32, group: u32, engine: u32) -> Result<(), Status> {
        self.add_object(client, group, engine, ENGINE_3D_CLASS, self.gpu_of(client, group)?)?;
        self.clients.get_mut(&client).ok_or(INVALID)?.slices.entry(group).or_insert(DEFAULT_SLICE);
        Ok(())
    }

    pub(crate) fn drawing(&self) -> Vec<(u32, bool)> {
        let has = |client: &Client, class| client.objects.values().any(|object| object.class == class);
        let drawing = self.clients.values().filter(|client| has(client, ENGINE_3D_CLASS));
        drawing.map(|client| (client.pid, has(client, ENGINE_COMPUTE_CLASS))).collect()
    }

    pub(crate) fn slices(&mut self) -> Vec<(u32, u32, u32)> {
        self.release_closed_files();
        let of = |client: &Client| -> Vec<_> {
            client
                .slices
                .iter()
                .map(|(group, &slice)| (client.pid, client.objects[group].gpu, slice))
                .collect()
        };
        self.clients.values().flat_map(of).collect()
    }

    pub(crate) fn record_launch(&mut self, pid: u32, gpu: u32, sm_groups: u64, endless: bool) {
        if let Some(client) = self.clients.values_mut().rfind(|client| client.pid == pid) {
            client.last_launch = Some((gpu, sm_groups));
            client.busy_on = client.busy_on.or(endless.then_some(gpu));
        }
    }

    /// Each busy process's percentage of the last second. Those that are not paused share the GPU equally.
    pub(crate) fn busy(&mut self, gpu: u32) -> Vec<(u32, u32)> {
        const INSTANTS: u32 = 200;
        self.release_closed_files();
        let busy: Vec<_> = self.clients.values().filter(|client| client.busy_on == Some(gpu)).collect();
        let (mut millionths, now) = (vec![0; busy.len()], Instant::now());
        for time in (0..INSTANTS).filter_map(|step| now.checked_sub(HISTORY * step / INSTANTS)) {
            let runs = |&index: &usize| !busy[index].channels.was_paused_at(time);
            let running: Vec<_> = (0..busy.len()).filter(runs).collect();
            for &index in &running {
                millionths[index] += 1_000_000 / INSTANTS / u32::try_from(running.len()).unwrap_or(1);
            }
        }
        busy.iter().zip(millionths).map(|(client, part)| (client.pid, (part + 5000) / 10_000)).collect()
    }

    pub(crate) fn launches(&mut self) -> Vec<(u32, u32, u64)> {
        self.release_closed_files();
        let last = |client: &Client| client.last_launch.map(|(gpu, sm_groups)| (client.pid, gpu, sm_groups));
        self.clients.values().filter_map(last).collect()
    }

    pub(crate) fn allocate(
        &mut self,
        gpu: u32,
        bytes: u64,
        holder: Holder,
        cgroup: u64,
    ) -> Result<(), Status> {
        if bytes > self.memory_sizes(gpu, cgroup)[2] {
            return Err(OUT_OF_MEMORY);
        }
        let charged_to = self.limits.contains_key(&(gpu, cgroup)).then_some(cgroup);
        self.add(holder, Some(gpu), bytes, Content::Card(Mutex::default()), charged_to)
    }

    pub(crate) fn add_host_memory(
        &mut self,
        holder: Holder,
        bytes: u64,
        content: Content,
    ) -> Result<(), Status> {
        self.add(holder, None, bytes, content, None)
    }

    fn add(
        &mut self,
        holder: Holder,
        gpu: Option<u32>,
        bytes: u64,
        content: Content,
        charged_to: Option<u64>,
    ) -> Result<(), Status> {
        self.allocation(holder).err().ok_or(INVALID)?;
        let (content, holders) = (Arc::new(content), vec![(holder, 0)]);
        self.allocations.push(Allocation { gpu, content, bytes, charged_to, holders });
        Ok(())
    }

    pub(crate) fn duplicate(&mut self, source: Holder, new: Holder) -> Result<(), Status> {
        let holders = &mut self.allocation(source)?.holders;
        let index = holders.iter().position(|held| held.0 == source).ok_or(INVALID)?;
        holders.insert(index + 1, (new, holders[index].1));
        Ok(())
    }

    pub(crate) fn allocation(&mut self, holder: Holder) -> Result<&mut Allocation, Status> {
        self.allocations
            .iter_mut()
            .rfind(|allocation| allocation.holders.iter().any(|held| held.0 == holder))
            .ok_or(INVALID)
    }

    pub(crate) fn tag(&mut self, holder: Holder) -> Result<&mut u32, Status> {
        self.allocation(holder)?
            .holders
            .iter_mut()
            .find(|held| held.0 == holder)
            .map(|held| &mut held.1)
            .ok_or(INVALID)
    }

    pub(crate) fn free(&mut self, client: u32, handle: u32) {
        if handle == client {
            self.clients.remove(&client);
        } else if let Some(own) = self.clients.get_mut(&client) {
            own.objects.remove(&handle);
            own.slices.remove(&handle);
            own.channels.forget(handle);
            own.own_space.mappings.retain(|_, mapping| mapping.handle != handle);
            let children = own.objects.iter().filter(|(_, object)| object.parent == handle);
            for child in children.map(|(&child, _)| child).collect::<Vec<_>>() {
                self.free(client, child);
            }
        }
        self.release(|holder| holder == Holder::Handle { client, handle });
    }

    /// The total, heap and free memory that a process in this cgroup sees.
    pub(crate) fn memory_sizes(&mut self, gpu: u32, cgroup: u64) -> [u64; 3] {
        let charged = self.charged(gpu, cgroup);
        let hard = self
            .limits
            .get(&(gpu, cgroup))
            .filter(|_| !self.machine.has(Fault::IgnoresLimits))
            .map_or(u64::MAX, |limit| limit.1);
        let total = self.machine.gpu_mebibytes * MIB;
        let used: u64 = self
            .allocations
            .iter()
            .filter(|allocation| allocation.gpu == Some(gpu))
            .map(|allocation| allocation.bytes)
            .sum();
        [
            total.min(hard),
            (total - RESERVED).min(hard),
            (total - RESERVED - used).min(hard.saturating_sub(charged)),
        ]
    }

    pub(crate) fn charged(&mut self, gpu: u32, cgroup: u64) -> u64 {
        self.release_closed_files();
        let charged =
            |allocation: &&Allocation| allocation.gpu == Some(gpu) && allocation.charged_to == Some(cgroup);
        self.allocations.iter().filter(charged).map(|allocation| allocation.bytes).sum()
    }

    pub(crate) fn spilled(&self) -> BTreeSet<u32> {
        let mapped = || self.contexts.values().flat_map(|space| space.mappings.values());
        let on_host = self.allocations.iter().filter(|allocation| {
            allocation.gpu.is_none()
                && mapped().any(|mapping| Arc::ptr_eq(&mapping.content, &allocation.content))
        });
        on_host.filter_map(|allocation| self.owner(allocation)).collect()
    }

    fn owner(&self, allocation: &Allocation) -> Option<u32> {
        match allocation.holders.iter().find(|held| !matches!(held.0, Holder::Exported { .. }))?.0 {
            Holder::Handle { client, .. } => self.clients.get(&client).map(|client| client.pid),
            Holder::Exported { .. } | Holder::Mapped { .. } => None,
        }
    }

    pub(crate) fn processes(&mut self, gpu: u32) -> Vec<(u32, u64)> {
        self.release_closed_files();
        let mut by_pid = BTreeMap::new();
        for allocation in self.allocations.iter().filter(|allocation| allocation.gpu == Some(gpu)) {
            if let Some(owner) = self.owner(allocation) {
                *by_pid.entry(owner).or_default() += allocation.bytes;
            }
        }
        by_pid.into_iter().collect()
    }

    /// Frees what closed files held. The kernel tells the real driver of each close. The simulator has to check, and
    /// does so before any answer that could depend on it.
    fn release_closed_files(&mut self) {
        let exports =
            self.allocations.iter().flat_map(|allocation| &allocation.holders).filter_map(
                |held| match held.0 {
                    Holder::Exported { description } => Some(description),
                    Holder::Handle { .. } | Holder::Mapped { .. } => None,
                },
            );
        let descriptions = self
            .clients
            .values()
            .map(|client| client.description)
            .chain(exports)
            .chain(self.contexts.keys().copied());
        let closed: BTreeSet<_> =
            descriptions.filter(|&description| !is_locked(&self.control_device, description)).collect();
        self.clients.retain(|_, client| !closed.contains(&client.description));
        self.contexts.retain(|description, _| !closed.contains(description));
        self.release(
            |holder| matches!(holder, Holder::Exported { description } if closed.contains(&description)),
        );
    }

    /// Drops the holders for which `gone` is true, and those whose client or mapping has ended. Then frees the memory
    /// that has no holder left and is not mapped.
    fn release(&mut self, gone: impl Fn(Holder) -> bool) {
        let orphaned = |holder, content| match holder {
            Holder::Handle { client, .. } => !self.clients.contains_key(&client),
            Holder::Exported { .. } => false,
            Holder::Mapped { description, base } => {
                let mapping = self.contexts.get(&description).and_then(|space| space.mappings.get(&base));
                mapping.is_none_or(|mapping| Arc::as_ptr(&mapping.content) != content)
            }
        };
        self.allocations.retain_mut(|allocation| {
            let content = Arc::as_ptr(&allocation.content);
            allocation.holders.retain(|&(holder, _)| !gone(holder) && !orphaned(holder, content));
            !allocation.holders.is_empty() || Arc::strong_count(&allocation.content) > 1
        });
    }
}

#[expect(unsafe_code)]
fn is_locked(file: &File, byte: u64) -> bool {
    let mut lock = libc::flock { l_type: 1, l_whence: 0, l_start: byte.cast_signed(), l_len: 1, l_pid: 0 };
    // SAFETY: this command takes a pointer to one `flock`.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    i32::from(lock.l_type) != libc::F_UNLCK
}
