//! Which resource claims a pod uses.

use k8s_openapi::api::core::v1::Pod;

/// The claim that the scheduler has made for a pod that asks for `nvidia.com/gpu`.
pub fn extended_claim(pod: &Pod) -> Option<&String> {
    Some(&pod.status.as_ref()?.extended_resource_claim_status.as_ref()?.resource_claim_name)
}

/// The claims that the pod names, and those that Kubernetes has made for it so far.
pub fn claim_names(pod: &Pod) -> impl Iterator<Item = &String> {
    let existing = pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
    let generated = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let names = existing
        .map(|claim| &claim.resource_claim_name)
        .chain(generated.map(|claim| &claim.resource_claim_name));
    names.flatten().chain(extended_claim(pod))
}
