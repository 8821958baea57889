//! What the agent stores in `node.json`, so that it works the same after a restart with no API server.

use core::fmt;

use aliquot_crds::{
    GpuUuid, Mebibytes,
    cordon::Cordons,
    gpu_node::{Backend, GpuNodeSpec, RefusedContainer},
};
use serde::{Deserialize, Serialize};

use super::{ContainerId, SickGpu, Time, sm_layout::SmLayout};
use crate::prelude::*;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRecord {
    /// The UID of the `GpuNode`, which is new each time Aliquot is installed.
    pub installation: String,
    pub settings: Option<GpuNodeSpec>,
    /// The ids of the fractional containers that were running when this installation first looked.
    pub older_containers: Option<BTreeSet<String>>,
    pub proofs: Proofs,
    #[serde(rename = "survey")]
    pub sm_layout: Option<SmLayout>,
    pub cordons: Cordons,
    pub sick_gpus: BTreeMap<GpuUuid, SickGpu>,
    pub activity: BTreeMap<ContainerId, BTreeMap<GpuUuid, Activity>>,
    pub refusals: BTreeSet<RefusedContainer>,
}

/// What one running container has done on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Activity {
    pub peak: Mebibytes,
    /// `None` while it computes. The time counts from the node's boot, which is safe to store because no container
    /// outlives a reboot.
    pub idle_since: Option<Time>,
}

/// Whether each back end refused a real allocation above a small cap, on one driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Proofs {
    pub driver_version: String,
    pub guard: Option<Proof>,
    pub driver: Option<Proof>,
    /// Whether memory came back whole from the host, on each GPU on which that has been tried.
    pub round_trips: BTreeMap<GpuUuid, Proof>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Proof {
    Passed,
    Failed(String),
}

/// What holds a container to its limit. At least one is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Enforcement {
    pub driver: bool,
    /// The guard runs under the driver's limit too, because the driver reports no refusal and reclaims nothing.
    pub guard: bool,
}

impl Enforcement {
    pub fn backend(self) -> Backend {
        if self.driver { Backend::Driver } else { Backend::Guard }
    }
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {:?} back end has been seen to hold a limit on this driver", self.backend())?;
        if self.guard {
            Ok(())
        } else {
            f.write_str("; the guard has not, so no room is taken back from bursting containers")
        }
    }
}
