//! Tracks the driver objects of one process, so that the guard knows each allocation's GPU and what a free releases.
//!
//! The driver arranges objects in a tree, and names each by a 32-bit handle. The root is a client. Under it is a device
//! for each GPU, and under that a subdevice, memory and channel groups.

use core::ffi::c_int;

use aliquot_ledger::{Block, Gpu, Line};
use foldhash::fast::FixedState;

pub(crate) type Map<K, V> = hashbrown::HashMap<K, V, FixedState>;

#[derive(Clone, Copy)]
pub(crate) struct Object {
    pub(crate) parent: u32,
    pub(crate) gpu: Gpu,
    pub(crate) kind: ObjectKind,
}

#[derive(Clone, Copy)]
pub(crate) enum ObjectKind {
    /// Holds the descriptor through which the device was created. The driver accepts that client's calls only there.
    Device(c_int),
    Subdevice,
    /// Video memory that is charged to this process, with its size in bytes.
    PrivateMemory(u64),
    /// Video memory that is charged to the container, because other processes may hold it too.
    SharedMemory(Block),
    /// Holds its place in the ledger's list of contexts, if the group runs on the SMs.
    ChannelGroup(Option<Line>),
}

#[derive(Default)]
pub(crate) struct Handles {
    clients: Map<u32, Map<u32, Object>>,
}

impl Handles {
    pub(crate) fn get(&self, client: u32, handle: u32) -> Option<Object> {
        self.clients.get(&client)?.get(&handle).copied()
    }

    pub(crate) fn has_client(&self, client: u32) -> bool {
        self.clients.contains_key(&client)
    }

    /// Returns the descriptor through which the driver takes calls on a piece of memory, or on a subdevice.
    pub(crate) fn descriptor_of(&self, client: u32, memory: u32) -> Option<c_int> {
        let mut parent = self.get(client, self.get(client, memory)?.parent)?;
        if matches!(parent.kind, ObjectKind::Subdevice) {
            parent = self.get(client, parent.parent)?;
        }
        if let ObjectKind::Device(fd) = parent.kind { Some(fd) } else { None }
    }

    /// Returns the handle of a client's subdevice on a GPU. It scans all of the client's objects.
    pub(crate) fn subdevice(&self, client: u32, gpu: Gpu) -> Option<u32> {
        let is_wanted = |object: &Object| object.gpu == gpu && matches!(object.kind, ObjectKind::Subdevice);
        self.clients.get(&client)?.iter().find_map(|(&handle, object)| is_wanted(object).then_some(handle))
    }

    /// Returns a client that has a subdevice on the GPU, its descriptor, and that subdevice.
    pub(crate) fn any_subdevice(&self, gpu: Gpu) -> Option<(u32, c_int, u32)> {
        self.clients.keys().find_map(|&client| {
            let subdevice = self.subdevice(client, gpu)?;
            Some((client, self.descriptor_of(client, subdevice)?, subdevice))
        })
    }

    /// Allocates ahead, so that the next `insert` for this client cannot run out of host memory.
    pub(crate) fn reserve(&mut self, client: u32) -> Option<()> {
        self.clients.try_reserve(1).ok()?;
        self.clients.entry(client).or_default().try_reserve(1).ok()
    }

    pub(crate) fn insert(&mut self, client: u32, handle: u32, object: Object) {
        if let Some(objects) = self.clients.get_mut(&client) {
            objects.insert(handle, object);
        }
    }

    /// Removes an object and, as the driver does, all its descendants. Calls `freed` for each.
    pub(crate) fn remove(&mut self, client: u32, handle: u32, freed: &mut dyn FnMut(Object)) {
        if handle == client {
            return self.clients.remove(&client).into_iter().flat_map(Map::into_values).for_each(freed);
        }
        let Some(objects) = self.clients.get_mut(&client) else { return };
        let Some(object) = objects.remove(&handle) else { return };
        freed(object);
        if matches!(object.kind, ObjectKind::Device(_) | ObjectKind::Subdevice) {
            let is_subdevice =
                |child: &Object| child.parent == handle && matches!(child.kind, ObjectKind::Subdevice);
            objects
                .extract_if(|_, child| child.parent == handle && !is_subdevice(child))
                .for_each(|(_, c)| freed(c));
            let subdevice = |handles: &Self| {
                handles
                    .clients
                    .get(&client)?
                    .iter()
                    .find_map(|(&handle, child)| is_subdevice(child).then_some(handle))
            };
            while let Some(subdevice) = subdevice(self) {
                self.remove(client, subdevice, freed);
            }
        }
    }
}
