//! The agent's rules, one topic to a file. Each is a function of the state and the time.

pub(crate) mod activity;
pub(crate) mod admission;
pub(crate) mod api_server;
pub(crate) mod claims;
pub(crate) mod compute;
pub(crate) mod containers;
pub(crate) mod driver_limits;
pub(crate) mod fit;
pub(crate) mod health;
pub(crate) mod kills;
pub(crate) mod memory;
pub(crate) mod mps;
pub(crate) mod offers;
pub(crate) mod options;
pub(crate) mod proofs;
pub(crate) mod readings;
pub(crate) mod refusals;
pub(crate) mod resize;
pub(crate) mod sickness;
pub(crate) mod spill;
pub(crate) mod store;
pub(crate) mod threads;
pub(crate) mod unenforced;
pub(crate) mod xid;
