//! How the controllers read from and write to the API server.

mod watch;

use std::{fmt::Debug, sync::Arc, time::Duration};

use aliquot_crds::decode::Decoded;
use futures::{Stream, StreamExt};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::{
        controller::{self, Action},
        watcher,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
pub(crate) use watch::{cache, config_events, events, filled, list, named, readable};

pub(crate) const MANAGER: &str = "aliquot-operator";
pub(crate) const RETRY: Duration = Duration::from_secs(5);

pub(crate) trait Object:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Object for K {}

/// The same `Api`, on which an object that cannot be read does not fail the call.
fn decoding<K: Object>(api: &Api<K>) -> Api<Decoded<K>> {
    let client = api.clone().into_client();
    match api.namespace() {
        Some(namespace) => Api::namespaced_with(client, namespace, &()),
        None => Api::all(client),
    }
}

/// Applies `fields` with server-side apply, and fills in their kind and name. Fields that an earlier call set and
/// this one omits are removed. The call succeeds even if the resulting object cannot be decoded, because a later
/// write may repair it.
pub(crate) async fn apply<K: Object>(
    api: &Api<K>,
    name: &str,
    fields: serde_json::Value,
) -> kube::Result<Decoded<K>> {
    decoding(api).patch(name, &PatchParams::apply(MANAGER).force(), &typed::<K>(name, fields)).await
}

pub(crate) async fn apply_status<K: Object>(
    api: &Api<K>,
    name: &str,
    status: impl Serialize,
) -> kube::Result<()> {
    let patch = typed::<K>(name, json!({ "status": status }));
    decoding(api).patch_status(name, &PatchParams::apply(MANAGER).force(), &patch).await.map(drop)
}

fn typed<K: Object>(name: &str, mut fields: serde_json::Value) -> Patch<serde_json::Value> {
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    fields["metadata"]["name"] = name.into();
    Patch::Apply(fields)
}

pub(crate) async fn delete<K: Object>(api: &Api<K>, name: &str) -> kube::Result<()> {
    match api.delete(name, &DeleteParams::background()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

/// Deletes the object unless it has changed, because the cached copy may be out of date.
pub(crate) async fn delete_unless_changed<K: Object>(api: &Api<K>, object: &K) -> kube::Result<()> {
    let unchanged = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    match api.delete(&object.name_any(), &DeleteParams::background().preconditions(unchanged)).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.code == 409 => Ok(()),
        result => result.map(drop),
    }
}

#[expect(clippy::needless_pass_by_value, reason = "the controller fixes the signature")]
pub(crate) fn retry<K: Object, C>(object: Arc<K>, error: &kube::Error, _: Arc<C>) -> Action {
    let (kind, namespace, name) = (K::kind(&()), object.namespace(), object.name_any());
    tracing::warn!(%kind, namespace, name, %error, "will retry");
    Action::requeue(RETRY)
}

/// Drives a controller. Failed reconciles were logged by [`retry`].
pub(crate) async fn drive<T>(
    results: impl Stream<Item = Result<T, controller::Error<kube::Error, watcher::Error>>>,
) {
    let report = |result| {
        if let Err(controller::Error::QueueError(error)) = result {
            report_failed_watch(&error);
        }
        std::future::ready(())
    };
    results.for_each(report).await;
}

pub(crate) fn report_failed_watch(error: &watcher::Error) {
    tracing::warn!(%error, "a watch failed; it will start again");
}
