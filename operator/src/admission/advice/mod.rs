//! Warns of mistakes that the webhooks for fractional pods never see: those in a workload, and keys that only
//! resemble ours. It refuses nothing.

mod near_misses;
#[cfg(test)]
mod tests;

use aliquot_crds::{
    Annotations, GpuFractioningConfig,
    annotations::{GPU_COUNT, LIMIT, MODE, PORTION},
};
use kube::{ResourceExt, core::DynamicObject};
use serde::Deserialize;

use self::near_misses::Keys;
use super::{
    call::{Call, Decision},
    claims::{self, Classes},
    patch::Mutation,
    policies::Policies,
    validation::Review,
};
use crate::pod::PodOutline;

pub(super) async fn advise(call: Call<DynamicObject>) -> Decision {
    let (object, config) = (call.object()?, &*call.config);
    let is_pod = call.request.kind.kind == "Pod";
    let path =
        if call.request.kind.kind == "CronJob" { "spec.jobTemplate.spec.template" } else { "spec.template" };
    let template =
        if is_pod { &object.data } else { path.split('.').fold(&object.data, |value, field| &value[field]) };
    let mut pod = PodOutline::deserialize(template).unwrap_or_default();
    if is_pod {
        pod.metadata = object.metadata.clone();
        let old = call.request.old_object.as_ref().map(|old| &old.metadata);
        return Ok(Mutation::of_warnings(Keys::of(&pod, call.prefix()).misspelt(old)));
    }
    let mut warnings = about_workload(object, &pod, path, config);
    if Annotations::new(call.prefix(), pod.annotations()).asks_for_fraction() {
        let refusal = Policies::of(&call).await.and_then(|policies| {
            let pod = policies.add_defaults(&mut Mutation::default(), &pod, &config.spec);
            policies.check_template(&pod, call.prefix())
        });
        warnings.extend(refusal.err().map(refused));
    }
    Ok(Mutation::of_warnings(warnings))
}

/// `pod` is the workload's template, which is at `path`.
fn about_workload(
    workload: &DynamicObject,
    pod: &PodOutline,
    path: &str,
    config: &GpuFractioningConfig,
) -> Vec<String> {
    let prefix = config.spec.fractioning_agent.prefix();
    let keys = Keys::of(pod, prefix);
    let of_jobs = workload.data["spec"]["jobTemplate"]["metadata"]["annotations"].as_object();
    let outside = workload.annotations().keys().chain(of_jobs.into_iter().flat_map(|all| all.keys()));
    let mut warnings = keys.misplaced(outside, path);
    warnings.extend(keys.misspelt(None));
    match judge_template(pod, config) {
        Ok(found) => warnings.extend(found),
        Err(refusal) => warnings.extend(refusal.lines().map(refused)),
    }
    warnings
}

fn refused(why: impl std::fmt::Display) -> String {
    format!("its pods will be refused: {why}")
}

/// Predicts admission's answer for the template's pods, and warns of faults that would show only after admission.
fn judge_template(pod: &PodOutline, config: &GpuFractioningConfig) -> Result<Vec<String>, String> {
    let annotations = Annotations::new(config.spec.fractioning_agent.prefix(), pod.annotations());
    let mut warnings =
        Review { config: &config.spec, user: "its controller", pod, old: None }.judge()?.warnings;
    let fractional: Vec<_> = pod.fractional_containers(config.spec.fractioning_agent.prefix()).collect();
    for name in
        pod.container_names().into_iter().filter(|name| fractional.iter().all(|one| one.name != *name))
    {
        let key = annotations.key(name, MODE);
        if pod.annotations().contains_key(&key) && !pod.has_claims() {
            warnings.push(format!(
                "annotation {key} has no effect without a size; add {}",
                annotations.key(name, LIMIT)
            ));
        }
    }
    if pod.awaits_kai() {
        check_kai_values(pod)?;
    } else if pod.awaits_stock_scheduler() && config.uses_dra() != Some(false) {
        claims::add(&mut Mutation::default(), pod, &config.spec, &Classes::new())?;
    } else if let Some(container) =
        fractional.iter().find(|one| !claims::asks_for_gpu(pod, one, &Classes::new()))
    {
        warnings.push(format!(
            "no scheduler will book a GPU for container {}; set schedulerName: kai-scheduler in the template, with no nodeName",
            container.name
        ));
    }
    Ok(warnings)
}

/// KAI checks these in a pod, but not in a template.
fn check_kai_values(pod: &PodOutline) -> Result<(), String> {
    let fault = |key: &str, is_valid: fn(&str) -> bool, advice: &str| {
        let value = pod.annotations().get(key).filter(|value| !is_valid(value));
        value.map_or(Ok(()), |value| Err(format!("annotation {key}: {value:.100?}: {advice}")))
    };
    let is_portion = |value: &str| value.parse().is_ok_and(|portion: f64| portion > 0.0 && portion < 1.0);
    let is_count = |value: &str| value.parse().is_ok_and(|count: u64| count > 0);
    fault(PORTION, is_portion, "this is no part of a GPU; write a number between 0 and 1, such as 0.5")?;
    fault("gpu-memory", is_count, "it must be a whole number of MiB; write one such as 8192")?;
    fault(GPU_COUNT, is_count, "this is no number of GPUs; write one such as 2")
}
