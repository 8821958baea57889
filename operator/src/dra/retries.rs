//! Has Kubernetes try a pod again at once. Left alone, the kubelet waits about 70 s after a claim could not be
//! prepared, even if the API server had only been a moment late in letting it read that claim.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;

use super::holders::holds_a_claim;
use crate::{cluster, pod::PodOutline};

pub(crate) const RETRIED_AT: &str = "aliquot.dev/retried-at";
/// The kubelet drops a pod's Events after 25 in a row, and the later ones may matter more.
const MOST_RETRIES: i32 = 12;
const LONGEST_DELAY: Duration = Duration::from_secs(8);
/// After this the kubelet is about to try again by itself.
const STALE_AFTER: Duration = Duration::from_mins(1);

/// Annotates the pod, because any edit makes its controllers look at it again. The edit goes through the status
/// subresource, so the operator needs no right to change a pod's spec.
pub(super) async fn retry(client: Client, namespace: &str, pod: &str) -> kube::Result<()> {
    let patch =
        Patch::Merge(json!({ "metadata": { "annotations": { RETRIED_AT: Timestamp::now().to_string() } } }));
    match Api::<PodOutline>::namespaced(client, namespace)
        .patch_status(pod, &PatchParams::default(), &patch)
        .await
    {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

pub(super) async fn run(client: Client) {
    let failures =
        watcher::Config::default().fields("reason=FailedPrepareDynamicResources,involvedObject.kind=Pod");
    let events = cluster::events(Api::<Event>::all(client.clone()), failures).applied_objects();
    let answer = async |event: watcher::Result<Event>| {
        let Ok(event) = event.inspect_err(cluster::report_failed_watch) else { return };
        let Some(delay) = delay_after(&event, Timestamp::now()) else { return };
        tokio::time::sleep(delay).await;
        let (namespace, pod) =
            (event.metadata.namespace.unwrap_or_default(), event.involved_object.name.unwrap_or_default());
        if let Err(error) = retry_if_ours(client.clone(), &namespace, &pod).await {
            tracing::warn!(namespace, pod, %error, "cannot have a pod tried again");
        }
    };
    events.for_each_concurrent(None, answer).await;
}

/// The Event's message cannot tell whose pod it is, because the kubelet's own errors may name no driver.
async fn retry_if_ours(client: Client, namespace: &str, pod: &str) -> kube::Result<()> {
    if holds_a_claim(client.clone(), namespace, pod).await? {
        retry(client, namespace, pod).await
    } else {
        Ok(())
    }
}

/// How long to wait before a retry, or `None` to leave the pod to the kubelet.
fn delay_after(event: &Event, now: Timestamp) -> Option<Duration> {
    let (count, age) = (event.count.unwrap_or(1), now.duration_since(event.last_timestamp.as_ref()?.0));
    let is_due = count <= MOST_RETRIES && age.unsigned_abs() < STALE_AFTER;
    is_due.then(|| LONGEST_DELAY.min(Duration::from_millis(250 << count.max(0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_failures_are_retried_and_ever_more_slowly() {
        let delay = |count: i32, time: &str| {
            let event =
                json!({ "metadata": {}, "involvedObject": {}, "count": count, "lastTimestamp": time });
            delay_after(&serde_json::from_value(event).unwrap(), "2030-01-01T12:00:01Z".parse().unwrap())
                .map(|delay| delay.as_millis())
        };
        assert_eq!(
            [1, 2, 12, 13].map(|count| delay(count, "2030-01-01T12:00:00Z")),
            [Some(500), Some(1000), Some(8000), None]
        );
        assert_eq!(delay(1, "2030-01-01T11:58:00Z"), None);
    }
}
