//! Whether a request fits on its GPUs. Creation, resizing and rebuilding all ask here.
//!
//! The scheduler has checked this already, but it can race with an edit or a forced deletion. Like the scheduler,
//! this books against the whole size of the card. What the driver and MPS take of it is reported, and refuses nobody.
//! A container under a claim must also fit in what the claim has booked.

use aliquot_crds::{ComputeMode, GpuUuid, Mebibytes, Reason, Share, condition::Verdict, gpu_node::Gpu};

use crate::{
    prelude::*,
    state::{Grant, State},
    values::{Booking, GrantId, Terms},
};

/// Whose requests count besides those that have been granted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Counting {
    Granted,
    /// Also the pods that are bound to the node and have not started. A raised request must leave room for them,
    /// because the scheduler placed them without knowing of the raise.
    AlsoBound,
}

pub(crate) enum Misfit {
    /// Room may come free.
    OnGpu(String),
    /// The message has its own advice.
    InClaim(String),
}

impl Misfit {
    pub(crate) fn with_advice(self, advice_for_a_full_gpu: &str) -> String {
        match self {
            Self::OnGpu(why) => format!("{why}; {advice_for_a_full_gpu}"),
            Self::InClaim(message) => message,
        }
    }
}

/// One container's request on one GPU.
#[derive(Clone, Copy)]
struct Entry<'a> {
    pod_uid: &'a str,
    request: Mebibytes,
    /// An init container runs before the others of its pod, so they can use the same memory.
    runs_alone: bool,
}

/// Checks that the container may have `request` on each of its GPUs. The error says why not.
pub(crate) fn check(
    state: &State,
    terms: &Terms,
    request: Mebibytes,
    counting: Counting,
) -> Result<(), Misfit> {
    if !terms.gpus.is_empty() && !state.knows_all_grants {
        return Err(Misfit::OnGpu("the container runtime has yet to name the node's containers".into()));
    }
    for booking in &terms.bookings {
        let room = room_in_claim(state, &terms.id, booking);
        if request > room {
            return Err(Misfit::InClaim(format!(
                "the request is {request}, claim {} has {room} left for this container, and a claim cannot grow; \
                 lower the request, or create the pod again with a larger claim",
                booking.claim_name
            )));
        }
    }
    for gpu in &terms.gpus {
        if counting == Counting::Granted && has_ample_room(state, gpu, request) {
            continue;
        }
        let room = room(state, &terms.id, gpu, counting);
        if request > room {
            let current = state.grants.get(&terms.id).map_or(Mebibytes(0), Grant::request);
            let held_by_init = live_grants(state, gpu).any(|grant| is_finished_init(state, grant));
            let hint =
                if held_by_init { ", as a finished init container keeps its pod's booking" } else { "" };
            return Err(Misfit::OnGpu(format!(
                "the request needs {} more, and {gpu} has {} unbooked{hint}",
                request.saturating_sub(current),
                room.saturating_sub(current)
            )));
        }
    }
    Ok(())
}

/// Checks that an SM share is within the compute that the container's claims have booked.
pub(crate) fn check_share(state: &State, terms: &Terms, share: Option<Share>) -> Result<(), String> {
    let Some(share) = share.filter(|_| terms.mode == ComputeMode::SmSharing) else { return Ok(()) };
    for booking in &terms.bookings {
        let running = others_in_claim(state, &terms.id, booking).filter(|other| other.container.is_some());
        let taken: u32 = running.filter_map(|other| other.terms.share).map(Share::percent).sum();
        let left = booking.compute_percent.saturating_sub(taken);
        if share.percent() > left {
            return Err(format!(
                "the share is {share}, claim {} has {left}% left for this container, and a claim cannot grow; \
                 lower the share, or create the pod again with a larger claim",
                booking.claim_name
            ));
        }
    }
    Ok(())
}

/// Whether the request fits beside every grant at once. This is a fast path for when the runtime is waiting, since it
/// looks up no pods.
fn has_ample_room(state: &State, gpu: &GpuUuid, request: Mebibytes) -> bool {
    let granted = state.grants.values().filter(|grant| grant.terms.gpus.contains(gpu)).map(Grant::request);
    state
        .gpus
        .known
        .get(gpu)
        .is_some_and(|gpu| granted.chain([request]).sum::<Mebibytes>() <= gpu.description.memory)
}

