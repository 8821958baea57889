//! Which pods hold claims on Aliquot's GPUs.

use std::collections::BTreeSet;

use aliquot_crds::{
    condition::first_few,
    dra::{DRIVER, claim_names},
};
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::cluster;

/// Each pod is given as its namespace and name.
#[derive(Debug, thiserror::Error)]
#[error(
    "these pods hold Aliquot's claims, and could not end without its agents: {}; delete them first",
    first_few(.0.iter())
)]
pub(crate) struct ClaimsHeld(BTreeSet<String>);

/// The kubelet needs the agent to release a claim, so the agents must not go while a pod holds one.
pub(crate) async fn check_no_claim_is_held(client: Client) -> anyhow::Result<()> {
    let claims = match cluster::list(&Api::<ResourceClaim>::all(client), &ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => vec![],
        claims => claims?,
    };
    let pods: BTreeSet<_> = claims.iter().filter_map(holders).flatten().collect();
    if pods.is_empty() { Ok(()) } else { Err(ClaimsHeld(pods).into()) }
}

pub(super) async fn holds_a_claim(client: Client, namespace: &str, pod: &str) -> kube::Result<bool> {
    // The operator may list pods, but not get them.
    let named = ListParams::default().fields(&format!("metadata.name={pod}"));
    let pods = cluster::list(&Api::<Pod>::namespaced(client.clone(), namespace), &named).await?;
    let claims = Api::<ResourceClaim>::namespaced(client, namespace);
    for name in pods.first().map(claim_names).into_iter().flatten().cloned().collect::<Vec<_>>() {
        if claims.get_opt(&name).await?.as_ref().and_then(holders).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `None` unless the claim has one of Aliquot's GPUs.
fn holders(claim: &ResourceClaim) -> Option<Vec<String>> {
    let (status, namespace) = (claim.status.as_ref()?, claim.namespace()?);
    let results = status.allocation.as_ref()?.devices.as_ref()?.results.as_ref()?;
    results.iter().find(|result| result.driver == DRIVER)?;
    Some(status.reserved_for.iter().flatten().map(|pod| format!("{namespace}/{}", pod.name)).collect())
}
