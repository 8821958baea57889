//! What the mover knows of one video memory object.

use core::ffi::c_int;

use crate::{
    abi::{MemoryParams, uvm},
    pages::Pages,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Card,
    Host,
}

impl Place {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Card => Self::Host,
            Self::Host => Self::Card,
        }
    }
}

/// A handle names an object only within its client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Id {
    pub(crate) client: u32,
    pub(crate) handle: u32,
}

pub(crate) struct Block {
    pub(crate) device: Id,
    pub(crate) handle: u32,
    pub(crate) bytes: u64,
    /// The parameters as the process passed them, with which the block is made again on the card.
    pub(crate) asked: MemoryParams,
    pub(crate) mapping: Option<Mapping>,
    /// Something uses the block that a move could not redirect.
    pub(crate) fixed: bool,
    /// The block's contents, while they are on the host.
    pub(crate) host: Option<Pages>,
    pub(crate) part: Option<Part>,
    /// What the next move does with it.
    pub(crate) step: Option<Step>,
}

/// The start of a spilled block, kept on the card in an object of its own. The driver cannot split an object, and
/// without this a container that has one large block would lose its request with its burst.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) handle: u32,
    pub(crate) bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Out,
    Back,
    PartOut,
    /// With the size of the part.
    PartBack(u64),
}

/// The call that mapped a block into its CUDA context, kept so that it can be repeated.
#[derive(Clone, Copy)]
pub(crate) struct Mapping {
    pub(crate) fd: c_int,
    pub(crate) head: uvm::MapHead,
    pub(crate) tail: uvm::MapTail,
}

impl Mapping {
    pub(crate) fn block(&self) -> Id {
        Id { client: self.tail.client, handle: self.tail.memory }
    }
}

impl Block {
    pub(crate) fn id(&self) -> Id {
        Id { client: self.device.client, handle: self.handle }
    }

    pub(crate) fn place(&self) -> Place {
        if self.host.is_some() { Place::Host } else { Place::Card }
    }

    pub(crate) fn can_leave(&self, place: Place) -> bool {
        self.place() == place && self.mapping.is_some() && !self.fixed
    }

    pub(crate) fn bytes_on_card(&self) -> u64 {
        if self.host.is_some() { self.part.map_or(0, |part| part.bytes) } else { self.bytes }
    }

    /// The step that moves what the block has in `place`, or the one that must come before that.
    pub(crate) fn step_from(&self, place: Place) -> Step {
        match (self.part, place) {
            (Some(_), _) => Step::PartOut,
            (None, Place::Card) => Step::Out,
            (None, Place::Host) => Step::Back,
        }
    }
}
