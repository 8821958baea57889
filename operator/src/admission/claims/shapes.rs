//! Which containers share a claim, and how large it must be.

use aliquot_crds::{Annotations, ComputeMode, Fraction, Mebibytes, Share, dra::Shape};
use kube::ResourceExt;

use crate::pod::{Container, Phase, PodOutline};

/// The containers of one claim. It has at least one, and all have the same mode.
pub(super) struct Group<'a> {
    pub(super) members: Vec<Member<'a>>,
    gpus: u32,
}

pub(super) struct Member<'a> {
    pub(super) container: &'a Container,
    fraction: Fraction,
    phase: Phase,
}

/// Decides which containers share a claim. A time-sliced container has its own, so it may get a different GPU from
/// the pod's other containers. All sm-sharing containers share one, because two such claims never fit one empty GPU.
/// An init container uses a main container's claim, because its own would stay booked for the life of the pod.
pub(super) fn group<'a>(
    pod: &PodOutline,
    annotations: Annotations<'_>,
    containers: &[&'a Container],
    gpus: u32,
) -> Vec<Group<'a>> {
    let mut members: Vec<_> =
        containers.iter().filter_map(|container| Member::of(pod, annotations, container)).collect();
    members.sort_by_key(|member| member.phase);
    let mut groups = Vec::<Group<'_>>::new();
    for member in members {
        let takes_it = |group: &&mut Group<'_>| {
            let first = &group.members[0];
            let lends = member.phase == Phase::Init && first.phase != Phase::Sidecar;
            first.fraction.mode == member.fraction.mode
                && (lends || member.fraction.mode == ComputeMode::SmSharing)
        };
        match groups.iter_mut().filter(takes_it).max_by_key(|group| group.shape().memory) {
            Some(group) => group.members.push(member),
            None => groups.push(Group { members: vec![member], gpus }),
        }
    }
    groups
}

/// Refuses an edit that needs more than a claim has booked, and warns of one that leaves a part of it idle.
pub(in crate::admission) fn check_edit(
    prefix: &str,
    old: &PodOutline,
    new: &PodOutline,
) -> Result<Vec<String>, String> {
    let mut warnings = vec![];
    for claim in old.spec.resource_claims.iter().filter(|claim| claim.is_from_admission()) {
        let needed_by = |pod: &PodOutline| {
            let users = old
                .containers()
                .filter(|container| container.resources.claims.iter().any(|used| used.name == claim.name));
            let members: Vec<_> = users
                .filter_map(|user| Member::of(old, Annotations::new(prefix, pod.annotations()), user))
                .collect();
            (!members.is_empty()).then(|| Group { members, gpus: 1 }.shape())
        };
        let (Some(booked), Some(needed), before) = (claim.shape(), needed_by(new), needed_by(old)) else {
            continue;
        };
        let (name, before) = (&claim.name, before.unwrap_or(booked));
        let advice = "a claim cannot grow; create the pod again with the larger figure";
        if needed.memory > booked.memory.max(before.memory) {
            return Err(format!(
                "claim {name} has booked {}, the edit requests {}, and {advice}, or raise only the limit",
                booked.memory, needed.memory
            ));
        }
        if booked.mode == ComputeMode::SmSharing
            && needed.compute_percent > booked.compute_percent.max(before.compute_percent)
        {
            return Err(format!(
                "claim {name} has booked {}% of the compute, the edit asks for {}%, and {advice}",
                booked.compute_percent, needed.compute_percent
            ));
        }
        if needed.memory < before.memory {
            warnings.push(format!(
                "claim {name} keeps its {} booked; to free the rest, create the pod again",
                booked.memory
            ));
        }
    }
    Ok(warnings)
}

impl<'a> Member<'a> {
    /// `None` if it has no valid size.
    fn of(pod: &PodOutline, annotations: Annotations<'_>, container: &'a Container) -> Option<Self> {
        let phase = pod.phase_of(container);
        Some(Self { container, fraction: annotations.salvage_fraction(&container.name).0?, phase })
    }
}

impl Group<'_> {
    pub(super) fn shape(&self) -> Shape {
        let mode = self.members[0].fraction.mode;
        let compute = |fraction: &Fraction| {
            fraction.share.filter(|_| mode == ComputeMode::SmSharing).map_or(0, Share::percent).into()
        };
        Shape {
            memory: Mebibytes(self.peak(|fraction| fraction.request.0)),
            mode,
            compute_percent: self.peak(compute).try_into().unwrap_or(u32::MAX),
            gpus: self.gpus,
        }
    }

    /// The most of a figure that the members need at one time.
    fn peak(&self, figure: impl Fn(&Fraction) -> u64) -> u64 {
        Phase::peak(&self.members.iter().map(|member| (member.phase, figure(&member.fraction))))
    }
}
