//! The agent's Prometheus metrics. Each scrape is built afresh, so a container's series go with it.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use aliquot_crds::{
    ComputeClass, GpuUuid, Mebibytes, Share,
    usage::{ContainerUsage, GpuUsage, NodeUsage},
};
use aliquot_model::{Counters, MpsState, Usage};
use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use super::usage;
use crate::{
    agent::{options::MetricsOptions, shared::Agent},
    http,
};

type Labels = Vec<(&'static str, String)>;

/// A fault here is only logged: limits hold without metrics.
pub(in crate::agent) async fn serve(agent: Arc<Agent>) -> Infallible {
    let MetricsOptions { metrics_address, metrics_path, .. } = &agent.options.metrics;
    if let Some(address) = metrics_address {
        let scraped = agent.clone();
        let scrape = async move || {
            let usage = usage::read(&scraped).await;
            let text = render(&scraped.options.metrics, &usage, &scraped.creation_seconds);
            ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        };
        let routes = Router::new().route(&format!("/{}", metrics_path.trim_start_matches('/')), get(scrape));
        if let Err(error) = http::serve(address, routes).await {
            tracing::error!("no metrics are served: {error:#}; check metricsAgent.address");
        }
    }
    std::future::pending().await
}

fn render(options: &MetricsOptions, usage: &Usage, creation_seconds: &Histogram) -> String {
    let mut page = Page(Registry::default());
    page.pods(options, &usage.node);
    page.memory(&usage.node);
    page.compute(&usage.node);
    page.incidents(&usage.counters);
    page.gpus(&usage.node);
    page.node(usage, creation_seconds);
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = encode(&mut text, &page.0);
    text
}

struct Page(Registry);

impl Page {
    /// The metrics of NVIDIA's operator, which are by pod.
    fn pods(&mut self, options: &MetricsOptions, usage: &NodeUsage) {
        let mut by_pod = BTreeMap::<_, Vec<_>>::new();
        for container in &usage.containers {
            by_pod.entry((&container.pod_uid, &container.gpu)).or_default().push(container);
        }
        let each = |value: fn(&[&ContainerUsage], Mebibytes) -> Option<f64>| {
            by_pod.values().filter_map(move |containers| {
                let first = containers.first()?;
                let size = usage.gpus.iter().find(|gpu| gpu.uuid == first.gpu)?.memory;
                let pod =
                    [("namespace", &first.namespace), ("pod", &first.pod), ("pod_uuid", &first.pod_uid)];
                Some((on_gpu(&pod, &first.gpu, first.gpu_index), value(containers, size)?))
            })
        };
        self.gauge(
            &options.memory_metric,
            "GPU memory that the pod uses",
            each(|all, _| all.iter().map(|c| c.used.map(bytes)).sum()),
        );
        self.gauge(
            &options.utilization_metric,
            "The pod's part of the GPU's time",
            each(|all, _| utilization(all)),
        );
        self.gauge(
            &options.normalized_utilization_metric,
            "That, over the pod's limit as a part of the GPU",
            each(normalized),
        );
    }

    fn memory(&mut self, usage: &NodeUsage) {
        let each = |value| each_container(usage, value);
        self.gauge(
            "aliquot_container_memory_request_bytes",
            "The guaranteed memory",
            each(|c| Some(bytes(c.request))),
        );
        self.gauge(
            "aliquot_container_memory_limit_bytes",
            "The memory at which allocations fail",
            each(|c| Some(bytes(c.limit))),
        );
        self.gauge("aliquot_container_memory_used_bytes", "The memory in use", each(|c| c.used.map(bytes)));
        self.gauge(
            "aliquot_container_memory_peak_bytes",
            "The most memory seen in use",
            each(|c| Some(bytes(c.peak))),
        );
        self.gauge(
            "aliquot_container_memory_spilled_bytes",
            "The memory that has moved to the host",
            each(|c| Some(bytes(c.spilled))),
        );
    }

    fn compute(&mut self, usage: &NodeUsage) {
        let each = |value| each_container(usage, value);
        self.gauge(
            "aliquot_container_compute_share_ratio",
            "The compute share in force",
            each(|c| c.share.map(ratio)),
        );
        self.gauge(
            "aliquot_container_compute_limit_ratio",
            "The compute limit in force",
            each(|c| c.options.compute_limit.map(ratio)),
        );
        self.gauge(
            "aliquot_container_compute_latency_class",
            "1 while the container is in the latency class",
            each(|c| Some(f64::from(c.options.class() == ComputeClass::Latency))),
        );
        let paused = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, seconds) in each(|c| Some(Duration::from_millis(c.paused_milliseconds).as_secs_f64())) {
            paused.get_or_create(&labels).inc_by(seconds);
        }
        let help =
            "The time for which the container was held back, by its limit or for its neighbours' turns";
        self.0.register("aliquot_container_compute_paused_seconds", help, paused);
        self.gauge(
            "aliquot_container_utilization_ratio",
            "The container's part of the GPU's time",
            each(|c| Some(f64::from(c.utilization?) / 100.0)),
        );
        self.gauge(
            "aliquot_container_idle_seconds",
            "How long the container has not computed",
            each(|c| Some(Duration::from_secs(c.idle_seconds?).as_secs_f64())),
        );
    }

    fn incidents(&mut self, counters: &[Counters]) {
        // A pod that is ending may have the name of its successor, so equal labels add up.
        let count = |value: fn(&Counters) -> u64| {
            counters.iter().map(move |counters| {
                let names = [
                    ("namespace", &counters.id.namespace),
                    ("pod", &counters.id.pod),
                    ("container", &counters.id.container),
                    ("workload", &counters.workload),
                ];
                (labels(&names), value(counters))
            })
        };
        self.counter(
            "aliquot_container_refused_allocations",
            "Allocations refused at the limit",
            count(|c| c.refusals),
        );
        self.counter(
            "aliquot_container_evictions",
            "Times that a burst was taken back",
            count(|c| c.evictions),
        );
        self.counter(
            "aliquot_container_watchdog_stops",
            "Times that the watchdog ended processes",
            count(|c| c.watchdog_stops),
        );
    }

    fn gpus(&mut self, usage: &NodeUsage) {
        let each = |value: fn(&GpuUsage) -> Option<Mebibytes>| {
            usage
                .gpus
                .iter()
                .filter_map(move |gpu| Some((on_gpu(&[], &gpu.uuid, gpu.index), bytes(value(gpu)?))))
        };
        let flags = |holds: fn(&GpuUsage) -> bool| {
            usage.gpus.iter().map(move |gpu| (on_gpu(&[], &gpu.uuid, gpu.index), f64::from(holds(gpu))))
        };
        self.gauge(
            "aliquot_gpu_up",
            "0 while the GPU is lost, returns errors or hangs",
            flags(|gpu| gpu.used.is_some()),
        );
        self.gauge(
            "aliquot_gpu_sick",
            "1 while the driver finds the card at fault",
            flags(|gpu| gpu.is_sick),
        );
        self.gauge("aliquot_gpu_cordoned", "1 while the GPU is cordoned", flags(|gpu| gpu.is_cordoned));
        self.gauge("aliquot_gpu_memory_size_bytes", "The size of the card", each(|gpu| Some(gpu.memory)));
        self.gauge(
            "aliquot_gpu_memory_booked_bytes",
            "The sum of the requests",
            each(|gpu| Some(gpu.booked)),
        );
        self.gauge("aliquot_gpu_memory_used_bytes", "The memory that anyone uses", each(|gpu| gpu.used));
        self.gauge(
            "aliquot_gpu_memory_unaccounted_bytes",
            "The memory that belongs to no process",
            each(|gpu| gpu.unaccounted),
        );
    }

    fn node(&mut self, usage: &Usage, creation_seconds: &Histogram) {
        let flag = |holds: bool| [(vec![], f64::from(holds))];
        self.gauge(
            "aliquot_nvml_up",
            "0 while the figures from NVML are missing",
            flag(usage.node.nvml_error.is_none()),
        );
        self.gauge(
            "aliquot_agent_ready",
            "1 while a new container can be held to its limit",
            flag(usage.is_ready),
        );
        self.gauge(
            "aliquot_node_uptime_seconds",
            "The time since the node's boot, from which the recording rules learn how often it is scraped",
            [(vec![], usage.uptime.as_secs_f64())],
        );
        let state = if usage.mps.state == MpsState::Unreported { MpsState::Serving } else { usage.mps.state };
        let states = [MpsState::Idle, MpsState::Serving, MpsState::Failing, MpsState::Down]
            .map(|each| (vec![("state", format!("{each:?}").to_lowercase())], f64::from(each == state)));
        self.gauge("aliquot_mps_state", "1 for the state that MPS is in", states);
        self.counter("aliquot_mps_restarts", "Restarts of MPS after a fault", [(vec![], usage.mps.restarts)]);
        self.0.register(
            "aliquot_nri_create_duration_seconds",
            "The time to answer CreateContainer",
            creation_seconds.clone(),
        );
    }

    fn gauge(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }
}

