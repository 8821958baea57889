//! Before an installation or an upgrade.

use std::time::Duration;

use aliquot_crds::{GpuFractioningConfig, config};
use anyhow::Context;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::{conditions::is_crd_established, wait::await_condition},
};
use serde_json::json;

use crate::{cluster, dra};

const NVIDIAS_FINALIZER: &str = "gpu-fractioning.nvidia.com/cleanup-node-conditions";
const NVIDIAS_PLUGIN: &str = "gpu-fractioning-fractiond";
const DEADLINE: Duration = Duration::from_mins(1);

/// Applies the CRDs, because Helm never upgrades one and would leave those of NVIDIA's operator in place.
pub(crate) async fn prepare(client: Client, without_dra: bool) -> anyhow::Result<()> {
    if without_dra {
        dra::check_no_claim_is_held(client.clone()).await.context("dra.enabled cannot be turned off yet")?;
    }
    let definitions = Api::all(client.clone());
    for definition in aliquot_crds::yaml::all_crds() {
        let name = definition.name_any();
        let apply = async {
            definitions
                .patch(&name, &PatchParams::apply(cluster::MANAGER).force(), &Patch::Apply(&definition))
                .await?;
            let established = await_condition(definitions.clone(), &name, is_crd_established());
            anyhow::Ok(tokio::time::timeout(DEADLINE, established).await??)
        };
        apply.await.with_context(|| format!("cannot apply the CRD {name}"))?;
    }
    take_over(client).await.context("cannot take over from NVIDIA's operator")
}

/// NVIDIA's MPS DaemonSet is left for the administrator to delete: running containers are its clients.
async fn take_over(client: Client) -> anyhow::Result<()> {
    let configs = Api::<GpuFractioningConfig>::all(client.clone());
    if let Some(mut config) = configs.get_metadata_opt(config::NAME).await?
        && config.finalizers().iter().any(|finalizer| finalizer == NVIDIAS_FINALIZER)
    {
        config.finalizers_mut().retain(|finalizer| finalizer != NVIDIAS_FINALIZER);
        let metadata =
            json!({ "finalizers": config.finalizers(), "resourceVersion": config.resource_version() });
        configs
            .patch_metadata(
                config::NAME,
                &PatchParams::default(),
                &Patch::Merge(json!({ "metadata": metadata })),
            )
            .await?;
    }
    // Two NRI plugins that set the same variable fail the container.
    let by_name = ListParams::default().fields(&format!("metadata.name={NVIDIAS_PLUGIN}"));
    for plugin in Api::<DaemonSet>::all(client.clone()).list_metadata(&by_name).await? {
        let namespace = plugin.namespace().unwrap_or_default();
        tracing::info!(namespace, "deleting {NVIDIAS_PLUGIN}");
        cluster::delete(&Api::<DaemonSet>::namespaced(client.clone(), &namespace), NVIDIAS_PLUGIN).await?;
    }
    Ok(())
}
