//! One call of a webhook, and what all webhooks have in common.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aliquot_crds::{GpuFractionPolicy, GpuFractioningConfig};
use kube::{
    Client, Resource,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
    runtime::reflector::Store,
};

use super::{patch::Mutation, reservations::Reservations, usage::Agents};
use crate::metrics::METRICS;

/// The API server waits 5 s for most webhooks.
pub(super) const DEADLINE: Duration = Duration::from_secs(4);

/// The changes and warnings of a request that is allowed, or the message of one that is refused.
pub(super) type Decision = Result<Mutation, String>;

/// What the webhooks of one replica share.
pub(super) struct Context {
    pub(super) client: Client,
    pub(super) policies: Store<GpuFractionPolicy>,
    pub(super) reservations: Reservations,
    pub(super) agents: Agents,
}

pub(super) struct Call<K: Resource> {
    pub(super) context: Arc<Context>,
    pub(super) config: Arc<GpuFractioningConfig>,
    pub(super) request: AdmissionRequest<K>,
}

impl<K: Resource> Call<K> {
    pub(super) async fn answer<F: Future<Output = Decision>>(
        self,
        webhook: &'static str,
        decide: fn(Self) -> F,
    ) -> AdmissionReview<DynamicObject> {
        let (started, mut response) = (Instant::now(), AdmissionResponse::from(&self.request));
        let (namespace, name, user) =
            (self.namespace().to_owned(), self.request.name.clone(), self.user().to_owned());
        let allowed = decide(self).await.and_then(|Mutation { operations, warnings }| {
            // The API server drops a warning of several lines.
            response.warnings =
                Some(warnings.iter().flat_map(|text| text.lines()).map(String::from).collect());
            if operations.is_empty() {
                return Ok(response.clone());
            }
            let patch = serde_json::from_value(operations.into()).map_err(|error| error.to_string())?;
            response.clone().with_patch(patch).map_err(|error| error.to_string())
        });
        let outcome = if allowed.is_ok() { "allowed" } else { "refused" };
        METRICS.admissions.get_or_create(&[("webhook", webhook), ("outcome", outcome)]).inc();
        METRICS
            .admission_seconds
            .get_or_create(&[("webhook", webhook)])
            .observe(started.elapsed().as_secs_f64());
        let refuse = |why| {
            tracing::info!(webhook, namespace, name, user, "refused: {why:?}");
            response.deny(why)
        };
        allowed.unwrap_or_else(refuse).into_review()
    }

    pub(super) fn object(&self) -> Result<&K, String> {
        self.request.object.as_ref().ok_or_else(|| "the review has no object".into())
    }

    pub(super) fn namespace(&self) -> &str {
        self.request.namespace.as_deref().unwrap_or_default()
    }

    pub(super) fn user(&self) -> &str {
        self.request.user_info.username.as_deref().unwrap_or_default()
    }

    pub(super) fn prefix(&self) -> &str {
        self.config.spec.fractioning_agent.prefix()
    }
}
