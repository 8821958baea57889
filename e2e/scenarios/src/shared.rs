//! The cluster that the tests share. It starts with the first of them and ends with the process.

use std::{
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock},
};

use anyhow::ensure;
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

    fn replace_daemon(&self, name: &str) -> Outcome {
        self.kubectl(&format!("delete pods --namespace=aliquot --selector=app.kubernetes.io/name={name}"))?;
        self.daemon_pod(name)?;
        self.wait_until_ready()
    }
}
