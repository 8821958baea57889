//! A pod as the API server has it. NRI knows neither a pod's priority nor edits to its annotations.

use aliquot_crds::Fraction;

use crate::prelude::*;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// The agent could not decode the pod, and knows only that it exists.
    pub is_unreadable: bool,
    pub priority: i32,
    /// For example `deployment/chat`.
    pub workload: String,
    /// Whether it has succeeded or failed, and so will run no container again.
    pub has_ended: bool,
    /// When the grace period ends, if the pod is being deleted.
    pub killed_at: Option<Duration>,
    /// What each container's annotations ask for now, if they are valid.
    pub fractions: BTreeMap<String, Fraction>,
    /// The init containers, which run alone before the others. Sidecars are not among them.
    pub init_containers: BTreeSet<String>,
    /// The containers that get a GPU through the kubelet, from the device plugin or a resource claim.
    pub device_plugin_containers: BTreeSet<String>,
    /// Whether it has a GPU from the device plugin, which no claim shows.
    pub uses_device_plugin: bool,
    /// How many GPUs it holds whole, through the device plugin.
    pub whole_gpus: u32,
    /// The namespace and name of each of its resource claims.
    pub claims: BTreeSet<(String, String)>,
}
