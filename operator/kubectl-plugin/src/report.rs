//! `report`: an archive for whoever is asked to help. It is built from what is known to be harmless.

use std::{fs::File, path::PathBuf};

use aliquot_crds::{
    Annotations, GpuFraction, GpuFractionPolicy, GpuNode,
    annotations::{KAI_KEYS, OWN_PREFIXES},
};
use anyhow::Context;
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Event, Node, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, LogParams},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    agents,
    cluster::{self, Cluster},
    doctor, screen,
};

const LOG_LINES: i64 = 2000;
const LOGS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to write it. The default is a new .tar.gz here.
    file: Option<PathBuf>,
}

pub(crate) async fn run(cluster: &Cluster, options: &Options) -> anyhow::Result<()> {
    let parts = gather(cluster).await?;
    let now = Timestamp::now();
    let path = options
        .file
        .clone()
        .unwrap_or_else(|| format!("aliquot-report-{}.tar.gz", now.strftime("%Y%m%d-%H%M%S")).into());
    let file = File::create_new(&path)
        .with_context(|| format!("cannot create {}; name a new file", path.display()))?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, content) in &parts {
        let text = content.as_ref().map_or_else(|error| format!("not collected: {error:#}\n"), Clone::clone);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(now.as_second().unsigned_abs());
        archive.append_data(&mut header, format!("aliquot-report/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?;

    let mut lines = vec![screen::paragraph(
        "",
        &format!(
            "Wrote {}. It names nodes, namespaces and pods, and holds no Secret, environment value or command line.",
            path.display()
        ),
    )];
    let missing = parts.iter().filter_map(|(name, content)| Some((name, content.as_ref().err()?)));
    lines.extend(missing.map(|(name, error)| screen::paragraph("Left out: ", &format!("{name}: {error:#}"))));
    screen::print(&lines.join("\n"))
}

async fn gather(cluster: &Cluster) -> anyhow::Result<Vec<(String, anyhow::Result<String>)>> {
    fn yaml(value: anyhow::Result<impl Serialize>) -> anyhow::Result<String> {
        let mut value = serde_json::to_value(value?)?;
        for object in value
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter_map(|item| item.get_mut("metadata")?.as_object_mut())
        {
            object.remove("managedFields");
        }
        Ok(serde_yaml::to_string(&value)?)
    }
    let (all, prefix) = (ListParams::default, cluster.annotation_prefix().await);
    let own_pods = agents::own_pods(cluster, "app.kubernetes.io/part-of=aliquot").await.unwrap_or_default();
    let pods = cluster::list::<Pod>(&cluster.everywhere(), all().match_any()).await.map(|pods| {
        let fractional =
            pods.iter().filter(|pod| Annotations::new(&prefix, pod.annotations()).asks_for_fraction());
        fractional.chain(&own_pods).map(|pod| outline_pod(pod, &prefix)).collect::<Vec<_>>()
    });
    let nodes = cluster::list::<Node>(&cluster.everywhere(), all()).await;
    let config = cluster
        .config()
        .await
        .map(|config| config.map(|config| json!({ "spec": config.spec, "status": config.status })));
    let mut parts = vec![
        ("doctor.yaml".to_owned(), yaml(Ok(doctor::examine(cluster).await?))),
        ("config.yaml".into(), yaml(config)),
        ("gpunodes.yaml".into(), yaml(cluster::list::<GpuNode>(&cluster.everywhere(), all()).await)),
        (
            "gpufractionpolicies.yaml".into(),
            yaml(cluster::list::<GpuFractionPolicy>(&cluster.everywhere(), all()).await),
        ),
        ("gpufractions.yaml".into(), yaml(cluster::list::<GpuFraction>(&cluster.everywhere(), all()).await)),
        (
            "events.yaml".into(),
            yaml(cluster::list::<Event>(&cluster.everywhere(), all().fields("source=aliquot-agent")).await),
        ),
        ("nodes.yaml".into(), yaml(nodes.map(|nodes| nodes.iter().map(outline_node).collect::<Vec<_>>()))),
        ("pods.yaml".into(), yaml(pods)),
    ];
    let log = async |pod: &Pod| {
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
        let last_lines = LogParams { tail_lines: Some(LOG_LINES), ..LogParams::default() };
        (
            format!("logs/{}.log", pod.name_any()),
            pods.logs(&pod.name_any(), &last_lines).await.map_err(cluster::explain),
        )
    };
    parts.extend(stream::iter(&own_pods).map(log).buffered(LOGS_AT_ONCE).collect::<Vec<_>>().await);
    Ok(parts)
}

fn outline_node(node: &Node) -> Value {
    let status = node.status.clone().unwrap_or_default();
    let taints = node.spec.as_ref().map(|spec| &spec.taints);
    json!({ "name": node.name_any(), "labels": node.labels(), "taints": taints, "info": status.node_info, "conditions": status.conditions })
}

/// Keeps only fields that cannot hold secrets. Other annotations can hold a copy of the whole pod, and a termination
/// message can hold the end of its log.
fn outline_pod(pod: &Pod, prefix: &str) -> Value {
    let is_ours =
        |key: &str| [prefix].iter().chain(&OWN_PREFIXES).chain(&KAI_KEYS).any(|start| key.starts_with(start));
    let annotations: Value = pod
        .annotations()
        .iter()
        .filter(|(key, _)| is_ours(key))
        .map(|(key, value)| (key, json!(value)))
        .collect();
    let (spec, status) = (pod.spec.clone().unwrap_or_default(), pod.status.clone().unwrap_or_default());
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers).map(|container| {
        let mut statuses = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let own = statuses.find(|status| status.name == container.name);
        let [state, last] = [own.and_then(|own| own.state.as_ref()), own.and_then(|own| own.last_state.as_ref())];
        let end = [state, last].into_iter().find_map(|state| state?.terminated.as_ref());
        json!({
            "name": container.name,
            "image": container.image,
            "envNames": container.env.iter().flatten().map(|entry| &entry.name).collect::<Vec<_>>(),
            "mounts": container.volume_mounts.iter().flatten().map(|mount| &mount.mount_path).collect::<Vec<_>>(),
            "restarts": own.map(|own| own.restart_count),
            "waiting": state.and_then(|state| state.waiting.as_ref()?.reason.as_ref()),
            "lastEnd": end.map(|end| json!({ "reason": end.reason, "exitCode": end.exit_code, "at": end.finished_at })),
        })
    });
    json!({
        "namespace": pod.namespace(),
        "name": pod.name_any(),
        "annotations": annotations,
        "node": spec.node_name,
        "schedulerName": spec.scheduler_name,
        "runtimeClassName": spec.runtime_class_name,
        "phase": status.phase,
        "containers": containers.collect::<Vec<_>>(),
    })
}
