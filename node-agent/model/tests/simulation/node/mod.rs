//! The fake node. Times are in milliseconds since its boot, and sizes in mebibytes.

mod actions;
mod disk;
mod driver;
mod guard;
mod kubelet;
mod mps;
mod pods;
mod records;
mod spill;

pub(crate) use guard::{End, EndedWait};
pub(crate) use pods::*;
pub(crate) use records::*;
pub(crate) use spill::OTHER_HOST_MEMORY;
