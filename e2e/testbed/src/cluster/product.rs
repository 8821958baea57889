//! Aliquot on the cluster: installing it, and asking how it is.

use std::fs;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{Cluster, Process};
use crate::{Run, Scheduler, pod::PODS, until};

/// The condition that Aliquot keeps on this Node object, or null if it has none.
pub fn aliquots_condition(node: &Value) -> Value {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|condition| condition["type"] == "gpu-fractioning.nvidia.com/Ready")
        .cloned()
        .unwrap_or_default()
}

impl Cluster {
    /// Installs the chart with these arguments to Helm, and waits until the scheduler could place a pod on every node.
    pub fn install(&self, arguments: &[&str]) -> anyhow::Result<()> {
        let mut helm = self.command("helm");
        helm.args(["upgrade", "--install", "aliquot", "--namespace=aliquot", "--create-namespace"]);
        helm.arg(self.assets.path("chart")).args(self.scheduler.chart_values()).args(arguments).read()?;
        self.wait_until_ready()?;
        // kubectl may have cached the list of resources while only some of the CRDs were served.
        _ = fs::remove_dir_all(self.folder.join(".kube"));
        Ok(())
    }

    pub fn wait_until_ready(&self) -> anyhow::Result<()> {
        let ready = until("Aliquot is Ready", || self.check_ready());
        ready.map_err(|error| anyhow::anyhow!("{error:#}\n\n{}", self.diagnosis()))
    }

    /// Waits until a condition of the first node's `GpuNode` has this reason, and returns its message.
    pub fn gpu_node_condition(&self, reason: &str) -> anyhow::Result<String> {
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

    pub fn check_ready(&self) -> anyhow::Result<()> {
        let config = self.get("gpufractioningconfig/default")?;
        let conditions = config["status"]["conditions"].as_array().context("the config has no status")?;
        ensure!(
            config["status"]["observedGeneration"] == config["metadata"]["generation"],
            "the status is old"
        );
        ensure!(
            conditions[0]["status"] == "True" && conditions[1]["reason"] == "AllPodsReady",
            "{conditions:?}"
        );
        self.check_admission(&config["spec"])?;
        if config["spec"]["dra"]["enabled"] == true && self.scheduler != Scheduler::Kai {
            let nodes = if self.scheduler == Scheduler::Both { "node2" } else { "--all" };
            self.kubectl(&format!("wait gpunodes {nodes} --timeout=0 --for=condition=DraReady"))?;
        }
        for node in self.read("/api/v1/nodes")?["items"].as_array().context("there is no node")? {
            let condition = aliquots_condition(node);
            ensure!(condition["status"] == "True", "{} says {condition}", node["metadata"]["name"]);
        }
        Ok(())
    }

    /// Fails until every operator replica is up to date, and admission does what the config says.
    fn check_admission(&self, config: &Value) -> anyhow::Result<()> {
        let operator = self.read("/apis/apps/v1/namespaces/aliquot/deployments/aliquot-operator")?;
        let counts = ["replicas", "updatedReplicas", "readyReplicas"].map(|count| &operator["status"][count]);
        ensure!(counts == [&operator["spec"]["replicas"]; 3], "the operator is rolling out");
        let prefix = config["fractioningAgent"]["annotationPrefix"].as_str().unwrap_or_default();
        let key = format!("{}.trial.gpu-memory.limit", prefix.trim_end_matches('.'));
        let trial = json!({
            "metadata": { "name": "trial", "annotations": { key: "1Gi" } },
            "spec": { "containers": [{ "name": "trial", "image": "none" }] },
        });
        let admitted = self.request("POST", &format!("{PODS}?dryRun=All"), &trial.to_string())?;
        let (gated, admission) = (admitted.contains("aliquot-gate"), &config["admission"]);
        ensure!(
            gated == (admission["enabled"] == true && admission["gate"] == true),
            "admission is not as configured"
        );
        Ok(())
    }

    /// What Aliquot's own pods and objects say, for a failure's message.
    pub fn diagnosis(&self) -> String {
        let queries = [
            "get pods,gpunodes --all-namespaces --output=wide",
            "events --all-namespaces --types=Warning",
            "logs --namespace=aliquot --selector=app.kubernetes.io/part-of=aliquot --prefix --tail=25",
        ];
        queries.map(|query| self.kubectl(query).unwrap_or_else(|error| error.to_string())).join("\n\n")
    }

    /// The first node's agent.
    pub fn agent_process(&self) -> anyhow::Result<Process> {
        self.processes()?
            .into_iter()
            .find(|process| process.runs("aliquot-node agent", 1))
            .context("no agent runs")
    }

    /// What the first node's agent answers at a port and path.
    pub fn ask_agent(&self, port_and_path: &str) -> anyhow::Result<String> {
        self.ask_agent_on(1, port_and_path)
    }

    pub fn ask_agent_on(&self, node: u32, port_and_path: &str) -> anyhow::Result<String> {
        let pods = "/api/v1/namespaces/aliquot/pods";
        let agents = self.read(&format!(
            "{pods}?labelSelector=app.kubernetes.io/name=aliquot-agent&fieldSelector=spec.nodeName=node{node}"
        ))?;
        let pod = agents["items"][0]["metadata"]["name"].as_str().context("the node has no agent")?;
        let (port, path) = port_and_path.split_once('/').unwrap_or_default();
        self.read_text(&format!("{pods}/{pod}:{port}/proxy/{path}"))
    }
}
