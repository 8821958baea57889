//! `top`: each container's use against its request and limit.

use std::time::Duration;

use aliquot_crds::{GpuFraction, GpuUuid, Mebibytes, Share, usage::ContainerUsage};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    agents::{self, Answers},
    cluster::{self, Cluster},
    screen::{self, Format, bar, cell, or_dash, size},
};

const PATIENCE: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Show the figures again every two seconds.
    #[arg(short, long)]
    watch: bool,
}

#[derive(Serialize)]
struct Top {
    containers: Vec<Row>,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    pod: String,
    container: String,
    node: String,
    gpu: Option<GpuUuid>,
    request: Mebibytes,
    limit: Mebibytes,
    share: Option<Share>,
    /// These three are missing if the node did not answer.
    used: Option<Mebibytes>,
    peak: Option<Mebibytes>,
    utilization_percent: Option<u32>,
}

pub(crate) async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> anyhow::Result<()> {
    loop {
        let top = gather(cluster).await;
        if options.watch && matches!(format, None | Some(Format::Wide)) {
            screen::clear()?;
        }
        match top {
            Ok(top) => screen::show(format, &top, |wide| draw(&top, cluster, wide))?,
            Err(error) if options.watch => {
                screen::print(&screen::paragraph("error: ", &format!("{error:#}")))?;
            }
            Err(error) => return Err(error),
        }
        if !options.watch {
            return Ok(());
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn gather(cluster: &Cluster) -> anyhow::Result<Top> {
    let api = if cluster.all_namespaces { cluster.everywhere() } else { cluster.here() };
    let fractions: Vec<GpuFraction> = cluster::list(&api, ListParams::default()).await?;
    let granted = fractions
        .iter()
        .filter_map(|fraction| fraction.status.as_ref())
        .filter(|status| !status.containers.is_empty());
    let answers = agents::ask(
        cluster,
        agents::find(cluster).await,
        granted.filter_map(|status| status.node.clone()).collect(),
        PATIENCE,
    )
    .await;
    Ok(Top {
        containers: fractions.iter().flat_map(|fraction| rows(fraction, &answers)).collect(),
        notes: agents::gaps(&answers),
    })
}

fn rows(fraction: &GpuFraction, answers: &Answers) -> Vec<Row> {
    let Some((status, node)) =
        fraction.status.as_ref().and_then(|status| Some((status, status.node.as_ref()?)))
    else {
        return vec![];
    };
    let mut rows = vec![];
    for granted in &status.containers {
        let row = |live: Option<&ContainerUsage>| Row {
            namespace: fraction.namespace().unwrap_or_default(),
            pod: fraction.name_any(),
            container: granted.name.clone(),
            node: node.clone(),
            gpu: live.map(|live| &live.gpu).or(granted.gpus.first()).cloned(),
            request: granted.request,
            limit: granted.limit,
            share: granted.share,
            used: live.and_then(|live| live.used),
            peak: live.map(|live| live.peak),
            utilization_percent: live.and_then(|live| live.utilization),
        };
        let is_this = |live: &&ContainerUsage| {
            live.container == granted.name
                && fraction.owner_references().iter().any(|pod| pod.uid == live.pod_uid)
        };
        match answers.get(node) {
            Some(Ok(usage)) => rows.extend(usage.containers.iter().filter(is_this).map(Some).map(row)),
            _ => rows.push(row(None)),
        }
    }
    rows
}

fn draw(top: &Top, cluster: &Cluster, wide: bool) -> String {
    let header = [
        "NAMESPACE",
        "POD",
        "USED",
        "OF LIMIT",
        "REQUEST",
        "LIMIT",
        "BUSY",
        "SHARE",
        "CONTAINER",
        "PEAK",
        "NODE",
        "GPU",
    ];
    let columns = usize::from(!cluster.all_namespaces)..if wide { header.len() } else { 8 };
    let cells = |row: &Row| {
        let known = |size: Option<Mebibytes>| cell(size.map_or("?".into(), screen::size));
        let cells = [
            cell(&row.namespace),
            cell(&row.pod),
            known(row.used),
            bar(row.used.map(|used| used.0), row.limit.0),
            cell(size(row.request)),
            cell(size(row.limit)),
            or_dash(row.utilization_percent.map(|percent| format!("{percent}%"))),
            or_dash(row.share),
            cell(&row.container),
            known(row.peak),
            cell(&row.node),
            or_dash(row.gpu.as_ref()),
        ];
        cells[columns.clone()].to_vec()
    };
    let body = match (top.containers.is_empty(), cluster.all_namespaces) {
        (false, _) => screen::table(0, &header[columns.clone()], top.containers.iter().map(cells)),
        (true, true) => "No fractional container is running.".into(),
        (true, false) => format!(
            "No fractional container is running in namespace {}; try -A.",
            cluster.client.default_namespace()
        ),
    };
    [body]
        .into_iter()
        .chain(top.notes.iter().map(|note| screen::paragraph("", note)))
        .collect::<Vec<_>>()
        .join("\n\n")
}
