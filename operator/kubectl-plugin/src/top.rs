//! `top`: each container's use against its request and limit.

use std::{collections::BTreeSet, time::Duration};

use aliquot_crds::{
    GpuFraction, GpuUuid, Mebibytes, Share,
    usage::{Answers, ContainerUsage},
};
use comfy_table::Cell;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    agents,
    cluster::{self, Cluster},
    period,
    screen::{self, Format, bar, cell, or_dash, size},
    target::Target,
};

const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const FIGURES: &[&str] = &["USED", "OF LIMIT", "REQUEST", "LIMIT", "BUSY", "SHARE"];
const FIGURES_OF_THE_IDLE: &[&str] = &["IDLE", "USED", "PEAK", "REQUEST", "LIMIT"];
const WIDE: &[&str] =
    &["CONTAINER", "PEAK", "NODE", "GPU", "IDLE", "SPILLED", "COMPUTE LIMIT", "CLASS", "PAUSED"];
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    /// Show only containers that hold memory and have not computed for this long, such as 2h.
    #[arg(long, value_name = "TIME", value_parser = period::parse)]
    idle: Option<Duration>,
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
    gpu_index: Option<u32>,
    request: Mebibytes,
    limit: Mebibytes,
    share: Option<Share>,
    /// These three are missing if the node did not answer.
    used: Option<Mebibytes>,
    peak: Option<Mebibytes>,
    utilization_percent: Option<u32>,
    /// This is missing under MPS too.
    idle_seconds: Option<u64>,
    #[serde(flatten)]
    options: aliquot_crds::Options,
    spilled: Option<Mebibytes>,
    paused_seconds: Option<u64>,
}

