//! Resource claims, through which the stock scheduler books a part of a GPU.
//!
//! A prepared claim holds room on its GPUs. A container that uses it then gets an ordinary grant within that room.

use aliquot_crds::{Fraction, GpuUuid, Mebibytes, Share, annotations::MODE};

use super::{health, offers, sickness};
use crate::{
    prelude::*,
    state::State,
    values::{Booking, Claim, GrantId, RequestId, Terms, Time},
};

/// The kubelet may hear of a pod before the agent does, so a claim counts as abandoned only after this long.
const GRACE: Duration = Duration::from_mins(1);

/// Why a claim cannot be prepared.
#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub message: String,
    /// Whether it is worth asking again in a moment, as when the GPU's last pod is still stopping.
    pub may_pass: bool,
}

impl State {
    /// Books the claim. The scheduler has checked it, but a forced deletion frees a pod's booking while it still runs.
    pub fn prepare(&mut self, claim: &Claim, now: Time) -> Result<(), Refusal> {
        // A restarted kubelet asks again for the claims of running pods.
        let known = self.claims.prepared.get(&claim.uid);
        if !known.is_some_and(|known| !known.is_abandoned && known.claim.bookings == claim.bookings) {
            offers::check_node(self).map_err(|fault| Refusal {
                may_pass: fault.reason == aliquot_crds::Reason::AgentNotReady,
                message: fault.message,
            })?;
            for Booking { gpu, .. } in &claim.bookings {
                (health::check_gpu(&self.gpus, gpu).and_then(|()| offers::check_gpu(self, gpu)))
                    .and_then(|()| sickness::check_open(self, gpu))
                    .map_err(|message| Refusal { message, may_pass: false })?;
                check_room(self, claim, gpu).map_err(|why| Refusal {
                    message: format!(
                        "{why}; the pod starts when that has changed, or delete it to have it placed again"
                    ),
                    may_pass: true,
                })?;
            }
        }
        self.claims.insert(claim.clone(), now);
        self.review_soon(now);
        Ok(())
    }

    /// The GPUs of these requests.
    pub fn claimed_gpus(&self, requests: &[RequestId]) -> Vec<GpuUuid> {
        requests.iter().flat_map(|id| bookings_of(self, id)).map(|(_, booking)| booking.gpu.clone()).collect()
    }
}

fn check_room(state: &State, claim: &Claim, gpu: &GpuUuid) -> Result<(), String> {
    let others = || state.claims.on(gpu).filter(|(other, _)| other.uid != claim.uid);
    if let Some((other, _)) = others().find(|(other, _)| other.mode != claim.mode) {
        return Err(format!("{gpu} is shared in {} mode, and modes cannot mix on one GPU", other.mode));
    }
    let all =
        || claim.bookings.iter().filter(|own| own.gpu == *gpu).chain(others().map(|(_, booking)| booking));
    let memory: Mebibytes = all().map(|booking| booking.memory).sum();
    let allocatable = state.gpus.known.get(gpu).map_or(Mebibytes(0), |gpu| gpu.description.allocatable);
    if memory > allocatable {
        return Err(format!("the claims on {gpu} would add up to {memory}, and it has {allocatable}"));
    }
    match all().map(|booking| booking.compute_percent).sum::<u32>() {
        compute @ 101.. => Err(format!("the claims on {gpu} would add up to {compute}% of its compute")),
        _ => Ok(()),
    }
}

fn bookings_of<'a>(state: &'a State, id: &'a RequestId) -> impl Iterator<Item = (&'a Claim, &'a Booking)> {
    let claim = state.claims.prepared.get(&id.claim_uid).map(|prepared| &prepared.claim);
    let all = claim.into_iter().flat_map(|claim| claim.bookings.iter().map(move |booking| (claim, booking)));
    all.filter(move |(_, booking)| booking.id == *id)
}

/// The terms of a container that uses these requests. With no annotations, it is held to what they have booked.
pub(crate) fn terms(
    state: &State,
    id: &GrantId,
    sandbox_id: &str,
    requests: &[RequestId],
    asked: Option<&Fraction>,
) -> Result<Terms, String> {
    let used: Vec<_> = requests.iter().flat_map(|request| bookings_of(state, request)).collect();
    let is_known = |request: &RequestId| {
        used.iter().any(|(claim, booking)| booking.id == *request && claim.namespace == id.namespace)
    };
    let Some(&(first, _)) = used.first().filter(|_| requests.iter().all(is_known)) else {
        return Err(
            "the agent has no record of the container's claim; delete the pod, so that it is placed again"
                .into(),
        );
    };
    let gpus: Vec<_> = used.iter().map(|(_, booking)| booking.gpu.clone()).collect();
    if gpus.iter().collect::<BTreeSet<_>>().len() < gpus.len()
        || used.iter().any(|(claim, _)| claim.mode != first.mode)
    {
        return Err("the container's claims repeat a GPU or differ in mode, and it can have only one fraction of each \
                    GPU and one mode; use one claim, with distinctAttribute: gpu.aliquot.dev/uuid"
            .into());
    }
    if let Some(asked) = asked.filter(|asked| asked.mode != first.mode) {
        return Err(format!(
            "the annotations ask for {}, and claim {} is for {}; set the container's {MODE} to match",
            asked.mode, first.name, first.mode
        ));
    }

    // A container has one limit for all its GPUs.
    let memory = used.iter().map(|(_, booking)| booking.memory).min().unwrap_or_default();
    let compute =
        used.iter().map(|(_, booking)| booking.compute_percent).min().filter(|&percent| percent > 0);
    let share = compute.map(|percent| Share::of(percent.into(), 100));
    let whole = Fraction {
        request: memory,
        limit: memory,
        mode: first.mode,
        gpus: vec![],
        share,
        options: aliquot_crds::Options::default(),
    };
    let for_runtime = used.iter().filter(|(claim, _)| claim.uses_nvidia_runtime());
    Ok(Terms {
        gpus,
        devices: for_runtime.map(|(claim, booking)| claim.cdi_name(&booking.gpu)).collect(),
        bookings: used.iter().map(|&(_, booking)| booking.clone()).collect(),
        ..Terms::new(id.clone(), sandbox_id.into(), asked.unwrap_or(&whole))
    })
}

pub(crate) fn load(state: &mut State, claims: Vec<Claim>, now: Time) {
    for claim in claims {
        state.claims.insert(claim, now);
    }
}

pub(crate) fn release(state: &mut State, uid: &str, now: Time) {
    state.claims.prepared.remove(uid);
    state.review_soon(now);
}

/// Frees the room of claims that the kubelet has forgotten, as it does when its own state is deleted.
pub(crate) fn review(state: &mut State, now: Time) {
    let Some(pods) = state.pods.seen().filter(|_| state.is_synchronized()) else { return };
    let live_pods = pods.values().filter(|pod| !pod.has_ended);
    let named: BTreeSet<_> =
        live_pods.flat_map(|pod| &pod.claims).map(|(namespace, name)| (namespace, name)).collect();
    let bookings = state.grants.values().flat_map(|grant| &grant.terms.bookings);
    let granted: BTreeSet<_> = bookings.map(|booking| &booking.id.claim_uid).collect();
    for prepared in state.claims.prepared.values_mut() {
        let Claim { uid, namespace, name, .. } = &prepared.claim;
        let is_used = granted.contains(uid) || named.contains(&(namespace, name));
        prepared.is_abandoned = !is_used && now >= prepared.at + GRACE;
    }
}

#[cfg(test)]
mod tests;
