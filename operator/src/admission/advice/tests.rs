use serde_json::{Value, from_value, json};

use super::*;

const LIMIT_KEY: &str = "nvidia.com/container.app.gpu-memory.limit";

/// The warnings for a Deployment whose template has this metadata, after `change`.
fn warnings(metadata: &Value, change: impl FnOnce(&mut Value)) -> String {
    let spec =
        json!({ "schedulerName": "kai-scheduler", "containers": [{ "name": "web" }, { "name": "app" }] });
    let mut workload =
        json!({ "metadata": {}, "spec": { "template": { "metadata": metadata, "spec": spec } } });
    change(&mut workload);
    let pod = from_value(workload["spec"]["template"].clone()).unwrap();
    let config = GpuFractioningConfig::new("default", aliquot_crds::config::ConfigSpec::default());
    about_workload(&from_value(workload).unwrap(), &pod, "spec.template", &config).join("\n")
}

fn annotated(key: &str, value: &str) -> String {
    warnings(&json!({ "annotations": { key: value } }), |_| {})
}

#[test]
fn a_key_that_nearly_matches_is_named_with_the_one_that_was_meant() {
    for (key, meant) in [
        ("nvidia.com/containers.app.gpu-memory.limit", LIMIT_KEY),
        ("nvida.com/container.app.gpu-memory.limit", LIMIT_KEY),
        ("nvidia.com/container-app.gpu-memory.limit", LIMIT_KEY),
        ("nvidia.com/Container.app.GPU-Memory.Limit", LIMIT_KEY),
        ("nvidia.com/app.gpu-memory.limit", LIMIT_KEY),
        ("container.app.gpu-memory.limit", LIMIT_KEY),
        ("nvidia.com/gpu-memory.request", "nvidia.com/container.web.gpu-memory.request"),
        ("gpu-memory.limit", "nvidia.com/container.web.gpu-memory.limit"),
        ("gpu_memory", "gpu-memory"),
        ("nvidia.com/gpu-memory", "gpu-memory"),
        ("kai.scheduler/gpu-fraction", "gpu-fraction"),
        ("gpuFraction", "gpu-fraction"),
        ("gpu-fractoin", "gpu-fraction"),
        ("gpu-fraction-num-device", "gpu-fraction-num-devices"),
        ("compute.aliquot.io/app", "compute.aliquot.dev/app"),
        ("compute.aliqout.dev/app", "compute.aliquot.dev/app"),
        ("aliquot.dev/reclaim", "reclaim.aliquot.dev/web"),
        ("compute_limit.aliquot.dev/app", "compute-limit.aliquot.dev/app"),
        ("aliquot.dev/compute-class", "compute-class.aliquot.dev/web"),
        ("aliquot.dev/compute.app", "compute.aliquot.dev/app"),
    ] {
        let said = annotated(key, "1");
        assert!(said.contains(key) && said.ends_with(&format!("write {meant}")), "{key}: {said}");
    }
    assert!(annotated("ceiling.aliquot.dev/app", "1").ends_with("reads no such key"));
    let label = warnings(&json!({ "labels": { LIMIT_KEY: "8Gi" } }), |_| {});
    assert!(label.starts_with("label nvidia.com") && label.ends_with(LIMIT_KEY), "{label}");
}

#[test]
fn other_projects_keys_and_a_correct_template_get_no_warning() {
    for key in [
        "nvidia.com/gpu.product",
        "nvidia.com/use-gputype",
        "nvidia.cdi.k8s.io/container.app",
        "volcano.sh/gpu-memory.limit",
        "aliquot.dev/retried-at",
        "runai-gpu-group",
        "gpu",
        "gpu-type",
    ] {
        assert_eq!(annotated(key, "1"), "", "{key}");
    }
    assert_eq!([annotated(LIMIT_KEY, "8Gi"), annotated("gpu-fraction", "0.5")], ["", ""]);
    let in_both = |workload: &mut Value| workload["metadata"]["annotations"][LIMIT_KEY] = "8Gi".into();
    assert_eq!(warnings(&json!({ "annotations": { LIMIT_KEY: "8Gi" } }), in_both), "");
}

#[test]
fn a_fault_of_the_template_or_beside_it_comes_with_the_fix() {
    for (key, value, fix) in [
        (LIMIT_KEY, "8GB", "write 8G or 8Gi"),
        ("nvidia.com/container.ap.gpu-memory.limit", "8Gi", "name one of: web, app"),
        ("nvidia.com/container.app.gpu-compute.mode", "sm-sharing", "has no effect without a size"),
        ("gpu-fraction", "50%", "such as 0.5"),
        ("gpu-memory", "8Gi", "such as 8192"),
    ] {
        assert!(annotated(key, value).contains(fix), "{key}: {}", annotated(key, value));
    }
    let outside =
        warnings(&json!({}), |workload| workload["metadata"]["annotations"][LIMIT_KEY] = "8Gi".into());
    assert!(outside.ends_with("move it to spec.template.metadata.annotations"), "{outside}");
    let no_scheduler = |workload: &mut Value| {
        workload["spec"]["template"]["spec"]["schedulerName"] = "default-scheduler".into();
    };
    assert!(
        warnings(&json!({ "annotations": { LIMIT_KEY: "8Gi" } }), no_scheduler).contains("set schedulerName")
    );
}
