//! A builder for test pods.

use serde_json::{Value, json};

use crate::{
    Cluster, PROBE_IMAGE, Pod, Run, annotation_key,
    pod::{PODS, SHARE_KEY},
};

/// The options with which kubectl acts as KAI's binder, whom admission never refuses.
pub const AS_BINDER: &str = "--as=system:serviceaccount:kai-scheduler:binder --as-group=system:masters";
/// As a container's first process, `sleep` alone would ignore the signal to stop.
const IDLE: &str = "trap exit TERM; sleep infinity & wait";

pub struct PodPlan<'a> {
    cluster: &'a Cluster,
    manifest: Value,
}

impl Cluster {
    /// Plans an idle pod with the probe's image. It names KAI as its scheduler if the cluster has KAI.
    pub fn pod(&self, name: &str) -> PodPlan<'_> {
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name },
            "spec": {
                "schedulerName": self.scheduler().has_kai().then_some("kai-scheduler"),
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "containers": [{ "name": "main", "image": PROBE_IMAGE, "command": ["sh", "-c", IDLE] }],
            },
        });
        PodPlan { cluster: self, manifest }
    }
}

impl<'a> PodPlan<'a> {
    #[must_use]
    pub fn limit(self, size: &str) -> Self {
        self.annotate(&annotation_key("gpu-memory.limit"), size)
    }

    #[must_use]
    pub fn request(self, size: &str) -> Self {
        self.annotate(&annotation_key("gpu-memory.request"), size)
    }

    #[must_use]
    pub fn mode(self, mode: &str) -> Self {
        self.annotate(&annotation_key("gpu-compute.mode"), mode)
    }

    #[must_use]
    pub fn share(self, share: &str) -> Self {
        self.annotate(SHARE_KEY, share)
    }

    #[must_use]
    pub fn compute_limit(self, limit: &str) -> Self {
        self.annotate("compute-limit.aliquot.dev/main", limit)
    }

    #[must_use]
    pub fn in_latency_class(self) -> Self {
        self.annotate("compute-class.aliquot.dev/main", "latency")
    }

    /// Lets it spill, with this limit on host memory. It requests only 1Mi, so that many such pods fit on a node.
    #[must_use]
    pub fn spilling(self, memory_limit: &str) -> Self {
        let resources = json!({ "requests": { "memory": "1Mi" }, "limits": { "memory": memory_limit } });
        self.annotate("reclaim.aliquot.dev/main", "spill").container("resources", resources)
    }

    #[must_use]
    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.manifest["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Sets NVIDIA's runtime class. A pod needs this if no admission step adds the class for it.
    #[must_use]
    pub fn with_nvidia_runtime(self) -> Self {
        self.spec("runtimeClassName", "nvidia".into())
    }

    /// Puts the pod on the first node without asking KAI.
    #[must_use]
    pub fn bound(self) -> Self {
        self.spec("nodeName", "node1".into())
    }

    /// Names its GPU, which only [`Self::create_as_binder`] may do, and puts it on the first node.
    #[must_use]
    pub fn bound_to(self, gpu: &str) -> Self {
        self.annotate(&annotation_key("gpus.devices"), gpu).bound()
    }

    /// Mounts a path of the node read-only.
    #[must_use]
    pub fn mount(self, source: impl AsRef<std::path::Path>, destination: &str) -> Self {
        let name = format!("volume{}", self.manifest["spec"]["volumes"].as_array().map_or(0, Vec::len));
        self.volume(
            json!({ "name": name, "hostPath": { "path": source.as_ref() } }),
            json!({ "mountPath": destination, "readOnly": true }),
        )
    }

    /// Mounts an empty volume.
    #[must_use]
    pub fn empty_dir(self, name: &str, destination: &str) -> Self {
        self.volume(json!({ "name": name, "emptyDir": {} }), json!({ "mountPath": destination }))
    }

    /// Adds a volume and its mount, which gets the volume's name.
    #[must_use]
    pub fn volume(mut self, volume: Value, mut mount: Value) -> Self {
        mount["name"] = volume["name"].clone();
        let spec = &mut self.manifest["spec"];
        let append = |list: &mut Value, item| {
            *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
        };
        append(&mut spec["volumes"], volume);
        append(&mut spec["containers"][0]["volumeMounts"], mount);
        self
    }

    /// Makes `main` an init container, ahead of an idle container with no GPU. Later changes apply to the idle one.
    #[must_use]
    pub fn into_init_container(self) -> Self {
        let idle = json!({
            "name": "idle",
            "image": PROBE_IMAGE,
            "command": ["sh", "-c", IDLE],
            "env": [{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }],
        });
        let main = self.manifest["spec"]["containers"].clone();
        self.spec("initContainers", main).spec("containers", json!([idle]))
    }

    /// Runs a command whose words hold no spaces.
    #[must_use]
    pub fn running(self, command: &str) -> Self {
        self.container("command", command.split(' ').collect())
    }

    /// Prints the output of `probe info` each time that the container starts, and then idles.
    #[must_use]
    pub fn logging_probe_info(self) -> Self {
        self.container("command", json!(["sh", "-c", format!("probe info; {IDLE}")]))
    }

    #[must_use]
    pub fn never_restarted(self) -> Self {
        self.spec("restartPolicy", "Never".into())
    }

    /// Names a scheduler that does not exist, so that the pod stays pending.
    #[must_use]
    pub fn never_scheduled(self) -> Self {
        self.spec("schedulerName", "nobody".into())
    }

    #[must_use]
    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.manifest["spec"][field] = value;
        self
    }

