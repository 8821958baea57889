//! What the tests share: a cluster, and what an administrator does to it.

use anyhow::{Context, ensure};
use serde_json::Value;
use testbed::{Assets, Cluster, Plan, Pod, PodPlan, Run, Variant, aliquots_condition, until};

pub(crate) use crate::pool::{cluster, scheduler};

pub(crate) type Outcome = anyhow::Result<()>;

/// A cluster without Aliquot that no other test uses.
pub(crate) fn own_cluster(name: &str, variant: Option<Variant>) -> anyhow::Result<Cluster> {
    Cluster::start(Assets::in_workspace(), &Plan { variant, scheduler: scheduler(), ..Plan::named(name) })
}

/// Ends a pod's container, and waits until it runs again.
pub(crate) fn restart(cluster: &Cluster, pod: &Pod<'_>) -> Outcome {
    let before = pod.restarts()?;
    cluster.on_node(&format!("kill {}", cluster.first_process(&pod.object()?)?))?;
    pod.wait_for_restarts(before + 1)
}

pub(crate) fn under_mps<'a>(cluster: &'a Cluster, name: &str) -> PodPlan<'a> {
    cluster.pod(name).limit("4Gi").mode("sm-sharing")
}

pub(crate) trait Admin {
    fn on_node(&self, script: &str) -> anyhow::Result<String>;
    /// Waits until the node condition has this reason, or for `None` is gone, and returns it.
    fn node_condition(&self, reason: Option<&str>) -> anyhow::Result<Value>;
    /// The one pod of `aliquot-agent` or `aliquot-mps`.
    fn daemon_pod(&self, name: &str) -> anyhow::Result<Value>;
    /// Deletes that pod, or those of `aliquot-operator`, and waits for Aliquot to be Ready again.
    fn replace_daemon(&self, name: &str) -> Outcome;
    /// The PID of the first process in a pod's first container.
    fn first_process(&self, pod: &Value) -> anyhow::Result<String>;
    /// Sets or removes one of the node's `aliquot.dev` labels, and waits until the agent goes by it.
    fn set_on_node(&self, setting: &str, value: Option<&str>) -> Outcome;
    fn wait_for_setting(&self, setting: &str, value: &str) -> Outcome;
    fn uninstall(&self) -> Outcome;
    fn wait_until_uninstalled(&self) -> Outcome;
    /// Installs the chart with these values alone, and waits until the agent and the MPS pod go by them.
    fn configure(&self, values: &[&str]) -> Outcome;
    fn mps_log(&self) -> anyhow::Result<String>;
    /// Replaces the settings of the stand-in for NVIDIA's toolkit.
    fn set_toolkit(&self, settings: &Value) -> Outcome;
    /// Turns `enabled` or `gate` off or on, more quickly than Helm would.
    fn set_admission(&self, switch: &str, on: bool) -> Outcome;
    /// Runs `work` while the first process of a pod is paused with SIGSTOP.
    fn while_frozen<T>(&self, pod: &Value, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T>;
}

impl Admin for Cluster {
    fn on_node(&self, script: &str) -> anyhow::Result<String> {
        self.node_command(1, "sh").args(["-c", script]).read()
    }

    fn node_condition(&self, reason: Option<&str>) -> anyhow::Result<Value> {
        until(&format!("the node condition is {reason:?}"), || {
            let condition = aliquots_condition(&self.get("node/node1")?);
            ensure!(condition["reason"].as_str() == reason, "it is {condition}");
            Ok(condition)
        })
    }

    fn daemon_pod(&self, name: &str) -> anyhow::Result<Value> {
        until(&format!("one {name} pod is ready"), || {
            let path = format!("/api/v1/namespaces/aliquot/pods?labelSelector=app.kubernetes.io/name={name}");
            let pods = self.read(&path)?["items"].take();
            ensure!(
                pods[1].is_null() && pods[0]["metadata"]["deletionTimestamp"].is_null(),
                "one is being replaced"
            );
            ensure!(
                pods[0]["status"]["containerStatuses"][0]["ready"] == true,
                "its status is {}",
                pods[0]["status"]
            );
            Ok(pods[0].clone())
        })
    }

    fn first_process(&self, pod: &Value) -> anyhow::Result<String> {
        let id =
            pod["status"]["containerStatuses"][0]["containerID"].as_str().context("it has no container")?;
        self.on_node(&format!(
            "cat /run/containerd/*/k8s.io/{}/init.pid",
            id.trim_start_matches("containerd://")
        ))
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

    fn uninstall(&self) -> Outcome {
        self.helm("uninstall aliquot").and_then(|_| self.wait_until_uninstalled())
    }

    fn wait_until_uninstalled(&self) -> Outcome {
        self.node_condition(None)?;
        until("the daemons are gone", || {
            let left = self.kubectl("get pods,daemonsets,gpunodes --namespace=aliquot --output=name")?;
            ensure!(["agent", "mps", "gpunode"].iter().all(|name| !left.contains(name)), "{left}");
            Ok(())
        })
    }

    fn configure(&self, values: &[&str]) -> Outcome {
        let settings = values.iter().flat_map(|value| ["--set", value]);
        self.install(&settings.chain(["--reset-values"]).collect::<Vec<_>>())?;
        until("the node goes by the config", || {
            let (config, gpu_node) = (self.get("gpufractioningconfig/default")?, self.get("gpunode/node1")?);
            let (mps, spec) = (&gpu_node["status"]["conditions"][3], &gpu_node["spec"]);
            ensure!(!config["status"].to_string().contains("it is updated once"), "{}", config["status"]);
            ensure!(spec["compute"] == config["spec"]["compute"] && spec["mps"] != "Outdated", "{spec}");
            ensure!((spec["mps"] == "Enabled") == config["spec"]["mpsDaemon"]["enabled"], "{spec}");
            ensure!(
                mps["observedGeneration"] == gpu_node["metadata"]["generation"] && mps["reason"] != "MpsDown",
                "{mps}"
            );
            Ok(())
        })
    }

    fn set_admission(&self, switch: &str, on: bool) -> Outcome {
        let patch = serde_json::json!({ "spec": { "admission": { switch: (!on).then_some(false) } } });
        self.kubectl(&format!("patch gpufractioningconfig/default --type=merge --patch={patch}"))?;
        self.wait_until_ready()
    }

    fn while_frozen<T>(&self, pod: &Value, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let pid = self.first_process(pod)?;
        self.on_node(&format!("kill -STOP {pid}"))?;
        let result = work();
        self.on_node(&format!("kill -CONT {pid}")).and(result)
    }

    fn mps_log(&self) -> anyhow::Result<String> {
        self.kubectl("logs --namespace=aliquot daemonset/aliquot-mps")
    }

    fn set_toolkit(&self, settings: &Value) -> Outcome {
        let script = "cat >/etc/new.json && mv /etc/new.json /etc/nvidia-toolkit.json";
        self.node_command(1, "sh").args(["-c", script]).feed(&settings.to_string()).map(drop)
    }

    fn replace_daemon(&self, name: &str) -> Outcome {
        self.kubectl(&format!("delete pods --namespace=aliquot --selector=app.kubernetes.io/name={name}"))?;
        if name != "aliquot-operator" {
            self.daemon_pod(name)?;
        }
        self.wait_until_ready()
    }
}
