//! What a pod's `GpuFraction` should say.

use aliquot_crds::{
    Annotations, GpuNode, Reason,
    condition::{GRANTED, READY, Verdict},
    gate,
    gpu_fraction::{ContainerFraction, GpuFractionSpec, GpuFractionStatus},
    gpu_node::{Grant, LOWERED_LIMIT_NOTE, RefusedContainer},
};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::pod::PodOutline;

/// How the errors of the agent's OCI hook begin.
const HOOK_ERROR: &str = "aliquot: ";
/// The reasons with which the kubelet reports the end of a container whose program never ran.
const START_FAILURES: [&str; 2] = ["StartError", "ContainerCannotRun"];
/// In ten-thousandths of an H100.
const HALF_AN_SM_GROUP: u16 = 303;

/// `obstacle` says why the pod's claims do not fit, if that is known.
pub(super) fn describe(
    pod: &PodOutline,
    prefix: &str,
    gpu_node: Option<&GpuNode>,
    obstacle: Option<&str>,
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
    let on_node = gpu_node.and_then(|gpu_node| gpu_node.status.as_ref());
    let is_own = |uid: &String| Some(uid) == pod.metadata.uid.as_ref();
    let grants = on_node.into_iter().flat_map(|status| &status.grants);
    let grants: Vec<_> = grants.filter(|grant| is_own(&grant.pod_uid)).collect();
    let refusals = on_node.into_iter().flat_map(|status| &status.refused_containers);
    let refusals: Vec<_> = refusals.filter(|refusal| is_own(&refusal.pod_uid)).collect();
    // A container with a claim of its own needs no annotations.
    let unannotated = |grant: &&&Grant| {
        grant.claim.is_some() && !annotations.fractional_containers().contains(&*grant.container)
    };
    let claimed = |grant: &&Grant| ContainerFraction {
        gpus: vec![],
        share: grant.asked_share,
        sms: None,
        ..ContainerFraction::granted(grant)
    };
    asked.extend(grants.iter().filter(unannotated).map(claimed));

    // A bad edit does not take away the limits that are in force.
    let ready = match &error {
        Some(error) if grants.is_empty() && runs_with_bad_size(pod, annotations) => Reason::InvalidAnnotation
            .because(format_args!("it runs without a limit, as failOpen allows: {error}")),
        Some(error) if grants.is_empty() => Reason::InvalidAnnotation.because(error),
        _ if let Some(obstacle) = obstacle => Reason::Unscheduled.because(obstacle),
        _ => judge_pod(pod, annotations, &asked, &grants, &refusals),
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

fn runs_with_bad_size(pod: &PodOutline, annotations: Annotations<'_>) -> bool {
    pod.container_names().into_iter().any(|name| {
        let (salvaged, errors) = annotations.salvage_fraction(name);
        let is_running = pod.status_of(name).is_some_and(|status| status.state.running.is_some());
        is_running && salvaged.is_none() && !errors.is_empty()
    })
}

fn judge_grants(asked: &[ContainerFraction], grants: &[&Grant]) -> Verdict {
    let notes = || grants.iter().filter_map(|grant| grant.note.as_deref());
    let objection = notes().find(|&note| note != LOWERED_LIMIT_NOTE);
    if !grants.iter().all(|grant| asked.iter().any(|asked| asked.is_answered_by(grant))) {
        return Reason::NotAsAsked
            .because(objection.unwrap_or("the node's agent has not applied the edit yet"));
    }
    match (grants.iter().find_map(|grant| grant.compute_problem.as_ref()), objection) {
        (Some(problem), _) => problem.verdict(),
        (None, Some(objection)) => Reason::NotAsAsked.because(objection),
        (None, None) => grants.iter().find_map(|grant| rounded_down(grant)).unwrap_or_else(|| {
            Reason::AsAsked.because(notes().next().unwrap_or("what the annotations ask for is in force"))
        }),
    }
}

/// Reports a share that rounding to whole SM groups has made clearly smaller than was asked.
fn rounded_down(grant: &Grant) -> Option<Verdict> {
    let (asked, given, sms) = (grant.asked_share?, grant.share?, grant.sms?);
    (asked.ten_thousandths().saturating_sub(given.ten_thousandths()) > HALF_AN_SM_GROUP).then(|| {
        Reason::ShareRounded.because(format_args!(
            "container {} asks for {asked} and has {given}, which is {sms} SMs, because SMs are reserved in whole \
             groups and some never are; ask for a larger share if it needs more",
            grant.container
        ))
    })
}

fn judge_pod(
    pod: &PodOutline,
    annotations: Annotations<'_>,
    asked: &[ContainerFraction],
    grants: &[&Grant],
    refusals: &[&RefusedContainer],
) -> Verdict {
    let names = || asked.iter().map(|asked| &asked.name).chain(grants.iter().map(|grant| &grant.container));
    // A lost GPU comes first, because it is the likely cause of whatever else is wrong.
    if let Some(problem) =
        grants.iter().find_map(|grant| grant.gpu_problem.as_ref()).filter(|_| !pod.has_ended())
    {
        return Reason::GpuUnavailable.because(problem);
    }
    if let Some(refusal) = refusals.iter().find(|refusal| is_hidden_by_kubelet(pod, refusal)) {
        return Reason::CreationRefused.because(&refusal.message);
    }
    if let Some(failure) = names().find_map(|name| failure_to_start(pod, name)) {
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
    let verdicts = names().map(|name| {
        judge_container(pod, node, name, grants.iter().copied().find(|grant| &grant.container == name))
    });
    // A problem with any container is reported first. The pod counts as finished only if all its containers are.
    let worst = verdicts.min_by_key(|verdict| match verdict.reason {
        Reason::NotEnforced => 0,
        Reason::Enforced => 2,
        Reason::Finished => 3,
        _ => 1,
    });
    worst.unwrap_or_else(|| {
        Reason::NotEnforced.because(if annotations.has_kai_keys() {
            "only KAI Scheduler turns gpu-fraction and gpu-memory into a limit; set schedulerName: kai-scheduler"
        } else {
            "the pod has lost its fraction annotations; create it again with them"
        })
    })
}

/// In a pod that is never restarted, the kubelet goes on showing a sidecar's last end while it tries to start it again.
fn is_hidden_by_kubelet(pod: &PodOutline, refusal: &RefusedContainer) -> bool {
    !pod.has_ended()
        && pod.status_of(&refusal.container).is_some_and(|status| status.state.terminated.is_some())
}

/// The runtime reports a closed gate, or a hook that failed, as the end of a container that never ran. Until the
/// next attempt the kubelet shows the container as waiting, and that end as its last state.
fn failure_to_start(pod: &PodOutline, name: &str) -> Option<Verdict> {
    let status = pod.status_of(name)?;
    let end = match &status.state.waiting {
        Some(waiting) if waiting.reason == "CreateContainerError" => None,
        Some(_) => status.last_state.terminated.as_ref(),
        None => status.state.terminated.as_ref(),
    };
    let latest = status.state.waiting.as_ref().filter(|waiting| waiting.reason == "RunContainerError");
    let error = &latest.or(end.filter(|end| START_FAILURES.contains(&&*end.reason)))?.message;
    Some(match hook_error(error) {
        None if error.contains(gate::OUTER_VOLUME) => {
            let next =
                if pod.has_ended() { "create the pod again" } else { "it starts when the agent is back" };
            Reason::GateClosed.because(format_args!(
                "container {name} was kept from starting without its limit, because the node's agent did not \
                 answer; {next}"
            ))
        }
        refusal => Reason::CreationRefused.because(refusal.unwrap_or(error)),
    })
}

/// The hook's own line, without what runc and containerd put around it.
fn hook_error(error: &str) -> Option<&str> {
    let starts_a_word =
        |&(start, _): &(usize, &str)| start == 0 || error[..start].ends_with(char::is_whitespace);
    let (start, _) = error.match_indices(HOOK_ERROR).find(starts_a_word)?;
    error[start..].lines().next().map(|line| line.trim_end_matches(": unknown").trim_end())
}

fn judge_container(pod: &PodOutline, node: &str, name: &str, grant: Option<&Grant>) -> Verdict {
    let state = pod.status_of(name).map(|status| status.state.clone()).unwrap_or_default();
    let waiting = state.waiting.unwrap_or_default();
    // The kubelet also reports an end for a container that it has lost track of, which may never have run.
    let has_finished = state.terminated.is_some_and(|end| end.reason != "ContainerStatusUnknown");
    match grant {
        Some(Grant { unenforced: Some(why), .. }) => Reason::NotEnforced.because(why),
        Some(grant) if state.running.is_some() || has_finished => {
            Reason::Enforced.because(format_args!("container {name} is held to {}", grant.limit))
        }
        None if state.running.is_some() => Reason::NotEnforced.because(format_args!(
            "container {name} runs, but the agent on {node} reports no grant for it; see `kubectl get gpunode {node}`"
        )),
        None if has_finished => Reason::Finished.because(format_args!("container {name} has finished")),
        _ if waiting.reason == "CreateContainerError" => Reason::CreationRefused.because(waiting.message),
        _ => {
            let detail = if waiting.reason.is_empty() { String::new() } else { format!(" ({})", waiting.reason) };
            Reason::WaitingForContainer.because(format_args!("container {name} is not running{detail}"))
        }
    }
}

#[cfg(test)]
mod tests;
