//! Memory that outlives the handle that made it: CUDA IPC, exported descriptors, duplicated handles.
//!
//! Inside a container it is charged once. An importer in another container is charged too, because NVML makes
//! it the owner as soon as the creator lets go.

use core::ffi::c_int;

use aliquot_ledger::{Block, Ledger, Tag};

use crate::{
    buffer::Buffer,
    driver::{Driver, Reply},
    handles::{Holds, Map, Object},
    process::Process,
};

/// How many handles rest on each lock that this process holds.
#[derive(Default)]
pub(crate) struct HeldBlocks(Map<(Block, c_int), u32>);

impl HeldBlocks {
    fn add_handle(&mut self, block: Block, fd: c_int) {
        let count = self.0.entry((block, fd)).or_default();
        *count = count.saturating_add(1);
    }

    pub(crate) fn drop_handle(&mut self, ledger: &Ledger, block: Block, fd: c_int) {
        if let Some(count @ 2..) = self.0.get_mut(&(block, fd)) {
            *count = count.saturating_sub(1);
        } else {
            self.0.remove(&(block, fd));
            ledger.let_go(block, fd);
        }
    }
}

/// Each context under MPS borrows 4 MiB that stays the server's, so it is not charged. The first object that a
/// process borrows after joining MPS tells which client the server is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mps {
    Absent,
    Joined,
    Server(u32),
}

impl Process {
    pub(crate) fn join_mps(&mut self, driver: Driver<'_>) -> Reply {
        self.mps = Mps::Joined;
        driver.forward()
    }

    /// The creator's half of CUDA IPC.
    pub(crate) fn permit_sharing(&mut self, driver: Driver<'_>) -> Reply {
        // If this fails the memory stays charged to this process, and an importer is charged as well.
        _ = self.make_shared(driver, driver.call.target());
        driver.forward()
    }

    /// The importer's half of CUDA IPC, or a second handle to the process's own object.
    pub(crate) fn duplicate(&mut self, driver: Driver<'_>) -> Reply {
        let call = driver.call;
        let (source_client, source) = (call.word(12), call.word(16));
        if self.mps == Mps::Joined || self.mps == Mps::Server(source_client) {
            self.mps = Mps::Server(source_client);
            return driver.forward();
        }
        _ = self.make_shared(driver.as_client(source_client), source);
        let reply = driver.forward();
        if driver.succeeded(reply) && self.adopt(driver, call.target(), call.word(8)).is_none() {
            driver.free(call.target(), call.word(8));
            return driver.refuse();
        }
        reply
    }

    pub(crate) fn export(&mut self, driver: Driver<'_>, fd: c_int, handles: Buffer, count: u16) -> Reply {
        for handle in each(handles, count) {
            let held = match self.make_shared(driver, handle) {
                Ok(Some(block)) => self.ledger.hold(block, fd).is_ok(),
                other => other.is_ok(),
            };
            if !held {
                return driver.refuse();
            }
        }
        driver.forward()
    }

    pub(crate) fn import(&mut self, driver: Driver<'_>, parent: u32, handles: Buffer, count: u16) -> Reply {
        let reply = driver.forward();
        if !driver.succeeded(reply)
            || each(handles, count).all(|new| self.adopt(driver, parent, new).is_some())
        {
            return reply;
        }
        for handle in each(handles, count) {
            driver.free(parent, handle);
            self.forget(driver, handle);
        }
        driver.refuse()
    }

    /// The block behind a handle, made now if the memory was private. `None` if it is not video memory.
    fn make_shared(&mut self, driver: Driver<'_>, handle: u32) -> Result<Option<Block>, CannotShare> {
        match self.handles.get(driver.client, handle) {
            Some(Object { holds: Holds::Shared(block), .. }) => Ok(Some(block)),
            Some(object @ Object { holds: Holds::Private(bytes), .. }) => {
                self.publish(driver, handle, object, bytes, None).map(Some).ok_or(CannotShare)
            }
            _ => Ok(None),
        }
    }

    /// Accounts for a handle to something that was made elsewhere. `None` if it does not fit.
    fn adopt(&mut self, driver: Driver<'_>, parent: u32, handle: u32) -> Option<()> {
        let Some(bytes) = driver.video_memory_size(handle) else { return Some(()) };
        self.handles.reserve(driver.client)?;
        self.blocks.0.try_reserve(1).ok()?;
        let gpu = self.handles.get(driver.client, parent)?.gpu;
        let object = Object { parent, gpu, holds: Holds::Private(bytes) };
        let tag = driver.tag(handle).and_then(Tag::from_driver);
        if let Some(block) = tag.and_then(|tag| self.ledger.join(bytes, tag, driver.fd).ok()?) {
            self.record(driver, handle, object, block);
            return Some(());
        }
        self.ledger.charge(gpu, bytes).ok()?;
        self.handles.insert(driver.client, handle, object);
        // If this fails the memory stays charged to this process.
        _ = self.publish(driver, handle, object, bytes, tag);
        Some(())
    }

    /// Moves a private charge to a block that the container's other processes can find by its tag.
    fn publish(
        &mut self,
        driver: Driver<'_>,
        handle: u32,
        object: Object,
        bytes: u64,
        tag: Option<Tag>,
    ) -> Option<Block> {
        self.blocks.0.try_reserve(1).ok()?;
        let tag = tag.or_else(|| Tag::random().ok())?;
        driver.set_tag(handle, tag.value())?;
        let block = self.ledger.share(object.gpu, bytes, tag, driver.fd).ok()?;
        self.record(driver, handle, object, block);
        Some(block)
    }

    fn record(&mut self, driver: Driver<'_>, handle: u32, object: Object, block: Block) {
        self.blocks.add_handle(block, driver.fd);
        self.handles.insert(driver.client, handle, Object { holds: Holds::Shared(block), ..object });
    }
}

struct CannotShare;

fn each(handles: Buffer, count: u16) -> impl Iterator<Item = u32> {
    (0..).step_by(size_of::<u32>()).take(count.into()).map_while(move |offset| handles.u32(offset))
}
