//! What the guard knows about one process: its ledger, and the driver objects that the process has created.

use aliquot_ledger::{Errno, Gpu, Ledger, Paths, now};

use crate::{
    driver::Driver,
    handles::{Handles, ObjectKind},
    held_blocks::HeldBlocks,
    worker::Worker,
};

pub(crate) struct Process {
    pub(crate) ledger: Ledger,
    pub(crate) handles: Handles,
    pub(crate) blocks: HeldBlocks,
    pub(crate) mps: Mps,
    /// The state of the guard's thread. It exists only in a container that may spill or be paused.
    pub(crate) worker: Option<Worker>,
}

/// Whether the process is a client of an MPS server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mps {
    NotUsed,
    /// It has connected, and has not yet duplicated any of the server's objects.
    Connected,
    /// The server's client handle in the driver.
    Server(u32),
}

impl Process {
    pub(crate) fn open(paths: Paths) -> Result<Self, Errno> {
        let ledger = Ledger::open(paths)?;
        Ok(Self {
            worker: ledger.limits().thread().map(Worker::new),
            ledger,
            handles: Handles::default(),
            blocks: HeldBlocks::default(),
            mps: Mps::NotUsed,
        })
    }

    /// The container's memory that is on the GPU, and not spilled. Nothing can be spilled without a worker.
    pub(crate) fn resident(&self, gpu: Gpu) -> u64 {
        if self.worker.is_some() { self.ledger.resident(gpu) } else { self.ledger.used(gpu) }
    }

    /// How much more the container could hold in host memory. It is 0 in a process that does not spill.
    pub(crate) fn host_room(&self) -> u64 {
        if self.worker.as_ref().is_some_and(|worker| worker.may_spill) {
            self.ledger.host_room(now())
        } else {
            0
        }
    }

    /// Returns the GPU of the call's parent or target object.
    pub(crate) fn target_gpu(&self, driver: Driver<'_>) -> Option<Gpu> {
        self.handles.get(driver.call.client(), driver.call.target()).map(|object| object.gpu)
    }

    /// Removes a freed object and its children, and releases what they were charged in the ledger.
    pub(crate) fn forget(&mut self, driver: Driver<'_>, handle: u32) {
        self.handles.remove(driver.call.client(), handle, &mut |object| match object.kind {
            ObjectKind::Device(_) | ObjectKind::Subdevice | ObjectKind::ChannelGroup(None) => {}
            ObjectKind::ChannelGroup(Some(line)) => self.ledger.remove_context(line),
            ObjectKind::PrivateMemory(bytes) => self.ledger.release(object.gpu, bytes),
            ObjectKind::SharedMemory(block) => self.blocks.remove_handle(&self.ledger, block, driver.fd),
        });
    }
}
