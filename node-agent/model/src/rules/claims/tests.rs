use aliquot_crds::ComputeMode;
use proptest::{collection::vec, prelude::*};

use super::*;
use crate::{
    fixtures::{ALLOCATABLE, Node, claim, fraction, id, pod, uuid},
    observation::{Asked, FoundFiles, Observation, RuntimeContainer},
    rules::containers,
    values::Pod,
};

/// Annotations under the stock scheduler name no GPU.
fn sizes(request: u64, limit: u64) -> Fraction {
    Fraction { gpus: vec![], ..fraction(request, limit) }
}

fn sm_claim(name: &str, memory: u64, compute_percent: u32) -> Claim {
    let mut claim = Claim { mode: ComputeMode::SmSharing, ..claim(name, memory) };
    claim.bookings[0].compute_percent = compute_percent;
    claim
}

fn with_claim(memory: u64) -> (Node, Claim) {
    let (mut node, claim) = (Node::under_dra(), claim("claim", memory));
    node.prepare(&claim).unwrap();
    (node, claim)
}

#[test]
fn a_container_with_no_annotations_is_held_to_its_claim_and_is_as_asked() {
    let (mut node, claim) = with_claim(100);
    let terms = node.start_under("pod", &claim, Asked::Nothing).unwrap();
    assert_eq!((terms.request.0, terms.limit.0, terms.gpus), (100, 100, vec![uuid(0)]));
    assert_eq!(terms.devices, [format!("runtime.nvidia.com/gpu={}", uuid(0))]);
    node.set_pod("pod", Pod::default());
    node.plan();
    assert_eq!(node.state.report().status.grants[0].note, None);
}

#[test]
fn the_containers_on_one_claim_share_what_it_booked_and_each_may_burst() {
    let (mut node, claim) = with_claim(100);
    let mut start = |name, request| node.start_under(name, &claim, Asked::Fraction(sizes(request, 5000)));
    assert!(start("greedy", 101).unwrap_err().contains("claim claim has 100Mi left"));
    assert_eq!(start("first", 60).unwrap().limit.0, 5000);
    assert!(start("second", 41).unwrap_err().contains("has 40Mi left"));
    start("second", 40).unwrap();
}

#[test]
fn a_request_can_be_resized_only_within_the_booking() {
    let (mut node, claim) = with_claim(100);
    node.start_under("pod", &claim, Asked::Fraction(sizes(100, 100))).unwrap();
    let granted = [(50, 900), (101, 800), (100, 700)].map(|(request, limit)| {
        node.set_pod("pod", pod(&sizes(request, limit)));
        node.plan();
        let grant = node.state.report().status.grants.remove(0);
        (grant.request.0, grant.limit.0, grant.note.is_some_and(|note| note.contains("cannot grow")))
    });
    assert_eq!(granted, [(50, 900, false), (50, 800, true), (100, 700, false)]);
}

#[test]
fn a_container_is_refused_if_its_claim_is_unknown_foreign_or_contradicts_it() {
    let (mut node, known) = with_claim(100);
    let foreign = Claim { namespace: "other".into(), ..claim("foreign", 100) };
    let mut twice = claim("twice", 100);
    twice.bookings.push(twice.bookings[0].clone());
    twice.bookings[1].id.request = "second".into();
    for claim in [&foreign, &twice] {
        node.prepare(claim).unwrap();
    }
    let sharing = Fraction { mode: ComputeMode::SmSharing, ..sizes(1, 1) };
    for (claim, asked, cause) in [
        (&claim("unknown", 1), Asked::Nothing, "no record"),
        (&foreign, Asked::Nothing, "no record"),
        (&twice, Asked::Nothing, "repeat a GPU"),
        (&known, Asked::Fraction(sharing), "to match"),
    ] {
        assert!(node.start_under("pod", claim, asked).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn an_sm_share_above_the_booked_compute_is_refused() {
    let (mut node, claim) = (Node::under_dra(), sm_claim("claim", 100, 25));
    node.prepare(&claim).unwrap();
    let asked = Fraction { mode: ComputeMode::SmSharing, share: Some(Share::of(26, 100)), ..sizes(1, 1) };
    assert!(node.start_under("pod", &claim, Asked::Fraction(asked)).unwrap_err().contains("has 25% left"));
}

#[test]
fn a_rebuilt_grant_has_its_claims_gpu() {
    let (mut node, claim) = with_claim(100);
    node.observe(Observation::Synchronized(vec![RuntimeContainer {
        id: "pod".into(),
        grant: id("pod"),
        sandbox_id: "pod".into(),
        asked: Asked::Nothing,
        requests: vec![claim.bookings[0].id.clone()],
        pid: 7,
        files: Some(FoundFiles::default()),
        cgroup: None,
        memory_limit: None,
        other_limiter: None,
    }]));
    let terms = &node.state.grants[&id("pod")].terms;
    assert_eq!((terms.limit.0, &terms.bookings), (100, &claim.bookings));
}

#[test]
fn a_claim_keeps_its_room_while_a_pod_names_it_or_a_container_runs_under_it() {
    let (mut node, first) = with_claim(ALLOCATABLE);
    let has_room = |node: &mut Node| {
        node.now += GRACE;
        containers::review(&mut node.state);
        review(&mut node.state, node.now);
        node.prepare(&claim("next", 1)).is_ok()
    };
    node.set_pod("pod", Pod { claims: [("team".into(), "claim".into())].into(), ..Pod::default() });
    assert!(!has_room(&mut node));
    node.start_under("pod", &first, Asked::Nothing).unwrap();
    node.observe(Observation::Pod("pod".into(), None));
    assert!(!has_room(&mut node), "its pod was deleted by force, and still runs");
    node.stop("pod");
    assert!(has_room(&mut node));
}

proptest! {
    /// The books here are the test's own, and the scheduler is as wrong as it can be.
    #[test]
    fn a_claim_is_prepared_exactly_when_it_neither_overbooks_nor_mixes_modes(
        steps in vec((0..6_u8, 0..4_u8, 1..ALLOCATABLE / 2, 0..60_u32), 1..40),
    ) {
        let (mut node, mut books) = (Node::under_dra(), BTreeMap::<String, Claim>::new());
        for (name, action, memory, compute) in steps {
            let name = name.to_string();
            if action == 0 {
                books.remove(&name);
                node.observe(Observation::ClaimReleased(name));
                continue;
            }
            let new = if action == 1 { claim(&name, memory) } else { sm_claim(&name, memory, compute) };
            let new = books.get(&name).cloned().unwrap_or(new);
            let mut with_it = books.clone();
            with_it.insert(name, new.clone());
            let bookings = || with_it.values().map(|claim| &claim.bookings[0]);
            let is_sound = with_it.values().all(|claim| claim.mode == new.mode)
                && bookings().map(|booking| booking.memory.0).sum::<u64>() <= ALLOCATABLE
                && bookings().map(|booking| booking.compute_percent).sum::<u32>() <= 100;
            prop_assert_eq!(node.prepare(&new).is_ok(), is_sound);
            if is_sound {
                books = with_it;
            }
        }
    }
}
