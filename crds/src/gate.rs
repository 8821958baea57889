//! The gate: two mounts that admission gives a fractional container, and that the runtime cannot make.
//!
//! The inner one needs a folder inside the outer one, which is empty and read-only. Only the agent's adjustment
//! replaces the outer one, so a container that the agent did not see fails to start.

pub const OUTER_VOLUME: &str = "aliquot-gate";
pub const INNER_VOLUME: &str = "aliquot-gate-inner";
pub const OUTER_PATH: &str = "/run/aliquot-gate";
/// The runtime's error quotes this name, so it says what went wrong.
pub const INNER_NAME: &str = "agent-did-not-answer";
