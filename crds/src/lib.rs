//! What users write and read: the pod annotations and the custom resources. No I/O.
#![allow(clippy::duplicated_attributes, reason = "clippy takes the printer columns for duplicates")]

pub mod annotations;
pub mod condition;
pub mod config;
pub mod cordon;
#[cfg(feature = "decode")]
pub mod decode;
mod device;
pub mod dra;
pub mod driver_upgrade;
pub mod gate;
pub mod gpu_fraction;
pub mod gpu_node;
pub mod gpu_operator;
mod mode;
mod options;
pub mod policy;
mod quantity;
mod share;
pub mod usage;
pub mod yaml;

pub use annotations::{Annotations, Fraction};
pub use condition::Reason;
pub use config::GpuFractioningConfig;
pub use device::{AssignedGpu, GpuUuid};
pub use gpu_fraction::GpuFraction;
pub use gpu_node::GpuNode;
pub use mode::ComputeMode;
pub use options::{ComputeClass, Options, Reclaim, UnknownChoice};
pub use policy::GpuFractionPolicy;
pub use quantity::{Mebibytes, QuantityError};
pub use share::{Share, ShareError};
pub use usage::GpuUsageReview;
