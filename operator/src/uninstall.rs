//! The chart's pre-delete hook. It needs no running operator, so `helm uninstall` cannot hang on a finalizer.

use aliquot_crds::{GpuFractioningConfig, GpuNode, config};
use anyhow::Context;
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::{cluster, nodes};

pub(crate) async fn run(client: Client) -> anyhow::Result<()> {
    // The DaemonSets go with their owner.
    let configs = Api::<GpuFractioningConfig>::all(client.clone());
    cluster::delete(&configs, config::NAME).await.context("cannot delete the GpuFractioningConfig")?;

    // A condition left True would have KAI go on placing pods that nothing caps.
    for gpu_node in Api::<GpuNode>::all(client.clone()).list_metadata(&ListParams::default()).await? {
        let node = gpu_node.name_any();
        nodes::withdraw(client.clone(), &node)
            .await
            .with_context(|| format!("cannot clean up node {node}"))?;
    }
    Ok(())
}
