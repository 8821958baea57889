//! The share and the SMs that a container should have, given its neighbours.

use aliquot_crds::{ComputeMode, GpuUuid, Share};

use super::sm_groups::{self, Occupant};
use crate::{
    prelude::*,
    state::{Container, State},
    values::{Allotment, Split, Terms},
};

/// Without `may_release`, the container keeps every group that it has reserved.
pub(super) fn allot(state: &State, terms: &Terms, container: &Container, may_release: bool) -> Allotment {
    let share = terms.share.or_else(|| share_from_memory(state, terms));
    // A container with no booking may be on any GPU, so it reserves nothing and keeps off all reservations.
    let reserving = share.filter(|_| !terms.gpus.is_empty());
    let assign = |(gpu, split): (&GpuUuid, Split)| {
        let mut own = occupant(terms, container, gpu);
        if !may_release {
            own.occupied |= own.assignment.reserved;
        }
        let others: Vec<_> = neighbours(state, terms, gpu).collect();
        (gpu.clone(), sm_groups::assign(split, [reserving, terms.options.compute_limit], own, &others))
    };
    Allotment { share, sms: splits_of(state, terms).map(assign).collect() }
}

fn share_from_memory(state: &State, terms: &Terms) -> Option<Share> {
    state.record.settings.filter(|settings| settings.compute.share_from_memory)?;
    let own_gpus = state.gpus.known.iter().filter(|(uuid, _)| terms.may_be_on(uuid));
    let memory = own_gpus.map(|(_, gpu)| gpu.description.memory.0).max();
    memory.map(|memory| Share::of(terms.request.0, memory)).or(terms.compute.share)
}

pub(super) fn splits_of<'a>(
    state: &'a State,
    terms: &'a Terms,
) -> impl Iterator<Item = (&'a GpuUuid, Split)> {
    let layout = state.record.sm_layout.iter().filter(|_| terms.mode == ComputeMode::SmSharing);
    layout
        .flat_map(|layout| &layout.splits)
        .filter(|(gpu, _)| terms.may_be_on(gpu))
        .map(|(gpu, &split)| (gpu, split))
}

pub(super) fn neighbours<'a>(
    state: &'a State,
    terms: &'a Terms,
    gpu: &'a GpuUuid,
) -> impl Iterator<Item = Occupant> {
    let others = state
        .held()
        .filter(|(other, _)| other.terms.compute.sms.contains_key(gpu) && other.terms.id != terms.id);
    others.map(|(other, container)| occupant(&other.terms, container, gpu))
}

pub(super) fn occupant(terms: &Terms, container: &Container, gpu: &GpuUuid) -> Occupant {
    let locked = container.occupied.get(gpu).copied().unwrap_or(0);
    Occupant {
        assignment: terms.compute.sms.get(gpu).copied().unwrap_or_default(),
        occupied: if container.unconfined_on.contains(gpu) { u64::MAX } else { locked },
    }
}
