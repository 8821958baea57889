//! The webhook that is called before a part of Aliquot is deleted.

use std::time::Duration;

use aliquot_crds::condition::NODE_READY;
use kube::core::DynamicObject;
use tokio::time::timeout;

use super::{
    call::{Call, Decision},
    patch::Mutation,
};
use crate::{dra, removal::clear_conditions};

/// These two together are shorter than the webhook's timeout, so that the user still gets the warning.
const CLAIMS_DEADLINE: Duration = Duration::from_secs(2);
const REMOVAL_DEADLINE: Duration = Duration::from_secs(22);

/// Delays the deletion until the node conditions are gone. It refuses only if it has seen that pods hold claims, so
/// that no outage can make a deletion hang.
pub(super) async fn delay_deletion(call: Call<DynamicObject>) -> Decision {
    let client = &call.context.client;
    if call.config.spec.dra.enabled
        && let Ok(Err(error)) = timeout(CLAIMS_DEADLINE, dra::check_no_claim_is_held(client.clone())).await
        && error.is::<dra::ClaimsHeld>()
    {
        return Err(error.to_string());
    }
    if call.request.dry_run {
        return Ok(Mutation::default());
    }
    let clear = async { anyhow::Ok(timeout(REMOVAL_DEADLINE, clear_conditions(client.clone())).await??) };
    // A permission error needs no warning. It means that an earlier deletion removed the operator's rights, and the
    // conditions were cleared before that deletion.
    let Some(error) = clear.await.err().filter(|error| !has_lost_rights(error)) else {
        return Ok(Mutation::default());
    };
    let warning =
        format!("Aliquot could not clear its node conditions ({error}); check {NODE_READY} on the GPU nodes");
    tracing::warn!("{warning}");
    Ok(Mutation::of_warnings(vec![warning]))
}

fn has_lost_rights(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if [401, 403].contains(&status.code))
}
