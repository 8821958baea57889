//! The daemons' HTTP endpoints.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;

/// `/readyz` answers with what `check` says at that moment, and `/healthz` whenever the daemon is not stuck.
pub(crate) fn probes(check: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static) -> Router {
    let answer = async move || check().map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why));
    Router::new().route("/readyz", get(answer)).route("/healthz", get("ok"))
}

/// An address with no host means all of them.
pub(crate) async fn serve(address: &str, routes: Router) -> anyhow::Result<()> {
    let candidates = match address.strip_prefix(':') {
        // The first takes both families, on a node that has IPv6.
        Some(port) => vec![format!("[::]:{port}"), format!("0.0.0.0:{port}")],
        None => vec![address.into()],
    };
    let candidates = candidates.iter().map(|text| text.parse()).collect::<Result<Vec<SocketAddr>, _>>()?;
    let listener = TcpListener::bind(&candidates[..]).await;
    Ok(axum::serve(listener.with_context(|| format!("cannot listen at {address}"))?, routes).await?)
}
