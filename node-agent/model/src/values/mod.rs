//! The plain values that pass between the model and the rest of the agent.

mod claim;
mod gpu;
mod health;
mod host_memory;
mod ledger;
mod mps;
mod pod;
mod record;
mod sm_layout;
mod terms;

pub use claim::{Booking, Claim, RequestId};
pub use gpu::{Description, Driver, GpuProcess, ProcessKind, Sample};
pub use health::{Cause, HealthFields, SickGpu};
pub use host_memory::HostMemory;
pub use ledger::Hints;
pub use mps::{MpsState, MpsStatus};
pub use pod::Pod;
pub use record::{Activity, Enforcement, NodeRecord, Proof, Proofs};
pub use sm_layout::{SmAssignment, SmLayout, Split, Splits};
pub use terms::{Allotment, GrantId, GuardThread, Terms};

use crate::prelude::*;

/// A moment, as the time since the node's boot.
pub type Time = Duration;
/// The runtime's id of a container. It changes when the container restarts.
pub type ContainerId = String;
/// A process ID, as the node sees it.
pub type Pid = u32;
