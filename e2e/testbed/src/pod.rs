//! Inspects, edits and waits for a test pod. Its container is named `main`.

use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::{Cluster, Run, figure, until};

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
pub(crate) const SHARE_KEY: &str = "compute.aliquot.dev/main";
/// The offset and size of the reclaim requests in the ledger, as options of `od`. Every release must keep that layout.
const RECLAIM_REQUESTS: &str = "-j590128 -N1024";

/// Deleted when dropped.
pub struct Pod<'a> {
    pub(crate) cluster: &'a Cluster,
    pub name: String,
}

pub fn annotation_key(suffix: &str) -> String {
    format!("nvidia.com/container.main.{suffix}")
}

impl Cluster {
    /// The messages of the Events that match a field selector.
    pub fn events(&self, selector: &str) -> anyhow::Result<Vec<String>> {
        let events = self.read(&format!("/api/v1/namespaces/default/events?fieldSelector={selector}"))?;
        Ok(events["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|event| Some(event["message"].as_str()?.into()))
            .collect())
    }
}

impl Pod<'_> {
    pub fn object(&self) -> anyhow::Result<Value> {
        self.cluster.get(&format!("pod/{}", self.name))
    }

    pub fn wait_until_running(&self) -> anyhow::Result<()> {
        self.wait_for_container("runs", |status| status["state"]["running"].is_object()).map(drop)
    }

    /// Waits until the container's status passes `check`, and returns it.
    pub fn wait_for_container(&self, goal: &str, check: impl Fn(&Value) -> bool) -> anyhow::Result<Value> {
        until(&format!("{} {goal}", self.name), || {
            let status = self.object()?["status"].take();
            ensure!(check(&status["containerStatuses"][0]), "its status is {status}");
            Ok(status["containerStatuses"][0].clone())
        })
    }

    /// Waits until the runtime has refused to create the container, and returns its message.
    pub fn refusal(&self) -> anyhow::Result<String> {
        let status = self.wait_for_container("is refused", |status| {
            status["state"]["waiting"]["reason"] == "CreateContainerError"
        })?;
        Ok(status["state"]["waiting"]["message"].as_str().unwrap_or_default().into())
    }

    /// Waits until a container that is never restarted has failed to start, and returns the runtime's message.
    pub fn start_error(&self) -> anyhow::Result<String> {
        let status = self.wait_for_container("fails to start", |status| {
            status["state"]["terminated"]["reason"] == "StartError"
        })?;
        Ok(status["state"]["terminated"]["message"].as_str().unwrap_or_default().into())
    }

    /// Waits until the pod's `GpuFraction` gives this reason, and returns the object.
    pub fn fraction(&self, reason: &str) -> anyhow::Result<Value> {
        until(&format!("the fraction of {} is {reason}", self.name), || {
            let fraction = self.cluster.get(&format!("gpufraction/{}", self.name))?;
            let owner = &fraction["metadata"]["ownerReferences"][0]["uid"];
            ensure!(*owner == self.object()?["metadata"]["uid"], "it belongs to an earlier pod of that name");
            ensure!(
                fraction["status"]["conditions"][0]["reason"] == reason,
                "its status is {}",
                fraction["status"]
            );
            Ok(fraction)
        })
    }

    /// Waits until the `Granted` condition of its `GpuFraction` gives this reason, and returns the message.
    pub fn granted(&self, reason: &str) -> anyhow::Result<String> {
        until(&format!("the grant of {} is {reason}", self.name), || {
            let granted =
                self.cluster.get(&format!("gpufraction/{}", self.name))?["status"]["conditions"][1].clone();
            ensure!(granted["reason"] == reason, "it is {granted}");
            Ok(granted["message"].as_str().unwrap_or_default().into())
        })
    }

    /// Waits until its `GpuFraction` shows this share and SM count in force.
    pub fn wait_for_compute(&self, share: Option<&str>, sms: Option<u64>) -> anyhow::Result<()> {
        until(&format!("{} has the share {share:?} and {sms:?} SMs", self.name), || {
            let container = self.fraction("Enforced")?["status"]["containers"][0].clone();
            ensure!(
                (container["share"].as_str(), container["sms"].as_u64()) == (share, sms),
                "it has {container}"
            );
            Ok(())
        })
    }

    /// Sets or removes the container's compute share.
    pub fn edit_share(&self, share: Option<&str>) -> anyhow::Result<()> {
        let change = share.map_or("-".into(), |share| format!("={share}"));
        self.cluster.kubectl(&format!("annotate pod {} --overwrite {SHARE_KEY}{change}", self.name)).map(drop)
    }

    /// The value of this pod's one series of a metric, if it has one.
    pub fn metric(&self, name: &str) -> anyhow::Result<Option<f64>> {
        let (page, start, label) =
            (self.cluster.ask_agent("2112/metrics")?, format!("{name}{{"), format!("pod=\"{}\"", self.name));
        let series: Vec<_> =
            page.lines().filter(|line| line.starts_with(&start) && line.contains(&label)).collect();
        ensure!(series.len() < 2, "it has several: {series:?}");
        Ok(series.first().and_then(|line| line.rsplit(' ').next()).map(str::parse).transpose()?)
    }

    pub fn wait_for_metric(&self, name: &str, expected: Option<f64>) -> anyhow::Result<()> {
        until(&format!("{name} of {} is {expected:?}", self.name), || {
            let value = self.metric(name)?;
            ensure!(value == expected, "it is {value:?}");
            Ok(())
        })
    }

