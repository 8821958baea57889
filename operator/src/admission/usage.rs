//! Fills in a `GpuUsageReview`. The API server has checked that its user may create one in that namespace, so the
//! answer holds that namespace's containers and nothing else.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use aliquot_crds::{
    GpuFraction, GpuUsageReview,
    usage::{self, Answers, LATE, NO_AGENT, NodeUsage},
};
use axum::body::{Body, to_bytes};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use hyper_util::{client::legacy::Client as HttpClient, rt::TokioExecutor};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource,
    api::{ListParams, ObjectMeta},
    runtime::{WatchStreamExt, reflector::Store, watcher},
};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    call::{Call, Decision},
    patch::Mutation,
};
use crate::{
    cluster::{self, filled},
    daemons::Daemon,
};

/// An agent waits 2 s for a GPU that does not answer.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
const AGENTS_AT_ONCE: usize = 64;
/// Pods are admitted on the same thread, and must not wait for tenants who ask too often.
const REVIEWS_AT_ONCE: usize = 8;
const LARGEST_ANSWER: usize = 1 << 20;

pub(super) struct Agents {
    pods: Store<AgentPod>,
    permits: Semaphore,
}

#[derive(Resource, Clone, Debug, Default, Deserialize)]
#[resource(inherit = Pod)]
#[serde(default)]
struct AgentPod {
    metadata: ObjectMeta,
    spec: Placement,
    status: Address,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Placement {
    #[serde(rename = "nodeName")]
    node: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Address {
    #[serde(rename = "podIP")]
    ip: Option<IpAddr>,
}

impl Agents {
    /// Also returns the stream that must be polled to keep them current.
    pub(super) fn watch(
        client: Client,
        namespace: &str,
    ) -> (Self, impl Stream<Item = watcher::Result<()>> + use<>) {
        let selection = watcher::Config::default().labels(&Daemon::Agent.label_selector()).page_size(100);
        let trim = |AgentPod { metadata, .. }: &mut AgentPod| {
            (metadata.labels, metadata.owner_references) = (None, None);
        };
        let (pods, changes) =
            cluster::cache(cluster::events(Api::namespaced(client, namespace), selection).modify(trim));
        (Self { pods, permits: Semaphore::new(REVIEWS_AT_ONCE) }, changes.map_ok(drop))
    }

    /// By node. During a rollout a node has two agents, and the older one serves it until it ends.
    async fn addresses(&self) -> HashMap<String, IpAddr> {
        let mut pods = filled(&self.pods).await.state();
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        pods.sort_by(|one, other| other.metadata.creation_timestamp.cmp(&one.metadata.creation_timestamp));
        pods.iter().filter_map(|pod| pod.spec.node.clone().zip(pod.status.ip)).collect()
    }
}

pub(super) async fn fill_in(call: Call<GpuUsageReview>) -> Decision {
    let (deadline, namespace, agents) =
        (Instant::now() + REVIEW_TIMEOUT, call.namespace(), &call.context.agents);
    let prepare = async {
        let permit = agents.permits.acquire().await;
        (permit, nodes_in_use(&call.context.client, namespace).await, agents.addresses().await)
    };
    let (_permit, nodes, addresses) =
        timeout_at(deadline, prepare).await.or(Err("the operator is busy; try again"))?;
    let nodes = nodes.map_err(|error| format!("the namespace's fractions cannot be listed: {error}"))?;

    let port = call.config.spec.fractioning_agent.readiness_port;
    let answer = |node: String| {
        let address = addresses.get(&node).map(|&ip| SocketAddr::new(ip, port));
        async move {
            let answer = match address {
                None => Err(NO_AGENT.into()),
                Some(address) => match timeout_at(deadline, ask(address)).await {
                    Ok(answer) => {
                        answer.map_err(|error| format!("its agent cannot be reached: {}", error.root_cause()))
                    }
                    Err(_) => Err(LATE.into()),
                },
            };
            (node, answer.map(|usage| only_of(namespace, usage)))
        }
    };
    let answers: Answers = stream::iter(nodes).map(answer).buffer_unordered(AGENTS_AT_ONCE).collect().await;
    let mut mutation = Mutation::default();
    mutation.add("/spec", &json!({ "nodes": answers }));
    Ok(mutation)
}

async fn nodes_in_use(client: &Client, namespace: &str) -> kube::Result<BTreeSet<String>> {
    let api = Api::<GpuFraction>::namespaced(client.clone(), namespace);
    let statuses =
        cluster::list(&api, &ListParams::default()).await?.into_iter().filter_map(|fraction| fraction.status);
    Ok(statuses.filter(|status| !status.containers.is_empty()).filter_map(|status| status.node).collect())
}

async fn ask(address: SocketAddr) -> anyhow::Result<NodeUsage> {
    let client = HttpClient::builder(TokioExecutor::new()).build_http::<Body>();
    let response = client.get(format!("http://{address}{}", usage::PATH).parse()?).await?;
    Ok(serde_json::from_slice(&to_bytes(Body::new(response.into_body()), LARGEST_ANSWER).await?)?)
}

/// Also drops the totals of each GPU, because they reveal what other namespaces use.
fn only_of(namespace: &str, NodeUsage { nvml_error, mut containers, .. }: NodeUsage) -> NodeUsage {
    containers.retain(|container| container.namespace == namespace);
    NodeUsage { nvml_error, gpus: vec![], containers }
}
