//! Thirty days of what the agents would have exported, with totals that are known exactly.

use std::{collections::BTreeMap, io::Write, ops::Range};

pub(super) const HOUR: u64 = 3600;
pub(super) const DAY: u64 = 24 * HOUR;
/// In seconds from the start. Prometheus was down for this time.
const OUTAGE: Range<u64> = 10 * DAY..10 * DAY + 12 * HOUR;
const SCRAPE_INTERVAL: usize = 60;
const CARD: f64 = 80.0;

/// Names a group by a namespace, a workload and a pod.
pub(super) type Key = fn(&str, &str, &str) -> String;

/// A time in which one container's figures do not change. Sizes are in GiB.
#[derive(Clone)]
struct Span {
    namespace: &'static str,
    workload: &'static str,
    pod: String,
    time: Range<u64>,
    request: f64,
    limit: f64,
    used: f64,
    /// `None` under MPS.
    busy: Option<f64>,
    refusals: u32,
    evictions: u32,
}

fn spans() -> Vec<Span> {
    let span = |namespace, workload, pod: &str, time, [request, limit, used]: [f64; 3], busy| Span {
        namespace,
        workload,
        pod: pod.into(),
        time,
        request,
        limit,
        used,
        busy,
        refusals: 0,
        evictions: 0,
    };
    let (first, last) = (2 * HOUR, 30 * DAY - 2 * HOUR);
    let mut spans = vec![
        // It is resized, and later replaced by a pod of another name.
        span("serving", "deployment/chat", "chat-a", first..5 * DAY + 777, [10.0, 40.0, 4.0], Some(0.3)),
        span("serving", "deployment/chat", "chat-a", 5 * DAY + 777..20 * DAY, [20.0, 40.0, 5.0], Some(0.5)),
        span("serving", "deployment/chat", "chat-b", 20 * DAY + 95..last, [20.0, 40.0, 5.0], Some(0.2)),
        span("serving", "deployment/vllm", "vllm-a", 26 * DAY..last, [30.0, 30.0, 27.0], None),
        // The same name in another namespace, and then for another workload.
        span("research", "pod/chat-a", "chat-a", 3 * DAY..4 * DAY + 1234, [8.0, 8.0, 1.0], Some(0.0)),
        span("research", "job/chat", "chat-a", 4 * DAY + 1300..6 * DAY, [4.0, 8.0, 2.0], Some(0.9)),
        span("research", "pod/fresh", "fresh", last - 5 * HOUR..last, [16.0, 16.0, 1.0], Some(0.1)),
        Span {
            refusals: 3,
            ..span("research", "statefulset/tight", "tight-0", 27 * DAY..last, [2.0, 4.0, 1.5], Some(0.1))
        },
        Span {
            evictions: 1,
            ..span("research", "deployment/burst", "burst-a", 27 * DAY..last, [1.0, 20.0, 6.0], Some(0.1))
        },
    ];
    // It restarts every few hours, and is away for some minutes each time.
    let restarts = (0..40).map(|run| 8 * DAY + run * 11_003);
    spans.extend(restarts.map(|start| {
        span("research", "statefulset/lab", "lab-0", start..start + 10_500, [6.0, 12.0, 3.0], Some(0.05))
    }));
    // Each of these comes and goes within one step of the recording rules.
    let runs = (0..600).map(|run| (run, first + run * 4201));
    spans.extend(runs.map(|(run, start)| {
        span(
            "batch",
            "cronjob/score",
            &format!("score-{run}"),
            start..start + 200 + run * 37 % 700,
            [8.0, 8.0, 2.0],
            Some(0.8),
        )
    }));
    spans
}

/// GiB-hours booked and used, GPU-hours computed, and whole GPU-hours, for each group that `key` names.
pub(super) fn totals(key: Key) -> BTreeMap<String, [f64; 4]> {
    let mut totals = BTreeMap::<_, [f64; 4]>::new();
    for span in spans() {
        let lost = span.time.end.min(OUTAGE.end).saturating_sub(span.time.start.max(OUTAGE.start));
        let hours = f64::from(u32::try_from(span.time.end - span.time.start - lost).unwrap()) / 3600.0;
        let total = totals.entry(key(span.namespace, span.workload, &span.pod)).or_default();
        for (sum, rate) in total.iter_mut().zip([span.request, span.used, span.busy.unwrap_or(0.0), 1.0]) {
            *sum += rate * hours;
        }
    }
    totals
}

/// Writes each scrape. `start` is the month's beginning, in seconds since 1970. The scrapes go on for an hour after
/// its end, so that the test's own running time does not show as a gap.
pub(super) fn write(file: &mut dyn Write, start: u64) -> std::io::Result<()> {
    let (spans, gibibyte) = (spans(), f64::from(1 << 30));
    for offset in (0..30 * DAY + HOUR).step_by(SCRAPE_INTERVAL).filter(|offset| !OUTAGE.contains(offset)) {
        // A scrape never falls on the very millisecond at which a rule is evaluated.
        let time = format!("{}.123", start + offset);
        let node = r#"instance="agent",node="node1""#;
        writeln!(
            file,
            "aliquot_node_uptime_seconds{{{node}}} {offset} {time}\naliquot_nvml_up{{{node}}} 1 {time}"
        )?;
        writeln!(file, r#"aliquot_gpu_up{{{node},gpu_uuid="GPU-1"}} 1 {time}"#)?;
        writeln!(file, r#"aliquot_gpu_memory_size_bytes{{gpu_uuid="GPU-1"}} {} {time}"#, CARD * gibibyte)?;
        for span in spans.iter().filter(|span| span.time.contains(&offset)) {
            let Span { namespace, workload, pod, .. } = span;
            let labels =
                format!(r#"namespace="{namespace}",workload="{workload}",pod="{pod}",container="main""#);
            let sizes =
                [("request", span.request), ("limit", span.limit), ("used", span.used), ("peak", span.used)];
            for (name, size) in sizes {
                writeln!(
                    file,
                    r#"aliquot_container_memory_{name}_bytes{{{labels},gpu_uuid="GPU-1"}} {} {time}"#,
                    size * gibibyte
                )?;
            }
            if let Some(busy) = span.busy {
                writeln!(
                    file,
                    r#"aliquot_container_utilization_ratio{{{labels},gpu_uuid="GPU-1"}} {busy} {time}"#
                )?;
            }
            // One counter is above 0 from its first sample, and the other rises later.
            if span.refusals + span.evictions > 0 {
                let evictions = if offset > span.time.start + DAY { span.evictions } else { 0 };
                writeln!(
                    file,
                    "aliquot_container_refused_allocations_total{{{labels}}} {} {time}",
                    span.refusals
                )?;
                writeln!(file, "aliquot_container_evictions_total{{{labels}}} {evictions} {time}")?;
            }
        }
    }
    Ok(())
}
