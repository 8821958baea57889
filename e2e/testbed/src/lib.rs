//! A real Kubernetes cluster that needs no container engine and leaves the machine as it found it.
//!
//! [`Assets`] are the programs and images; a [`Cluster`] runs them in private namespaces;
//! a [`PodPlan`] starts a tenant.

mod assets;
mod builds;
mod cluster;
mod dist;
mod estimate;
mod figures;
mod gpus;
pub mod host;
mod packages;
mod pod;
mod pod_plan;
mod process;
mod prometheus;
mod released;
mod sbom;
mod scheduler;
mod session;
mod table;
mod variant;

pub use assets::{Assets, HOST_IMAGE, PROBE_IMAGE, UNGUARDING_LIBRARY};
pub use builds::{build_product, cargo, workspace};
pub use cluster::{Cluster, Plan, Process, aliquots_condition};
pub use estimate::Estimate;
pub use figures::{figure, kibibytes};
pub use gpus::Gpus;
pub use packages::{Packages, Source};
pub use pod::{Pod, annotation_key};
pub use pod_plan::{AS_BINDER, PodPlan, workload};
pub use process::{Run, until};
pub use prometheus::Prometheus;
pub use released::Released;
pub use scheduler::Scheduler;
pub use session::Session;
pub use table::Table;
pub use variant::Variant;
