use serde_json::Value;

use super::*;

const KEY: &str = "nvidia.com/container.main";

pub(in crate::admission) fn patched(mut pod: Value, mutation: Mutation) -> Value {
    let patch: json_patch::Patch = serde_json::from_value(mutation.operations.into()).unwrap();
    json_patch::patch(&mut pod, &patch).unwrap();
    pod
}

pub(in crate::admission) fn outline(pod: &Value) -> PodOutline {
    serde_json::from_value(pod.clone()).unwrap()
}

/// The pod as it is stored. A second call of the webhook must find nothing to do.
fn created(pod: &Value) -> Value {
    let config = ConfigSpec::default();
    let stored = patched(pod.clone(), for_new_pod(&outline(pod), &config));
    assert_eq!(json!(for_new_pod(&outline(&stored), &config).operations), json!([]));
    stored
}

fn manifest(annotations: &Value) -> Value {
    json!({
        "metadata": { "annotations": annotations, "labels": { "app": "kept" } },
        "spec": { "schedulerName": "kai-scheduler", "containers": [{ "name": "main" }] },
    })
}

#[test]
fn a_new_pod_ends_with_the_whole_current_gate_whatever_part_of_a_gate_it_came_with() {
    let mut half = gate::tests::gated();
    half["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().pop();
    for pod in [gate::tests::gated(), half, gate::tests::gated_with(Form::EmptyDirs)] {
        assert_eq!(created(&pod), gate::tests::gated());
    }
}

#[test]
fn a_limit_is_copied_to_a_missing_request_unless_kai_works_the_request_out() {
    let (request, limit) = (format!("{KEY}.{REQUEST}"), format!("{KEY}.{LIMIT}"));
    for (annotations, expected) in [
        (json!({ &limit: "8G" }), json!("8G")),
        (json!({ &limit: "8G", &request: "1Gi" }), json!("1Gi")),
        (json!({ &limit: "8GB" }), Value::Null),
        (json!({ &limit: "8G", "gpu-memory": "1000" }), Value::Null),
        (json!({ &limit: "8G", "gpu-fraction": "0.1" }), Value::Null),
    ] {
        assert_eq!(created(&manifest(&annotations))["metadata"]["annotations"][&request], expected);
    }
}

#[test]
fn a_restored_pod_loses_all_that_the_binder_wrote() {
    for asked in [json!({ "gpu-fraction": "0.5" }), json!({ format!("{KEY}.{REQUEST}"): "1Gi" })] {
        let first = created(&manifest(&asked));
        let mut saved = first.clone();
        let annotations = saved["metadata"]["annotations"].as_object_mut().unwrap();
        annotations.entry(format!("{KEY}.{REQUEST}")).or_insert("40Gi".into());
        annotations.insert(format!("{KEY}.{DEVICES}"), "GPU-gone".into());
        annotations.insert(RECEIVED_TYPE.into(), "Fraction".into());
        saved["metadata"]["labels"][format!("{GPU_GROUP_LABEL}/1")] = "group".into();
        assert_eq!(created(&saved), first);
    }
}

#[test]
fn a_manifest_that_is_sent_again_gives_the_stored_pod() {
    let plain = manifest(&json!({ format!("{KEY}.{LIMIT}"): "1Gi" }));
    let mut busy = plain.clone();
    busy["spec"]["volumes"] = json!([{ "name": "own" }]);
    busy["spec"]["containers"][0] = json!({
        "name": "main",
        "volumeMounts": [{ "name": "own", "mountPath": "/data" }],
        "env": [{ "name": DEVICES_VARIABLE, "value": "all" }, { "name": "KEPT" }],
    });
    let resent = |sent: &Value, stored: &Value| {
        patched(sent.clone(), for_edit(&outline(sent), &outline(stored), &ConfigSpec::default()))
    };
    for sent in [plain, busy] {
        let stored = created(&sent);
        assert_eq!([resent(&sent, &stored), resent(&stored, &stored)], [stored.clone(), stored]);
    }

    let older = gate::tests::gated_with(Form::EmptyDirs);
    let mut sent = older.clone();
    (sent["spec"]["volumes"], sent["spec"]["containers"][0]["volumeMounts"]) = (json!([]), json!([]));
    assert_eq!(resent(&sent, &older), older);
}
