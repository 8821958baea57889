//! What the operator and the plugin both read of NVIDIA's GPU Operator.

use serde_json::Value;

/// The GPU Operator puts this label on each node that has a GPU.
pub const PRESENT_LABEL: &str = "nvidia.com/gpu.present";

/// The `ClusterPolicy` that the GPU Operator follows.
pub struct ClusterPolicy(pub Value);

impl ClusterPolicy {
    /// A cluster may have several, and all but one are then marked as ignored.
    pub fn in_force(all: impl IntoIterator<Item = Value>) -> Option<Self> {
        all.into_iter().find(|policy| policy["status"]["state"] != "ignored").map(Self)
    }

    /// Whether containers get their GPUs through an NRI plugin and CDI, with no runtime class.
    pub fn uses_nri(&self) -> bool {
        self.0["spec"]["cdi"]["nriPluginEnabled"] == true
    }

    pub fn is_ready(&self) -> bool {
        self.0["status"]["state"] == "ready"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ignored_policy_does_not_count() {
        let policy = |state, nri| json!({ "spec": { "cdi": { "nriPluginEnabled": nri } }, "status": { "state": state } });
        assert!(
            !ClusterPolicy::in_force([policy("ignored", true), policy("ready", false)]).unwrap().uses_nri()
        );
        assert!(ClusterPolicy::in_force([policy("ignored", true)]).is_none());
    }
}
