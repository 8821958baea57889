//! Finds out whether the cluster can book a part of a device, and keeps the two device classes if it can.

use std::{pin::pin, time::Duration};

use aliquot_crds::{
    GpuFractioningConfig, Reason,
    condition::{DRA_READY, EXTENDED_RESOURCE_READY, Verdict},
    dra::{self, DRIVER, EXTENDED_RESOURCE, SM_SHARING_CLASS, TIME_SLICING_CLASS},
};
use futures::StreamExt;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use kube::{Api, Client, Resource, api::PostParams, runtime::watcher};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::Conditions;
use crate::cluster;

/// A feature gate changes only with a restart of the API server.
const UNSUPPORTED_POLL: Duration = Duration::from_secs(30);

/// Returns once the classes are as the config asks. While the cluster cannot have them, the conditions say why.
pub(super) async fn set_up(
    client: &Client,
    namespace: &str,
    config: &GpuFractioningConfig,
    conditions: &watch::Sender<Conditions>,
) {
    loop {
        match try_to_set_up(client, namespace, config).await {
            Ok(found) => {
                let is_done = found.first().is_none_or(|(_, support)| support.reason.is_good());
                conditions.send_replace(Some(found));
                if is_done {
                    return;
                }
                sleep(UNSUPPORTED_POLL).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot set up the device classes; will retry");
                // Keep an earlier verdict, so that a transient error does not turn DRA off.
                if config.uses_dra().is_none() {
                    let verdict = Reason::ReconcileError
                        .because(format_args!("cannot set up the device classes: {error}"));
                    conditions.send_replace(Some(vec![(DRA_READY, verdict)]));
                }
                sleep(cluster::RETRY).await;
            }
        }
    }
}

async fn try_to_set_up(
    client: &Client,
    namespace: &str,
    config: &GpuFractioningConfig,
) -> kube::Result<Vec<(&'static str, Verdict)>> {
    let classes = Api::<DeviceClass>::all(client.clone());
    if !config.spec.dra.enabled {
        for name in [TIME_SLICING_CLASS, SM_SHARING_CLASS] {
            cluster::delete(&classes, name).await?;
        }
        return Ok(vec![]);
    }
    let support = try_cluster(Api::namespaced(client.clone(), namespace)).await?;
    if !support.reason.is_good() {
        return Ok(vec![(DRA_READY, support)]);
    }
    let extended = if apply(&classes, config).await? {
        Reason::DraAvailable.because("pods that ask for nvidia.com/gpu can have whole GPUs of the DRA nodes")
    } else {
        Reason::DraUnsupported.because(
            "the cluster cannot meet nvidia.com/gpu from a device class; turn on the feature gate \
             DRAExtendedResource in the API server, the scheduler and the kubelets",
        )
    };
    let extended = config.spec.dra.extended_resource.then_some((EXTENDED_RESOURCE_READY, extended));
    Ok([(DRA_READY, support)].into_iter().chain(extended).collect())
}

async fn try_cluster(templates: Api<ResourceClaimTemplate>) -> kube::Result<Verdict> {
    let trial = serde_json::from_value(dra::trial()).map_err(kube::Error::SerdeError)?;
    match templates.create(&PostParams { dry_run: true, ..PostParams::default() }, &trial).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(dra::support(None)),
        answer => Ok(dra::support(Some(&answer?))),
    }
}

/// Undoes each change to the classes. It never returns.
pub(super) async fn keep(client: &Client, config: &GpuFractioningConfig) {
    let classes = Api::<DeviceClass>::all(client.clone());
    let changes = |name| cluster::events(classes.clone(), cluster::named(name));
    let mut events = pin!(futures::stream::select(changes(TIME_SLICING_CLASS), changes(SM_SHARING_CLASS)));
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
            Ok(_) => {
                while let Err(error) = apply(&classes, config).await {
                    tracing::warn!(%error, "cannot apply the device classes; will retry");
                    sleep(cluster::RETRY).await;
                }
            }
            Err(error) => cluster::report_failed_watch(&error),
        }
    }
}

/// Returns whether the API server has kept the extended resource's name, which it drops without its feature gate.
async fn apply(classes: &Api<DeviceClass>, config: &GpuFractioningConfig) -> kube::Result<bool> {
    let class = |condition: &str| {
        let expression = format!("device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].{condition}");
        json!({
            "metadata": { "ownerReferences": [config.owner_ref(&())] },
            "spec": { "selectors": [{ "cel": { "expression": expression } }] },
        })
    };
    cluster::apply(classes, SM_SHARING_CLASS, class("smSharing")).await?;
    let mut time_slicing = class("mode == 'time-slicing'");
    if config.spec.dra.extended_resource {
        time_slicing["spec"]["extendedResourceName"] = EXTENDED_RESOURCE.into();
    }
    let applied = cluster::apply(classes, TIME_SLICING_CLASS, time_slicing).await?;
    Ok(applied.0.is_ok_and(|class| class.spec.extended_resource_name.is_some()))
}
