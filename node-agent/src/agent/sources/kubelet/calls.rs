//! Prepares and releases claims.

use std::{sync::Arc, time::Duration};

use aliquot_host::store::ClaimFiles;
use aliquot_model::{Booking, Claim, Observation};
use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, timeout_at};

use super::{
    allocation,
    api::{ClaimName, ClaimsRequest, Device, PrepareResponse, Prepared, UnprepareResponse, Unprepared},
};
use crate::agent::shared::{Agent, text};

/// The kubelet waits 45 s for an answer. After a refusal it waits over a minute before it asks again.
const PREPARE_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Plugin {
    pub(super) agent: Arc<Agent>,
    pub(super) client: Client,
}

impl Plugin {
    pub(super) async fn prepare(self, request: ClaimsRequest) -> PrepareResponse {
        let plugin = &self;
        let answers = request.claims.into_iter().map(async |name| {
            let answer = match plugin.prepare_one(&name).await {
                Ok(claim) => Prepared { devices: plugin.devices(&claim), error: String::new() },
                Err(error) => {
                    tracing::warn!(namespace = name.namespace, claim = name.name, "refused: {error:#}");
                    Prepared { devices: vec![], error: format!("aliquot: {error:#}") }
                }
            };
            (name.uid, answer)
        });
        PrepareResponse { claims: join_all(answers).await.into_iter().collect() }
    }

    /// This needs neither the API server nor the driver, so nothing keeps a pod from ending.
    pub(super) async fn unprepare(self, request: ClaimsRequest) -> UnprepareResponse {
        let mut response = UnprepareResponse::default();
        for ClaimName { namespace, uid, name } in request.claims {
            tracing::info!(namespace, claim = name, "released");
            let error = text(self.release(uid.clone()).await).err().unwrap_or_default();
            response.claims.insert(uid, Unprepared { error });
        }
        response
    }

    async fn prepare_one(&self, name: &ClaimName) -> anyhow::Result<Claim> {
        let (agent, deadline) = (&self.agent, Instant::now() + PREPARE_DEADLINE);
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), &name.namespace);
        let object =
            timeout_at(deadline, api.get(&name.name)).await.context("the API server does not answer")??;
        ensure!(object.uid().as_ref() == Some(&name.uid), "the claim has been replaced; delete the pod");
        let claim = allocation::read(&object, &agent.options.node_name, &agent.options.dra.device_kind)?;

        let mut news = agent.news.subscribe();
        while let Err(refusal) = agent.with_model(|model, now| model.prepare(&claim, now)) {
            if !refusal.may_pass || timeout_at(deadline, news.changed()).await.is_err() {
                bail!(refusal.message);
            }
        }
        agent.model_changed.notify_one();
        // If this fails, the claim keeps its room until the kubelet has tried again or released it.
        let stored = claim.clone();
        agent.blocking(move |agent| agent.claim_files.save(stored)).await??;
        tracing::info!(namespace = claim.namespace, claim = claim.name, mode = %claim.mode, "prepared");
        Ok(claim)
    }

    async fn release(&self, uid: String) -> anyhow::Result<()> {
        self.agent.observe([Observation::ClaimReleased(uid.clone())]);
        self.agent.blocking(move |agent| agent.claim_files.remove(&uid)).await?
    }

    fn devices(&self, claim: &Claim) -> Vec<Device> {
        let device = |Booking { id, gpu, .. }: &Booking| {
            let from_node = (!claim.uses_nvidia_runtime()).then(|| claim.cdi_name(gpu));
            Device {
                requests: vec![id.request.clone()],
                pool: self.agent.options.node_name.clone(),
                name: gpu.device_name(),
                cdi_names: [ClaimFiles::cdi_name(id)].into_iter().chain(from_node).collect(),
            }
        };
        claim.bookings.iter().map(device).collect()
    }
}
