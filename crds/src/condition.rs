//! The reasons behind every condition and Event.

use std::fmt;

use k8s_openapi::{
    api::core::v1::Node,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

pub const READY: &str = "Ready";
/// On a `GpuFraction`: whether what is in force is what the annotations ask for.
pub const GRANTED: &str = "Granted";
/// On the `GpuFraction` of a pod that waits for KAI: whether any GPU has room for it.
pub const FITS: &str = "Fits";
/// On the config object. It is the only condition for which `True` is a warning.
pub const DRIVER_UPGRADE: &str = "DriverUpgradeInProgress";
/// On the config object and on a `GpuNode`: whether the stock scheduler can book fractions.
pub const DRA_READY: &str = "DraReady";
/// On the config object: whether the stock scheduler can give whole GPUs to pods that ask for `nvidia.com/gpu`.
pub const EXTENDED_RESOURCE_READY: &str = "ExtendedResourceReady";
/// On a `GpuNode`.
pub const REQUESTS_FIT: &str = "RequestsFit";
pub const MEMORY_ACCOUNTED: &str = "MemoryAccounted";
pub const GPUS_HEALTHY: &str = "GpusHealthy";
pub const MPS_READY: &str = "MpsReady";
pub const SPILL_READY: &str = "SpillReady";
/// KAI places a fractional pod only on a node where this condition is `True`.
pub const NODE_READY: &str = "gpu-fractioning.nvidia.com/Ready";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    // On the GpuFractioningConfig. NVIDIA's operator uses the same names.
    AllComponentsReady,
    AllPodsReady,
    ComponentNotReady,
    /// Also on a Node.
    DriverUpgrading,
    GPUOperatorNotReady,
    NoDriverUpgrade,
    NoTargetNodes,
    PartiallyAvailable,
    ReconcileError,
    RolloutInProgress,

    // On a GpuNode and its Node.
    AgentReady,
    AgentNotReady,
    DriverTooOld,
    InvalidNodeLabel,
    NriUnavailable,
    NvmlUnavailable,
    ProofFailed,
    UnsupportedGpu,
    WithinCapacity,
    Overbooked,
    AllAccounted,
    UnaccountedMemory,
    CoherentMemory,
    MpsIdle,
    MpsServing,
    MpsDisabled,
    MpsUnsupported,
    MpsDown,
    MpsFailing,
    MpsUpdating,
    MpsRestarted,
    AllGpusHealthy,
    /// Also on a `GpuFraction`, and in Events.
    GpuUnavailable,

    // On a GpuFraction.
    Enforced,
    InvalidAnnotation,
    Unscheduled,
    WaitingForContainer,
    CreationRefused,
    GateClosed,
    NotEnforced,
    Finished,
    AsAsked,
    NotAsAsked,
    ShareReduced,
    NotExclusive,
    OutsideMps,

    // Events on a pod.
    GpuMemoryLimitReached,
    GpuMemoryLimitTooSmall,
    GpuMemoryOverLimit,
    GpuMemoryEvicted,
    GpuMemoryReclaimed,
    GpuMemoryResized,
    MpsLost,
    /// The pod's booked request could not be met. The message names the holder if it is in the same namespace.
    GpuMemoryRequestRefused,
    /// The pod holds memory on a GPU that it was not given.
    UnassignedGpu,

    // For DRA, on the config object.
    DraAvailable,
    DraUnsupported,
    DraMisconfigured,
    // For DRA, on a GpuNode.
    GpusPublished,
    GpusWithheld,
    PublishFailed,

    // On a GpuFraction: for `Granted`, and then for `Fits`.
    ShareRounded,
    RoomAvailable,
    NoNodeReady,
    ModeConflict,
    NoRoom,

    // On a GpuNode, and in Events on the pods of that GPU.
    GpuSick,
    /// On a Node.
    GpuCordoned,
    /// An Event on the pod whose program the GPU stopped, or on the `GpuNode` if that is not known.
    GpuProgramFault,

    // On a GpuFractionPolicy.
    InForce,
    InvalidPolicy,
    AdmissionDisabled,

    // For spilling: on a GpuNode, and then Events on a pod.
    SpillProved,
    SpillUnavailable,
    GpuMemorySpilled,
    GpuMemoryRestored,

    /// On a `GpuFraction`, and in Events.
    ComputeLimitNotHeld,
}

