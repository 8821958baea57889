//! Takes the Ready condition off the nodes before any part of Aliquot is deleted.
//!
//! A condition left `True` would have KAI place pods that nothing caps. Helm, kubectl and Argo CD each delete in
//! an order of their own, and may take the operator's rights first. So the API server calls a webhook before it
//! deletes a part that the operator needs, and the webhook answers once the conditions are gone. Unlike a
//! finalizer, it cannot make a deletion hang: the API server goes ahead if nobody answers.
//!
//! Any replica may get the call, but only the leader writes conditions. The replica tells the leader through an
//! annotation on the config object. That expires, so the conditions return if Aliquot stays installed after all.

use std::time::Duration;

use aliquot_crds::{GpuFractioningConfig, config};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::nodes;

const STARTED_AT: &str = "aliquot.dev/removal-started-at";
/// How long the conditions stay off the nodes after a part was deleted.
const DURATION: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(250);

/// How long the conditions must still stay off the nodes, or `None` if no removal is under way.
pub(crate) fn time_left(config: &GpuFractioningConfig, now: Timestamp) -> Option<Duration> {
    let started: Timestamp = config.annotations().get(STARTED_AT)?.parse().ok()?;
    // The replica that wrote the time may have a clock that is ahead of this one.
    DURATION.checked_sub(now.duration_since(started).unsigned_abs())
}

/// Asks the leader to remove the conditions, and returns when no selected node is Ready.
pub(crate) async fn clear_conditions(client: Client) -> kube::Result<()> {
    let configs = Api::<GpuFractioningConfig>::all(client.clone());
    let Some(config) = configs.get_opt(config::NAME).await? else { return Ok(()) };
    // The API server calls the webhook again if the object that it is deleting has changed. Writing the config on
    // every call could therefore loop for ever.
    let now = Timestamp::now();
    if time_left(&config, now).is_none_or(|left| left < DURATION / 2) {
        tracing::info!("a part of Aliquot is being deleted, so the node conditions are removed first");
        let patch = Patch::Merge(json!({ "metadata": { "annotations": { STARTED_AT: now.to_string() } } }));
        configs.patch(config::NAME, &PatchParams::default(), &patch).await?;
    }
    while nodes::count_ready(client.clone(), &config.spec).await? > 0 {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aliquot_crds::config::ConfigSpec;

    use super::*;

    #[test]
    fn a_removal_expires_and_a_wrong_time_cannot_keep_nodes_out_for_long() {
        let left = |started: &str| {
            let mut config = GpuFractioningConfig::new(config::NAME, ConfigSpec::default());
            config.annotations_mut().insert(STARTED_AT.into(), started.into());
            time_left(&config, "2030-01-01T12:00:00Z".parse().unwrap()).map(|left| left.as_secs())
        };
        assert_eq!(left("2030-01-01T11:59:50Z"), Some(50));
        assert_eq!(left("2030-01-01T12:00:02Z"), Some(58));
        assert_eq!(["2030-01-01T11:58:00Z", "2031-01-01T12:00:00Z", "soon"].map(left), [None; 3]);
    }
}
