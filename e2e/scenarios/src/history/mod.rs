//! `usage` and `advise`, against a real Prometheus that has a month of history and the chart's recording rules.

mod month;

use std::time::SystemTime;

use serde_json::{Value, json};
use testbed::{Cluster, Prometheus, Run, workload, workspace};

use self::month::{DAY, HOUR};
use crate::{
    plugin::{screen, wait_for_text},
    shared::{Outcome, cluster},
};

fn fill(prometheus: &Prometheus<'_>) -> Outcome {
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    prometheus.import(|file| month::write(file, now - 30 * DAY))?;
    let all: Value = serde_yaml::from_str(&std::fs::read_to_string(
        workspace().join("charts/aliquot/files/recording-rules.yaml"),
    )?)?;
    // The other rules read the first, and promtool gives a rule only what was stored before it began.
    let (first, others) = all["groups"][0]["rules"].as_array().unwrap().split_at(1);
    for rules in [first, others] {
        let mut part = all.clone();
        part["groups"][0]["rules"] = rules.into();
        prometheus.record(&part.to_string(), now - 30 * DAY, now + HOUR)?;
    }
    prometheus.start(&json!({}))
}

/// A Service as the Prometheus Operator makes it.
fn publish(cluster: &Cluster) -> Outcome {
    let (address, port) = Prometheus::ADDRESS.split_once(':').unwrap();
    let ports = json!([{ "name": "web", "port": port.parse::<u16>()? }]);
    let metadata = json!({ "name": "prometheus-operated", "labels": { "operated-prometheus": "true" } });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "clusterIP": "None", "ports": ports } }).to_string())?;
    // The API server's proxy goes only to an address that a pod has.
    let pod = cluster.pod("prometheus").never_scheduled().manifest().clone();
    cluster.apply(&pod.to_string())?;
    cluster.kubectl(&format!(
        "patch pod prometheus --subresource=status --type=merge --patch={}",
        json!({ "status": { "podIP": address } })
    ))?;
    let target = json!({ "ip": address, "targetRef": { "kind": "Pod", "namespace": "default", "name": "prometheus" } });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [{ "addresses": [target], "ports": ports }] }).to_string())
}

fn check_totals(cluster: &Cluster) -> Outcome {
    let keys: [(_, month::Key); 3] = [
        ("namespace", |namespace, _, _| format!("{namespace}/")),
        ("workload", |namespace, workload, _| format!("{namespace}/{workload}")),
        // A batch pod lives for only a few scrapes, so its own total is too coarse to check. They are checked as a sum.
        (
            "pod",
            |namespace, _, pod| {
                if namespace == "batch" { "batch".into() } else { format!("{namespace}/{pod}") }
            },
        ),
    ];
    for (by, key) in keys {
        let usage: Value =
            cluster.kubectl(&format!("aliquot usage --since 30d --by {by} -o json"))?.parse()?;
        let key_of = |row: &Value| {
            let name = row["name"].as_str().unwrap_or_default();
            key(row["namespace"].as_str().unwrap(), name, name)
        };
        let (rows, totals) = (usage["rows"].as_array().unwrap(), month::totals(key));
        assert!(rows.iter().all(|row| totals.contains_key(&key_of(row))));
        for (name, expected) in totals {
            for (field, expected) in ["bookedGibHours", "usedGibHours", "computedGpuHours", "wholeGpuHours"]
                .into_iter()
                .zip(expected)
            {
                let found: f64 =
                    rows.iter().filter(|row| key_of(row) == name).filter_map(|row| row[field].as_f64()).sum();
                assert!(
                    (found - expected).abs() <= expected / 100.0,
                    "{field} of {name} is {found}, not {expected}"
                );
            }
        }
        let coverage = &usage["coverage"];
        let gaps: f64 =
            coverage["gaps"].as_array().unwrap().iter().map(|gap| gap["hours"].as_f64().unwrap()).sum();
        let missing = gaps + coverage["unobservedNodeHours"].as_f64().unwrap();
        // The outage has 12 hours. The hour before the first scrape may count too, and a few minutes at each edge.
        assert!((11.8..13.5).contains(&missing), "{coverage}");
    }
    Ok(())
}

