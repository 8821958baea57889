//! `advise`: better sizes for each workload, with the command that applies them.

use std::collections::BTreeMap;

use aliquot_crds::{
    Annotations, Mebibytes,
    annotations::{
        DEFAULT_PREFIX, KAI_CONTAINER_KEY, KAI_KEYS, KAI_LIMIT_KEYS, LIMIT, REQUEST, portion_limit_key,
    },
    condition::first_few,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    GIBIBYTE, History, Options,
    advice::{self, Record},
    coverage::Coverage,
};
use crate::{
    cluster::{self, Cluster},
    screen::{self, Format, cell, size},
};

#[derive(Serialize)]
struct Report {
    containers: Vec<Row>,
    coverage: Coverage,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    workload: String,
    container: String,
    request: Mebibytes,
    limit: Mebibytes,
    peak: Mebibytes,
    reason: &'static str,
    advice: Option<Advice>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    request: Mebibytes,
    limit: Mebibytes,
    /// Over all the workload's pods and GPUs. It is negative if the advice is to book more.
    freed_gib: f64,
    /// A merge patch, for the kinds whose template can be edited.
    patch: Option<Value>,
    command: Option<String>,
}

pub(crate) async fn run(
    connection: &cluster::Options,
    options: &Options,
    format: Option<Format>,
) -> anyhow::Result<()> {
    let history = History::open(connection, options).await?;
    // With --prometheus there need be no cluster to ask.
    let prefix = match options.prometheus {
        Some(_) => DEFAULT_PREFIX.into(),
        None => Cluster::connect(connection).await?.annotation_prefix().await,
    };
    let labels = ["namespace", "workload", "container"];
    let over_time = |(function, name): (&str, &str)| {
        format!(
            "max by ({}) ({function}{}))",
            labels.join(", "),
            history.samples_of(&format!("container_{name}1h"))
        )
    };
    let expressions = [
        ("count_over_time(", "used_bytes:max"),
        ("last_over_time(", "request_bytes:last"),
        ("last_over_time(", "limit_bytes:last"),
        ("quantile_over_time(0.95, ", "used_bytes:max"),
        ("max_over_time(", "peak_bytes:max"),
        ("quantile_over_time(0.5, ", "limit_use_ratio:avg"),
        ("max_over_time(", "refused_at_bytes:min"),
        ("max_over_time(", "evicted_at_bytes:min"),
        ("max_over_time(", "slowed_at_bytes:min"),
        ("avg_over_time(", "copies:avg"),
    ];
    let still_runs = format!(
        "max by ({}) (count_over_time(aliquot:container_copies:avg1h{}[8d]))",
        labels.join(", "),
        history.matcher
    );
    let (rows, recent) = tokio::try_join!(
        history.rows(&labels, expressions.map(over_time)),
        history.rows(&labels, [still_runs])
    )?;
    let current = rows.into_iter().filter(|(key, _)| recent.contains_key(key));
    let mut containers: Vec<_> =
        current.filter_map(|(key, figures)| Row::of(key.try_into().ok()?, figures, &prefix)).collect();
    let freed = |row: &Row| row.advice.as_ref().map_or(f64::MIN, |advice| advice.freed_gib);
    containers.sort_by(|one, other| freed(other).total_cmp(&freed(one)));
    let report = Report { containers, notes: history.coverage.notes(), coverage: history.coverage };
    screen::show(format, &report, |wide| report.draw(wide))
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "Prometheus has only floats, and these are whole"
)]
fn whole(number: f64) -> u64 {
    number as u64
}

impl Row {
    fn of(
        [namespace, workload, container]: [String; 3],
        figures: [Option<f64>; 10],
        prefix: &str,
    ) -> Option<Self> {
        let [hours, request, limit, usual, peak, limit_use, refused_at, evicted_at, slowed_at, copies] =
            figures;
        // No GPU has a petabyte, and this keeps the arithmetic within range.
        let size = |bytes: Option<f64>| {
            bytes.map(|bytes| Mebibytes::from_bytes_rounding_up(whole(bytes).min(1 << 50)))
        };
        let record = Record {
            hours: whole(hours.unwrap_or(0.0)),
            request: size(request)?,
            limit: size(limit)?,
            usual: size(usual).unwrap_or_default(),
            peak: size(peak).max(size(usual)).unwrap_or_default(),
            limit_use: limit_use.unwrap_or(0.0),
            refused_at: size(refused_at),
            evicted_at: size(evicted_at),
            slowed_at: size(slowed_at),
        };
        let (sizes, reason) = advice::advise(record);
        let Record { request: old_request, limit, peak, .. } = record;
        let mut row =
            Self { namespace, workload, container, request: old_request, limit, peak, reason, advice: None };
        row.advice = sizes.map(|sizes @ [new_request, limit]| {
            let patch = row.patch(prefix, sizes);
            let new_bytes = f64::from(u32::try_from(new_request.0).unwrap_or(u32::MAX)) * GIBIBYTE / 1024.0;
            let freed_gib = (request.unwrap_or(0.0) - new_bytes) * copies.unwrap_or(1.0) / GIBIBYTE;
            Advice {
                request: new_request,
                limit,
                freed_gib,
                command: row.command(patch.as_ref(), sizes),
                patch,
            }
        });
        Some(row).filter(|row| !row.workload.is_empty())
    }

