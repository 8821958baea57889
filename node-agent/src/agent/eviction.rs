//! Whose burst ends when a container cannot get its request. Only NVML's figures count, so a false claim gains nothing.

use std::cmp::Reverse;

use aliquot_crds::Mebibytes;

use super::{grant::Grant, nvml::GpuSample};

/// The driver needs a little beyond an allocation's own size, for page tables and the like.
const HEADROOM: Mebibytes = Mebibytes(32);

#[derive(Debug, PartialEq)]
pub(super) struct Victim {
    pub(super) container_id: String,
    pub(super) grant: Grant,
    pub(super) used: Mebibytes,
    pub(super) pids: Vec<u32>,
}

/// The victims that make room for `claim` on this GPU. There are none if the claim is not due or cannot be met.
pub(super) fn plan(
    claimant: (&str, &Grant),
    claim: Mebibytes,
    containers: &[(&str, &Grant)],
    gpu: &GpuSample,
) -> Vec<Victim> {
    let (claimant_id, claimant) = claimant;
    let is_booked = claimant.gpus.contains(&gpu.uuid);
    if !is_booked || claim > claimant.request.saturating_sub(gpu.used_by(claimant_id)) {
        return vec![];
    }
    let excess = |&(id, grant): &(&str, &Grant)| gpu.used_by(id).saturating_sub(grant.request);
    let mut bursters: Vec<_> =
        containers.iter().filter(|container| excess(container) > Mebibytes(0)).collect();
    if bursters.iter().copied().map(excess).sum::<Mebibytes>() < claim.saturating_sub(gpu.free) {
        return vec![];
    }

    bursters.sort_by_key(|burster| (burster.1.priority, Reverse(excess(burster))));
    let mut missing = [claim, HEADROOM].into_iter().sum::<Mebibytes>().saturating_sub(gpu.free);
    let mut victims = vec![];
    for burster @ &(id, grant) in bursters {
        let (pids, freed) = gpu.largest_holding(id, missing.min(excess(burster)));
        if !pids.is_empty() {
            victims.push(Victim {
                container_id: id.into(),
                grant: grant.clone(),
                used: gpu.used_by(id),
                pids,
            });
        }
        missing = missing.saturating_sub(freed);
    }
    victims
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{grant::tests::grant, nvml::tests::sample};

    /// Every container has a request of 1000. Processes are numbered from 1.
    fn evicted(claim: u64, free: u64, processes: &[(&str, u64)]) -> Vec<(String, Vec<u32>)> {
        let (ordinary, cheap) =
            (grant("pod", 1000, 9000), Grant { priority: -1, ..grant("pod", 1000, 9000) });
        let containers = [("claimant", &ordinary), ("a", &ordinary), ("b", &ordinary), ("cheap", &cheap)];
        let victims = plan(containers[0], Mebibytes(claim), &containers, &sample(free, processes));
        victims.into_iter().map(|victim| (victim.container_id, victim.pids)).collect()
    }

    #[test]
    fn victims_go_by_lowest_priority_then_largest_excess() {
        assert_eq!(
            evicted(500, 0, &[("a", 2000), ("b", 3000), ("cheap", 1100)]),
            [("cheap".into(), vec![3])]
        );
        assert_eq!(evicted(500, 0, &[("a", 2000), ("b", 3000), ("cheap", 1000)]), [("b".into(), vec![2])]);
    }

    #[test]
    fn a_victim_loses_processes_only_until_it_is_within_its_request() {
        let processes = [("cheap", 300), ("cheap", 400), ("cheap", 350), ("a", 500), ("a", 2000)];
        assert_eq!(evicted(900, 0, &processes), [("cheap".into(), vec![2]), ("a".into(), vec![5])]);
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
            assert_eq!(evicted(claim, free, processes), [], "{why}");
        }
    }

    #[test]
    fn a_request_that_kai_did_not_book_claims_nothing() {
        let (unbooked, burster) =
            (Grant { gpus: vec![], ..grant("pod", 1000, 1000) }, grant("burster", 1, 9000));
        assert_eq!(
            plan(("claimant", &unbooked), Mebibytes(500), &[("a", &burster)], &sample(0, &[("a", 5000)])),
            []
        );
    }
}
