//! The driver objects of one process that the guard follows: client, device, subdevice, memory, channel group.

use aliquot_ledger::{Block, Gpu, Line};
use foldhash::fast::FixedState;

pub(crate) type Map<K, V> = hashbrown::HashMap<K, V, FixedState>;

#[derive(Clone, Copy)]
pub(crate) struct Object {
    pub(crate) parent: u32,
    pub(crate) gpu: Gpu,
    pub(crate) holds: Holds,
}

#[derive(Clone, Copy)]
pub(crate) enum Holds {
    /// A device or subdevice.
    Children,
    /// Bytes charged to this process.
    Private(u64),
    Shared(Block),
    /// A channel group. One with a time slice is a context, and has a line in the ledger.
    Channels(Option<Line>),
}

#[derive(Default)]
pub(crate) struct Handles {
    clients: Map<u32, Map<u32, Object>>,
}

impl Handles {
    pub(crate) fn get(&self, client: u32, handle: u32) -> Option<Object> {
        self.clients.get(&client)?.get(&handle).copied()
    }

    /// Sets room aside, so that the next `insert` for this client cannot run out of host memory.
    pub(crate) fn reserve(&mut self, client: u32) -> Option<()> {
        self.clients.try_reserve(1).ok()?;
        self.clients.entry(client).or_default().try_reserve(1).ok()
    }

    pub(crate) fn insert(&mut self, client: u32, handle: u32, object: Object) {
        if let Some(objects) = self.clients.get_mut(&client) {
            objects.insert(handle, object);
        }
    }

    /// Forgets an object and, as the driver does, all beneath it.
    pub(crate) fn remove(&mut self, client: u32, handle: u32, freed: &mut dyn FnMut(Object)) {
        if handle == client {
            return self.clients.remove(&client).into_iter().flat_map(Map::into_values).for_each(freed);
        }
        let Some(objects) = self.clients.get_mut(&client) else { return };
        let Some(object) = objects.remove(&handle) else { return };
        freed(object);
        if matches!(object.holds, Holds::Children) {
            let is_subdevice =
                |child: &Object| child.parent == handle && matches!(child.holds, Holds::Children);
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
