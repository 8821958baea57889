//! The endpoint behind a daemon's readiness probe.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;

/// Answers `/readyz` with what `check` says at that moment.
pub(crate) async fn serve(
    port: u16,
    check: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    // The first takes both families, on a node that has IPv6.
    let addresses =
        [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    let listener =
        TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))?;
    let answer = async move || check().map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why));
    Ok(axum::serve(listener, Router::new().route("/readyz", get(answer))).await?)
}
