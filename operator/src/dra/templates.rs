//! Creates each `ResourceClaimTemplate` that a pod names, and deletes those that have long been unused.
//!
//! Admission creates none, because it also sees dry runs and pods that are refused later.

use std::{collections::BTreeSet, time::Duration};

use aliquot_crds::dra::{Shape, class_of};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PostParams},
    runtime::reflector::Store,
};
use serde_json::json;

use super::retries;
use crate::{
    cluster::{self, MANAGER, filled},
    pod::{PodClaim, PodOutline},
};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const SWEEP_INTERVAL: Duration = Duration::from_hours(1);

/// Creates the templates from which the pod still lacks a claim.
pub(crate) async fn provide(client: &Client, pod: &PodOutline) -> kube::Result<()> {
    let namespace = pod.namespace().unwrap_or_default();
    let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), &namespace);
    let made = &pod.status.resource_claim_statuses;
    let lacking =
        pod.spec.resource_claims.iter().filter(|claim| made.iter().all(|made| made.name != claim.name));
    let (shapes, mut was_missing) = (lacking.filter_map(PodClaim::shape).collect::<Vec<_>>(), false);
    for shape in shapes {
        if templates.get_metadata_opt(&shape.template_name()).await?.is_none() {
            create(&templates, shape).await?;
            was_missing = true;
        }
    }
    // Kubernetes waits ever longer between its attempts to make a claim.
    if was_missing { retries::retry(client.clone(), &namespace, &pod.name_any()).await } else { Ok(()) }
}

/// Its class owns it, so it goes when DRA is turned off or Aliquot is removed.
async fn create(templates: &Api<ResourceClaimTemplate>, shape: Shape) -> kube::Result<()> {
    let class = Api::<DeviceClass>::all(templates.clone().into_client()).get(class_of(shape.mode)).await?;
    let mut template = shape.template();
    template["metadata"]["ownerReferences"] = json!([class.owner_ref(&())]);
    template["metadata"]["labels"] = json!({ MANAGED_BY: MANAGER });
    let template = serde_json::from_value(template).map_err(kube::Error::SerdeError)?;
    match templates.create(&PostParams::default(), &template).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        result => result.map(drop),
    }
}

/// Deletes unused templates, and never returns. That is safe, because a template is created again when a pod needs
/// it.
pub(crate) async fn sweep(client: &Client, pods: &Store<PodOutline>) {
    let (ours, mut unused) =
        (ListParams::default().labels(&format!("{MANAGED_BY}={MANAGER}")), BTreeSet::new());
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        // Without DRA the operator may not list them, and there are none.
        let Ok(templates) = Api::<ResourceClaimTemplate>::all(client.clone()).list_metadata(&ours).await
        else {
            continue;
        };
        let existing =
            templates.iter().map(|template| (template.namespace().unwrap_or_default(), template.name_any()));
        let pods = filled(pods).await.state();
        for (namespace, name) in
            due_for_deletion(existing.collect(), pods.iter().map(|pod| &**pod), &mut unused)
        {
            let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), &namespace);
            if let Err(error) = cluster::delete(&templates, &name).await {
                tracing::warn!(namespace, name, %error, "cannot delete an unused template");
            }
        }
    }
}

/// Namespaces and names.
type Names = BTreeSet<(String, String)>;

/// Returns the templates that were unused at both this sweep and the last one.
fn due_for_deletion<'a>(
    mut existing: Names,
    pods: impl Iterator<Item = &'a PodOutline>,
    unused: &mut Names,
) -> Names {
    for pod in pods {
        for template in pod.spec.resource_claims.iter().filter_map(|claim| claim.template.clone()) {
            existing.remove(&(pod.namespace().unwrap_or_default(), template));
        }
    }
    let unused_before = std::mem::replace(unused, existing);
    &unused_before & unused
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_goes_after_two_sweeps_in_a_row_with_no_pod_in_its_namespace() {
        let pod = json!({ "metadata": { "namespace": "a" }, "spec": { "resourceClaims": [{ "resourceClaimTemplateName": "t" }] } });
        let (pod, mut unused): (PodOutline, _) = (serde_json::from_value(pod).unwrap(), Names::new());
        let deleted = [false, true, false, false].map(|has_pod| {
            let existing = ["a", "b"].map(|namespace| (namespace.into(), "t".into())).into();
            let due = due_for_deletion(existing, has_pod.then_some(&pod).into_iter(), &mut unused);
            due.into_iter().map(|(namespace, _)| namespace).collect::<String>()
        });
        assert_eq!(deleted, ["", "b", "b", "ab"]);
    }
}
