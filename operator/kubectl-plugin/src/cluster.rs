//! The connection to the API server, with errors that say what is missing.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use aliquot_crds::{GpuFractioningConfig, annotations::DEFAULT_PREFIX, config, decode::Decoded};
use anyhow::{Context, anyhow};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;

use crate::screen;

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "connection")]
#[command(next_help_heading = "As in kubectl")]
pub(crate) struct Options {
    /// The namespace of the pods.
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    /// Take pods of every namespace.
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    /// The kubeconfig context to use.
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The user to act as.
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
}

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) all_namespaces: bool,
}

pub(crate) trait Object: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug {}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug> Object for K {}

impl Cluster {
    pub(crate) async fn connect(options: &Options) -> anyhow::Result<Self> {
        let choice = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let load = async {
            anyhow::Ok(match (&options.kubeconfig, &options.context) {
                (Some(file), _) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &choice).await?
                }
                (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
                (None, None) => Config::infer().await?,
            })
        };
        let mut config = load.await.map_err(|error| anyhow!("{error}; check --kubeconfig and --context"))?;
        config.default_namespace = options.namespace.clone().unwrap_or(config.default_namespace);
        config.auth_info.impersonate = options.user.clone().or(config.auth_info.impersonate);
        (config.connect_timeout, config.read_timeout) = (Some(DEADLINE), Some(DEADLINE));
        Ok(Self { client: config.try_into()?, all_namespaces: options.all_namespaces })
    }

    pub(crate) fn everywhere<K: Object>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub(crate) fn here<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    /// The namespace that the user chose, or all of them.
    pub(crate) fn chosen<K: Object + Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        if self.all_namespaces { self.everywhere() } else { self.here() }
    }

    pub(crate) fn beside<K: Object + Resource<Scope = NamespaceResourceScope>>(&self, pod: &Pod) -> Api<K> {
        Api::namespaced(self.client.clone(), pod.metadata.namespace.as_deref().unwrap_or_default())
    }

    /// `None` before Aliquot is installed.
    pub(crate) async fn config(&self) -> anyhow::Result<Option<GpuFractioningConfig>> {
        match self.everywhere().get(config::NAME).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => answer.map(Some).map_err(explain),
        }
    }

    /// Falls back to the default prefix, because a tenant may not read the config. KAI knows only the default anyway.
    pub(crate) async fn annotation_prefix(&self) -> String {
        let config = self.config().await.ok().flatten();
        config.as_ref().map_or(DEFAULT_PREFIX, |config| config.spec.fractioning_agent.prefix()).into()
    }

    /// Lists the objects of another project's kind. The list is empty if that project is not installed.
    pub(crate) async fn foreign(
        &self,
        group: &str,
        kind: &str,
        plural: &str,
    ) -> anyhow::Result<Vec<DynamicObject>> {
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural);
        match Api::all_with(self.client.clone(), &resource).list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(vec![]),
            answer => answer.map(|list| readable(kind, list.items)).map_err(explain),
        }
    }
}

/// Lists the objects that can be read, and warns of each that cannot.
pub(crate) async fn list<K: Object>(api: &Api<K>, selection: ListParams) -> anyhow::Result<Vec<K>> {
    let client = api.clone().into_client();
    let api: Api<Decoded<K>> = match api.namespace() {
        Some(namespace) => Api::namespaced_with(client, namespace, &()),
        None => Api::all(client),
    };
    match api.list(&selection).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            Err(anyhow!("Aliquot is not installed in this cluster; run `kubectl aliquot doctor`"))
        }
        answer => answer.map(|list| readable(&K::kind(&()), list.items)).map_err(explain),
    }
}

/// The warnings go to standard error, so that `-o json` stays valid.
fn readable<K>(kind: &str, objects: Vec<Decoded<K>>) -> Vec<K> {
    let warn = |unreadable| {
        eprintln!("{}", screen::paragraph("warning: ", &format!("{kind} {unreadable}; it is left out")));
    };
    objects.into_iter().filter_map(|object| object.0.map_err(warn).ok()).collect()
}

pub(crate) async fn get<K: Object>(api: &Api<K>, name: &str) -> anyhow::Result<K> {
    let found = api.get_opt(name).await.map_err(explain)?;
    let place = api.namespace().map(|namespace| format!(" in namespace {namespace}; choose another with -n"));
    found.with_context(|| format!("there is no {} {name}{}", K::kind(&()), place.unwrap_or_default()))
}

/// The API server's refusal names the user, the verb and the resource.
pub(crate) fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 403 => {
            anyhow!("a permission is missing: {}", status.message)
        }
        kube::Error::Api(status) => anyhow!(status.message),
        kube::Error::SerdeError(error) => {
            anyhow!(
                "an object cannot be read: {error}; correct it, or use the plugin of the installed release"
            )
        }
        error => anyhow!("cannot reach the API server: {error}"),
    }
}
