//! How the controllers read from and write to the API server.

use std::{fmt::Debug, sync::Arc, time::Duration};

use aliquot_crds::{GpuFractioningConfig, config};
use futures::{Stream, StreamExt};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        WatchStreamExt,
        controller::{self, Action},
        reflector::{self, ObjectRef, Store},
        utils::ResetTimerBackoff,
        watcher::{self, ExponentialBackoff, watcher},
    },
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

pub(crate) const MANAGER: &str = "aliquot-operator";
const RETRY: Duration = Duration::from_secs(5);

pub(crate) trait Object:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Object for K {}

pub(crate) fn events<K: Object>(
    api: Api<K>,
    selection: watcher::Config,
) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + Send {
    // The usual backoff grows to a minute, and would leave us that far behind an API server that is back.
    let delays = backon::ExponentialBuilder::new().with_max_delay(RETRY).with_jitter().without_max_times();
    let backoff = ResetTimerBackoff::new(ExponentialBackoff::from(delays), Duration::from_mins(2));
    watcher(api, selection).backoff(backoff).modify(|object| object.meta_mut().managed_fields = None)
}

/// A cache of the objects, and the stream that fills it. The stream names an object only once the cache shows its
/// change, also when a fresh list has replaced the cache or no longer has the object.
pub(crate) fn cache<K: Object>(
    events: impl Stream<Item = watcher::Result<watcher::Event<K>>> + Send,
) -> (Store<K>, impl Stream<Item = watcher::Result<K>> + Send) {
    let (store, mut writer) = reflector::store::<K>();
    let reader = store.clone();
    let changes = events.flat_map(move |event| {
        let changed = event.map(|event| {
            let before = if matches!(event, watcher::Event::InitDone) { reader.state() } else { vec![] };
            writer.apply_watcher_event(&event);
            match event {
                watcher::Event::Apply(object) | watcher::Event::Delete(object) => vec![Arc::new(object)],
                watcher::Event::Init | watcher::Event::InitApply(_) => vec![],
                watcher::Event::InitDone => {
                    let gone =
                        before.into_iter().filter(|old| reader.get(&ObjectRef::from_obj(&**old)).is_none());
                    gone.chain(reader.state()).collect()
                }
            }
        });
        match changed {
            Ok(objects) => {
                futures::stream::iter(objects).map(|object| Ok(Arc::unwrap_or_clone(object))).boxed()
            }
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    });
    (store, changes)
}

/// Waits for a cache's first list. Deciding on a cache that is still empty would undo what is right.
pub(crate) async fn filled<K: Object>(store: &Store<K>) -> &Store<K> {
    // The writer is dropped only with the controller that is waiting here.
    _ = store.wait_until_ready().await;
    store
}

pub(crate) fn config_events(
    client: Client,
) -> impl Stream<Item = watcher::Result<watcher::Event<GpuFractioningConfig>>> + Send {
    events(Api::all(client), named(config::NAME))
}

pub(crate) fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// Applies `fields`, which need not give their kind or name.
/// Fields that an earlier call set and this one omits are removed.
pub(crate) async fn apply<K: Object>(api: &Api<K>, name: &str, fields: serde_json::Value) -> kube::Result<K> {
    api.patch(name, &PatchParams::apply(MANAGER).force(), &typed::<K>(name, fields)).await
}

pub(crate) async fn apply_status<K: Object>(
    api: &Api<K>,
    name: &str,
    status: impl Serialize,
) -> kube::Result<K> {
    api.patch_status(
        name,
        &PatchParams::apply(MANAGER).force(),
        &typed::<K>(name, json!({ "status": status })),
    )
    .await
}

fn typed<K: Object>(name: &str, mut fields: serde_json::Value) -> Patch<serde_json::Value> {
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    fields["metadata"]["name"] = name.into();
    Patch::Apply(fields)
}

pub(crate) async fn delete<K: Object>(api: &Api<K>, name: &str) -> kube::Result<()> {
    match api.delete(name, &kube::api::DeleteParams::background()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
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
            tracing::warn!(%error, "a watch failed; it will start again");
        }
        std::future::ready(())
    };
    results.for_each(report).await;
}