#[test]
fn usage_has_a_months_totals_within_one_percent_and_advise_gives_a_patch_that_applies() -> Outcome {
    let cluster = cluster();
    for command in ["usage", "advise"] {
        wait_for_text(&cluster, command, "install one, such as kube-prometheus-stack")?;
    }
    let (prometheus, url) = (Prometheus(&cluster), format!("--prometheus {}", Prometheus::ADDRESS));
    prometheus.start(&json!({}))?;
    wait_for_text(&cluster, &format!("usage {url}"), "recording-rules.yaml")?;
    fill(&prometheus)?;
    publish(&cluster)?;
    check_totals(&cluster)?;

    let table = wait_for_text(&cluster, "usage --by workload --price 2", "Prometheus has no figures for")?;
    assert!(table.contains("That cost") && table.contains("Under MPS"), "{table}");
    let csv = cluster
        .command("sh")
        .args([
            "-c",
            &format!("kubectl aliquot usage {url} --by pod -n serving --price 2 -o csv 2>/dev/null"),
        ])
        .read()?;
    let vllm: Vec<_> =
        csv.lines().find(|line| line.starts_with("serving,vllm-a,")).unwrap().split(',').collect();
    assert_eq!((csv.lines().count(), vllm[4]), (4, ""), "{csv}");
    assert!((vllm[8].parse::<f64>()? - 94.0 * 30.0 / 80.0 * 2.0).abs() < 0.5, "{csv}");
    assert!(screen(&cluster, r#"usage -n 'x"} or up{a="'"#)?.starts_with("No fractional container"));

    let report: Value = cluster.kubectl("aliquot advise -o json")?.parse()?;
    let of = |workload: &str| {
        report["containers"].as_array().unwrap().iter().find(|row| row["workload"] == workload)
    };
    for (workload, request, limit, reason) in [
        ("deployment/chat", json!("5632Mi"), json!("6400Mi"), "uses less"),
        ("statefulset/tight", json!("1792Mi"), json!("6Gi"), "refused"),
        ("deployment/burst", json!("6912Mi"), json!("7680Mi"), "evicted"),
        ("deployment/vllm", Value::Null, Value::Null, "near its limit"),
        ("pod/fresh", Value::Null, Value::Null, "less than 24 hours"),
    ] {
        let row = of(workload).unwrap();
        assert!(row["advice"]["request"] == request && row["advice"]["limit"] == limit, "{row}");
        assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");
    }
    assert_eq!(of("statefulset/lab"), None, "it ended weeks ago");
    wait_for_text(&cluster, "advise", "20Gi -> 5.5Gi")?;

    let kai_limit = "kai.scheduler/container.main.gpu-memory.portion.limit";
    let plan = cluster.pod("chat").annotate("gpu-fraction", "0.25").annotate(kai_limit, "0.5");
    let mut chat = workload("Deployment", &plan);
    chat["spec"]["replicas"] = 0.into();
    cluster.apply(&chat.to_string())?;
    let command = of("deployment/chat").unwrap()["advice"]["command"]
        .as_str()
        .unwrap()
        .replace("-n serving", "-n default");
    cluster.command("sh").args(["-c", &command]).read()?;
    let key = |suffix| testbed::annotation_key(suffix);
    assert_eq!(
        cluster.get("deployment/chat")?["spec"]["template"]["metadata"]["annotations"],
        json!({ key("gpu-memory.request"): "5632Mi", key("gpu-memory.limit"): "6400Mi" })
    );
    cluster.kubectl("delete deployment/chat pod/prometheus service/prometheus-operated").map(drop)
}