pub(crate) async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> anyhow::Result<()> {
    loop {
        let top = gather(cluster, &options.target).await.map(|top| match options.idle {
            Some(time) => top.idle_for(time),
            None => top,
        });
        if options.watch && matches!(format, None | Some(Format::Wide)) {
            screen::clear()?;
        }
        match top {
            Ok(top) => screen::show(format, &top, |wide| draw(&top, cluster, options, wide))?,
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

async fn gather(cluster: &Cluster, target: &Target) -> anyhow::Result<Top> {
    let mut fractions: Vec<GpuFraction> = cluster::list(&cluster.chosen(), ListParams::default()).await?;
    if target.is_given() {
        let found = target.find(cluster).await?;
        let uids: BTreeSet<_> = found.pods().iter().filter_map(ResourceExt::uid).collect();
        fractions.retain(|fraction| fraction.owner_references().iter().any(|pod| uids.contains(&pod.uid)));
    }
    let statuses = fractions.iter().filter_map(|fraction| fraction.status.as_ref());
    let nodes =
        statuses.filter(|status| !status.containers.is_empty()).filter_map(|status| status.node.clone());
    let answers = live_figures(cluster, nodes.collect()).await;
    Ok(Top {
        containers: fractions.iter().flat_map(|fraction| rows(fraction, &answers)).collect(),
        notes: agents::gaps(&answers),
    })
}

async fn live_figures(cluster: &Cluster, nodes: BTreeSet<String>) -> Answers {
    let agents = if cluster.all_namespaces {
        agents::find(cluster).await
    } else {
        match agents::review(cluster).await {
            Ok(answers) => return answers.into_iter().filter(|(node, _)| nodes.contains(node)).collect(),
            // An administrator needs no operator to reach the agents.
            Err(error) => agents::find(cluster).await.or(Err(error)),
        }
    };
    agents::ask(cluster, agents, nodes, AGENT_TIMEOUT).await
}

impl Top {
    fn idle_for(mut self, time: Duration) -> Self {
        self.containers.retain(|row| row.used > Some(Mebibytes(0)));
        let unknown = self.containers.iter().filter(|row| row.idle_seconds.is_none()).count();
        self.notes.extend((unknown > 0).then(|| {
            format!("The driver does not tell whether {unknown} more are idle, as it never does under MPS.")
        }));
        self.containers.retain(|row| row.idle_seconds >= Some(time.as_secs()));
        self
    }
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
            gpu_index: live.map(|live| live.gpu_index),
            request: granted.request,
            limit: granted.limit,
            share: granted.share,
            used: live.and_then(|live| live.used),
            peak: live.map(|live| live.peak),
            utilization_percent: live.and_then(|live| live.utilization),
            idle_seconds: live.and_then(|live| live.idle_seconds),
            options: granted.options,
            spilled: live.map(|live| live.spilled),
            paused_seconds: live.map(|live| live.paused_milliseconds / 1000),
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

fn draw(top: &Top, cluster: &Cluster, options: &Options, wide: bool) -> String {
    let body = if !top.containers.is_empty() {
        let figures = if options.idle.is_some() { FIGURES_OF_THE_IDLE } else { FIGURES };
        table(&top.containers, figures, cluster.all_namespaces, wide)
    } else if options.idle.is_some() {
        "No container that holds memory is known to have been idle for so long.".into()
    } else if options.target.is_given() {
        "None of those pods runs a fractional container; try `kubectl aliquot why`.".into()
    } else if cluster.all_namespaces {
        "No fractional container is running.".into()
    } else {
        let namespace = cluster.client.default_namespace();
        screen::paragraph(
            "",
            &format!("No fractional container is running in namespace {namespace}; try -A."),
        )
    };
    screen::with_notes(body, &top.notes)
}

fn table(rows: &[Row], figures: &[&str], all_namespaces: bool, wide: bool) -> String {
    let siblings = || {
        rows.windows(2)
            .filter(|pair| (&pair[0].namespace, &pair[0].pod) == (&pair[1].namespace, &pair[1].pod))
    };
    let names = [
        ("NAMESPACE", all_namespaces),
        ("POD", true),
        ("CONTAINER", !wide && siblings().any(|pair| pair[0].container != pair[1].container)),
        ("INDEX", !wide && siblings().any(|pair| pair[0].container == pair[1].container)),
    ];
    let names: Vec<_> = names.into_iter().filter_map(|(title, is_shown)| is_shown.then_some(title)).collect();
    let cells = |header: &[&str]| -> Vec<Vec<_>> {
        rows.iter().map(|row| header.iter().map(|title| row.cell(title)).collect()).collect()
    };
    let mut header = [&names[..], figures].concat();
    let without_bar: Vec<_> = header.iter().copied().filter(|title| *title != "OF LIMIT").collect();
    if wide {
        header.extend(WIDE.iter().filter(|title| !figures.contains(title)));
    } else if !screen::fits(&header, &cells(&header)) && screen::fits(&without_bar, &cells(&without_bar)) {
        header = without_bar;
    }
    screen::fitted(names.len(), &header, cells(&header), wide)
}

impl Row {
    fn cell(&self, title: &str) -> Cell {
        let known = |size: Option<Mebibytes>| cell(size.map_or("?".into(), screen::size));
        match title {
            "NAMESPACE" => cell(&self.namespace),
            "POD" => cell(&self.pod),
            "CONTAINER" => cell(&self.container),
            "INDEX" => or_dash(self.gpu_index),
            "USED" => known(self.used),
            "OF LIMIT" => bar(self.used.map(|used| used.0), self.limit.0),
            "REQUEST" => cell(size(self.request)),
            "LIMIT" => cell(size(self.limit)),
            "BUSY" => or_dash(self.utilization_percent.map(|percent| format!("{percent}%"))),
            "SHARE" => or_dash(self.share),
            "IDLE" => or_dash(self.idle_seconds.map(period::show)),
            "PEAK" => known(self.peak),
            "SPILLED" => known(self.spilled),
            "COMPUTE LIMIT" => or_dash(self.options.compute_limit),
            "CLASS" => cell(self.options.class()),
            "PAUSED" => or_dash(self.paused_seconds.filter(|&seconds| seconds > 0).map(period::show)),
            "NODE" => cell(&self.node),
            _ => or_dash(self.gpu.as_ref()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(pod: &str, container: &str, gpu_index: u32) -> Row {
        Row {
            namespace: "machine-learning".into(),
            pod: pod.into(),
            container: container.into(),
            node: "node1".into(),
            gpu: None,
            gpu_index: Some(gpu_index),
            request: Mebibytes(10_500),
            limit: Mebibytes(20_500),
            share: "33.33%".parse().ok(),
            used: Some(Mebibytes(10_500)),
            peak: None,
            utilization_percent: Some(100),
            idle_seconds: None,
            options: aliquot_crds::Options::default(),
            spilled: None,
            paused_seconds: None,
        }
    }

    #[test]
    fn names_of_any_length_fit_the_screen_whole() {
        for (length, all_namespaces) in (1..=253).flat_map(|length| [(length, false), (length, true)]) {
            let name = "x".repeat(length);
            let text =
                table(&[row(&name, "first", 0), row(&name, "second", 0)], FIGURES, all_namespaces, false);
            assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
            assert!(
                text.replace('\n', "").contains(&name) && text.replace('\n', "").contains("second"),
                "{text}"
            );
        }
    }

    #[test]
    fn rows_of_one_pod_are_told_apart() {
        let first_words = |rows: &[Row]| {
            let text = table(rows, FIGURES, false, false);
            text.lines()
                .map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
                .collect::<Vec<_>>()
        };
        assert_eq!(first_words(&[row("a", "x", 0), row("a", "y", 0)]), ["POD CONTAINER", "a x", "a y"]);
        assert_eq!(first_words(&[row("a", "x", 0), row("a", "x", 1)]), ["POD INDEX", "a 0", "a 1"]);
        assert_eq!(first_words(&[row("a", "x", 0), row("b", "y", 0)])[0], "POD USED");
    }
}
