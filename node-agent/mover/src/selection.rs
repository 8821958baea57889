//! Chooses the blocks for a move, given how much is to move.

use crate::block::{Block, Place, Step};

/// Video memory is allocated in pages of this size.
const PAGE: u64 = 2 << 20;
/// A part grows by leaving the card and coming back larger, which is not worth doing for less than this.
const LEAST_GROWTH: u64 = 64 << 20;

/// What a process has spilled of one GPU, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spilled {
    pub off_card: u64,
    /// A spilled block takes its whole size of host memory, also while a part of it is on the card.
    pub pinned: u64,
}

/// When the part of a block that is on the card is made larger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Growth {
    IfWorthwhile,
    ByAnyAmount,
}

/// Why less than was asked can leave the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    Immovable,
    NoHostRoom,
}

/// What will be spilled once the chosen steps have been taken.
pub(crate) fn spilled<'a>(blocks: impl Iterator<Item = &'a Block>) -> Spilled {
    let mut total = Spilled::default();
    for block in blocks {
        let (on_card, is_pinned) = match block.step {
            None => (block.bytes_on_card(), block.host.is_some()),
            Some(Step::Out | Step::PartOut) => (0, true),
            Some(Step::PartBack(bytes)) => (bytes, true),
            Some(Step::Back) => (block.bytes, false),
        };
        total.off_card += block.bytes - on_card;
        total.pinned += if is_pinned { block.bytes } else { 0 };
    }
    total
}

/// Takes the largest blocks that fit in `bytes`, because each block has a fixed cost. If those are too few, it adds the
/// smallest of the rest.
pub(crate) fn to_spill(
    blocks: &mut [&mut Block],
    mut bytes: u64,
    mut host_room: u64,
) -> Result<(), Shortfall> {
    let is_candidate =
        |block: &Block| block.step.is_none() && (block.can_leave(Place::Card) || block.part.is_some());
    let host_bytes = |block: &Block| if block.host.is_some() { 0 } else { block.bytes };
    let mut take = |block: &mut Block, most: u64| {
        let fits = is_candidate(block) && block.bytes_on_card() <= most && host_bytes(block) <= host_room;
        fits.then(|| {
            host_room -= host_bytes(block);
            block.step = Some(block.step_from(Place::Card));
            block.bytes_on_card()
        })
    };
    blocks.sort_unstable_by_key(|block| block.bytes_on_card());
    for block in blocks.iter_mut().rev() {
        bytes -= take(block, bytes).unwrap_or(0);
    }
    if bytes == 0 || blocks.iter_mut().any(|block| take(block, u64::MAX).is_some()) {
        Ok(())
    } else if blocks.iter().any(|block| is_candidate(block)) {
        Err(Shortfall::NoHostRoom)
    } else {
        Err(Shortfall::Immovable)
    }
}

/// Takes the blocks that fit both in `allowed` and in what the card has `free`. Only when no whole block is allowed
/// does it take a part of one, since room may still be on its way.
pub(crate) fn to_restore(blocks: &mut [&mut Block], allowed: u64, free: u64, growth: Growth) {
    let off_card = |block: &Block| block.bytes - block.bytes_on_card();
    let (mut room, mut is_any_allowed) = (allowed.min(free), false);
    for block in blocks.iter_mut().filter(|block| block.can_leave(Place::Host)) {
        is_any_allowed |= off_card(block) <= allowed;
        if let Some(left) = room.checked_sub(off_card(block)) {
            (room, block.step) = (left, Some(block.step_from(Place::Host)));
        }
    }
    let bytes = allowed - allowed % PAGE;
    if is_any_allowed || bytes == 0 || bytes > free {
        return;
    }
    let is_mapped_whole = |block: &Block| {
        block
            .mapping
            .is_some_and(|mapping| (mapping.head.offset, mapping.head.range.length) == (0, block.bytes))
    };
    let divisible = blocks.iter_mut().filter(|block| block.can_leave(Place::Host) && is_mapped_whole(block));
    if let Some(block) = divisible.min_by_key(|block| (block.part.is_none(), block.bytes)) {
        block.step = match block.part {
            None => Some(Step::PartBack(bytes)),
            Some(part) if growth == Growth::IfWorthwhile && bytes < LEAST_GROWTH.max(part.bytes / 8) => None,
            Some(_) => Some(Step::PartOut),
        };
    }
}
