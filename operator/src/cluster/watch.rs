//! Lists, watches and caches. An object that cannot be read is reported, and affects no other.

use std::{future, sync::Arc, time::Duration};

use aliquot_crds::{
    GpuFractioningConfig, config,
    decode::{Decoded, Unreadable},
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::{
    Api, Client, Resource,
    api::ListParams,
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        utils::ResetTimerBackoff,
        watcher::{self, Event, ExponentialBackoff, watcher},
    },
};
use serde_json::json;

use super::{Object, RETRY, decoding};
use crate::metrics::METRICS;

/// Lists the objects that can be read.
pub(crate) async fn list<K: Object>(api: &Api<K>, selection: &ListParams) -> kube::Result<Vec<K>> {
    Ok(readable(&K::kind(&()), decoding(api).list(selection).await?.items))
}

/// Keeps the objects that can be read, and reports the others.
pub(crate) fn readable<K>(kind: &str, objects: Vec<Decoded<K>>) -> Vec<K> {
    let objects = objects.into_iter();
    objects.filter_map(|object| object.0.inspect_err(|unreadable| report(kind, unreadable)).ok()).collect()
}

/// Watches objects. One that cannot be read counts as absent, so that nothing is decided from an old copy of it.
pub(crate) fn events<K: Object>(
    api: Api<K>,
    selection: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<K>>> + Send {
    decoded_events(api, selection).try_filter_map(|event| future::ready(Ok(unreadable_as_absent(event))))
}

/// Watches the config object. While it cannot be read, the last readable one stays in force, because an absent
/// config means that Aliquot has been uninstalled.
pub(crate) fn config_events(
    client: Client,
) -> impl Stream<Item = watcher::Result<Event<GpuFractioningConfig>>> + Send {
    let mut last_readable = LastReadable::default();
    decoded_events(Api::all(client), named(config::NAME))
        .map_ok(move |event| stream::iter(last_readable.translate(event)).map(Ok))
        .try_flatten()
}

pub(crate) fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// Returns a cache, and the stream that must be polled to fill it. The stream yields an object only after the cache
/// shows its change. After a fresh list, it yields every listed object and every one that has disappeared.
pub(crate) fn cache<K: Object>(
    events: impl Stream<Item = watcher::Result<Event<K>>> + Send,
) -> (Store<K>, impl Stream<Item = watcher::Result<K>> + Send) {
    let (store, mut writer) = reflector::store::<K>();
    let reader = store.clone();
    let changes = events.flat_map(move |event| {
        let changed = event.map(|event| {
            let before = if matches!(event, Event::InitDone) { reader.state() } else { vec![] };
            writer.apply_watcher_event(&event);
            match event {
                Event::Apply(object) | Event::Delete(object) => vec![Arc::new(object)],
                Event::Init | Event::InitApply(_) => vec![],
                Event::InitDone => {
                    let gone =
                        before.into_iter().filter(|old| reader.get(&ObjectRef::from_obj(&**old)).is_none());
                    gone.chain(reader.state()).collect()
                }
            }
        });
        match changed {
            Ok(objects) => stream::iter(objects).map(|object| Ok(Arc::unwrap_or_clone(object))).boxed(),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    });
    (store, changes)
}

/// Waits for a cache's first list. Until then every object seems to be absent, and a controller would act on that.
pub(crate) async fn filled<K: Object>(store: &Store<K>) -> &Store<K> {
    // The writer is dropped only with the controller that is waiting here.
    _ = store.wait_until_ready().await;
    store
}

#[expect(clippy::needless_pass_by_value, reason = "the stream must not borrow from the caller")]
fn decoded_events<K: Object>(
    api: Api<K>,
    selection: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<Decoded<K>>>> + Send {
    // The usual backoff grows to a minute, and would leave us that far behind an API server that is back.
    let delays = backon::ExponentialBuilder::new().with_max_delay(RETRY).with_jitter().without_max_times();
    let backoff = ResetTimerBackoff::new(ExponentialBackoff::from(delays), Duration::from_mins(2));
    watcher(decoding(&api), selection)
        .backoff(backoff)
        .modify(|object| object.meta_mut().managed_fields = None)
        .inspect_ok(|event| {
            if let Event::Apply(Decoded(Err(unreadable))) | Event::InitApply(Decoded(Err(unreadable))) = event
            {
                report(&K::kind(&()), unreadable);
            }
        })
}

fn report(kind: &str, unreadable: &Unreadable) {
    tracing::warn!("{kind} {unreadable}; correct or delete it");
    METRICS.unreadable_objects.get_or_create(&[("kind", kind.into())]).inc();
}

fn unreadable_as_absent<K: Object>(event: Event<Decoded<K>>) -> Option<Event<K>> {
    match event {
        Event::Init => Some(Event::Init),
        Event::InitDone => Some(Event::InitDone),
        Event::InitApply(object) => object.0.ok().map(Event::InitApply),
        Event::Apply(Decoded(Ok(object))) => Some(Event::Apply(object)),
        Event::Delete(Decoded(Ok(object))) => Some(Event::Delete(object)),
        // A cache needs only the name of what it drops, so an otherwise empty object will do.
        Event::Apply(Decoded(Err(unreadable))) | Event::Delete(Decoded(Err(unreadable))) => {
            serde_json::from_value(json!({ "metadata": unreadable.metadata, "spec": {} }))
                .ok()
                .map(Event::Delete)
        }
    }
}

/// Rewrites the events of a watch of one object, so that a cache keeps the last version that could be read.
#[derive(Default)]
struct LastReadable {
    /// The latest list had the object in an unreadable state, so the cache has not been told that it is complete.
    list_is_open: bool,
}

impl LastReadable {
    fn translate<K>(&mut self, event: Event<Decoded<K>>) -> Vec<Event<K>> {
        match event {
            Event::Init => {
                self.list_is_open = false;
                vec![Event::Init]
            }
            Event::InitApply(Decoded(Ok(object))) => vec![Event::InitApply(object)],
            Event::InitApply(Decoded(Err(_))) => {
                self.list_is_open = true;
                vec![]
            }
            Event::InitDone if !self.list_is_open => vec![Event::InitDone],
            Event::InitDone | Event::Apply(Decoded(Err(_))) => vec![],
            Event::Apply(Decoded(Ok(object))) if self.list_is_open => {
                self.list_is_open = false;
                vec![Event::InitApply(object), Event::InitDone]
            }
            Event::Apply(Decoded(Ok(object))) => vec![Event::Apply(object)],
            // An empty list says that the object is gone, whether or not its last state could be read.
            Event::Delete(_) => {
                self.list_is_open = false;
                vec![Event::Init, Event::InitDone]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_crds::GpuNode;
    use futures::FutureExt;
    use kube::ResourceExt;

    use super::*;

    fn node(name: &str, backend: &str) -> Decoded<GpuNode> {
        serde_json::from_str(
            &json!({ "metadata": { "name": name }, "spec": { "backend": backend } }).to_string(),
        )
        .unwrap()
    }

    /// What a cache holds after these events, or `None` if it still waits for its first list.
    fn cached(events: impl Iterator<Item = Event<GpuNode>>) -> Option<Vec<String>> {
        let (store, mut writer) = reflector::store();
        events.for_each(|event| writer.apply_watcher_event(&event));
        store.wait_until_ready().now_or_never()?.unwrap();
        Some(
            store.state().iter().map(|node| format!("{} {:?}", node.name_any(), node.spec.backend)).collect(),
        )
    }

    #[test]
    fn an_unreadable_object_leaves_the_cache_and_the_others_stay() {
        let listed = [node("listed-bad", "?"), node("good", "Guard"), node("turns-bad", "Auto")];
        let events = [Event::Init].into_iter().chain(listed.map(Event::InitApply));
        let events = events.chain([Event::InitDone, Event::Apply(node("turns-bad", "?"))]);
        assert_eq!(cached(events.filter_map(unreadable_as_absent)).unwrap(), ["good Guard"]);
    }

    #[test]
    fn an_unreadable_config_is_never_taken_for_an_absent_one() {
        let list = |backend| vec![Event::Init, Event::InitApply(node("one", backend)), Event::InitDone];
        let change = |backend| vec![Event::Apply(node("one", backend))];
        let after = |steps: &[Vec<Event<Decoded<GpuNode>>>]| {
            let mut last_readable = LastReadable::default();
            cached(steps.concat().into_iter().flat_map(|event| last_readable.translate(event)))
        };
        assert_eq!(after(&[list("?")]), None);
        assert_eq!(after(&[list("?"), change("Guard")]).unwrap(), ["one Guard"]);
        assert_eq!(after(&[list("Guard"), change("?"), list("?")]).unwrap(), ["one Guard"]);
        assert_eq!(after(&[list("Guard"), list("?"), change("Driver")]).unwrap(), ["one Driver"]);
        assert_eq!(after(&[list("Guard"), vec![Event::Delete(node("one", "?"))]]).unwrap(), [""; 0]);
    }
}
