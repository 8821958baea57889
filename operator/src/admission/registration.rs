//! Keeps the certificates, and tells the API server which pods to send us.

use std::{
    collections::BTreeSet,
    future, mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aliquot_crds::{GpuFractionPolicy, GpuFractioningConfig, config};
use futures::{Stream, StreamExt};
use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    core::v1::Secret,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::Action,
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;

use super::{NAME, certificates::Certificates, webhooks::Webhooks};
use crate::{cluster, metrics::measured};

const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);

struct Context {
    client: Client,
    namespace: String,
    lifetime: Duration,
    policies: Store<GpuFractionPolicy>,
}

pub(crate) async fn keep_registered(client: Client, namespace: &str, lifetime: Duration) {
    fn the_config<K>(_: K) -> [ObjectRef<GpuFractioningConfig>; 1] {
        [ObjectRef::new(config::NAME)]
    }
    fn changes<K: cluster::Object>(api: Api<K>) -> impl Stream<Item = watcher::Result<K>> + Send {
        cluster::events(api, cluster::named(NAME)).touched_objects()
    }
    let (store, configs) = cluster::cache(cluster::config_events(client.clone()));
    let (policies, policy_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), watcher::Config::default()));
    let (cached, mut known) = (policies.clone(), BTreeSet::new());
    let namespace_changes = policy_changes.filter(move |_| {
        let now = namespaces_of(&cached);
        future::ready(mem::replace(&mut known, now) != known)
    });
    let controller = Controller::for_stream(configs, store)
        .watches_stream(namespace_changes, the_config)
        .watches_stream(changes(Api::<Secret>::namespaced(client.clone(), namespace)), the_config)
        .watches_stream(changes(Api::<MutatingWebhookConfiguration>::all(client.clone())), the_config)
        .watches_stream(changes(Api::<ValidatingWebhookConfiguration>::all(client.clone())), the_config);
    let context =
        Context { client, namespace: namespace.into(), lifetime: lifetime.max(SHORTEST_LIFETIME), policies };
    let reconcile = |config, context| measured("admission", reconcile(config, context));
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context)).boxed()).await;
}

fn namespaces_of(policies: &Store<GpuFractionPolicy>) -> BTreeSet<String> {
    policies.state().iter().filter_map(|policy| policy.namespace()).collect()
}

async fn unregister(client: Client) -> kube::Result<()> {
    cluster::delete(&Api::<MutatingWebhookConfiguration>::all(client.clone()), NAME).await?;
    cluster::delete(&Api::<ValidatingWebhookConfiguration>::all(client), NAME).await
}

async fn reconcile(config: Arc<GpuFractioningConfig>, context: Arc<Context>) -> kube::Result<Action> {
    let Context { client, namespace, lifetime, policies } = &*context;
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let secret = secrets.get_opt(NAME).await?;
    let stored = secret.as_ref().map(Certificates::in_secret).unwrap_or_default();
    let mut secret_uid = secret.and_then(|secret| secret.uid());
    let certificates = stored.renewed(namespace, *lifetime, SystemTime::now());
    let certificates = certificates.map_err(|error| kube::Error::Service(error.into()))?;
    if certificates != stored {
        tracing::info!("renewing the admission certificates");
        secret_uid = cluster::apply(&secrets, NAME, certificates.as_secret()).await?.uid();
    }

    if config.spec.admission.enabled && config.metadata.deletion_timestamp.is_none() {
        let webhooks = Webhooks {
            prefix: config.spec.fractioning_agent.prefix(),
            dra: &config.spec.dra,
            namespace,
            certificates: &certificates,
            secret_uid: &secret_uid.unwrap_or_default(),
            with_policy: namespaces_of(cluster::filled(policies).await),
        };
        let [mutating, validating] = [webhooks.mutating(), webhooks.validating()]
            .map(|webhooks| json!({ "metadata": { "ownerReferences": [config.owner_ref(&())] }, "webhooks": webhooks }));
        cluster::apply(&Api::<MutatingWebhookConfiguration>::all(client.clone()), NAME, mutating).await?;
        cluster::apply(&Api::<ValidatingWebhookConfiguration>::all(client.clone()), NAME, validating).await?;
    } else {
        unregister(client.clone()).await?;
    }
    Ok(Action::requeue(certificates.check_interval(*lifetime)))
}
