//! `helm test`: the daemons are ready, and the API server reaches admission.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use aliquot_crds::{
    Annotations, GpuFractioningConfig, Reason,
    annotations::LIMIT,
    condition::{self, DRA_READY, READY},
    config::{self, AGENT_READY, ConfigSpec},
};
use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::PostParams};
use serde_json::json;

/// It may run straight after the installation.
const READY_TIMEOUT: Duration = Duration::from_mins(4);

pub(crate) async fn verify(client: Client) -> anyhow::Result<()> {
    let deadline = Instant::now() + READY_TIMEOUT;
    let config = loop {
        match working_config(&client).await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_secs(1)).await,
            result => break result?,
        }
    };
    let conditions = config.status.unwrap_or_default().conditions;
    let agents =
        condition::find(&conditions, AGENT_READY).context("the config says nothing of the agents")?;
    ensure!(
        agents.reason != Reason::NoTargetNodes.to_string(),
        "no node shares its GPUs; check the chart's daemonNodeSelector and daemonTolerations"
    );
    tracing::info!("{}", agents.message);
    Ok(())
}

async fn working_config(client: &Client) -> anyhow::Result<GpuFractioningConfig> {
    let config = Api::<GpuFractioningConfig>::all(client.clone()).get(config::NAME).await?;
    let status =
        config.status.as_ref().filter(|status| status.observed_generation == config.metadata.generation);
    let ready = status.and_then(|status| condition::find(&status.conditions, READY));
    let ready = ready.context("the operator has not answered; see the log of the aliquot-operator pods")?;
    ensure!(ready.status == "True", "{}", ready.message);
    if config.spec.dra.enabled {
        let dra = status.and_then(|status| condition::find(&status.conditions, DRA_READY));
        let dra = dra.context("the operator has yet to try the cluster for DRA")?;
        ensure!(dra.status == "True", "{}", dra.message);
    }
    if config.spec.admission.enabled {
        try_admission(client, &config.spec).await?;
    }
    Ok(config)
}

async fn try_admission(client: &Client, config: &ConfigSpec) -> anyhow::Result<()> {
    let key = Annotations::new(config.fractioning_agent.prefix(), &BTreeMap::new()).key("main", LIMIT);
    let submit = async |limit: &str| {
        let pod: Pod = serde_json::from_value(json!({
            "metadata": { "generateName": "aliquot-test-", "annotations": { &key: limit } },
            "spec": { "containers": [{ "name": "main", "image": "none" }] },
        }))?;
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        anyhow::Ok(Api::default_namespaced(client.clone()).create(&dry_run, &pod).await?)
    };
    submit("8Gi").await.context(
        "a fractional pod is refused; check that the API server may reach port 9443 of the operator's pods",
    )?;
    if config.fractioning_agent.fail_open {
        return Ok(());
    }
    match submit("8GB").await {
        Err(refusal) if refusal.to_string().contains(&key) => Ok(()),
        Err(other) => Err(other),
        Ok(_) => bail!("a pod with a bad limit is admitted; see the log of the aliquot-operator pods"),
    }
}
