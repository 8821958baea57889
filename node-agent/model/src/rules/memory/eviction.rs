//! Chooses the containers that lose their memory above the request, when a GPU is too full for a booked request.
//! Containers that can spill go first, because spilling kills no process.

use core::cmp::Reverse;

use aliquot_crds::{Mebibytes, Reason, condition::split_advice, gpu_node::Response};

use super::holders;
use crate::{
    prelude::*,
    rules::spill::{self, orders::Needs, progress},
    state::{Grant, State},
    values::{GrantId, Pid, Sample, Time},
};

/// The driver needs a little beyond an allocation's own size, for page tables and the like.
const HEADROOM: Mebibytes = Mebibytes(32);

/// Memory that a container is waiting for within its request, or that the MPS server needs to start.
#[derive(Debug)]
pub(super) struct Demand {
    /// `None` for the MPS server.
    pub(super) grant: Option<GrantId>,
    pub(super) amount: Mebibytes,
    /// What it is likely to ask for next. Memory is spilled for that too, but nobody is evicted for it.
    pub(super) ahead: Mebibytes,
    /// When to stop waiting for a spill, and evict instead.
    pub(super) deadline: Option<Time>,
}

#[derive(Default)]
pub(super) struct Eviction {
    pub(super) needs: Needs,
    pub(super) victims: Vec<Victim>,
    /// The demands that fit once the victims have gone.
    pub(super) met: Vec<Demand>,
    /// The demands that would not fit even if every burst ended.
    pub(super) unmet: Vec<Demand>,
}

#[derive(Debug)]
pub(super) struct Victim {
    pub(super) grant: GrantId,
    used: Mebibytes,
    guaranteed: Mebibytes,
    pub(super) pids: Vec<Pid>,
    /// Why it could not spill, if it wanted to.
    no_spill: Option<String>,
}

/// Plans for all demands together. Judged one at a time, each would count the same free memory as its own.
pub(super) fn plan(state: &State, sample: &Sample, mut demands: Vec<Demand>, now: Time) -> Eviction {
    let mut eviction = Eviction::default();
    if demands.is_empty() {
        return eviction;
    }
    let with_excess = state.held().map(|(grant, container)| {
        (grant, &container.id, sample.used_by(&container.id).saturating_sub(grant.guaranteed_on(&sample.gpu)))
    });
    let mut bursters: Vec<_> = with_excess.filter(|&(.., excess)| excess > Mebibytes(0)).collect();
    bursters.sort_by_key(|&(grant, _, excess)| (grant.terms.priority, Reverse(excess)));

    let mut attainable: Mebibytes = bursters.iter().map(|&(.., excess)| excess).chain([sample.free]).sum();
    demands.sort_by_key(|demand| demand.amount);
    for demand in demands {
        if demand.amount <= attainable {
            attainable = attainable.saturating_sub(demand.amount);
            eviction.met.push(demand);
        } else {
            eviction.unmet.push(demand);
        }
    }

    eviction.needs.claimed = eviction.met.iter().flat_map(|demand| [demand.amount, HEADROOM]).sum();
    let mut missing = eviction.needs.claimed.saturating_sub(sample.free);
    let is_late = eviction.met.iter().any(|demand| demand.deadline.is_some_and(|deadline| now >= deadline));
    let (mut spillers, others): (Vec<_>, Vec<_>) = bursters
        .into_iter()
        .partition(|(grant, ..)| !is_late && progress::can_shrink(state, grant, sample, now));
    let spillable: Mebibytes = spillers.iter().map(|&(.., excess)| excess).sum();
    for (grant, container_id, excess) in others {
        let (pids, freed) =
            sample.largest_holding(container_id, missing.saturating_sub(spillable).min(excess));
        if !pids.is_empty() {
            let (used, guaranteed) = (sample.used_by(container_id), grant.guaranteed_on(&sample.gpu));
            let no_spill = spill::is_wanted(state, grant.terms.options).then(|| {
                progress::why_cannot_shrink(state, grant, sample, now).unwrap_or_else(|| {
                    "its memory did not move in time for a neighbour with an older guard".into()
                })
            });
            eviction.victims.push(Victim { grant: grant.terms.id.clone(), used, guaranteed, pids, no_spill });
        }
        missing = missing.saturating_sub(freed);
    }

    if missing > Mebibytes(0) {
        missing = eviction.met.iter().map(|demand| demand.ahead).chain([missing]).sum();
    }
    spillers
        .sort_by_key(|(grant, ..)| spill::orders::idle_since(state, grant, sample, now).unwrap_or(Time::MAX));
    for (grant, container_id, excess) in spillers {
        if missing > Mebibytes(0) {
            let target = sample.used_by(container_id).saturating_sub(missing.min(excess));
            eviction.needs.shrinks.push((grant.terms.id.clone(), target));
        }
        missing = missing.saturating_sub(excess);
    }
    eviction
}

