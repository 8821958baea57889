//! Keeps the certificates, and tells the API server which pods to send us.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use aliquot_crds::{
    GpuFractioningConfig,
    annotations::{KAI_KEYS, MODE, SHARE_PREFIX},
    config,
};
use futures::{Stream, StreamExt};
use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    core::v1::Secret,
};
use kube::{
    Api, Client, Resource,
    runtime::{Controller, WatchStreamExt, controller::Action, reflector::ObjectRef, watcher},
};
use serde_json::{Value, json};

use super::{NAME, certificates::Certificates};
use crate::{cluster, metrics::measured};

const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);

struct Context {
    client: Client,
    namespace: String,
    lifetime: Duration,
}

pub(crate) async fn keep_registered(client: Client, namespace: &str, lifetime: Duration) {
    fn the_config<K>(_: K) -> [ObjectRef<GpuFractioningConfig>; 1] {
        [ObjectRef::new(config::NAME)]
    }
    fn changes<K: cluster::Object>(api: Api<K>) -> impl Stream<Item = watcher::Result<K>> + Send {
        cluster::events(api, cluster::named(NAME)).touched_objects()
    }
    let (store, configs) = cluster::cache(cluster::config_events(client.clone()));
    let controller = Controller::for_stream(configs, store)
        .watches_stream(changes(Api::<Secret>::namespaced(client.clone(), namespace)), the_config)
        .watches_stream(changes(Api::<MutatingWebhookConfiguration>::all(client.clone())), the_config)
        .watches_stream(changes(Api::<ValidatingWebhookConfiguration>::all(client.clone())), the_config);
    let context = Context { client, namespace: namespace.into(), lifetime: lifetime.max(SHORTEST_LIFETIME) };
    let reconcile = |config, context| measured("admission", reconcile(config, context));
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context)).boxed()).await;
}

async fn unregister(client: Client) -> kube::Result<()> {
    cluster::delete(&Api::<MutatingWebhookConfiguration>::all(client.clone()), NAME).await?;
    cluster::delete(&Api::<ValidatingWebhookConfiguration>::all(client), NAME).await
}

async fn reconcile(config: Arc<GpuFractioningConfig>, context: Arc<Context>) -> kube::Result<Action> {
    let Context { client, namespace, lifetime } = &*context;
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let stored = secrets.get_opt(NAME).await?.as_ref().map(Certificates::in_secret).unwrap_or_default();
    let certificates = stored.renewed(namespace, *lifetime, SystemTime::now());
    let certificates = certificates.map_err(|error| kube::Error::Service(error.into()))?;
    if certificates != stored {
        tracing::info!("renewing the admission certificates");
        cluster::apply(&secrets, NAME, certificates.as_secret()).await?;
    }

    if config.spec.admission.enabled && config.metadata.deletion_timestamp.is_none() {
        let [mutating, validating] = webhooks(config.spec.fractioning_agent.prefix(), namespace, &certificates)
            .map(|webhooks| json!({ "metadata": { "ownerReferences": [config.owner_ref(&())] }, "webhooks": webhooks }));
        cluster::apply(&Api::<MutatingWebhookConfiguration>::all(client.clone()), NAME, mutating).await?;
        cluster::apply(&Api::<ValidatingWebhookConfiguration>::all(client.clone()), NAME, validating).await?;
    } else {
        unregister(client.clone()).await?;
    }
    Ok(Action::requeue(certificates.next_look(*lifetime)))
}

/// Each fails closed, and so is called only where a fraction or a device is being asked for or changed.
fn webhooks(prefix: &str, namespace: &str, certificates: &Certificates) -> [Vec<Value>; 2] {
    let webhook = |name: &str, path: &str, operation: &str, resources: &[&str], condition: String| {
        json!({
            "name": format!("{name}.aliquot.dev"),
            "clientConfig": {
                "service": { "namespace": namespace, "name": NAME, "path": path, "port": 443 },
                "caBundle": certificates.bundle(),
            },
            "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources }],
            "matchConditions": [{ "name": "fraction", "expression": condition }],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 5,
        })
    };
    let is_ours = format!(
        "(k.startsWith({}) || k.startsWith({}) || k in {})",
        json!(prefix),
        json!(SHARE_PREFIX),
        json!(KAI_KEYS)
    );
    let [new, old] =
        ["object", "oldObject"].map(|which| format!("{which}.metadata.?annotations.orValue({{}})"));
    // KAI's reservation pods carry a mode alone.
    let asks = || format!("{new}.exists(k, {is_ours} && !k.endsWith('.{MODE}'))");
    let differs = |one: &str, other: &str| format!("{one}.exists(k, {is_ours} && {one}[?k] != {other}[?k])");
    let changes = format!("{} || {}", differs(&new, &old), differs(&old, &new));

    let mut gate = webhook("gate", "/mutate", "CREATE", &["pods"], asks());
    gate["reinvocationPolicy"] = "IfNeeded".into();
    // A binding's annotations are copied to its pod, and a status update can change them too.
    let creation = webhook("creation", "/validate", "CREATE", &["pods", "pods/binding", "bindings"], asks());
    [vec![gate], vec![creation, webhook("edit", "/validate", "UPDATE", &["pods", "pods/status"], changes)]]
}
