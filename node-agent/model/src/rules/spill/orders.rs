//! Whose memory moves, on one GPU. Requests come first. The rest of the card goes to the containers that compute.
//!
//! Only an idle container gives up its burst for another's, so two busy ones never trade places.

use aliquot_crds::{ComputeMode, Mebibytes};
use aliquot_ledger::Order;

use super::progress::can_shrink;
use crate::{
    prelude::*,
    rules::activity,
    state::{Grant, State, Tenancy},
    values::{GrantId, Sample, Time},
};

/// How long room stays free for the container that it was made for, and how long memory that nobody needs stays out.
const COOLDOWN: Duration = Duration::from_secs(10);
/// A guard stops reporting memory as spilled when it begins to move it back, which is before NVML shows it on the card.
/// For this long the container still counts as having that memory, or its room would be given to another.
const MOVE_BACK_TIME: Duration = Duration::from_secs(2);
/// What stays free for the driver's page tables, and the least that is worth a move back.
const SLACK: u64 = 64;
/// How far a guard's own count can be above NVML's. An order for all of a container's memory allows this much more, or
/// its last few mebibytes could stay out for ever.
const COUNT_TOLERANCE: u64 = 8;

/// What booked requests need of the GPU now.
#[derive(Default)]
pub(crate) struct Needs {
    /// The memory that they are about to take.
    pub(crate) claimed: Mebibytes,
    /// The containers that must shrink for them, and what each may keep on the card.
    pub(crate) shrinks: Vec<(GrantId, Mebibytes)>,
}

/// A container that has a thread that spills. Sizes are in mebibytes.
struct Member {
    id: GrantId,
    used: u64,
    /// What it should have on the card.
    target: u64,
    request: u64,
    /// All that it could have on the card.
    whole: u64,
    /// The part of `whole` that shows neither on the card nor as spilled.
    moving_back: u64,
    can_shrink: bool,
    idle_since: Option<Time>,
    is_busy: bool,
    has_cooled_down: bool,
}

pub(crate) fn idle_since(state: &State, grant: &Grant, sample: &Sample, now: Time) -> Option<Time> {
    let activity = activity::of(state, &grant.held()?.id, &sample.gpu)?;
    activity
        .idle_since
        .filter(|&since| grant.terms.mode == ComputeMode::TimeSlicing && now >= since + Tenancy::IDLE_AFTER)
}

/// Gives the orders. A wish is an allocation beyond a request that cannot be in host memory. Returns the containers
/// whose wishes cannot be met.
pub(crate) fn give(
    state: &mut State,
    sample: &Sample,
    needs: &Needs,
    wishes: &[(GrantId, Mebibytes)],
    now: Time,
) -> Vec<GrantId> {
    let mut members = members(state, sample, now);
    let ahead = state.held().filter_map(|(_, container)| container.on(&sample.gpu).spill.room_ahead);
    let ahead = ahead.filter(|&(time, _)| now < time + COOLDOWN).map(|(_, amount)| amount);
    let free = sample.free.saturating_sub(needs.claimed).0;
    let (mut room, kept) = (Room { free }, ahead.sum::<Mebibytes>().0.saturating_add(SLACK));

    for (id, target) in &needs.shrinks {
        members.iter_mut().filter(|member| member.id == *id).for_each(|member| member.target = target.0);
    }
    let mut unmet = vec![];
    if needs.shrinks.is_empty() {
        members.sort_by_key(|member| member.idle_since.unwrap_or(Time::MAX));
        for (id, amount) in wishes {
            unmet.extend((!room.meet_wish(&mut members, id, amount.0)).then(|| id.clone()));
        }
        room.restore(&mut members, kept);
    }

    for Member { id, used, mut target, whole, moving_back, .. } in members {
        if target == whole && target > used {
            target += COUNT_TOLERANCE;
        }
        let Some(container) = state.container_mut(&id) else { continue };
        let (spill, bytes) = (&mut container.on_mut(&sample.gpu).spill, Mebibytes(target).bytes());
        if target < used && !matches!(spill.order, Some(Order::Shrink(_))) {
            spill.shrinking_since = Some((now, Mebibytes(used)));
        }
        spill.order =
            (target != used).then_some(if target < used { Order::Shrink(bytes) } else { Order::Grow(bytes) });
        spill.has_grown |= target > used;
        if moving_back == 0 {
            spill.growing_to = (target > used).then_some((now, Mebibytes(whole)));
        }
    }
    unmet
}

