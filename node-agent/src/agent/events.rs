//! Kubernetes Events. Each is about one occasion and is sent once, however often the agent meets that occasion.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use aliquot_crds::{GpuNode, condition::Verdict};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, PostParams},
};
use tokio::sync::mpsc;

use super::grant::GrantKey;

/// The API server forgets an Event after an hour. An occasion that lasts longer is then told again.
const LIFETIME: Duration = Duration::from_hours(1);
const QUEUE: usize = 256;
const DEADLINE: Duration = Duration::from_secs(10);
const RETRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(2), Duration::from_secs(20)];

pub(super) struct Events {
    node_name: String,
    outbox: mpsc::Sender<Event>,
    sent: HashMap<u64, Instant>,
}

impl Events {
    pub(super) fn new(node_name: &str) -> (Self, mpsc::Receiver<Event>) {
        let (outbox, receiver) = mpsc::channel(QUEUE);
        (Self { node_name: node_name.into(), outbox, sent: HashMap::new() }, receiver)
    }

    pub(super) fn on_pod(&mut self, key: &GrantKey, occasion: impl Hash, verdict: &Verdict) {
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(key.namespace.clone()),
            name: Some(key.pod.clone()),
            uid: Some(key.pod_uid.clone()),
            ..ObjectReference::default()
        };
        let GrantKey { namespace, pod: name, container, .. } = key;
        if self.post(pod, (key, occasion), verdict) {
            tracing::info!(namespace, pod = name, container, reason = %verdict.reason, "{}", verdict.message);
        }
    }

    pub(super) fn on_gpu_node(&mut self, uid: &str, verdict: &Verdict) {
        let gpu_node = ObjectReference {
            api_version: Some(GpuNode::api_version(&()).into()),
            kind: Some(GpuNode::kind(&()).into()),
            name: Some(self.node_name.clone()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        };
        if self.post(gpu_node, (uid, &verdict.message), verdict) {
            tracing::info!(reason = %verdict.reason, "{}", verdict.message);
        }
    }

    /// Returns whether the occasion is new.
    fn post(
        &mut self,
        subject: ObjectReference,
        occasion: impl Hash,
        Verdict { reason, message }: &Verdict,
    ) -> bool {
        let mut hasher = DefaultHasher::new();
        (reason.to_string(), occasion).hash(&mut hasher);
        let id = hasher.finish();
        self.sent.retain(|_, sent| sent.elapsed() < LIFETIME);
        if self.sent.contains_key(&id) {
            return false;
        }
        self.sent.insert(id, Instant::now());

        // The name comes from the occasion, so the API server turns away a repeat after a restart of the agent.
        let metadata = ObjectMeta {
            name: Some(format!("aliquot.{id:016x}")),
            namespace: subject.namespace.clone().or_else(|| Some("default".into())),
            ..ObjectMeta::default()
        };
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata,
            involved_object: subject,
            type_: Some(if reason.is_good() { "Normal" } else { "Warning" }.into()),
            reason: Some(reason.to_string()),
            message: Some(message.clone()),
            source: Some(EventSource {
                component: Some("aliquot-agent".into()),
                host: Some(self.node_name.clone()),
            }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Event::default()
        };
        if self.outbox.try_send(event).is_err() {
            tracing::warn!("too many Events are waiting for the API server; that one is only logged");
        }
        true
    }
}

pub(super) async fn send(mut outbox: mpsc::Receiver<Event>, client: Client) -> anyhow::Result<()> {
    while let Some(event) = outbox.recv().await {
        let api = Api::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
        for wait in RETRIES {
            tokio::time::sleep(wait).await;
            match tokio::time::timeout(DEADLINE, api.create(&PostParams::default(), &event)).await {
                Ok(Ok(_)) => break,
                Ok(Err(kube::Error::Api(refusal))) if refusal.code < 500 => {
                    if !refusal.is_already_exists() {
                        tracing::warn!("an Event was refused: {}", refusal.message);
                    }
                    break;
                }
                _ => tracing::warn!("cannot reach the API server to send an Event"),
            }
        }
    }
    anyhow::bail!("the queue of Events closed")
}
