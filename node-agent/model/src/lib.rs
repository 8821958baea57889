//! The node agent's state, and every decision that it makes.
//!
//! This crate is internal to the agent. Its public items may change in any release.
//!
//! It is `no_std`, so it cannot read a file or a clock. The caller passes in the time and uses these calls:
//!
//! - [`State::observe`] takes a fact: a pod changed, a GPU was read, a write finished.
//! - [`State::prepare`] decides whether a resource claim may have what the scheduler allocated.
//! - [`State::admit`] decides whether a new container may start, and on what terms.
//! - [`State::plan`] returns the actions that are due, and the time at which to ask again.
//! - [`State::ledger_period`] says how often the caller must look for changes in the guards' ledgers.
//! - [`State::report`] and [`State::usage`] describe the node for its status and its metrics.
//!
//! `state` holds the data, `rules` holds one file for each topic, and `observe` and `plan` call the rules.
#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod action;
#[cfg(test)]
mod fixtures;
mod job;
mod observation;
mod observe;
mod plan;
mod report;
mod rules;
mod state;
mod usage;
mod values;

pub use action::{Action, Directions, DriverLimit, Event, GrantWrite, Kill, Plan, ReadGpu, Slice};
pub use observation::{
    Asked, Damage, DriverFault, FoundFiles, MpsListing, MpsProcess, NewContainer, Observation,
    RuntimeContainer,
};
pub use report::Report;
pub use rules::{
    admission::{Admission, Granted},
    claims::Refusal,
};
pub use state::{Config, State};
pub use usage::{Counters, Usage};
pub use values::*;

/// The part of the standard prelude that `no_std` leaves out, and the two collections that this crate uses.
mod prelude {
    pub(crate) use alloc::{
        boxed::Box,
        collections::{BTreeMap, BTreeSet},
        format,
        string::{String, ToString},
        vec,
        vec::Vec,
    };
    pub(crate) use core::time::Duration;
}
