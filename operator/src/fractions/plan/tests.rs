use aliquot_crds::annotations::DEFAULT_PREFIX;
use serde_json::{Value, json};

use super::*;

const LIMIT: &str = "nvidia.com/container.main.gpu-memory.limit";

fn pod(annotations: &Value, node: Option<&str>, state: &Value) -> PodOutline {
    let pod = json!({
        "metadata": { "uid": "uid", "annotations": annotations },
        "spec": { "nodeName": node, "schedulerName": "kai-scheduler", "containers": [{ "name": "main" }] },
        "status": { "containerStatuses": [{ "name": "main", "state": state }] },
    });
    serde_json::from_value(pod).unwrap()
}

fn granting(pod_uid: &str) -> GpuNode {
    let grant = json!({
        "namespace": "n", "pod": "p", "podUid": pod_uid, "container": "main",
        "gpus": [], "request": "1Gi", "limit": "1Gi", "mode": "time-slicing",
    });
    let status = json!({ "memory": "8Gi", "booked": "1Gi", "grants": [grant] });
    serde_json::from_value(json!({ "metadata": {}, "spec": {}, "status": status })).unwrap()
}

fn ready(pod: &PodOutline, gpu_node: Option<&GpuNode>) -> String {
    let condition =
        describe(pod, DEFAULT_PREFIX, gpu_node, None, None, Timestamp::now()).1.conditions.remove(0);
    format!("{} {}: {}", condition.status, condition.reason, condition.message)
}

#[test]
fn the_reason_follows_the_pod_from_the_queue_to_its_end() {
    let (valid, granted) = (json!({ LIMIT: "1Gi" }), granting("uid"));
    let waiting = |reason| json!({ "waiting": { "reason": reason, "message": "no such GPU" } });
    for (node, state, expected) in [
        (None, json!({}), "False Unscheduled: kai-scheduler has not placed the pod"),
        (
            Some("a"),
            waiting("ErrImagePull"),
            "False WaitingForContainer: container main is not running (ErrImagePull)",
        ),
        (Some("a"), waiting("CreateContainerError"), "False CreationRefused: no such GPU"),
        (Some("a"), json!({ "running": {} }), "True Enforced: container main is held to 1Gi"),
    ] {
        assert_eq!(ready(&pod(&valid, node, &state), Some(&granted)), expected);
    }
    let mut ended = pod(&valid, Some("a"), &json!({}));
    ended.status.phase = "Failed".into();
    assert!(ready(&ended, None).starts_with("False Finished"));
}

#[test]
fn a_running_container_without_its_own_grant_is_not_called_enforced() {
    let running = json!({ "running": {} });
    let with_limit = pod(&json!({ LIMIT: "1Gi" }), Some("a"), &running);
    assert!(ready(&with_limit, Some(&granting("an earlier pod"))).starts_with("False NotEnforced"));
    let unconverted = pod(&json!({ "gpu-fraction": "0.5" }), Some("a"), &running);
    assert!(ready(&unconverted, None).ends_with("set schedulerName: kai-scheduler"));
}

#[test]
fn an_edit_that_is_not_in_force_leaves_the_pod_enforced_and_says_why() {
    let mut node = granting("uid");
    node.status.as_mut().unwrap().grants[0].note = Some("no room".into());
    for (limit, reason, message) in
        [("2Gi", "NotAsAsked", "no room"), ("2GB", "InvalidAnnotation", "write 2G or 2Gi")]
    {
        let pod = pod(&json!({ LIMIT: limit }), Some("a"), &json!({ "running": {} }));
        let conditions =
            describe(&pod, DEFAULT_PREFIX, Some(&node), None, None, Timestamp::now()).1.conditions;
        assert_eq!([&conditions[0].reason, &conditions[1].reason], ["Enforced", reason]);
        assert!(conditions[1].message.ends_with(message));
    }
}

#[test]
fn a_bad_value_or_container_name_is_reported_before_the_pod_is_placed() {
    for (annotations, advice) in [
        (json!({ LIMIT: "8GB" }), "write 8G or 8Gi"),
        (json!({ LIMIT.replace("main", "mian"): "1Gi" }), "one of: main"),
    ] {
        let ready = ready(&pod(&annotations, None, &json!({})), None);
        assert!(ready.starts_with("False InvalidAnnotation") && ready.ends_with(advice), "{ready}");
    }
}

fn grant_of(node: &mut GpuNode) -> &mut Grant {
    &mut node.status.as_mut().unwrap().grants[0]
}

#[test]
fn a_container_that_the_hook_refused_is_never_called_enforced_or_gated() {
    let refusal = "aliquot: a volume hides /run/aliquot; mount it elsewhere";
    let error = format!(
        "failed to create shim task: error running createRuntime hook #0: exit status 1, stdout: , stderr: {refusal}\n: unknown"
    );
    let failed = json!({ "terminated": { "reason": "StartError", "message": error } });
    for annotations in [json!({ LIMIT: "1Gi" }), json!({})] {
        for (state, last_state) in [
            (failed.clone(), json!({})),
            (json!({ "waiting": { "reason": "RunContainerError", "message": error } }), json!({})),
            (json!({ "waiting": { "reason": "CrashLoopBackOff" } }), failed.clone()),
        ] {
            let mut pod = pod(&annotations, Some("a"), &state);
            let statuses =
                json!({ "containerStatuses": [{ "name": "main", "state": state, "lastState": last_state }] });
            pod.status = serde_json::from_value(statuses).unwrap();
            assert_eq!(
                ready(&pod, Some(&granting("uid"))),
                format!("False CreationRefused: {refusal}"),
                "{state}"
            );
        }
    }
}