    #[must_use]
    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.manifest["spec"]["containers"][0][field] = value;
        self
    }

    /// Gives `main` a resource claim. `source` is `resourceClaimName` or `resourceClaimTemplateName`.
    #[must_use]
    pub fn claim(self, source: &str, name: &str) -> Self {
        self.spec("resourceClaims", json!([{ "name": "own", source: name }]))
            .container("resources", json!({ "claims": [{ "name": "own" }] }))
    }

    pub fn manifest(&self) -> &Value {
        &self.manifest
    }

    /// Runs `kubectl apply` with these further arguments, and returns all that it prints.
    pub fn submit(&self, arguments: &str) -> anyhow::Result<String> {
        let script = format!("kubectl apply --filename=- {arguments} 2>&1");
        self.cluster.command("sh").args(["-c", &script]).feed(&self.manifest.to_string())
    }

    /// The same as [`Self::create`], by KAI's binder, who may choose a GPU.
    pub fn create_as_binder(self) -> anyhow::Result<Pod<'a>> {
        self.submit(AS_BINDER)?;
        Ok(self.into_pod())
    }

    pub fn create(self) -> anyhow::Result<Pod<'a>> {
        let path = format!("{PODS}/{}?fieldManager=testbed&fieldValidation=Strict", self.name());
        self.cluster.request("PATCH", &path, &self.manifest.to_string())?;
        Ok(self.into_pod())
    }

    fn into_pod(self) -> Pod<'a> {
        Pod { cluster: self.cluster, name: self.name().into() }
    }

    fn name(&self) -> &str {
        self.manifest["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// Creates the pod and waits until it runs.
    pub fn start(self) -> anyhow::Result<Pod<'a>> {
        let pod = self.create()?;
        pod.wait_until_running()?;
        Ok(pod)
    }
}

/// A workload of this kind whose pods are like this one.
pub fn workload(kind: &str, pod: &PodPlan<'_>) -> Value {
    let (mut template, name) = (pod.manifest().clone(), pod.manifest()["metadata"]["name"].clone());
    let labels = json!({ "app": name });
    template = json!({ "metadata": { "labels": labels, "annotations": template["metadata"]["annotations"] }, "spec": template["spec"] });
    let is_job = kind.ends_with("Job");
    template["spec"]["restartPolicy"] = if is_job { "Never" } else { "Always" }.into();
    let spec = match kind {
        "CronJob" => json!({ "schedule": "0 3 1 1 *", "jobTemplate": { "spec": { "template": template } } }),
        "Job" => json!({ "template": template }),
        _ => json!({ "selector": { "matchLabels": labels }, "template": template }),
    };
    json!({ "apiVersion": if is_job { "batch/v1" } else { "apps/v1" }, "kind": kind, "metadata": { "name": name }, "spec": spec })
}