    fn patch(&self, prefix: &str, [request, limit]: [Mebibytes; 2]) -> Option<Value> {
        // KAI refuses a per-container size beside its own keys.
        let of_kai = KAI_KEYS.into_iter().chain(KAI_LIMIT_KEYS).chain([KAI_CONTAINER_KEY]);
        let mut annotations: Value = of_kai.map(|key| (key, Value::Null)).collect();
        annotations[portion_limit_key(&self.container)] = Value::Null;
        for (suffix, size) in [(REQUEST, request), (LIMIT, limit)] {
            annotations[Annotations::new(prefix, &BTreeMap::new()).key(&self.container, suffix)] =
                json!(size);
        }
        let spec = json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } });
        match self.workload.split_once('/')?.0 {
            "deployment" | "statefulset" | "daemonset" | "replicaset" => Some(spec),
            "cronjob" => Some(json!({ "spec": { "jobTemplate": spec } })),
            _ => None,
        }
    }

    fn command(&self, patch: Option<&Value>, [request, limit]: [Mebibytes; 2]) -> Option<String> {
        let quoted = |text: &str| shlex::try_quote(&screen::escape(text)).map(String::from).ok();
        let target = format!("-n {} \\\n  {} \\\n ", quoted(&self.namespace)?, quoted(&self.workload)?);
        let Some(patch) = patch else {
            let sizes = format!("-c {} --request {request} --limit {limit}", quoted(&self.container)?);
            return self
                .workload
                .starts_with("pod/")
                .then(|| format!("kubectl aliquot resize {target} {sizes}"));
        };
        let text =
            serde_yaml::to_string(patch).ok()?.lines().map(screen::escape).collect::<Vec<_>>().join("\n");
        Some(format!(
            "kubectl patch {target} --type=merge --patch {}",
            shlex::try_quote(&format!("\n{text}")).ok()?
        ))
    }

    fn name(&self) -> String {
        format!("{}/{} ({})", self.namespace, self.workload, self.container)
    }
}

impl Report {
    fn draw(&self, wide: bool) -> String {
        let advised: Vec<_> =
            self.containers.iter().filter_map(|row| Some((row, row.advice.as_ref()?))).collect();
        let cells = |(row, advice): &(&Row, &Advice)| {
            let change = |old, new| cell(format_args!("{} -> {}", size(old), size(new)));
            let figures =
                [cell(size(row.peak)), change(row.request, advice.request), change(row.limit, advice.limit)];
            let names = [&row.namespace, &row.workload, &row.container].map(cell);
            names
                .into_iter()
                .chain(figures)
                .chain([cell(format_args!("{:.1}Gi", advice.freed_gib))])
                .collect()
        };
        let header = ["NAMESPACE", "WORKLOAD", "CONTAINER", "PEAK", "REQUEST", "LIMIT", "FREES"];
        let mut parts = vec![if advised.is_empty() {
            "No workload needs other sizes, as far as its history shows.".into()
        } else {
            screen::fitted(3, &header, advised.iter().map(cells).collect(), wide)
        }];
        for (row, advice) in &advised {
            let otherwise = || screen::paragraph("# ", "Set the sizes where its pods are defined.");
            let heading = screen::paragraph("", &format!("{}: {}.", row.name(), row.reason));
            parts.push(format!("{heading}\n{}", advice.command.clone().unwrap_or_else(otherwise)));
        }
        let mut withheld = BTreeMap::<_, Vec<_>>::new();
        for row in self.containers.iter().filter(|row| row.advice.is_none()) {
            withheld.entry(row.reason).or_default().push(row.name());
        }
        let explain = |(reason, names): (_, Vec<_>)| {
            format!(
                "No change for {}: {reason}.",
                if wide { names.join(", ") } else { first_few(names.iter()) }
            )
        };
        screen::with_notes(
            parts.join("\n\n"),
            &withheld.into_iter().map(explain).chain(self.notes.clone()).collect::<Vec<_>>(),
        )
    }
}
