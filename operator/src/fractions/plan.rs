//! What a pod's `GpuFraction` should say.

use aliquot_crds::{
    Annotations, GpuNode, Reason,
    condition::{GRANTED, READY, Verdict},
    gate,
    gpu_fraction::{ContainerFraction, GpuFractionSpec, GpuFractionStatus},
    gpu_node::Grant,
};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::pod::PodOutline;

pub(super) fn describe(
    pod: &PodOutline,
    prefix: &str,
    gpu_node: Option<&GpuNode>,
    previous: Option<&GpuFractionStatus>,
    now: Timestamp,
) -> (GpuFractionSpec, GpuFractionStatus) {
    let annotations = Annotations::new(prefix, pod.annotations());
    let names = pod.container_names();
    let mut error = annotations.unknown_container(&names);
    let mut asked = vec![];
    for name in names {
        match annotations.fraction(name) {
            Ok(fraction) => asked.extend(fraction.map(|fraction| ContainerFraction::asked(name, fraction))),
            Err(invalid) => error = error.or(Some(invalid)),
        }
    }
    let on_node =
        gpu_node.and_then(|gpu_node| gpu_node.status.as_ref()).into_iter().flat_map(|status| &status.grants);
    let grants: Vec<_> = on_node.filter(|grant| Some(&grant.pod_uid) == pod.metadata.uid.as_ref()).collect();

    // A bad edit does not take away the limits that are in force.
    let ready = match &error {
        Some(error) if grants.is_empty() => Reason::InvalidAnnotation.because(error),
        _ => judge_pod(pod, &asked, &grants),
    };
    let granted: Vec<_> = grants.iter().copied().map(ContainerFraction::granted).collect();
    let as_asked = (!grants.is_empty()).then(|| match error {
        Some(error) => Reason::InvalidAnnotation.because(error),
        None => judge_grants(&asked, &grants),
    });
    let previous = previous.map_or(&[][..], |status| &status.conditions);
    let conditions = [(READY, Some(ready)), (GRANTED, as_asked)].into_iter();
    let conditions = conditions
        .filter_map(|(type_, verdict)| Some(verdict?.into_condition(type_, previous, now)))
        .collect();
    let status = GpuFractionStatus { node: pod.spec.node_name.clone(), containers: granted, conditions };
    (GpuFractionSpec { containers: asked }, status)
}

fn judge_grants(asked: &[ContainerFraction], grants: &[&Grant]) -> Verdict {
    let note = grants.iter().find_map(|grant| grant.note.as_deref());
    if !grants.iter().all(|grant| asked.iter().any(|asked| asked.is_answered_by(grant))) {
        return Reason::NotAsAsked.because(note.unwrap_or("the node's agent has not applied the edit yet"));
    }
    match grants.iter().find_map(|grant| grant.compute_problem.as_ref()) {
        Some(problem) => problem.verdict(),
        None => Reason::AsAsked.because(note.unwrap_or("what the annotations ask for is in force")),
    }
}

fn judge_pod(pod: &PodOutline, asked: &[ContainerFraction], grants: &[&Grant]) -> Verdict {
    if let Some(failure) = asked.iter().find_map(|asked| failure_to_start(pod, &asked.name)) {
        return failure;
    }
    if pod.has_ended() {
        return Reason::Finished.because("the pod has ended");
    }
    let Some(node) = &pod.spec.node_name else {
        let detail = pod.scheduling_message().map(|message| format!(": {message}")).unwrap_or_default();
        return Reason::Unscheduled
            .because(format_args!("{} has not placed the pod{detail}", pod.spec.scheduler_name));
    };
    let names = asked.iter().map(|asked| &asked.name).chain(grants.iter().map(|grant| &grant.container));
    let verdicts = names.map(|name| {
        judge_container(pod, node, name, grants.iter().copied().find(|grant| &grant.container == name))
    });
    verdicts.min_by_key(|verdict| verdict.reason.is_good()).unwrap_or_else(|| {
        Reason::NotEnforced.because(
            "only KAI Scheduler turns gpu-fraction and gpu-memory into a limit; set schedulerName: kai-scheduler",
        )
    })
}

/// The runtime reports a closed gate, or a hook that failed, as the end of a container that never ran.
fn failure_to_start(pod: &PodOutline, name: &str) -> Option<Verdict> {
    let status = pod.status_of(name)?;
    let is_backing_off =
        status.state.waiting.as_ref().is_some_and(|waiting| waiting.reason != "CreateContainerError");
    let end = if is_backing_off { &status.last_state } else { &status.state }.terminated.as_ref()?;
    (end.reason == "StartError").then(|| {
        if end.message.contains(gate::INNER_NAME) {
            let next = if pod.has_ended() { "create the pod again" } else { "it starts when the agent is back" };
            Reason::GateClosed.because(format_args!("container {name} was kept from starting without its limit, because the node's agent did not answer; {next}"))
        } else {
            Reason::CreationRefused.because(&end.message)
        }
    })
}

fn judge_container(pod: &PodOutline, node: &str, name: &str, grant: Option<&Grant>) -> Verdict {
    let state = pod.status_of(name).map(|status| status.state.clone()).unwrap_or_default();
    let waiting = state.waiting.unwrap_or_default();
    match grant {
        Some(Grant { unenforced: Some(why), .. }) => Reason::NotEnforced.because(why),
        Some(grant) if state.running.is_some() || state.terminated.is_some() => {
            Reason::Enforced.because(format_args!("container {name} is held to {}", grant.limit))
        }
        None if state.running.is_some() => Reason::NotEnforced.because(format_args!(
            "container {name} runs, but the agent on {node} reports no grant for it; see `kubectl get gpunode {node}`"
        )),
        _ if waiting.reason == "CreateContainerError" => {
            Reason::CreationRefused.because(waiting.message)
        }
        _ => {
            let detail = if waiting.reason.is_empty() { String::new() } else { format!(" ({})", waiting.reason) };
            Reason::WaitingForContainer.because(format_args!("container {name} is not running{detail}"))
        }
    }
}

#[cfg(test)]
mod tests {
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
            describe(pod, DEFAULT_PREFIX, gpu_node, None, Timestamp::now()).1.conditions.remove(0);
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
            let conditions = describe(&pod, DEFAULT_PREFIX, Some(&node), None, Timestamp::now()).1.conditions;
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
}