/// Checks that no GPU of the container is shared in the other compute mode.
pub(crate) fn check_mode(state: &State, terms: &Terms) -> Result<(), String> {
    for gpu in &terms.gpus {
        let mut others = state.grants.values().filter(|other| other.terms.mode != terms.mode);
        if let Some(other) =
            others.find(|other| is_live_on(state, other, gpu) && !is_finished_init(state, other))
        {
            return Err(format!(
                "{gpu} is shared in {} mode, and modes cannot mix on one GPU; delete the pod, so that \
                 it is placed again",
                other.terms.mode
            ));
        }
    }
    Ok(())
}

/// The largest request that this container can have on the GPU.
pub(crate) fn room(state: &State, id: &GrantId, gpu: &GpuUuid, counting: Counting) -> Mebibytes {
    let mut entries: Vec<_> = granted(state, gpu, Some(id)).collect();
    if counting == Counting::AlsoBound {
        entries.extend(bound(state, gpu));
    }
    let memory = state.gpus.known.get(gpu).map_or(Mebibytes(0), |gpu| gpu.description.memory);
    memory.saturating_sub(taken_from(state, id, &entries))
}

/// The largest request that this container can have within a booking.
pub(crate) fn room_in_claim(state: &State, id: &GrantId, booking: &Booking) -> Mebibytes {
    let entries: Vec<_> = others_in_claim(state, id, booking).map(|grant| entry(state, grant)).collect();
    booking.memory.saturating_sub(taken_from(state, id, &entries))
}

fn others_in_claim<'a>(state: &'a State, id: &GrantId, booking: &Booking) -> impl Iterator<Item = &'a Grant> {
    let sharing = state.grants.values().filter(|grant| grant.terms.bookings.contains(booking));
    sharing.filter(|grant| grant.terms.id != *id && !state.has_ended(grant))
}

/// How much of the others' requests this container cannot use.
fn taken_from(state: &State, id: &GrantId, others: &[Entry<'_>]) -> Mebibytes {
    let (own_pod, other_pods): (Vec<_>, Vec<_>) =
        others.iter().partition(|entry| entry.pod_uid == id.pod_uid);
    let siblings =
        own_pod.iter().filter(|entry: &&Entry<'_>| !entry.runs_alone && is_init(state, id) != Some(true));
    siblings.map(|entry| entry.request).chain([total(other_pods)]).sum()
}

pub(crate) fn booked_on(state: &State, gpu: &GpuUuid) -> Mebibytes {
    total(granted(state, gpu, None))
}

/// Kubernetes books for a pod its largest init container or all its other containers, whichever is more.
fn total<'a>(entries: impl IntoIterator<Item = Entry<'a>>) -> Mebibytes {
    let mut pods = BTreeMap::<_, (Mebibytes, Mebibytes)>::new();
    for Entry { pod_uid, request, runs_alone } in entries {
        let (largest, together) = pods.entry(pod_uid).or_default();
        if runs_alone {
            *largest = request.max(*largest);
        } else {
            *together = [*together, request].into_iter().sum();
        }
    }
    pods.into_values().map(|(largest, together)| largest.max(together)).sum()
}

fn live_grants<'a>(state: &'a State, gpu: &GpuUuid) -> impl Iterator<Item = &'a Grant> {
    state.grants.values().filter(move |grant| is_live_on(state, grant, gpu))
}

fn is_live_on(state: &State, grant: &Grant, gpu: &GpuUuid) -> bool {
    grant.terms.gpus.contains(gpu) && !state.has_ended(grant)
}

fn granted<'a>(state: &'a State, gpu: &GpuUuid, except: Option<&GrantId>) -> impl Iterator<Item = Entry<'a>> {
    live_grants(state, gpu)
        .filter(move |grant| Some(&grant.terms.id) != except)
        .map(|grant| entry(state, grant))
}

fn entry<'a>(state: &State, grant: &'a Grant) -> Entry<'a> {
    Entry {
        pod_uid: &grant.terms.id.pod_uid,
        request: grant.request(),
        // Until the API server has told, a container that has stopped is taken for an init container.
        runs_alone: is_init(state, &grant.terms.id).unwrap_or(grant.container.is_none()),
    }
}