fn members(state: &State, sample: &Sample, now: Time) -> Vec<Member> {
    let spilling = state.held().filter(|(grant, container)| {
        grant.terms.has_thread_that_spills() && container.tenancies.contains_key(&sample.gpu)
    });
    let member = |(grant, container): (&Grant, &crate::state::Container)| {
        let (tenancy, used) = (container.on(&sample.gpu), sample.used_by(&container.id).0);
        let seen = used.saturating_add(container.spilled(sample).0);
        let lately = tenancy.spill.growing_to.filter(|&(time, _)| now < time + MOVE_BACK_TIME);
        let lately = lately.map_or(0, |(_, whole)| whole.0);
        Member {
            id: grant.terms.id.clone(),
            used,
            target: used,
            request: grant.guaranteed_on(&sample.gpu).0,
            whole: seen.max(lately).min(grant.terms.limit.0),
            moving_back: lately.saturating_sub(seen),
            can_shrink: can_shrink(state, grant, sample, now),
            idle_since: idle_since(state, grant, sample, now),
            is_busy: tenancy.is_busy(now),
            has_cooled_down: tenancy.spill.shrinking_since.is_none_or(|(since, _)| now >= since + COOLDOWN),
        }
    };
    spilling.map(member).collect()
}

/// The card's free memory as it will be once the orders so far have been carried out.
struct Room {
    free: u64,
}

impl Room {
    /// Shrinks donors until `wanted` is free, or they have no burst left.
    fn make(&mut self, wanted: u64, members: &mut [Member], is_donor: impl Fn(&Member) -> bool) {
        for donor in members.iter_mut().filter(|member| member.can_shrink && is_donor(member)) {
            let given = wanted.saturating_sub(self.free).min(donor.target.saturating_sub(donor.request));
            (donor.target, self.free) = (donor.target - given, self.free + given);
        }
    }

    fn meet_wish(&mut self, members: &mut [Member], id: &GrantId, amount: u64) -> bool {
        let is_donor =
            |member: &Member| member.can_shrink && (member.idle_since.is_some() || member.id == *id);
        let bursts = members
            .iter()
            .filter(|member| is_donor(member))
            .map(|donor| donor.target.saturating_sub(donor.request));
        if amount > self.free + bursts.sum::<u64>() {
            return false;
        }
        self.make(amount + SLACK, members, is_donor);
        self.free = self.free.saturating_sub(amount);
        true
    }

    /// A burst that returns leaves `kept` free.
    fn restore(&mut self, members: &mut [Member], kept: u64) {
        // A request counts for more than the room that a neighbour may want next.
        for index in 0..members.len() {
            let (whole, request) = (members[index].whole, members[index].request);
            self.grow(members, index, whole.min(request), SLACK / 2, |_| true);
        }
        for index in 0..members.len() {
            if members[index].is_busy {
                self.grow(members, index, members[index].whole, kept, |donor| {
                    donor.idle_since.is_some() && !donor.is_busy
                });
            }
        }
        // The container that computed last is the likeliest to compute next.
        for index in (0..members.len()).rev() {
            if members[index].has_cooled_down {
                self.grow(members, index, members[index].whole, kept, |_| false);
            }
        }
    }

    /// Raises a member's target towards `goal` and leaves `kept` free, with room from the donors if it needs that.
    fn grow(
        &mut self,
        members: &mut [Member],
        index: usize,
        goal: u64,
        kept: u64,
        is_donor: impl Fn(&Member) -> bool,
    ) {
        let wanted = goal.saturating_sub(members[index].target);
        if wanted == 0 || members[index].target < members[index].used {
            return;
        }
        self.make(wanted.saturating_add(kept), members, |donor| {
            donor.target <= donor.used && is_donor(donor)
        });
        let given = wanted.min(self.free.saturating_sub(kept));
        if given >= wanted.min(SLACK) {
            (members[index].target, self.free) = (members[index].target + given, self.free - given);
        }
    }
}
