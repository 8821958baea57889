//! Answers a request for video memory with a block that starts out spilled, for when the card is full.

use crate::{
    Mover,
    abi::MemoryParams,
    call::Call,
    client::Client,
    error::{Cause, Failure},
    kernel::Kernel,
    pages::{self, Pages},
};

/// The attribute bits in which the driver states the page size, and whether the memory is contiguous.
const CHOSEN_BY_DRIVER: u32 = 3 << 23 | 3 << 27;

impl Mover {
    /// Whether the call asks for a block that could live in host memory.
    pub fn can_allocate_on_host(&mut self, call: &Call) -> bool {
        call.asked_block().is_some_and(|(device, _, asked)| self.inventory.can_move(device, &asked))
    }

    /// Carries out the call with `bytes` of zeroed host memory, and writes the answer that the driver would give.
    pub fn allocate_on_host(&mut self, kernel: &dyn Kernel, call: &Call, bytes: u64) -> Result<(), Failure> {
        let unsupported = Cause::Unsupported.in_step("allocate this block in host memory");
        let (id, handle, asked) = call.asked_block().ok_or(unsupported)?;
        let objects = &self.inventory.objects;
        let device = objects.devices().iter().find(|device| device.id == id).ok_or(unsupported)?;
        let like = device.last_answer.ok_or(unsupported)?;
        let given = MemoryParams {
            attributes: asked.attributes & !CHOSEN_BY_DRIVER | like.attributes & CHOSEN_BY_DRIVER,
            more_attributes_and_format: like.more_attributes_and_format,
            size: bytes,
            last_byte: bytes.saturating_sub(1),
            ..asked
        };

        let client = Client::new(kernel, self.branch, objects.context(device)?, &self.handles_made);
        let pages = Pages::anonymous(bytes)?;
        pages::prefault(kernel, &core::iter::once(&pages))?;
        let mut object = client.register(&pages, Some(handle))?;
        self.inventory.add_block(id, handle, &asked, &given, Some(pages))?;
        object.keep();
        call.grant(given);
        Ok(())
    }

    /// libcuda registers each block for RDMA, which the driver refuses for host memory. This answers such a call for a
    /// spilled block, and returns whether it did. Nothing is lost, because a container that uses RDMA never spills.
    pub fn answer_registration(&self, call: &Call) -> bool {
        let block = call
            .registered_block()
            .and_then(|id| self.inventory.blocks.iter().rfind(|block| block.id() == id));
        let is_spilled = block.is_some_and(|block| block.host.is_some());
        if is_spilled {
            call.confirm();
        }
        is_spilled
    }
}
