//! Follows the process's calls, to know its blocks and which of them can move. In doubt, a block stays.

use alloc::vec::Vec;
use core::ffi::c_int;

use crate::{
    abi::{Branch, MemoryParams, class, uvm},
    block::{Block, Id, Mapping, Place},
    call::{Call, Effect},
    error::{Failure, try_push},
    objects::Objects,
    pages::Pages,
};

/// Smaller blocks are the driver's own, and are not worth a move.
const SMALLEST_BLOCK: u64 = 2 << 20;
/// The attribute bits for a tiled layout and for compression. A byte copy would not preserve either.
const TILED_OR_COMPRESSED: u32 = 3 << 16 | 3 << 12;

pub(crate) struct Inventory {
    pub(crate) objects: Objects,
    pub(crate) blocks: Vec<Block>,
    /// Why a call could not be noted. It may have made a channel, so no move is safe any more.
    pub(crate) missed_call: Option<Failure>,
    /// False if the process never spills, so that only its channels matter.
    follows_blocks: bool,
    uvm_fds: Vec<c_int>,
    /// Since r590 the call that frees a range gives only its base.
    ranges: Vec<uvm::Range>,
    /// The newest range, while nothing is mapped in it. It spares each allocation a search of all blocks.
    empty_range: Option<uvm::Range>,
}

/// What a call leaves for the mover to do.
pub(crate) enum Sequel {
    /// There is a new channel on the GPU with this instance number.
    NewChannel(u32),
    /// A spilled block has been freed, and its part on the card must go too.
    FreePart { device: Id, handle: u32 },
}

impl Inventory {
    pub(crate) const fn new(follows_blocks: bool) -> Self {
        Self {
            objects: Objects::new(),
            blocks: Vec::new(),
            missed_call: None,
            follows_blocks,
            uvm_fds: Vec::new(),
            ranges: Vec::new(),
            empty_range: None,
        }
    }

    pub(crate) fn is_on_uvm(&self, call: &Call) -> bool {
        self.uvm_fds.contains(&call.fd)
    }

    pub(crate) fn record(&mut self, call: &Call, branch: Branch) -> Option<Sequel> {
        let effect = call.effect(branch, self.is_on_uvm(call))?;
        self.apply(call.fd, &effect).inspect_err(|&failure| self.missed_call = Some(failure)).ok()?
    }

    fn apply(&mut self, fd: c_int, effect: &Effect) -> Result<Option<Sequel>, Failure> {
        match *effect {
            Effect::MadeBlock { .. } | Effect::OpenedUvm if !self.follows_blocks => {}
            Effect::MadeObject { id, class: class::DEVICE, detail, .. } => {
                self.objects.add_device(id, detail.unwrap_or(0), fd)?;
            }
            Effect::MadeObject { id, parent, class: class::EVENT, .. } => {
                self.end_context_start(Id { handle: parent, ..id });
            }
            Effect::MadeObject { id, parent, class, detail } => {
                self.objects.add(id, Id { handle: parent, ..id }, class, detail)?;
                return Ok(self.objects.gpu_of_channel(id).map(Sequel::NewChannel));
            }
            // The mover itself has answered this call.
            Effect::MadeBlock { id, .. } if self.blocks.last().is_some_and(|block| block.id() == id) => {}
            Effect::MadeBlock { id, parent, asked, given } => {
                self.add_block(Id { handle: parent, ..id }, id.handle, &asked, &given, None)?;
            }
            Effect::Freed(id) => return Ok(self.free(id)),
            Effect::Scheduled(id) => self.objects.schedule(id),
            Effect::Duplicated { id, parent, source } => {
                self.fix(source);
                // The call does not state a class. An MPS client gets its compute channels' group this way.
                self.objects.add(id, Id { handle: parent, ..id }, class::CHANNEL_GROUP, None)?;
            }
            Effect::RegisteredMemory { device } => {
                if let Some(device) = self.objects.device(device) {
                    device.gpu_fd = Some(fd);
                }
            }
            // Any word may be a handle. That needs no layout, and a chance match only keeps a block where it is.
            Effect::Used(buffer) => buffer.words().for_each(|word| self.fix(word)),
            Effect::OpenedUvm => try_push(&mut self.uvm_fds, fd)?,
            Effect::MadeRange(range) => {
                self.empty_range = Some(range);
                try_push(&mut self.ranges, range)?;
            }
            Effect::FreedRange { base } => {
                if let Some(index) = self.ranges.iter().rposition(|range| range.base == base) {
                    let range = self.ranges.swap_remove(index);
                    self.unmap(range);
                }
            }
            Effect::Mapped(mapping) => self.map(mapping),
            Effect::Unmapped(range) => self.unmap(range),
        }
        Ok(None)
    }

