//! The life of one operator replica.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use aliquot_crds::config::GoDuration;
use anyhow::{Context, anyhow};
use axum::{Router, http::StatusCode, routing::get};
use futures::future::OptionFuture;
use kube::Client;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    admission::{self, Server},
    daemons::{self, Installation},
    dra, fractions,
    leader::Candidate,
    metrics::{self, METRICS},
    nodes,
};

/// The Service takes a moment to stop sending reviews to a pod that is ending.
const DRAIN: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    installation: Installation,
    /// The port that answers /healthz and /readyz.
    #[arg(long, default_value_t = 8081)]
    health_port: u16,
    /// The port that answers /metrics. 0 means none.
    #[arg(long, default_value_t = 8080)]
    metrics_port: u16,
    /// The port that the API server calls for admission.
    #[arg(long, default_value_t = 9443)]
    admission_port: u16,
    /// How long each admission certificate lasts. The next is made halfway through.
    #[arg(long, default_value = "2160h", value_parser = GoDuration::parse)]
    certificate_lifetime: Duration,
    /// Run the controllers only while holding the lease. Turn this off only for a single replica.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    leader_elect: bool,
    /// This replica's name in the lease.
    #[arg(long, env = "HOSTNAME", default_value = "aliquot-operator")]
    identity: String,
}

pub(crate) async fn run(client: Client, options: Options) -> anyhow::Result<()> {
    let namespace = &options.installation.namespace;
    let server = Arc::new(Server::default());
    let serving =
        server.clone().spawn(listen(options.admission_port).await?.into_std()?, namespace.clone())?;
    let is_ready =
        async move || if server.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let health = Router::new().route("/healthz", get("ok")).route("/readyz", get(is_ready));
    let metrics = Router::new().route("/metrics", get(metrics::scrape));
    let metrics =
        OptionFuture::from((options.metrics_port != 0).then(|| serve(options.metrics_port, metrics)));

    let mut candidate =
        options.leader_elect.then(|| Candidate::new(client.clone(), namespace, options.identity.clone()));
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        stopped = control_while_leading(candidate.as_mut(), &client, &options) => return Err(anyhow!("the {stopped} controller stopped")),
        result = serve(options.health_port, health) => return result,
        Some(result) = metrics => return result,
        result = serving => return result?,
        _ = terminate.recv() => {}
    }
    tokio::join!(OptionFuture::from(candidate.as_ref().map(Candidate::resign)), tokio::time::sleep(DRAIN));
    Ok(())
}

async fn control_while_leading(
    candidate: Option<&mut Candidate>,
    client: &Client,
    options: &Options,
) -> &'static str {
    let Some(candidate) = candidate else { return Box::pin(control(client, options)).await };
    loop {
        if let Some(stopped) = candidate.lead(Box::pin(control(client, options))).await {
            return stopped;
        }
        METRICS.set_leader(false);
    }
}

/// Returns the name of a controller that stopped, which none should. Dropping this stops them all.
async fn control(client: &Client, options: &Options) -> &'static str {
    let namespace = &options.installation.namespace;
    METRICS.set_leader(true);
    let dra_conditions = watch::Sender::new(None);
    let (node_cache, node_changes) = nodes::watch(client.clone());
    tokio::select! {
        () = daemons::run(client.clone(), options.installation.clone(), dra_conditions.subscribe()) => "DaemonSet",
        () = dra::run(client.clone(), namespace, &dra_conditions) => "DRA",
        () = nodes::run(client.clone(), namespace, node_cache.clone(), node_changes) => "node",
        () = fractions::run(client.clone(), node_cache) => "GpuFraction",
        () = admission::keep_registered(client.clone(), namespace, options.certificate_lifetime) => "admission",
    }
}

async fn serve(port: u16, routes: Router) -> anyhow::Result<()> {
    Ok(axum::serve(listen(port).await?, routes).await?)
}

async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    // The first address accepts both IPv4 and IPv6. The second is the fallback for a pod without IPv6.
    let addresses =
        [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}