impl Reason {
    /// Whether a condition with this reason is `True`, and an Event with it `Normal`.
    pub fn is_good(self) -> bool {
        matches!(
            self,
            Self::AllComponentsReady
                | Self::AllPodsReady
                | Self::NoTargetNodes
                | Self::AgentReady
                | Self::WithinCapacity
                | Self::AllAccounted
                | Self::AllGpusHealthy
                | Self::MpsIdle
                | Self::MpsServing
                | Self::Enforced
                | Self::AsAsked
                | Self::GpuMemoryReclaimed
                | Self::GpuMemoryResized
                | Self::DraAvailable
                | Self::GpusPublished
                | Self::ShareRounded
                | Self::RoomAvailable
                | Self::InForce
                | Self::SpillProved
                | Self::GpuMemorySpilled
                | Self::GpuMemoryRestored
        )
    }

    pub fn because(self, message: impl fmt::Display) -> Verdict {
        Verdict { reason: self, message: message.to_string() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A reason, with a message that says what happened and what to do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    /// The condition that states this verdict. Its transition time moves only when its status does.
    pub fn into_condition(self, type_: &str, previous: &[Condition], now: Timestamp) -> Condition {
        let holds = if type_ == DRIVER_UPGRADE {
            self.reason == Reason::DriverUpgrading
        } else {
            self.reason.is_good()
        };
        let status = if holds { "True" } else { "False" };
        let unchanged = find(previous, type_).filter(|condition| condition.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: self.reason.to_string(),
            message: self.message,
            last_transition_time: unchanged
                .map_or(Time(now), |condition| condition.last_transition_time.clone()),
            observed_generation: None,
        }
    }
}

/// Splits a message into what happened and what to do about it. The advice follows the last semicolon, because
/// what happened may quote a value or another program's error.
pub fn split_advice(message: &str) -> (&str, Option<&str>) {
    message.rsplit_once("; ").map_or((message, None), |(what, advice)| (what, Some(advice)))
}

/// Names for a message, which stays short however many there are.
pub fn first_few(names: impl ExactSizeIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 5;
    let more = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

/// Why KAI places no fractional pod on the node. This reads the Node, because a `GpuNode` keeps its last report after
/// its agent has gone.
pub fn node_fault(node: &Node) -> Option<String> {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    match conditions.find(|condition| condition.type_ == NODE_READY) {
        Some(ready) if ready.status == "True" => None,
        Some(ready) => {
            Some([&ready.reason, &ready.message].map(|text| text.as_deref().unwrap_or_default()).join(": "))
        }
        None => Some("it has no condition from Aliquot; see the log of the aliquot-operator pods".into()),
    }
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_is_what_follows_the_last_semicolon() {
        assert_eq!(
            split_advice(r#""a; b" is no size; write 8Gi"#),
            (r#""a; b" is no size"#, Some("write 8Gi"))
        );
        assert_eq!(split_advice("the pod has ended"), ("the pod has ended", None));
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = Reason::Unscheduled.because("a").into_condition(READY, &[], at(1));
        let second = Reason::WaitingForContainer.because("b").into_condition(READY, &[first], at(2));
        assert_eq!((second.status.as_str(), second.last_transition_time.0), ("False", at(1)));
        let third = Reason::Enforced.because("c").into_condition(READY, &[second], at(3));
        assert_eq!((third.status.as_str(), third.last_transition_time.0), ("True", at(3)));
    }
}
