//! The few fields of a pod that the operator reads. It watches every pod in the cluster, so it decodes no more.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use aliquot_crds::{
    Annotations,
    annotations::{KAI_KEYS, OWN_PREFIXES},
    dra::Shape,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize, de::IgnoredAny};

#[derive(Resource, Clone, Debug, Default, Deserialize)]
#[resource(inherit = Pod)]
#[serde(default)]
pub(crate) struct PodOutline {
    pub(crate) metadata: ObjectMeta,
    pub(crate) spec: Spec,
    pub(crate) status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub(crate) node_name: Option<String>,
    pub(crate) scheduler_name: String,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) init_containers: Vec<Container>,
    pub(crate) containers: Vec<Container>,
    pub(crate) ephemeral_containers: Vec<Container>,
    pub(crate) volumes: Vec<Volume>,
    pub(crate) runtime_class_name: Option<String>,
    pub(crate) resource_claims: Vec<PodClaim>,
    /// The pod-level resources. They are boxed because few pods have any, and the operator caches every fractional
    /// pod.
    pub(crate) resources: Option<Box<Resources>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct PodClaim {
    pub(crate) name: String,
    #[serde(rename = "resourceClaimName", skip_serializing_if = "Option::is_none")]
    pub(crate) claim: Option<String>,
    #[serde(rename = "resourceClaimTemplateName", skip_serializing_if = "Option::is_none")]
    pub(crate) template: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Resources {
    pub(crate) limits: BTreeMap<String, String>,
    pub(crate) claims: Vec<ContainerClaim>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ContainerClaim {
    /// The name of one of the pod's claims.
    pub(crate) name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    pub(crate) name: String,
    pub(crate) env: Vec<Named>,
    pub(crate) volume_mounts: Vec<Mount>,
    pub(crate) security_context: SecurityContext,
    pub(crate) resources: Resources,
    /// An init container that has one is a sidecar.
    pub(crate) restart_policy: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct SecurityContext {
    pub(crate) privileged: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) empty_dir: Option<IgnoredAny>,
    #[serde(rename = "downwardAPI")]
    pub(crate) downward_api: Option<DownwardApi>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DownwardApi {
    pub(crate) items: Vec<DownwardFile>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DownwardFile {
    pub(crate) path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Mount {
    pub(crate) name: String,
    #[serde(rename = "mountPath")]
    pub(crate) path: String,
    pub(crate) read_only: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) sub_path: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) sub_path_expr: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Named {
    pub(crate) name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) phase: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    /// The pod's claims that Kubernetes has made from their templates.
    pub(crate) resource_claim_statuses: Vec<Named>,
    #[serde(rename = "extendedResourceClaimStatus")]
    whole_gpu_claim: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "type")]
    type_: String,
    status: String,
    message: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerStatus {
    name: String,
    pub(crate) state: ContainerState,
    pub(crate) last_state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct ContainerState {
    pub(crate) waiting: Option<Cause>,
    pub(crate) running: Option<IgnoredAny>,
    pub(crate) terminated: Option<Cause>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Cause {
    pub(crate) reason: String,
    pub(crate) message: String,
}

/// When a container runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Main,
    /// It runs beside the init containers after it, and then beside the main ones.
    Sidecar,
    Init,
}

impl Phase {
    /// The most of a figure that a pod's containers need at one time.
    pub(crate) fn peak(figures: &(impl Iterator<Item = (Self, u64)> + Clone)) -> u64 {
        let of =
            |wanted| figures.clone().filter(move |(phase, _)| *phase == wanted).map(|(_, figure)| figure);
        let together = |phase| of(phase).fold(0, u64::saturating_add);
        together(Self::Sidecar).saturating_add(of(Self::Init).fold(together(Self::Main), u64::max))
    }
}

impl PodOutline {
    pub(crate) fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers)
    }

    pub(crate) fn container_names(&self) -> Vec<&str> {
        self.containers().map(|container| container.name.as_str()).collect()
    }

    /// The containers that have a fraction, or will once KAI has bound the pod.
    pub(crate) fn fractional_containers<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = &'a Container> {
        let annotations = Annotations::new(prefix, self.annotations());
        let mut names = annotations.fractional_containers();
        names.extend(self.spec.containers.first().and_then(|first| annotations.kai_container(&first.name)));
        self.containers().filter(move |container| names.contains(container.name.as_str()))
    }

    /// Whether the stock scheduler has yet to place it.
    pub(crate) fn awaits_stock_scheduler(&self) -> bool {
        self.spec.node_name.is_none() && self.is_for_stock_scheduler()
    }

    /// Whether it waits for a scheduler that may be KAI, whose name can be configured.
    pub(crate) fn awaits_kai(&self) -> bool {
        self.spec.node_name.is_none() && !self.is_for_stock_scheduler()
    }

    pub(crate) fn is_for_stock_scheduler(&self) -> bool {
        ["", "default-scheduler"].contains(&&*self.spec.scheduler_name)
    }

    pub(crate) fn phase_of(&self, container: &Container) -> Phase {
        let is_init = self.spec.init_containers.iter().any(|init| init.name == container.name);
        match container.restart_policy.as_deref() {
            _ if !is_init => Phase::Main,
            Some("Always") => Phase::Sidecar,
            _ => Phase::Init,
        }
    }

    /// The pod's claims that this container uses.
    pub(crate) fn claims_of<'a>(&'a self, container: &'a Container) -> impl Iterator<Item = &'a PodClaim> {
        let is_used =
            |claim: &&PodClaim| container.resources.claims.iter().any(|used| used.name == claim.name);
        self.spec.resource_claims.iter().filter(is_used)
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.spec.resource_claims.is_empty() || self.status.whole_gpu_claim.is_some()
    }

    pub(crate) fn has_volume(&self, name: &str) -> bool {
        self.spec.volumes.iter().any(|volume| volume.name == name)
    }

    /// Whether the runtime has created the container at least once.
    pub(crate) fn has_created(&self, container: &str) -> bool {
        self.status_of(container).is_some_and(|status| {
            [&status.state, &status.last_state]
                .iter()
                .any(|state| state.running.is_some() || state.terminated.is_some())
        })
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.metadata.deletion_timestamp.is_none()
            && self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    pub(crate) fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let mut statuses = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        statuses.find(|status| status.name == container)
    }

    /// Why the scheduler has not placed the pod, if it said.
    pub(crate) fn scheduling_message(&self) -> Option<&str> {
        self.condition("PodScheduled")?.message.as_deref()
    }

    /// Drops what no `GpuFraction` depends on, before the pod is cached.
    pub(crate) fn trim(&mut self, prefix: &str) {
        let is_read = |key: &String| {
            [prefix].iter().chain(&OWN_PREFIXES).chain(&KAI_KEYS).any(|start| key.starts_with(start))
        };
        self.annotations_mut().retain(|key, _| is_read(key));
        (self.metadata.labels, self.metadata.owner_references, self.metadata.generate_name) =
            (None, None, None);
        (self.spec.volumes, self.spec.ephemeral_containers) = (vec![], vec![]);
        for containers in [&mut self.spec.init_containers, &mut self.spec.containers] {
            *containers = containers
                .drain(..)
                .map(|old| Container { name: old.name, ..Container::default() })
                .collect();
            containers.shrink_to_fit();
        }
        self.spec.runtime_class_name = None;
        if self.spec.node_name.is_some() {
            self.spec.node_selector.clear();
        }
        self.spec.resource_claims.shrink_to_fit();
        self.status.resource_claim_statuses.shrink_to_fit();
        self.status.conditions.retain(|condition| condition.message.is_some());
        self.status.conditions.shrink_to_fit();
        self.status.container_statuses.shrink_to_fit();
    }

    fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.type_ == type_)
    }
}

impl PodClaim {
    /// What it books, if it comes from one of our templates.
    pub(crate) fn shape(&self) -> Option<Shape> {
        Shape::of_template(self.template.as_ref()?)
    }

    pub(crate) fn is_from_admission(&self) -> bool {
        self.name.starts_with(Shape::PREFIX) && self.shape().is_some()
    }
}

impl Mount {
    /// The path as the runtime resolves it in the usual images, where `/var/run` is a link to `/run`.
    pub(crate) fn resolved_path(&self) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        for part in self.path.split('/') {
            match part {
                "" | "." => {}
                ".." => _ = resolved.pop(),
                "run" if resolved == Path::new("/var") => resolved = "/run".into(),
                name => resolved.push(name),
            }
        }
        resolved
    }
}
