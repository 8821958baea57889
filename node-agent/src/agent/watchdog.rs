//! Finds containers that NVML shows above their limits, whichever back end should have held them.

use std::{collections::BTreeSet, mem};

use aliquot_crds::{GpuUuid, Mebibytes};

use super::{
    grant::{Grant, GrantKey},
    nvml::GpuSample,
};

/// The guard's count equals NVML's. This covers what a process inherits when the MPS server dies.
pub(super) const MARGIN: Mebibytes = Mebibytes(64);

/// Acts only on what two samples in a row agree on.
#[derive(Default)]
pub(super) struct Watchdog {
    over: BTreeSet<(String, GpuUuid)>,
    within_lowered_limit: BTreeSet<(String, Mebibytes)>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Findings {
    pub(super) offences: Vec<Offence>,
    /// The grants whose lowered limit the watchdog can go by from now on.
    pub(super) settled: Vec<GrantKey>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Offence {
    pub(super) container_id: String,
    pub(super) grant: Grant,
    pub(super) gpu: GpuUuid,
    pub(super) used: Mebibytes,
    /// The processes to end for the rest to fit.
    pub(super) pids: Vec<u32>,
}

impl Watchdog {
    pub(super) fn examine<'a>(
        &mut self,
        containers: impl Iterator<Item = (&'a str, &'a Grant)>,
        sample: &[GpuSample],
    ) -> Findings {
        let previous = mem::take(self);
        let mut findings = Findings::default();
        for (id, grant) in containers {
            if grant.tolerated.is_some() && sample.iter().all(|gpu| gpu.used_by(id) <= grant.limit) {
                if previous.within_lowered_limit.contains(&(id.into(), grant.limit)) {
                    findings.settled.push(grant.key.clone());
                }
                self.within_lowered_limit.insert((id.into(), grant.limit));
            }
            for gpu in sample {
                let (used, place) = (gpu.used_by(id), (id.to_owned(), gpu.uuid.clone()));
                let excess = used.saturating_sub(grant.watched_limit());
                if excess > MARGIN && previous.over.contains(&place) {
                    let pids = gpu.largest_holding(id, excess).0;
                    findings.offences.push(Offence {
                        container_id: place.0,
                        grant: grant.clone(),
                        gpu: place.1,
                        used,
                        pids,
                    });
                } else if excess > MARGIN {
                    self.over.insert(place);
                }
            }
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{grant::tests::grant, nvml::tests::sample};

    /// The findings after each sample of the container's processes, whose PIDs count from 1.
    fn watch(grant: &Grant, samples: &[&[u64]]) -> Vec<Findings> {
        let mut watchdog = Watchdog::default();
        let examine = |sizes: &&[u64]| {
            let processes: Vec<_> =
                sizes.iter().map(|&size| ("ours", size)).chain([("no fraction", 70_000)]).collect();
            watchdog.examine([("ours", grant)].into_iter(), &[sample(0, &processes)])
        };
        samples.iter().map(examine).collect()
    }

    #[test]
    fn the_largest_processes_go_until_the_rest_fit_and_only_after_a_second_sample() {
        let findings = watch(&grant("pod", 1000, 1000), &[&[600, 900, 700, 100], &[600, 900, 700, 100]]);
        assert_eq!(findings[0], Findings::default());
        let [offence] = &findings[1].offences[..] else { panic!("{findings:?}") };
        assert_eq!((offence.used, &offence.pids[..]), (Mebibytes(2300), &[2, 3][..]));
    }

    #[test]
    fn a_spike_or_use_within_the_margin_is_no_offence() {
        let findings =
            watch(&grant("pod", 1000, 1000), &[&[5000], &[1000], &[5000], &[1064], &[1064], &[1064]]);
        assert!(findings.iter().all(|found| found.offences.is_empty()), "{findings:?}");
    }

    #[test]
    fn a_lowered_limit_kills_nothing_and_is_adopted_once_use_has_stayed_within_it() {
        let lowered = Grant { tolerated: Some(Mebibytes(4000)), ..grant("pod", 1000, 1000) };
        let findings = watch(&lowered, &[&[3000], &[3000], &[900], &[3000], &[900], &[900]]);
        assert!(findings.iter().all(|found| found.offences.is_empty()));
        assert_eq!(findings.iter().map(|found| found.settled.len()).collect::<Vec<_>>(), [0, 0, 0, 0, 0, 1]);
        assert_eq!(watch(&lowered, &[&[5000], &[5000]])[1].offences.len(), 1, "the old limit still holds");
    }
}
