use aliquot_crds::{
    ComputeClass, Fraction, Options, Reason, Share, config::ComputeConfig, gpu_node::GpuNodeSpec,
};
use aliquot_ledger::{DEFAULT_SLICE, Direction, SHORTEST_SLICE};

use crate::{
    fixtures::{Node, fraction, id, uuid},
    prelude::*,
    state::SlicePlan,
    values::ProcessKind,
};

fn asking(share: Option<u64>, limit: Option<u64>, class: Option<ComputeClass>) -> Fraction {
    let percent = |part| Share::of(part, 100);
    let options = Options { compute_limit: limit.map(percent), compute_class: class, reclaim: None };
    Fraction { share: share.map(percent), options, ..fraction(1000, 1000) }
}

fn node(guarantees: bool, containers: &[(&str, Fraction)]) -> Node {
    let mut node = Node::new();
    node.configure(GpuNodeSpec {
        compute: ComputeConfig { guarantees, ..ComputeConfig::default() },
        ..GpuNodeSpec::default()
    });
    for (name, fraction) in containers {
        node.start(name, fraction).unwrap();
    }
    node
}

/// Each process is its container's name and its percent of the GPU's time. One with 0 is idle.
fn run(node: &mut Node, seconds: u32, processes: &[(&str, u32)]) {
    let memory: Vec<_> = processes.iter().map(|&(name, _)| (name, 10)).collect();
    let busy: BTreeMap<_, _> =
        (1..).zip(processes).map(|(pid, process)| (pid, process.1)).filter(|busy| busy.1 > 0).collect();
    for _ in 0..seconds {
        assert_eq!(node.sample_with(50_000, &memory, &[], Some(busy.clone())), []);
    }
}

/// The start and the length of each of the container's turns, in percent.
fn turns(node: &Node, name: &str) -> Vec<(u16, u16)> {
    let turn = |&(_, direction)| match direction {
        Direction::Turn { window, .. } => Some((window.start / 100, window.length / 100)),
        _ => None,
    };
    node.directions.get(name).iter().flat_map(|own| &own.list).filter_map(turn).collect()
}

fn slice(node: &Node, name: &str) -> Option<SlicePlan> {
    node.state.grants[&id(name)].held().unwrap().on(&uuid(0)).schedule.slice
}

fn plain() -> Fraction {
    asking(None, None, None)
}

fn latency() -> Fraction {
    asking(None, None, Some(ComputeClass::Latency))
}

#[test]
fn a_floor_holds_against_any_number_of_processes_and_nobody_is_paused_for_it() {
    for count in [1, 4, 16] {
        let mut node = node(true, &[("floor", asking(Some(60), None, None)), ("rest", plain())]);
        run(&mut node, 2, &[vec![("floor", 20)], vec![("rest", 5); count]].concat());
        let [Some(SlicePlan::Work(floor)), Some(SlicePlan::Work(each))] =
            [slice(&node, "floor"), slice(&node, "rest")]
        else {
            panic!("no slices were planned");
        };
        let percent = floor * 100 / (floor + each * count as u64);
        assert!((60..70).contains(&percent), "{percent}% beside {count}");
        assert!(node.directions.is_empty());
    }
}

/// Runs a minute in which every container has work, on a driver that sees one running process at each look. Returns the
/// first container's part of the first round, and its mean part, in percent.
fn sampled(node: &mut Node, names: &[&str], seed: u64) -> (u64, u64) {
    let (mut random, mut parts) = (fastrand::Rng::with_seed(seed), vec![]);
    for _ in 0..60 {
        let work = |name: &&str| match slice(node, name) {
            Some(SlicePlan::Work(work)) => work,
            other => panic!("{name} has {other:?}"),
        };
        let slices: Vec<_> = names.iter().map(work).collect();
        let (round, mut reading) =
            (slices.iter().sum::<u64>(), names.iter().map(|&name| (name, 0)).collect::<Vec<_>>());
        parts.push(slices[0] * 100 / round);
        for _ in 0..6 {
            let moment = random.u64(..round);
            reading[(0..names.len()).find(|&last| moment < slices[..=last].iter().sum()).unwrap()].1 += 16;
        }
        run(node, 1, &reading);
    }
    (parts[0], parts.iter().sum::<u64>() / 60)
}

#[test]
fn a_floor_holds_from_the_first_moment_although_each_reading_misses_some_busy_processes() {
    let names = ["floor", "a", "b", "c", "d"];
    for (seed, busy_before) in (0..).zip([[0; 5], [100, 0, 0, 0, 0], [0, 25, 25, 25, 25]].repeat(10)) {
        let share = |name| (name == "floor").then_some(60);
        let mut node = node(true, &names.map(|name| (name, asking(share(name), None, None))));
        run(&mut node, 5, &names.into_iter().zip(busy_before).collect::<Vec<_>>());
        let (first, mean) = sampled(&mut node, &names, seed);
        assert!(first >= 60 && (58..66).contains(&mean), "{first}% and {mean}% after {busy_before:?}");
    }
}

