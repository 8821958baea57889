//! What guards tell the agent through their ledgers. A tenant can write anything there, so nothing here is evidence.

use std::mem;

use aliquot_crds::{Mebibytes, Reason, annotations::ROOM_FOR_A_CONTEXT, condition::Verdict};
use aliquot_ledger::Notices;

use super::{
    events::Events,
    grant::{Grant, GrantKey},
    node::{Node, Tenant},
};

/// Tells pods of new refusals. Returns the ids of the containers that have a new claim.
pub(super) fn read_all(node: &mut Node) -> Vec<String> {
    let mut claimants = vec![];
    for (id, tenant) in node.tenants.iter_mut().filter(|(_, tenant)| tenant.adjusted) {
        let (Some(grant), Some(notices)) = (node.grants.get(&tenant.key), node.store.notices(&tenant.key))
        else {
            continue;
        };
        tell_of_refusals(tenant, grant, notices, &mut node.events);
        if mem::replace(&mut tenant.claims_seen, notices.claims) != notices.claims
            && notices.claimed_bytes > 0
        {
            claimants.push(id.clone());
        }
    }
    claimants
}

/// The same for one container, before its limit changes or its ledger goes.
pub(super) fn report_refusals(node: &mut Node, key: &GrantKey) {
    let tenant = node.tenants.values_mut().find(|tenant| tenant.adjusted && &tenant.key == key);
    if let (Some(tenant), Some(grant), Some(notices)) =
        (tenant, node.grants.get(key), node.store.notices(key))
    {
        tell_of_refusals(tenant, grant, notices, &mut node.events);
    }
}

fn tell_of_refusals(tenant: &mut Tenant, grant: &Grant, notices: Notices, events: &mut Events) {
    if mem::replace(&mut tenant.refusals_seen, notices.refusals) != notices.refusals {
        // Frameworks run into a limit again and again, so one Event stands for all refusals under it.
        events.on_pod(&grant.key, grant.limit.0, &refusal(grant, notices));
    }
}

fn refusal(grant: &Grant, notices: Notices) -> Verdict {
    let (container, limit) = (&grant.key.container, grant.limit);
    if limit < ROOM_FOR_A_CONTEXT {
        return Reason::GpuMemoryLimitTooSmall.because(format_args!(
            "container {container} reached its GPU memory limit of {limit}. A CUDA context alone takes up \
             to about 520Mi for each process, so CUDA may not start at all; raise gpu-memory.limit to 1Gi or \
             more"
        ));
    }
    let [asked, used] =
        [notices.refused_bytes, notices.used_at_refusal].map(Mebibytes::from_bytes_rounding_up);
    Reason::GpuMemoryLimitReached.because(format_args!(
        "container {container} was refused {asked} of GPU memory with {used} of its {limit} in use; if it \
         needs more, raise gpu-memory.limit, which takes effect without a restart"
    ))
}