#[test]
fn only_the_end_of_a_program_that_ran_counts_as_enforced() {
    for (reason, message, expected) in [
        ("Completed", "", "True Enforced"),
        ("Error", "aliquot: the program's own last words", "True Enforced"),
        ("StartError", "mkdir /run/aliquot-gate/agent-did-not-answer: read-only", "False GateClosed"),
        ("StartError", "mkdir /run/aliquot: not a directory", "False CreationRefused: mkdir /run/aliquot:"),
        ("ContainerStatusUnknown", "", "False WaitingForContainer"),
    ] {
        let state = json!({ "terminated": { "reason": reason, "message": message } });
        let ready = ready(&pod(&json!({ LIMIT: "1Gi" }), Some("a"), &state), Some(&granting("uid")));
        assert!(ready.starts_with(expected), "{ready}");
    }
}

#[test]
fn a_refusal_replaces_the_last_end_of_a_container_that_the_kubelet_still_tries_to_start() {
    let gate = json!({ "terminated": { "reason": "StartError", "message": gate::OUTER_VOLUME } });
    for (uid, state, phase, expected) in [
        ("uid", &gate, "Pending", "False CreationRefused: no room"),
        ("uid", &json!({ "terminated": { "reason": "Error" } }), "Running", "False CreationRefused: no room"),
        ("uid", &json!({ "running": {} }), "Running", "True Enforced"),
        ("uid", &gate, "Failed", "False GateClosed"),
        ("other", &gate, "Pending", "False GateClosed"),
    ] {
        let (mut node, mut pod) = (granting("uid"), pod(&json!({ LIMIT: "1Gi" }), Some("a"), state));
        let refusal =
            json!({ "namespace": "n", "pod": "p", "podUid": uid, "container": "main", "message": "no room" });
        node.status.as_mut().unwrap().refused_containers = vec![serde_json::from_value(refusal).unwrap()];
        pod.status.phase = phase.into();
        assert!(ready(&pod, Some(&node)).starts_with(expected), "{uid} {state} {phase}");
    }
}

#[test]
fn a_grant_on_a_failed_gpu_is_not_ready() {
    let mut node = granting("uid");
    grant_of(&mut node).gpu_problem = Some("the GPU is lost".into());
    let mut pod = pod(&json!({ LIMIT: "1Gi" }), Some("a"), &json!({ "running": {} }));
    assert_eq!(ready(&pod, Some(&node)), "False GpuUnavailable: the GPU is lost");
    pod.status.phase = "Succeeded".into();
    assert!(ready(&pod, Some(&node)).starts_with("False Finished"));
}

#[test]
fn a_finished_init_container_without_a_grant_is_not_waited_for() {
    let with_init = |annotations: Value| -> PodOutline {
        serde_json::from_value(json!({
            "metadata": { "uid": "uid", "annotations": annotations },
            "spec": { "nodeName": "a", "initContainers": [{ "name": "setup" }], "containers": [{ "name": "main" }] },
            "status": {
                "initContainerStatuses": [{ "name": "setup", "state": { "terminated": { "reason": "Completed" } } }],
                "containerStatuses": [{ "name": "main", "state": { "running": {} } }],
            },
        }))
        .unwrap()
    };
    let setup = LIMIT.replace("main", "setup");
    assert_eq!(
        ready(&with_init(json!({ &setup: "1Gi" })), None),
        "False Finished: container setup has finished"
    );
    let both = with_init(json!({ &setup: "1Gi", LIMIT: "1Gi" }));
    assert!(ready(&both, Some(&granting("uid"))).starts_with("True Enforced"));
    assert!(ready(&both, None).starts_with("False NotEnforced"));
}

#[test]
fn any_note_but_that_of_a_lowered_limit_makes_granted_false() {
    let pod = pod(&json!({ LIMIT: "1Gi" }), Some("a"), &json!({ "running": {} }));
    for (note, status) in [("nobody booked this request", "False"), (LOWERED_LIMIT_NOTE, "True")] {
        let mut node = granting("uid");
        grant_of(&mut node).note = Some(note.into());
        let granted =
            describe(&pod, DEFAULT_PREFIX, Some(&node), None, None, Timestamp::now()).1.conditions.remove(1);
        assert_eq!([granted.status, granted.message], [status, note]);
    }
}

#[test]
fn a_share_that_rounding_cuts_by_more_than_half_a_group_does_not_read_as_asked() {
    for (asked, given, reason) in [("25%", "24.24%", "AsAsked"), ("75%", "66.67%", "ShareRounded")] {
        let annotations = json!({ LIMIT: "1Gi", "compute.aliquot.dev/main": asked });
        let (pod, mut node) = (pod(&annotations, Some("a"), &json!({ "running": {} })), granting("uid"));
        let grant = grant_of(&mut node);
        (grant.asked_share, grant.share, grant.sms) = (asked.parse().ok(), given.parse().ok(), Some(88));
        let granted =
            describe(&pod, DEFAULT_PREFIX, Some(&node), None, None, Timestamp::now()).1.conditions.remove(1);
        assert_eq!([granted.status, granted.reason], ["True", reason]);
    }
}