    pub(crate) fn can_move(&mut self, device: Id, params: &MemoryParams) -> bool {
        self.objects.device(device).is_some_and(|device| device.started)
            && params.size >= SMALLEST_BLOCK
            && params.attributes & TILED_OR_COMPRESSED == 0
    }

    pub(crate) fn add_block(
        &mut self,
        device: Id,
        handle: u32,
        asked: &MemoryParams,
        given: &MemoryParams,
        host: Option<Pages>,
    ) -> Result<(), Failure> {
        let fixed = !self.can_move(device, given);
        let Some(known) = self.objects.device(device) else { return Ok(()) };
        if given.size >= SMALLEST_BLOCK && given.attributes & TILED_OR_COMPRESSED == 0 {
            known.last_answer = Some(*given);
        }
        let (bytes, asked) = (given.size, *asked);
        let block =
            Block { device, handle, bytes, asked, mapping: None, fixed, host, part: None, step: None };
        try_push(&mut self.blocks, block)
    }

    /// libcuda ends a context's start with an event on a compute object, and the context needs what came before.
    /// Nothing marks where a second context's start began, so every block on the card is then taken for its own.
    fn end_context_start(&mut self, parent: Id) {
        let Some(device) = self.objects.device_of_compute_object(parent) else { return };
        device.started = true;
        for block in &mut self.blocks {
            block.fixed |= block.device == device.id && block.place() == Place::Card;
        }
    }

    fn fix(&mut self, handle: u32) {
        for block in &mut self.blocks {
            block.fixed |= block.handle == handle;
        }
    }

    fn free(&mut self, id: Id) -> Option<Sequel> {
        if let Some(index) = self.blocks.iter().rposition(|block| block.id() == id) {
            let Block { device, part, .. } = self.blocks.remove(index);
            return part.map(|part| Sequel::FreePart { device, handle: part.handle });
        }
        self.objects.remove(id);
        self.blocks.retain(|block| self.objects.has_device(block.device));
        None
    }

    fn map(&mut self, mapping: Mapping) {
        let index = self.blocks.iter().rposition(|block| block.id() == mapping.block());
        let was_mapped = index.and_then(|index| self.blocks.get(index)?.mapping).is_some();
        if !self.empty_range.take().is_some_and(|range| range.contains(mapping.head.range)) {
            self.unmap(mapping.head.range);
        }
        let Some(block) = index.and_then(|index| self.blocks.get_mut(index)) else { return };
        let uuid = mapping.head.gpu_uuid;
        let own_uuid = self.objects.device(block.device).map(|device| *device.uuid.get_or_insert(uuid));
        // A move replaces one mapping, and does not pause a peer GPU.
        block.fixed |= was_mapped || mapping.tail.gpus != 1 || own_uuid != Some(uuid);
        block.mapping = Some(mapping);
    }

    fn unmap(&mut self, range: uvm::Range) {
        for block in self.blocks.iter_mut().rev() {
            if let Some(mapping) = block.mapping.take_if(|mapping| range.overlaps(mapping.head.range)) {
                block.fixed |= !range.contains(mapping.head.range);
                // Mappings never overlap, so no other can be in this range.
                if range == mapping.head.range {
                    return;
                }
            }
        }
    }
}
