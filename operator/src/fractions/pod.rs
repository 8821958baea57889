//! The few fields of a pod that its `GpuFraction` depends on. The operator watches every pod in the cluster, and
//! decodes no more than this.

use k8s_openapi::api::core::v1::{ContainerStateWaiting, Pod, PodCondition};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};

#[derive(Resource, Clone, Debug, Default, Deserialize)]
#[resource(inherit = Pod)]
#[serde(default)]
pub(super) struct PodOutline {
    pub(super) metadata: ObjectMeta,
    pub(super) spec: Spec,
    pub(super) status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) node_name: Option<String>,
    pub(super) scheduler_name: String,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Deserialize)]
struct Container {
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub(super) phase: String,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct ContainerState {
    pub(super) waiting: Option<ContainerStateWaiting>,
    pub(super) running: Option<IgnoredAny>,
    pub(super) terminated: Option<IgnoredAny>,
}

impl PodOutline {
    pub(super) fn container_names(&self) -> Vec<&str> {
        self.spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
            .map(|container| container.name.as_str())
            .collect()
    }

    pub(super) fn state_of(&self, container: &str) -> Option<&ContainerState> {
        let mut statuses = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        statuses.find(|status| status.name == container).map(|status| &status.state)
    }

    /// Why the scheduler has not placed the pod, if it said.
    pub(super) fn scheduling_message(&self) -> Option<&str> {
        self.status.conditions.iter().find(|condition| condition.type_ == "PodScheduled")?.message.as_deref()
    }
}