    /// Waits until the log has this text, and returns all of it.
    pub fn log_with(&self, text: &str) -> anyhow::Result<String> {
        until(&format!("{} logs {text:?}", self.name), || {
            let log = self.cluster.read_text(&format!("{PODS}/{}/log?container=main", self.name))?;
            ensure!(log.contains(text), "its log is {log:?}");
            Ok(log)
        })
    }

    /// A `kubectl exec` in this pod. The caller adds the command.
    pub fn exec(&self) -> Command {
        let mut command = self.cluster.command("kubectl");
        command.args(["exec", "--stdin", &self.name, "--"]);
        command
    }

    pub fn shell(&self, script: &str) -> anyhow::Result<String> {
        self.exec().args(["sh", "-c", script]).read()
    }

    /// Makes a copy with `kubectl debug`, which leaves out the annotations. The command's words hold no spaces.
    pub fn debug_copy(&self, name: &str, command: &str) -> anyhow::Result<Self> {
        let options = format!("--copy-to={name} --container=main --profile=general");
        self.cluster.kubectl(&format!("debug {} {options} -- {command}", self.name))?;
        Ok(Self { cluster: self.cluster, name: name.into() })
    }

    /// The size of the GPU, as a new CUDA process in the container sees it.
    pub fn total_mebibytes(&self) -> anyhow::Result<u64> {
        figure(&self.shell("probe info")?, "total_mib")
    }

    /// Edits annotations of the container, given as suffixes and values.
    pub fn edit(&self, changes: &[(&str, &str)]) -> anyhow::Result<()> {
        let changes: Vec<_> =
            changes.iter().map(|(suffix, value)| format!("{}={value}", annotation_key(suffix))).collect();
        self.cluster
            .kubectl(&format!("annotate pod {} --overwrite {}", self.name, changes.join(" ")))
            .map(drop)
    }

    /// The messages of this pod's Events that have this reason.
    pub fn events(&self, reason: &str) -> anyhow::Result<Vec<String>> {
        let uid = self.object()?["metadata"]["uid"].take();
        self.cluster
            .events(&format!("reason={reason},involvedObject.uid={}", uid.as_str().unwrap_or_default()))
    }

    /// Waits for such an Event, and returns its message.
    pub fn event(&self, reason: &str) -> anyhow::Result<String> {
        until(&format!("{} has an Event {reason}", self.name), || {
            self.events(reason)?.pop().context("it has none")
        })
    }

    /// Waits until the container has been started again this many times.
    pub fn wait_for_restarts(&self, count: u64) -> anyhow::Result<()> {
        let is_back =
            |status: &Value| status["restartCount"] == count && status["state"]["running"].is_object();
        self.wait_for_container("runs again", is_back).map(drop)
    }

    pub fn restarts(&self) -> anyhow::Result<u64> {
        self.object()?["status"]["containerStatuses"][0]["restartCount"]
            .as_u64()
            .context("the pod has no container")
    }

    /// Its GPUs, separated by commas. They come from its first claim, or else from the devices annotation.
    pub fn gpus(&self) -> anyhow::Result<String> {
        let pod = self.object()?;
        if let Some(claim) = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str() {
            let path = "{.status.allocation.devices.results[*].device}";
            let devices =
                self.cluster.kubectl(&format!("get resourceclaim/{claim} --output=jsonpath={path}"))?;
            ensure!(!devices.is_empty(), "its claim is not allocated");
            return Ok(devices.replace("gpu-", "GPU-").replace(' ', ","));
        }
        Ok(pod["metadata"]["annotations"][annotation_key("gpus.devices")]
            .as_str()
            .context("KAI gave it no GPU")?
            .into())
    }

    /// The UUID of its one GPU.
    pub fn gpu_uuid(&self) -> anyhow::Result<String> {
        Ok(self.gpus()?.rsplit('=').next().unwrap_or_default().into())
    }

    /// The UUIDs of the GPUs on which the container's guard has asked the agent to free memory.
    pub fn gpus_in_reclaim_requests(&self) -> anyhow::Result<Vec<String>> {
        let dump = self.shell(&format!("od -An -v -tx8 {RECLAIM_REQUESTS} /run/aliquot/ledger"))?;
        let words: Vec<_> = dump.split_whitespace().collect();
        // An entry is a size, a number and the UUID's two halves. Only the size is cleared when the request ends.
        let used =
            words.as_chunks().0.iter().filter(|[_, number, _, _]| number.contains(|digit| digit != '0'));
        let uuid = |[_, _, high, low]: &[&str; 4]| {
            format!("GPU-{}-{}-{}-{}-{}", &high[..8], &high[8..12], &high[12..], &low[..4], &low[4..])
        };
        Ok(used.map(uuid).collect())
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        if self.cluster.request("DELETE", &format!("{PODS}/{}", self.name), "").is_ok() {
            // This waits for the deletion, so that the pod's booking is free for the next pod.
            _ = until("the pod is gone", || match self.object() {
                Err(error) if error.to_string().contains("NotFound") => Ok(()),
                // A pod that is not being deleted is a new one of the same name.
                pod => {
                    ensure!(pod?["metadata"]["deletionTimestamp"].is_null(), "it is still there");
                    Ok(())
                }
            });
        }
    }
}
