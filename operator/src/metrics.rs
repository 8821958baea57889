//! The operator's Prometheus metrics.

use std::{sync::LazyLock, time::Instant};

use axum::{http::header::CONTENT_TYPE, response::IntoResponse};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Timings = Family<Labels<1>, Histogram, fn() -> Histogram>;

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// The gauges about the cluster are families even if they have no labels, because a family can be cleared. Only the
/// leader exports them.
pub(crate) struct Metrics {
    pub(crate) ready_daemons: Family<Labels<1>, Gauge>,
    pub(crate) desired_daemons: Family<Labels<1>, Gauge>,
    pub(crate) ready_nodes: Family<Labels<0>, Gauge>,
    pub(crate) degraded_nodes: Family<Labels<0>, Gauge>,
    pub(crate) admissions: Family<Labels<2>, Counter>,
    pub(crate) admission_seconds: Timings,
    pub(crate) unreadable_objects: Family<[(&'static str, String); 1], Counter>,
    leader: Gauge,
    reconciles: Family<Labels<2>, Counter>,
    reconcile_seconds: Timings,
    registry: Registry,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let timings =
            || Timings::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 8)));
        let mut registry = Registry::default();
        let all = &mut registry;
        Self {
            ready_daemons: add(
                all,
                "gpu_fractioning_daemon_ready_nodes",
                "Nodes on which the daemon is ready",
                Family::default(),
            ),
            desired_daemons: add(
                all,
                "gpu_fractioning_daemon_desired_nodes",
                "Nodes that should run the daemon",
                Family::default(),
            ),
            ready_nodes: add(
                all,
                "gpu_fractioning_nodes_ready",
                "Nodes that take fractional pods",
                Family::default(),
            ),
            degraded_nodes: add(
                all,
                "gpu_fractioning_nodes_degraded",
                "Selected nodes that do not",
                Family::default(),
            ),
            admissions: add(all, "aliquot_admissions", "Admission reviews", Family::default()),
            admission_seconds: add(
                all,
                "aliquot_admission_duration_seconds",
                "The time to answer a review",
                timings(),
            ),
            unreadable_objects: add(
                all,
                "aliquot_unreadable_objects",
                "Objects that a list or a watch delivered and the operator could not read",
                Family::default(),
            ),
            leader: add(
                all,
                "aliquot_operator_leader",
                "1 in the replica that runs the controllers",
                Gauge::default(),
            ),
            reconciles: add(all, "aliquot_reconciles", "Reconciles", Family::default()),
            reconcile_seconds: add(
                all,
                "aliquot_reconcile_duration_seconds",
                "The time of a reconcile",
                timings(),
            ),
            registry,
        }
    }

    pub(crate) fn set_leader(&self, leading: bool) {
        self.leader.set(leading.into());
        self.ready_daemons.clear();
        self.desired_daemons.clear();
        self.ready_nodes.clear();
        self.degraded_nodes.clear();
    }
}

pub(crate) async fn measured<T, E>(
    controller: &'static str,
    reconcile: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let started = Instant::now();
    let result = reconcile.await;
    let (controller, outcome) =
        (("controller", controller), ("outcome", if result.is_ok() { "ok" } else { "error" }));
    METRICS.reconciles.get_or_create(&[controller, outcome]).inc();
    METRICS.reconcile_seconds.get_or_create(&[controller]).observe(started.elapsed().as_secs_f64());
    result
}

pub(crate) async fn scrape() -> impl IntoResponse {
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = encode(&mut text, &METRICS.registry);
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