impl Eviction {
    /// Neither a victim nor a claimant is told the other's name, because they may belong to different tenants.
    pub(super) fn announce(&self, state: &mut State, sample: &Sample, response: Response) {
        let (for_victim, for_claimant) = match response {
            Response::Enforce => {
                ("its largest GPU processes were ended", "the room was taken back from them")
            }
            Response::Report => ("eviction only reports on this node", "eviction only reports on this node"),
        };
        for victim in &self.victims {
            let verdict = Reason::GpuMemoryEvicted.because(victim.explain(for_victim));
            state.events.on_pod(&victim.grant, format!("{:?} {response:?}", victim.pids), verdict);
        }

        let all_pids: Vec<_> = self.victims.iter().map(|victim| &victim.pids).collect();
        for demand in self.met.iter().filter(|_| !self.victims.is_empty()) {
            let Some((id, asked)) = demand.describe(state) else { continue };
            let message = format!("{asked}, which bursting neighbours held; {for_claimant}");
            state.events.on_pod(
                id,
                format!("{all_pids:?} {response:?}"),
                Reason::GpuMemoryReclaimed.because(message),
            );
        }
        for demand in &self.unmet {
            let Some((id, asked)) = demand.describe(state) else { continue };
            let cause = holders::explain_shortage(state, &sample.gpu, &id.namespace);
            let verdict =
                Reason::GpuMemoryRequestRefused.because(format_args!("{asked}, and was refused: {cause}"));
            state.events.on_pod(id, cause, verdict);
        }
    }
}

impl Demand {
    fn describe(&self, state: &State) -> Option<(&GrantId, String)> {
        let id = self.grant.as_ref()?;
        let request = state.grants.get(id).map(Grant::request)?;
        Some((
            id,
            format!("container {} asked for {} within its request of {request}", id.container, self.amount),
        ))
    }
}

impl Victim {
    fn explain(&self, outcome: &str) -> String {
        let Self { grant: GrantId { container, .. }, used, guaranteed, no_spill, .. } = self;
        let outcome = match no_spill {
            Some(why) => format!("it could not spill, because {}, so {outcome}", split_advice(why).0),
            None => outcome.into(),
        };
        if *guaranteed == Mebibytes(0) {
            format!(
                "container {container} held {used} of a GPU on which nothing is booked for it, when a neighbour \
                 needed its own request; {outcome}. Only memory that KAI Scheduler has booked is guaranteed"
            )
        } else {
            format!(
                "container {container} held {used}, above its request of {guaranteed}, when a neighbour needed \
                 its own request; {outcome}. Raise gpu-memory.request to be sure of that memory"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_crds::Fraction;

    use super::*;
    use crate::{
        fixtures::{Node, fraction, pod},
        values::Pod,
    };

    /// Every container has a request of 1000, but that of `unbooked` is on no GPU. Processes are numbered from 1.
    fn evicted(claims: &[(&str, u64)], free: u64, processes: &[(&str, u64)]) -> Vec<(String, Vec<Pid>)> {
        let (mut node, booked) = (Node::new(), fraction(1000, 9000));
        let unbooked = Fraction { gpus: vec![], ..booked.clone() };
        for name in ["claimant", "second", "a", "b", "cheap", "unbooked"] {
            let asked = if name == "unbooked" { &unbooked } else { &booked };
            node.start(name, asked).unwrap();
            node.set_pod(name, Pod { priority: -i32::from(name == "cheap"), ..pod(asked) });
        }
        node.plan();
        node.sample(free, processes, claims).into_iter().map(|kill| (kill.container_id, kill.pids)).collect()
    }

    #[test]
    fn victims_go_by_lowest_priority_then_largest_excess() {
        let with_cheap =
            |used| evicted(&[("claimant", 500)], 0, &[("a", 2000), ("b", 3000), ("cheap", used)]);
        assert_eq!(with_cheap(1100), [("cheap".into(), vec![3])]);
        assert_eq!(with_cheap(1000), [("b".into(), vec![2])]);
    }

    #[test]
    fn a_victim_loses_processes_only_until_it_is_within_its_request() {
        let processes = [("cheap", 300), ("cheap", 400), ("cheap", 350), ("a", 500), ("a", 2000)];
        assert_eq!(
            evicted(&[("claimant", 900)], 0, &processes),
            [("cheap".into(), vec![2]), ("a".into(), vec![5])]
        );
    }

    #[test]
    fn claims_at_the_same_time_add_up() {
        let claims = [("claimant", 900), ("second", 900)];
        assert_eq!(evicted(&claims, 0, &[("a", 1000); 4]), [("a".into(), vec![1, 2])]);
    }

    #[test]
    fn nobody_is_evicted_for_a_claim_that_nvml_does_not_bear_out() {
        for (why, claim, free, processes) in [
            ("beyond the request", 500, 0, &[("claimant", 501), ("a", 5000)][..]),
            ("absurd", u64::MAX, 0, &[("a", 5000)]),
            ("the card has room", 500, 532, &[("a", 5000)]),
            ("bursters hold too little", 500, 0, &[("a", 1499), ("no fraction", 70_000)]),
            ("nobody bursts", 500, 500, &[("a", 1000), ("b", 1000)]),
        ] {
            assert_eq!(evicted(&[("claimant", claim)], free, processes), [], "{why}");
        }
    }

    #[test]
    fn a_request_is_refused_only_if_a_later_sample_shows_no_room_either() {
        let is_refused = |free_later| {
            let mut node = Node::new();
            node.start("claimant", &fraction(1000, 1000)).unwrap();
            for free in [0, free_later] {
                node.sample(free, &[], &[("claimant", 500)]);
            }
            node.events.iter().any(|event| event.verdict.reason == Reason::GpuMemoryRequestRefused)
        };
        assert_eq!([0, 600].map(is_refused), [true, false]);
    }

    #[test]
    fn a_request_that_nobody_booked_claims_nothing_and_counts_as_a_burst() {
        assert_eq!(evicted(&[("unbooked", 500)], 0, &[("a", 5000)]), []);
        assert_eq!(evicted(&[("claimant", 500)], 0, &[("unbooked", 900)]), [("unbooked".into(), vec![1])]);
    }
}