fn each_container(
    usage: &NodeUsage,
    value: fn(&ContainerUsage) -> Option<f64>,
) -> impl Iterator<Item = (Labels, f64)> {
    usage.containers.iter().filter_map(move |c| {
        let names = [
            ("namespace", &c.namespace),
            ("pod", &c.pod),
            ("container", &c.container),
            ("workload", &c.workload),
        ];
        Some((on_gpu(&names, &c.gpu, c.gpu_index), value(c)?))
    })
}

fn ratio(share: Share) -> f64 {
    f64::from(share.ten_thousandths()) / 10_000.0
}

fn labels(names: &[(&'static str, &String)]) -> Labels {
    names.iter().map(|&(label, value)| (label, value.clone())).collect()
}

fn on_gpu(names: &[(&'static str, &String)], uuid: &GpuUuid, index: u32) -> Labels {
    [labels(names), vec![("gpu_uuid", uuid.to_string()), ("gpu", index.to_string())]].concat()
}

#[expect(clippy::cast_precision_loss, reason = "whole mebibytes are exact")]
fn bytes(size: Mebibytes) -> f64 {
    size.bytes() as f64
}

fn utilization(containers: &[&ContainerUsage]) -> Option<f64> {
    Some(containers.iter().map(|container| container.utilization).sum::<Option<u32>>()?.min(100).into())
}

fn normalized(containers: &[&ContainerUsage], gpu_size: Mebibytes) -> Option<f64> {
    let limit = containers.iter().map(|container| container.limit).sum::<Mebibytes>().min(gpu_size);
    Some((utilization(containers)? * bytes(gpu_size) / bytes(limit)).min(100.0))
}
