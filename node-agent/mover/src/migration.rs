//! The steps of a move, and how each is undone.
//!
//! A move first makes the new memory, and puts it under the handle that libcuda will later free. The GPU still uses the
//! old memory then, because its mapping holds a reference of its own. Then the process is paused, and the blocks are
//! copied and mapped anew. A block has moved once its mapping has been replaced.
//!
//! A process that computes on host memory fills the link to the GPU, and each call to the driver then takes many times
//! as long. So the pause also covers the calls that are made while the blocks are on the host.

use alloc::vec::Vec;
use core::mem;

use crate::{
    abi::{MemoryParams, class},
    address_space::AddressSpace,
    block::{Block, Id, Mapping, Part, Place, Step},
    client::{Client, Object, with_retries},
    copy_channel::{CopyChannel, Span},
    error::{Cause, Error, Failure, try_push},
    objects::Engines,
    pages::{self, Pages},
    pausing::Held,
};

/// Takes each block's step. `channels` are all that the process has on the GPU.
pub(crate) fn run<'a>(
    client: &'a Client<'a>,
    engines: Engines,
    (held, channels): (&mut Held, Vec<Id>),
    blocks: impl Iterator<Item = (&'a mut Block, Step)>,
) -> Result<(), Error> {
    let mut chosen = Vec::new();
    for (block, step) in blocks {
        let pages = (step == Step::Out).then(|| Pages::anonymous(block.bytes)).transpose()?;
        try_push(&mut chosen, (block, step, pages))?;
    }
    pages::prefault(client.kernel, &chosen.iter().filter_map(|(.., pages)| pages.as_ref()))?;

    // Unpinning host memory is slow and the process need not wait for it, so it comes after the pause.
    held.during_move(client, &channels, |pause| transfer(client, engines, chosen, pause)).map(drop)
}

/// Returns the transfers that still hold host memory which is no longer needed.
fn transfer<'a>(
    client: &'a Client<'a>,
    engines: Engines,
    chosen: Vec<(&'a mut Block, Step, Option<Pages>)>,
    pause: &mut dyn FnMut() -> Result<(), Failure>,
) -> Result<Vec<Transfer<'a>>, Error> {
    if chosen.iter().any(|&(_, step, _)| step != Step::Out) {
        pause()?;
    }
    let space = AddressSpace::new(client)?;
    let mut transfers = Vec::new();
    // Made first to get a low address, and dropped before the transfers so that no copy outlives its memory.
    let mut copy_channel = CopyChannel::new(&space, engines)?;
    for (block, step, pages) in chosen {
        try_push(&mut transfers, Transfer::prepare(&space, block, step, pages)?)?;
    }

    let mut switch = || {
        transfers.iter_mut().try_for_each(Transfer::replace_handle)?;
        pause()?;
        copy_channel.copy(transfers.iter().map(|transfer| transfer.span))?;
        transfers.iter_mut().try_for_each(Transfer::replace_mapping)
    };
    let moved = switch();
    transfers.iter_mut().try_for_each(Transfer::settle_handles).map_err(Error::Stuck)?;
    drop(copy_channel);
    transfers.retain(|transfer| transfer.step == Step::Back);
    moved.map(|()| transfers)
}

/// One block on its way. Dropping it releases whichever side the process does not use.
struct Transfer<'a> {
    client: &'a Client<'a>,
    block: &'a mut Block,
    step: Step,
    /// The addresses of what moves, unless the block has none at present.
    mapping: Option<Mapping>,
    span: Span,
    stage: Stage,
    old: Object<'a>,
    new: Object<'a>,
    /// Host memory that the block does not own: the new side before a move out, and the old side after a move back.
    pages: Option<Pages>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Prepared,
    HandleFreed,
    HandleReplaced,
    Moved,
}

impl<'a> Transfer<'a> {
    fn prepare(
        space: &AddressSpace<'a>,
        block: &'a mut Block,
        step: Step,
        pages: Option<Pages>,
    ) -> Result<Self, Failure> {
        let (client, whole, asked) = (space.client, block.bytes, block.asked);
        let on_card = |params| {
            client.alloc("allocate video memory", client.context.device, class::VIDEO_MEMORY, Some(params))
        };
        let old = client.duplicate(block.part.map_or(block.handle, |part| part.handle))?;
        let (new, bytes, to) = match (step, &pages, block.part) {
            (Step::Out, Some(pages), None) => (client.register(pages, None)?, whole, Place::Host),
            (Step::Back, _, None) => (on_card(asked)?, whole, Place::Card),
            (Step::PartOut, _, Some(part)) => (client.duplicate(block.handle)?, part.bytes, Place::Host),
            (Step::PartBack(size), _, None) => (on_card(MemoryParams { size, ..asked })?, size, Place::Card),
            _ => return Err(Cause::Unsupported.in_step("take a step that does not suit the block")),
        };
        let mut mapping = block.mapping;
        if let Some(mapping) = mapping.as_mut().filter(|_| bytes < whole) {
            mapping.head.range.length = bytes;
        }
        let span = Span { from: space.map(&old, bytes, to.other())?, to: space.map(&new, bytes, to)?, bytes };
        Ok(Self { client, block, step, mapping, span, stage: Stage::Prepared, old, new, pages })
    }

    /// The process's handle stays with the host memory for as long as any of the block is there.
    fn replace_handle(&mut self) -> Result<(), Failure> {
        if matches!(self.step, Step::PartOut | Step::PartBack(_)) {
            return Ok(());
        }
        self.client.free(self.client.context.device, self.block.handle)?;
        self.stage = Stage::HandleFreed;
        self.client.duplicate_as(self.new.handle, self.block.handle)?;
        self.stage = Stage::HandleReplaced;
        Ok(())
    }

    fn replace_mapping(&mut self) -> Result<(), Error> {
        // A mapping is a duplicate of the handle that it is made from. When a handle is freed, its newest duplicate
        // inherits the memory, and NVML counts what a mapping owns against no process.
        let lasting = if self.stage == Stage::HandleReplaced { self.block.handle } else { self.new.handle };
        if let Some(mapping) = &self.mapping
            && let Err(failure) = self.client.remap(mapping, lasting)
        {
            with_retries(|| self.client.remap(mapping, self.old.handle)).map_err(Error::Stuck)?;
            return Err(failure.into());
        }
        if matches!(self.step, Step::Out | Step::Back) {
            mem::swap(&mut self.block.host, &mut self.pages);
        }
        self.stage = Stage::Moved;
        Ok(())
    }

    /// Gives the process's handle back to the old memory, unless the block has moved. Keeps or frees that of a part.
    fn settle_handles(&mut self) -> Result<(), Failure> {
        if self.stage == Stage::Moved {
            if let Some(part) = self.block.part.take() {
                drop(self.client.adopt(part.handle));
            }
            if let Step::PartBack(bytes) = self.step {
                self.block.part = Some(Part { handle: self.new.keep(), bytes });
            }
        }
        if self.stage == Stage::HandleReplaced {
            with_retries(|| self.client.free(self.client.context.device, self.block.handle))?;
            self.stage = Stage::HandleFreed;
        }
        if self.stage == Stage::HandleFreed {
            with_retries(|| self.client.duplicate_as(self.old.handle, self.block.handle))?;
            self.stage = Stage::Prepared;
        }
        Ok(())
    }
}
