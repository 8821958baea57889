use aliquot_crds::{
    Fraction, Mebibytes, Options, Reason, Reclaim,
    gpu_node::{GpuNodeSpec, SpillSetting},
};
use aliquot_ledger::{Gpu, GpuTag, Obstacle, Order, ThreadReport};

use crate::{
    fixtures::{Node, fraction, id, sm_sharing, uuid},
    prelude::*,
    *,
};

/// One container's single process: what it has on the card and on the host, and whether it computes.
#[derive(Clone, Copy)]
struct Tenant(&'static str, u64, u64, bool);

pub(super) const HOST: HostMemory = HostMemory {
    limit: Some(Mebibytes(30_000)),
    used: Mebibytes(0),
    node_total: Mebibytes(200_000),
    node_available: Mebibytes(200_000),
    has_rdma: false,
};

pub(super) fn spilling(fraction: Fraction) -> Fraction {
    Fraction { options: Options { reclaim: Some(Reclaim::Spill), ..Options::default() }, ..fraction }
}

/// `a` and `b` may spill, and `evictable` may not. Each has a request of 1000, as does `claimant`.
fn node() -> Node {
    let mut node = Node::new();
    for name in ["a", "b"] {
        node.start(name, &spilling(fraction(1000, 20_000))).unwrap();
        node.observe(Observation::HostMemory(id(name), Some(HOST)));
    }
    for name in ["evictable", "claimant"] {
        node.start(name, &fraction(1000, 20_000)).unwrap();
    }
    node
}

/// Returns the containers that lose processes.
fn show(
    node: &mut Node,
    free: u64,
    tenants: &[Tenant],
    claim: u64,
    obstacle: Option<Obstacle>,
) -> Vec<String> {
    for (pid, &Tenant(name, _, spilled, _)) in (1..).zip(tenants) {
        let (gpu, tag, spilled) =
            (Gpu::new(0).unwrap(), GpuTag::of(uuid(0).number()), Mebibytes(spilled).bytes());
        let report =
            ThreadReport { pid, gpu, tag, spilled, pinned: spilled, paused_for: Duration::ZERO, obstacle };
        node.observe(Observation::Reports(id(name), vec![report]));
    }
    let processes: Vec<_> = tenants.iter().map(|tenant| (tenant.0, tenant.1)).collect();
    let busy = (1..).zip(tenants).filter(|(_, tenant)| tenant.3).map(|(pid, _)| (pid, 50)).collect();
    let claims = [("claimant", claim)];
    let kills = node.sample_with(free, &processes, &claims[..usize::from(claim > 0)], Some(busy));
    kills.into_iter().map(|kill| kill.container_id).collect()
}

/// Shows the same sample for this many seconds, in which nobody may lose a process.
fn hold(node: &mut Node, seconds: u32, free: u64, tenants: &[Tenant], claim: u64) {
    for _ in 0..seconds {
        assert_eq!(show(node, free, tenants, claim, None), [""; 0]);
    }
}

const fn bytes(mebibytes: u64) -> u64 {
    mebibytes << 20
}

fn messages(node: &Node, reason: Reason) -> Vec<&str> {
    let events = node.events.iter().filter(|event| event.verdict.reason == reason);
    events.map(|event| event.verdict.message.as_str()).collect()
}

#[test]
fn a_burst_spills_for_a_request_before_any_is_evicted_and_never_below_its_own_request() {
    let mut node = node();
    hold(&mut node, 1, 0, &[Tenant("a", 1500, 0, true), Tenant("evictable", 9000, 0, true)], 400);
    assert_eq!(node.order("a"), Some(Order::Shrink(bytes(1000))));
    assert!(node.directions["claimant"].lease.keep_waiting);

    let tenants = [Tenant("a", 1500, 0, true), Tenant("evictable", 9000, 0, true)];
    assert_eq!(show(&mut node, 0, &tenants, 900, None), ["evictable"], "500 is not enough");
}

#[test]
fn containers_that_stall_in_turn_do_not_keep_a_request_waiting_for_ever() {
    let mut node = node();
    for name in ["c", "d"] {
        node.start(name, &spilling(fraction(1000, 20_000))).unwrap();
        node.observe(Observation::HostMemory(id(name), Some(HOST)));
    }
    let tenants = ["a", "b", "c", "d"].map(|name| Tenant(name, 3000, 0, true));
    let eviction =
        (0..60).map(|_| show(&mut node, 0, &tenants, 500, None)).find(|victims| !victims.is_empty());
    assert_eq!(eviction.map(|victims| victims.len()), Some(1));
}

#[test]
fn a_container_that_cannot_spill_is_evicted_and_told_why() {
    let tenants = [Tenant("a", 3000, 0, true)];
    let why = |node: &Node| messages(node, Reason::GpuMemoryEvicted).concat();
    for (obstacle, cause) in [
        (Obstacle::Immovable, "too much of its memory cannot move"),
        (Obstacle::NoHostRoom, "no room under its memory limit"),
        (Obstacle::MoveFailed, "a move failed"),
    ] {
        let mut node = node();
        hold(&mut node, 1, 0, &tenants, 500);
        assert_eq!(show(&mut node, 0, &tenants, 500, Some(obstacle)), ["a"]);
        assert!(why(&node).contains(cause), "{}", why(&node));
    }

    let mut slow = node();
    hold(&mut slow, 7, 0, &tenants, 500);
    assert_eq!(show(&mut slow, 0, &tenants, 500, None), ["a"]);
    assert!(why(&slow).contains("did not move in time"), "{}", why(&slow));

    let mut with_rdma = node();
    with_rdma.observe(Observation::HostMemory(id("a"), Some(HostMemory { has_rdma: true, ..HOST })));
    assert_eq!(show(&mut with_rdma, 0, &tenants, 500, None), ["a"]);
    assert!(why(&with_rdma).contains("RDMA"), "{}", why(&with_rdma));
}

#[test]
fn containers_that_spill_at_the_same_time_get_the_time_that_all_their_memory_needs() {
    let (mut node, tenants) = (node(), [Tenant("a", 9000, 0, true), Tenant("b", 9000, 0, true)]);
    node.start("large", &fraction(16_000, 16_000)).unwrap();
    hold(&mut node, 1, 0, &tenants, 0);
    let mut seconds_until_eviction = 0;
    while node
        .sample_with(0, &tenants.map(|tenant| (tenant.0, tenant.1)), &[("large", 15_900)], None)
        .is_empty()
    {
        seconds_until_eviction += 1;
        assert!(seconds_until_eviction < 60);
    }
    assert_eq!(seconds_until_eviction, 5 + 16);
}

#[test]
fn a_claimant_with_an_older_guard_is_served_by_eviction_while_it_still_waits() {
    let (mut node, tenants) = (node(), [Tenant("a", 3000, 0, true)]);
    node.state.container_mut(&id("claimant")).unwrap().guard_follows_directions = false;
    hold(&mut node, 2, 0, &tenants, 500);
    assert_eq!(show(&mut node, 0, &tenants, 500, None), ["a"]);
}

#[test]
fn an_idle_burst_makes_way_for_a_busy_one_and_two_busy_ones_never_trade_places() {
    let mut node = node();
    hold(&mut node, 20, 64, &[Tenant("a", 9000, 0, true), Tenant("b", 1000, 5000, true)], 0);
    assert_eq!([node.order("a"), node.order("b")], [None, None]);

    hold(&mut node, 6, 64, &[Tenant("a", 9000, 0, false), Tenant("b", 1000, 5000, true)], 0);
    let expected = [Order::Shrink(bytes(4000)), Order::Grow(bytes(6008))];
    assert_eq!([node.order("a"), node.order("b")], expected.map(Some));
}

#[test]
fn only_an_order_for_all_of_the_memory_allows_for_a_guard_that_counts_more_than_nvml() {
    for (free, expected) in [(3064, 4000), (5064, 6008)] {
        let mut node = node();
        hold(&mut node, 2, free, &[Tenant("a", 1000, 5000, true)], 0);
        assert_eq!(node.order("a"), Some(Order::Grow(bytes(expected))));
    }
}

#[test]
fn room_that_memory_is_moving_into_is_not_given_to_another_container() {
    let (mut node, idle) = (node(), Tenant("a", 1000, 5000, false));
    hold(&mut node, 20, 5064, &[idle, Tenant("b", 1000, 5000, true)], 0);
    let during_the_move = [idle, Tenant("b", 1000, 0, true)];
    hold(&mut node, 1, 5064, &during_the_move, 0);
    assert_eq!([node.order("a"), node.order("b")], [None, Some(Order::Grow(bytes(6008)))]);

    hold(&mut node, 2, 5064, &during_the_move, 0);
    assert!(node.order("a").is_some(), "b has freed its memory after all");
}

#[test]
fn a_late_move_does_not_count_twice_in_the_peak() {
    let mut node = node();
    hold(&mut node, 7, 0, &[Tenant("a", 3000, 0, true)], 500);
    hold(&mut node, 2, 0, &[Tenant("a", 3000, 2000, true)], 0);
    let usage = node.state.usage(node.now).node.containers;
    assert_eq!(usage.iter().map(|container| container.peak).max(), Some(Mebibytes(3000)));
}

#[test]
fn nobody_is_evicted_for_a_burst() {
    let mut node = node();
    hold(&mut node, 20, 0, &[Tenant("evictable", 9000, 0, false), Tenant("b", 1000, 5000, true)], 0);
    assert_eq!(node.order("b"), None);
}

#[test]
fn under_mps_memory_returns_only_when_there_is_room() {
    let mut node = Node::new();
    node.observe(Observation::MpsPolled(MpsStatus { state: MpsState::Serving, ..MpsStatus::default() }));
    for name in ["a", "b"] {
        node.start(name, &spilling(Fraction { limit: Mebibytes(20_000), ..sm_sharing() })).unwrap();
        node.observe(Observation::HostMemory(id(name), Some(HOST)));
    }
    let tenants = [Tenant("a", 9000, 0, false), Tenant("b", 1000, 5000, true)];
    hold(&mut node, 20, 64, &tenants, 0);
    assert_eq!([node.order("a"), node.order("b")], [None, None]);
    hold(&mut node, 1, 8000, &tenants, 0);
    assert_eq!(node.order("b"), Some(Order::Grow(bytes(6008))));
}

#[test]
fn with_spilling_turned_off_memory_returns_and_no_more_may_leave() {
    let (mut node, tenants) = (node(), [Tenant("a", 3000, 5000, true)]);
    hold(&mut node, 1, 0, &tenants, 0);
    assert_eq!(node.directions["a"].lease.host_allowance, bytes(27_000));
    node.configure(GpuNodeSpec { spill: SpillSetting::Disabled, ..GpuNodeSpec::default() });
    hold(&mut node, 1, 9000, &tenants, 0);
    assert_eq!(
        (node.order("a"), node.directions["a"].lease.host_allowance),
        (Some(Order::Grow(bytes(8008))), 0)
    );
    assert_eq!(show(&mut node, 0, &tenants, 500, None), ["a"]);
}

#[test]
fn a_container_that_moves_out_and_back_all_day_gets_few_events() {
    let mut node = node();
    for _ in 0..50 {
        hold(&mut node, 1, 9000, &[Tenant("a", 1000, 5000, true)], 0);
        hold(&mut node, 1, 4000, &[Tenant("a", 6000, 0, true)], 0);
    }
    assert_eq!(
        [Reason::GpuMemorySpilled, Reason::GpuMemoryRestored].map(|reason| messages(&node, reason).len()),
        [1, 1]
    );
}

#[test]
fn the_first_container_waits_for_the_round_trip_and_eviction_applies_where_that_failed() {
    let (mut node, asked) = (Node::new(), spilling(fraction(1000, 20_000)));
    node.state.record.proofs.round_trips.clear();
    node.sample(70_000, &[], &[]);
    assert!(node.start("a", &asked).unwrap_err().contains("still proving that memory can spill"));

    let proof = Ok(Proof::Failed("the data had changed".into()));
    node.observe(Observation::RoundTripTried { gpu: uuid(0), driver_version: "580.1".into(), proof });
    node.start("a", &asked).unwrap();
    node.plan();
    let report = node.state.report();
    let (grant, (_, condition)) =
        (&report.status.grants[0], report.conditions.iter().find(|(name, _)| *name == "SpillReady").unwrap());
    assert_eq!((grant.options.reclaim, condition.reason), (Some(Reclaim::Evict), Reason::SpillUnavailable));
    assert!(grant.note.as_ref().unwrap().contains("the data had changed"), "{grant:?}");
}

#[test]
fn only_a_container_that_may_spill_has_a_thread() {
    let node = node();
    let thread = |name| node.state.grants[&id(name)].terms.thread;
    assert_eq!([thread("a"), thread("evictable")], [Some(GuardThread { spills_on: Some(580) }), None]);
}
