//! Checks the invariants against the fake node's records.

pub(crate) mod convergence;
pub(crate) mod grants;
pub(crate) mod kills;
pub(crate) mod limits;
pub(crate) mod requests;
pub(crate) mod spills;
pub(crate) mod status;