#[test]
fn one_reading_that_overstates_a_latency_container_does_not_cost_it_the_class() {
    let fast = asking(Some(20), None, Some(ComputeClass::Latency));
    let mut node = node(true, &[("fast", fast), ("a", plain())]);
    run(&mut node, 5, &[("fast", 4), ("a", 96)]);
    run(&mut node, 1, &[("fast", 33), ("a", 67)]);
    assert_eq!(slice(&node, "a"), Some(SlicePlan::Fixed(SHORTEST_SLICE)));
}

#[test]
fn without_guarantees_shares_stay_weights_and_the_class_is_refused_with_the_reason() {
    let mut node = node(false, &[("fast", latency()), ("a", asking(Some(60), None, None)), ("b", plain())]);
    run(&mut node, 2, &[("fast", 2), ("a", 49), ("b", 49)]);
    assert_eq!((slice(&node, "a"), node.directions.len()), (None, 0));
    let grants = node.state.report().status.grants;
    let fast = grants.iter().find(|grant| grant.pod == "fast").unwrap();
    assert!(
        fast.options.compute_class.is_none() && fast.note.as_ref().unwrap().contains("compute.guarantees")
    );
}

#[test]
fn beside_the_latency_class_neighbours_take_turns_in_the_ratio_of_their_shares_until_it_is_long_idle() {
    let shares = [("a", asking(Some(60), None, None)), ("b", asking(Some(20), None, None))];
    let mut node = node(true, &[&[("fast", latency())], &shares[..]].concat());
    run(&mut node, 4, &[("fast", 2), ("a", 30), ("a", 30), ("b", 30)]);
    assert_eq!(
        [turns(&node, "a"), turns(&node, "b"), turns(&node, "fast")],
        [vec![(0, 37), (37, 37)], vec![(75, 25)], vec![]]
    );
    assert_eq!(
        [slice(&node, "fast"), slice(&node, "b")],
        [DEFAULT_SLICE, SHORTEST_SLICE].map(|slice| Some(SlicePlan::Fixed(slice)))
    );

    let quiet = [("fast", 0), ("a", 37), ("a", 37), ("b", 25)];
    run(&mut node, 295, &quiet);
    assert_eq!(turns(&node, "b"), [(75, 25)]);
    run(&mut node, 10, &quiet);
    assert_eq!(turns(&node, "b"), []);
}

#[test]
fn a_neighbour_with_little_work_is_not_made_to_wait_for_a_turn() {
    let mut node = node(true, &[("fast", latency()), ("a", plain()), ("b", plain()), ("light", plain())]);
    run(&mut node, 4, &[("fast", 2), ("a", 45), ("b", 45), ("light", 3)]);
    assert_eq!([turns(&node, "a"), turns(&node, "light")], [vec![(0, 50)], vec![]]);
}

#[test]
fn a_latency_container_that_computes_without_pause_gains_nothing() {
    let mut node = node(true, &[("fast", latency()), ("a", plain()), ("b", plain())]);
    for used in [85, 33] {
        run(&mut node, 4, &[("fast", used), ("a", 7), ("b", 7)]);
        assert_eq!(
            (slice(&node, "fast"), slice(&node, "a"), turns(&node, "a")),
            (None, None, vec![]),
            "at {used}%"
        );
    }
}

#[test]
fn the_windows_of_compute_limits_follow_each_other() {
    let mut node = node(false, &[("a", asking(None, Some(30), None)), ("b", asking(None, Some(50), None))]);
    run(&mut node, 2, &[("a", 30), ("b", 50)]);
    assert_eq!(
        node.directions["b"].list.iter().map(|entry| entry.1).collect::<Vec<_>>(),
        [Direction::LimitStart(3000)]
    );
}

#[test]
fn a_container_that_stays_above_its_compute_limit_is_reported_and_keeps_running() {
    let mut node = node(false, &[("a", asking(None, Some(30), None))]);
    let reports = |node: &Node| {
        node.events.iter().filter(|event| event.verdict.reason == Reason::ComputeLimitNotHeld).count()
    };
    run(&mut node, 30, &[("a", 35)]);
    run(&mut node, 5, &[("a", 100)]);
    assert_eq!(reports(&node), 0);
    run(&mut node, 30, &[("a", 100)]);
    assert_eq!(reports(&node), 1);
}

#[test]
fn floors_that_do_not_fit_are_shown_as_they_are_in_force() {
    let mut node = node(true, &[("a", asking(Some(90), None, None)), ("b", asking(Some(30), None, None))]);
    run(&mut node, 2, &[("a", 75), ("b", 25)]);
    let grant = &node.state.report().status.grants[0];
    assert_eq!((grant.asked_share, grant.share), (Some(Share::of(90, 100)), Some(Share::of(75, 100))));
    assert!(grant.compute_problem.is_some());
}

#[test]
fn containers_that_draw_take_turns_although_a_large_floor_has_got_only_an_equal_part() {
    let floor = asking(Some(80), None, None);
    let mut node = node(true, &[("floor", floor), ("a", plain()), ("b", plain())]);
    node.process_kind = ProcessKind::Graphics;
    run(&mut node, 3, &[("floor", 33), ("a", 33), ("b", 33)]);
    assert_eq!(["a", "b", "floor"].map(|name| turns(&node, name)), [[(0, 10)], [(10, 10)], [(20, 80)]]);
}
