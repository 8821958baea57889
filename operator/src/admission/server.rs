//! The HTTPS server that the API server calls. It has a thread of its own, so that no controller holds it up.

use std::{
    future,
    pin::pin,
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, SystemTime},
};

use aliquot_crds::GpuFractioningConfig;
use anyhow::Context as _;
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, RawPathParams, State},
    http::StatusCode,
    routing::{MethodRouter, post},
};
use futures::{StreamExt, TryStreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client, Resource,
    core::admission::AdmissionReview,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{net::TcpListener, sync::oneshot, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use super::{
    NAME, advice,
    call::{Call, Context, DEADLINE, Decision},
    certificates::Certificates,
    pods, policies, removal,
    reservations::Reservations,
    usage::{self, Agents},
};
use crate::cluster::{self, filled};

/// A review holds a pod twice, and the API server takes one of up to 3 MiB.
const LARGEST_REVIEW: usize = 7 << 20;

#[derive(Default)]
pub(crate) struct Server {
    config: RwLock<Option<Arc<GpuFractioningConfig>>>,
    certificates: RwLock<Certificates>,
    /// The last part of the paths that only the API server may call.
    secret_uid: RwLock<Option<String>>,
}

type Shared = (Arc<Server>, Arc<Context>);

impl Server {
    /// Starts the server. The returned channel receives the error that stops it.
    pub(crate) fn spawn(
        self: Arc<Self>,
        listener: std::net::TcpListener,
        namespace: String,
    ) -> anyhow::Result<oneshot::Receiver<anyhow::Result<()>>> {
        let (sender, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let run = async move { Box::pin(self.run(TcpListener::from_std(listener)?, &namespace)).await };
        std::thread::Builder::new()
            .name("admission".into())
            .spawn(move || sender.send(runtime.block_on(run)))?;
        Ok(stopped)
    }

    async fn run(self: Arc<Self>, listener: TcpListener, namespace: &str) -> anyhow::Result<()> {
        let client = Client::try_default().await?;
        let (policies, policy_changes) =
            cluster::cache(cluster::events(Api::all(client.clone()), watcher::Config::default()));
        let (agents, agent_changes) = Agents::watch(client.clone(), namespace);
        let context = Arc::new(Context { client, policies, reservations: Reservations::default(), agents });
        let caches = stream::select(policy_changes.map_ok(drop), agent_changes)
            .inspect_err(cluster::report_failed_watch)
            .for_each(|_| future::ready(()));
        // Load the config only after the policies. A replica answers no review until it has the config, so no pod is
        // judged without its namespace's policies.
        let follow = async {
            filled(&context.policies).await;
            self.follow(context.client.clone(), namespace).await
        };
        tokio::select! {
            () = caches => anyhow::bail!("the watches for admission ended"),
            result = follow => result,
            result = self.clone().accept(listener, context.clone()) => result,
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.config().is_some() && self.acceptor().is_ok()
    }

    fn config(&self) -> Option<Arc<GpuFractioningConfig>> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Builds the TLS settings for each connection. That is cheap enough, since the API server keeps its connections.
    fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let certificates = self.certificates.read().unwrap_or_else(PoisonError::into_inner);
        let current = certificates.to_serve(SystemTime::now()).context("there is no certificate yet")?;
        let chain = vec![CertificateDer::from_pem_slice(current.pem.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(current.key_pem.as_bytes())?;
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is what the Kubernetes client uses"
        )]
        let provider = tokio_rustls::rustls::crypto::ring::default_provider();
        let builder =
            ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_no_client_auth().with_single_cert(chain, key)?).into())
    }

    async fn follow(&self, client: Client, namespace: &str) -> anyhow::Result<()> {
        let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
        let mut secrets = pin!(cluster::events(secrets, cluster::named(NAME)).applied_objects());
        let mut configs = pin!(cluster::config_events(client.clone()).applied_objects());
        let Self { config, certificates, secret_uid } = self;
        loop {
            let seen = tokio::select! {
                Some(new) = configs.next() => new.map(|new| {
                    *config.write().unwrap_or_else(PoisonError::into_inner) = Some(new.into());
                }),
                Some(new) = secrets.next() => new.map(|new| {
                    *certificates.write().unwrap_or_else(PoisonError::into_inner) = Certificates::in_secret(&new);
                    *secret_uid.write().unwrap_or_else(PoisonError::into_inner) = new.metadata.uid;
                }),
                else => anyhow::bail!("the watches for admission ended"),
            };
            if let Err(error) = seen {
                cluster::report_failed_watch(&error);
            }
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, context: Arc<Context>) -> anyhow::Result<()> {
        let routes = Router::new()
            .route("/mutate", webhook("mutate", pods::mutate))
            .route("/validate", webhook("validate", pods::validate))
            .route("/claim", webhook("claim", policies::admit_claim))
            .route("/policy", webhook("policy", policies::validate))
            .route("/advise", webhook("advise", advice::advise))
            .route("/usage/{secret_uid}", webhook("usage", usage::fill_in))
            .route("/removal/{secret_uid}", webhook("removal", removal::delay_deletion));
        let routes = routes.layer(DefaultBodyLimit::max(LARGEST_REVIEW)).with_state((self.clone(), context));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (acceptor, service) = (self.acceptor(), TowerToHyperService::new(routes.clone()));
            let serve = async move {
                stream.set_nodelay(true)?;
                let secured = timeout(DEADLINE, acceptor?.accept(stream)).await??;
                anyhow::Ok(http1::Builder::new().serve_connection(TokioIo::new(secured), service).await?)
            };
            tokio::spawn(async {
                serve.await.inspect_err(|error| tracing::debug!("a connection failed: {error:#}"))
            });
        }
    }
}

fn webhook<K, F>(name: &'static str, decide: fn(Call<K>) -> F) -> MethodRouter<Shared>
where
    K: Resource + DeserializeOwned + Send + 'static,
    F: Future<Output = Decision> + Send + 'static,
{
    post(
        move |State((server, context)): State<Shared>,
              path: RawPathParams,
              Json(review): Json<AdmissionReview<K>>| async move {
            let secret_uid = server.secret_uid.read().unwrap_or_else(PoisonError::into_inner).clone();
            if path.iter().any(|(_, given)| Some(given) != secret_uid.as_deref()) {
                return Err(StatusCode::NOT_FOUND);
            }
            let config = server.config().ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
            let request = review.try_into().or(Err(StatusCode::BAD_REQUEST))?;
            Ok(Json(Call { context, config, request }.answer(name, decide).await))
        },
    )
}