/// The containers that the scheduler has placed on the GPU, and that have no grant yet.
fn bound<'a>(state: &'a State, gpu: &GpuUuid) -> Vec<Entry<'a>> {
    let started: BTreeSet<_> = state.grants.keys().map(|id| (&id.pod_uid, &id.container)).collect();
    let mut entries = vec![];
    for (pod_uid, pod) in state.pods.seen().into_iter().flatten().filter(|(_, pod)| !pod.has_ended) {
        for (name, fraction) in &pod.fractions {
            if !started.contains(&(pod_uid, name)) && fraction.gpus.iter().any(|own| &own.uuid == gpu) {
                let runs_alone = pod.init_containers.contains(name);
                entries.push(Entry { pod_uid, request: fraction.request, runs_alone });
            }
        }
    }
    entries
}

fn is_init(state: &State, id: &GrantId) -> Option<bool> {
    state.pod(&id.pod_uid).map(|pod| pod.init_containers.contains(&id.container))
}

fn is_finished_init(state: &State, grant: &Grant) -> bool {
    grant.container.is_none() && is_init(state, &grant.terms.id) == Some(true)
}

/// The `RequestsFit` condition.
pub(crate) fn requests_fit(state: &State, gpus: &[Gpu]) -> Verdict {
    let under_mps = state.grants.values().any(|grant| grant.terms.mode == ComputeMode::SmSharing);
    match gpus.iter().find(|gpu| gpu.shortfall(under_mps) > Mebibytes(0)) {
        Some(gpu) => Reason::Overbooked.because(format_args!(
            "requests on {} add up to {}, but it can give only {}, so not all can be met at once; lower one by {}",
            gpu.uuid,
            gpu.booked,
            gpu.room(under_mps),
            gpu.shortfall(under_mps)
        )),
        None => Reason::WithinCapacity.because("each GPU can meet all its requests at once"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{MEMORY, Node, fraction, id, pod, uuid},
        values::Pod,
    };

    #[test]
    fn two_halves_fit_although_the_driver_keeps_a_reserve_and_nothing_more_does() {
        let mut node = Node::new();
        for name in ["a", "b"] {
            node.start(name, &fraction(MEMORY / 2, MEMORY)).unwrap();
        }
        assert!(node.start("c", &fraction(1, 1)).unwrap_err().contains("has 0 unbooked"));
        assert_eq!(node.state.report().conditions[1].1.reason, Reason::Overbooked);
    }

    #[test]
    fn modes_do_not_mix_on_a_gpu() {
        let mut node = Node::new();
        node.start("a", &fraction(1, 1)).unwrap();
        let sharing = aliquot_crds::Fraction { mode: ComputeMode::SmSharing, ..fraction(1, 1) };
        assert!(node.start("b", &sharing).unwrap_err().contains("modes cannot mix"));
    }

    #[test]
    fn a_bound_pod_books_its_room_once_whether_or_not_it_has_started() {
        let mut node = Node::new();
        node.start("started", &fraction(10, 10)).unwrap();
        node.set_pod("started", pod(&fraction(99, 99)));
        node.set_pod("waiting", pod(&fraction(20, 20)));
        node.set_pod("ended", Pod { has_ended: true, ..pod(&fraction(40, 40)) });
        let room = |counting| room(&node.state, &id("new"), &uuid(0), counting).0;
        assert_eq!([room(Counting::Granted), room(Counting::AlsoBound)], [MEMORY - 10, MEMORY - 30]);
    }

    #[test]
    fn an_init_container_lends_its_room_to_its_own_pod_only() {
        let mut node = Node::new();
        node.start("job", &fraction(MEMORY, MEMORY)).unwrap();
        node.set_pod(
            "job",
            Pod { init_containers: ["main".into()].into(), ..pod(&fraction(MEMORY, MEMORY)) },
        );
        node.stop("job");
        let sibling = GrantId { container: "second".into(), ..id("job") };
        assert_eq!(room(&node.state, &sibling, &uuid(0), Counting::Granted).0, MEMORY);
        assert!(node.start("other", &fraction(1, 1)).unwrap_err().contains("finished init container"));
    }
}
