//! The cluster that the tests share. It starts with the first of them and ends with the process.

use std::{
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock},
};

use anyhow::{Context, ensure};
use serde_json::Value;
use testbed::{Assets, Cluster, Plan, Run, until};

pub(crate) type Outcome = anyhow::Result<()>;

pub(crate) const NODE_CONDITION: &str = "gpu-fractioning.nvidia.com/Ready";

static CLUSTER: LazyLock<RwLock<Cluster>> = LazyLock::new(|| {
    let cluster = Cluster::start(Assets::in_workspace(), &Plan::named("test")).unwrap();
    cluster.install(&[]).unwrap();
    RwLock::new(cluster)
});

/// For a test that only adds small pods, beside other such tests.
pub(crate) fn cluster() -> impl Deref<Target = Cluster> {
    CLUSTER.read().unwrap_or_else(PoisonError::into_inner)
}

/// For a test that disturbs the node or needs whole GPUs. It must leave Aliquot Ready.
pub(crate) fn whole_cluster() -> impl Deref<Target = Cluster> {
    CLUSTER.write().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) trait Admin {
    fn on_node(&self, script: &str) -> anyhow::Result<String>;
    /// Waits until the node condition has this reason, or for `None` is gone, and returns it.
    fn node_condition(&self, reason: Option<&str>) -> anyhow::Result<Value>;
    /// The one pod of `aliquot-agent`, `aliquot-mps` or `aliquot-operator`.
    fn daemon_pod(&self, name: &str) -> anyhow::Result<Value>;
    /// Deletes that pod, and waits for its successor.
    fn replace_daemon(&self, name: &str) -> Outcome;
    fn agent_pid(&self) -> anyhow::Result<String>;
    /// Waits until a condition of the `GpuNode` has this reason, and returns its message.
    fn gpu_node_condition(&self, reason: &str) -> anyhow::Result<String>;
    /// Sets or removes one of the node's `aliquot.dev` labels, and waits until the agent goes by it.
    fn set_on_node(&self, setting: &str, value: Option<&str>) -> Outcome;
    fn wait_for_setting(&self, setting: &str, value: &str) -> Outcome;
    fn wait_until_uninstalled(&self) -> Outcome;
}

impl Admin for Cluster {
    fn on_node(&self, script: &str) -> anyhow::Result<String> {
        self.node_command(1, "sh").args(["-c", script]).read()
    }

    fn node_condition(&self, reason: Option<&str>) -> anyhow::Result<Value> {
        until(&format!("the node condition is {reason:?}"), || {
            let node = self.get("node/node1")?;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let condition =
                conditions.find(|condition| condition["type"] == NODE_CONDITION).cloned().unwrap_or_default();
            ensure!(condition["reason"].as_str() == reason, "it is {condition}");
            Ok(condition)
        })
    }

    fn daemon_pod(&self, name: &str) -> anyhow::Result<Value> {
        until(&format!("one {name} pod is ready"), || {
            let mut pods = self
                .get(&format!("pods --namespace=aliquot --selector=app.kubernetes.io/name={name}"))?["items"]
                .take();
            ensure!(
                pods[1].is_null() && pods[0]["metadata"]["deletionTimestamp"].is_null(),
                "one is being replaced"
            );
            ensure!(
                pods[0]["status"]["containerStatuses"][0]["ready"] == true,
                "its status is {}",
                pods[0]["status"]
            );
            Ok(pods[0].take())
        })
    }

    fn agent_pid(&self) -> anyhow::Result<String> {
        let id = self.daemon_pod("aliquot-agent")?["status"]["containerStatuses"][0]["containerID"].take();
        self.on_node(&format!(
            "head -n 1 /sys/fs/cgroup/k8s.io/{}/cgroup.procs",
            id.as_str().unwrap().trim_start_matches("containerd://")
        ))
    }

    fn gpu_node_condition(&self, reason: &str) -> anyhow::Result<String> {
        until(&format!("the GpuNode says {reason}"), || {
            let conditions = self.get("gpunode/node1")?["status"]["conditions"].take();
            let found =
                conditions.as_array().into_iter().flatten().find(|condition| condition["reason"] == reason);
            Ok(found
                .and_then(|condition| condition["message"].as_str())
                .with_context(|| format!("it says {conditions}"))?
                .into())
        })
    }

    fn set_on_node(&self, setting: &str, value: Option<&str>) -> Outcome {
        let change = value.map_or("-".into(), |value| format!("={value}"));
        self.kubectl(&format!("label node node1 --overwrite aliquot.dev/{setting}{change}"))?;
        self.wait_for_setting(setting, value.unwrap_or(if setting == "backend" { "Auto" } else { "Enforce" }))
    }

    fn wait_for_setting(&self, setting: &str, value: &str) -> Outcome {
        until(&format!("the agent's {setting} is {value}"), || {
            let record: Value = serde_json::from_str(&self.on_node("cat /var/lib/aliquot/node.json")?)?;
            ensure!(record["settings"][setting] == value, "it has {}", record["settings"]);
            Ok(())
        })
    }

    fn wait_until_uninstalled(&self) -> Outcome {
        self.node_condition(None)?;
        until("the daemons are gone", || {
            let left = self.kubectl("get pods,daemonsets,gpunodes --namespace=aliquot --output=name")?;
            ensure!(left.is_empty(), "{left}");
            Ok(())
        })
    }

    fn replace_daemon(&self, name: &str) -> Outcome {
        self.kubectl(&format!("delete pods --namespace=aliquot --selector=app.kubernetes.io/name={name}"))?;
        self.daemon_pod(name)?;
        self.wait_until_ready()
    }
}
