//! The quota's arithmetic.
//!
//! Admission adds each increase to `status.used`, and leaves a reservation, in one compare-and-swap. The leader
//! drops a reservation only in the write that counts its object. So whatever was admitted is always counted.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_crds::{
    Mebibytes,
    policy::{Charge, GpuFractionPolicyStatus, Reservation},
};

use super::{
    accounts::{Account, Entry},
    rules::Rules,
};

/// This keeps the status far below the size of object that the API server stores.
const MOST_RESERVATIONS: usize = 2000;

/// Adds the reservation to the status, or says why there is no room. `before` is the object's charge before an edit.
pub(crate) fn reserve(
    policies: &[Rules],
    status: &mut GpuFractionPolicyStatus,
    mut wanted: Reservation,
    before: Charge,
) -> Result<(), String> {
    // The API server asks again if the object changed while it was being edited.
    let earlier = status.reservations.iter().position(|other| other.uid == wanted.uid);
    let reserved = earlier.map(|index| status.reservations[index].charge).unwrap_or_default();
    let (used, increase) = (status.used.unwrap_or_default(), wanted.charge.above(before.max(reserved)));
    check_room(policies, used, increase)?;
    if status.reservations.len() >= MOST_RESERVATIONS {
        return Err("too many pods are being created in this namespace at once; try again in a minute".into());
    }
    wanted.charge = wanted.charge.max(reserved);
    status.reservations.retain(|other| other.uid != wanted.uid);
    status.reservations.push(wanted);
    status.used = Some(used + increase);
    Ok(())
}

pub(crate) fn check_room(policies: &[Rules], used: Charge, increase: Charge) -> Result<(), String> {
    for (policy, quota) in policies.iter().filter_map(|policy| Some((policy, policy.quota?))) {
        for (figure, quota, used, increase) in [
            ("request", quota.request, used.request, increase.request),
            ("limit", quota.limit, used.limit, increase.limit),
        ] {
            let Some(quota) = quota else { continue };
            let left = quota.saturating_sub(used);
            if increase > left {
                return Err(policy.refusal(format_args!(
                    "this adds {increase} to the namespace's {figure}s, which are {used}, and quota.{figure} is \
                     {quota}, so {left} is left; ask for less, or wait for a pod to end"
                )));
            }
        }
    }
    Ok(())
}

/// What the stored objects and the open reservations add up to.
pub(super) fn count<'a>(
    account: Account<'a>,
    reservations: impl Iterator<Item = &'a Reservation>,
    largest_gpu: Mebibytes,
) -> Charge {
    // A claim that admission added is already charged to its pod. If several claims say that they are the same one,
    // only the first is exempt.
    let mut paid = BTreeSet::new();
    let mut is_paid = |claim: &'a Entry| {
        claim.made_for.as_ref().is_some_and(|made_for| {
            let shape = account.pods.get(&made_for.pod_uid).and_then(|pod| pod.demand.claim(&made_for.name));
            shape.is_some_and(|shape| claim.demand.is_within(shape))
                && paid.insert((&made_for.pod_uid, &made_for.name))
        })
    };
    let stored = account.pods.iter().chain(account.claims.iter().filter(|(_, claim)| !is_paid(claim)));
    let mut charges: BTreeMap<_, _> =
        stored.map(|(uid, entry)| (uid, entry.demand.charge(largest_gpu))).collect();
    for Reservation { uid, charge, .. } in reservations {
        let counted = charges.entry(uid).or_default();
        *counted = counted.max(*charge);
    }
    charges.into_values().sum()
}
