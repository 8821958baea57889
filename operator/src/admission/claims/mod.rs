//! Turns the annotations of a pod for the stock scheduler into resource claims.

mod lookup;
mod shapes;
mod shorthands;
#[cfg(test)]
mod tests;

use aliquot_crds::{
    Annotations, ComputeMode,
    config::ConfigSpec,
    dra::{self, EXTENDED_RESOURCE, Shape},
};
pub(super) use lookup::{Classes, classes, look_up};
use serde_json::json;
pub(super) use shapes::check_edit;

use super::patch::{Mutation, with_paths};
use crate::pod::{Container, ContainerClaim, PodClaim, PodOutline};

/// Makes only the changes that are missing. The claims of a restored or copied pod are worked out afresh.
pub(super) fn add(
    mutation: &mut Mutation,
    pod: &PodOutline,
    config: &ConfigSpec,
    classes: &Classes,
) -> Result<(), String> {
    let prefix = config.fractioning_agent.prefix();
    let fractional: Vec<_> = pod
        .fractional_containers(prefix)
        .filter(|container| !asks_for_gpu(pod, container, classes))
        .collect();
    let all = shorthands::expand(mutation, pod, prefix, &fractional)?;
    let groups = shapes::group(
        pod,
        Annotations::new(prefix, &all),
        &fractional,
        shorthands::gpu_count(pod, &fractional)?,
    );

    if !groups.is_empty() {
        let claim_name =
            |group: &shapes::Group<'_>| format!("{}{}", Shape::PREFIX, group.members[0].container.name);
        let own = pod.spec.resource_claims.iter().filter(|claim| !claim.is_from_admission()).cloned();
        let added = groups.iter().map(|group| PodClaim {
            name: claim_name(group),
            claim: None,
            template: Some(group.shape().template_name()),
        });
        mutation.set_list(
            "/spec/resourceClaims",
            &pod.spec.resource_claims,
            &own.chain(added).collect::<Vec<_>>(),
        );
        for (path, container) in with_paths(pod) {
            let group = groups
                .iter()
                .find(|group| group.members.iter().any(|member| member.container.name == container.name));
            let added = group.map(|group| ContainerClaim { name: claim_name(group), request: None });
            let claims = &container.resources.claims;
            let own = claims.iter().filter(|claim| !is_from_admission(pod, claim)).cloned();
            mutation.set_list(
                &format!("{path}/resources/claims"),
                claims,
                &own.chain(added).collect::<Vec<_>>(),
            );
        }
    }
    let needs_runtime =
        config.dra.needs_nvidia_runtime() && (!groups.is_empty() || uses_our_gpus(pod, config, classes));
    if let Some(class) =
        config.runtime_class().filter(|_| needs_runtime && pod.spec.runtime_class_name.is_none())
    {
        mutation.add("/spec/runtimeClassName", &json!(class));
    }
    Ok(())
}

/// Repeats what [`add`] did to `old`, since the API server would refuse a manifest that lacks it.
pub(super) fn restore(mutation: &mut Mutation, pod: &PodOutline, old: &PodOutline, config: &ConfigSpec) {
    if !old.spec.resource_claims.iter().any(PodClaim::is_from_admission) {
        return;
    }
    mutation.restore_list(
        "/spec/resourceClaims",
        &pod.spec.resource_claims,
        &old.spec.resource_claims,
        PodClaim::is_from_admission,
    );
    let mut claimed = vec![];
    for (path, container) in with_paths(pod) {
        let Some(before) = old.containers().find(|before| before.name == container.name) else { continue };
        let (before, is_ours) = (&before.resources.claims, |claim: &_| is_from_admission(old, claim));
        mutation.restore_list(
            &format!("{path}/resources/claims"),
            &container.resources.claims,
            before,
            is_ours,
        );
        claimed.extend(before.iter().any(is_ours).then_some(container));
    }
    if pod.spec.runtime_class_name.is_none() && old.spec.runtime_class_name.is_some() {
        mutation.add("/spec/runtimeClassName", &json!(old.spec.runtime_class_name));
    }
    // A shorthand that cannot be converted leaves the grant as it is.
    _ = shorthands::expand(mutation, pod, config.fractioning_agent.prefix(), &claimed);
}

fn pod_claim<'a>(pod: &'a PodOutline, used: &ContainerClaim) -> Option<&'a PodClaim> {
    pod.spec.resource_claims.iter().find(|claim| claim.name == used.name)
}

fn is_from_admission(pod: &PodOutline, used: &ContainerClaim) -> bool {
    pod_claim(pod, used).is_some_and(PodClaim::is_from_admission)
}

/// Whether the container gets a GPU without our help. A claim that cannot be read yet may be for one.
pub(super) fn asks_for_gpu(pod: &PodOutline, container: &Container, classes: &Classes) -> bool {
    let is_for_gpu = |class: &String| class.contains("gpu") || class.starts_with("mig.");
    let mut own_claims = container.resources.claims.iter().filter(|claim| !is_from_admission(pod, claim));
    container.resources.limits.iter().any(|(name, amount)| name.starts_with("nvidia.com/") && amount != "0")
        || own_claims
            .any(|claim| classes.get(&claim.name).is_none_or(|classes| classes.iter().any(is_for_gpu)))
}

/// Whether the pod uses our GPUs through a claim of its own, or through `nvidia.com/gpu`.
fn uses_our_gpus(pod: &PodOutline, config: &ConfigSpec, classes: &Classes) -> bool {
    let ours = [ComputeMode::TimeSlicing, ComputeMode::SmSharing].map(dra::class_of);
    let asks_for_whole = |container: &Container| {
        container.resources.limits.get(EXTENDED_RESOURCE).is_some_and(|amount| amount != "0")
    };
    classes.values().flatten().any(|class| ours.contains(&&**class))
        || (config.dra.extended_resource && pod.containers().any(asks_for_whole))
}
