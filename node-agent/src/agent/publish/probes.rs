//! Answers the kubelet's probes, and requests for `/usage` from the kubectl plugin and the operator.

use std::sync::Arc;

use axum::{Json, routing::get};

use super::usage;
use crate::{agent::shared::Agent, http};

pub(in crate::agent) async fn serve(agent: Arc<Agent>) -> anyhow::Result<()> {
    let (address, probed) = (format!(":{}", agent.options.readiness_port), agent.clone());
    let check = move || {
        let verdict = probed.with_model(|model, _| model.readiness());
        if verdict.reason.is_good() { Ok(()) } else { Err(verdict.message) }
    };
    let usage = async move || Json(usage::read(&agent).await.node);
    http::serve(&address, http::probes(check).route(aliquot_crds::usage::PATH, get(usage))).await
}
