//! Which of a GPU's SM groups each container gets.

use aliquot_crds::Share;

use crate::values::{SmAssignment, Split};

/// One container on one GPU.
#[derive(Clone, Copy, Default)]
pub(super) struct Occupant {
    pub(super) assignment: SmAssignment,
    /// A bit mask of the SM groups that its live processes are on.
    pub(super) occupied: u64,
}

/// The SMs that a container should have now. Groups that it gives up stay reserved for one more call, since a
/// process may be starting on them.
pub(super) fn assign(
    split: Split,
    [share, limit]: [Option<Share>; 2],
    own: Occupant,
    others: &[Occupant],
) -> SmAssignment {
    let union = |part: fn(&Occupant) -> u64| others.iter().fold(0, |pieces, other| pieces | part(other));
    let (taken, busy) = (union(|other| other.assignment.reserved), union(|other| other.occupied));
    let most = limit.and_then(|limit| split.groups_within(limit));
    let wanted = share.map_or(0, |share| split.groups_for(share).1).min(most.unwrap_or(u32::MAX));

    let preferences = [own.assignment.own_groups(), own.assignment.reserved, !busy];
    let groups = pick(split.reservable() & !taken, wanted, preferences);
    let reserved = groups | own.assignment.reserved & (own.occupied | own.assignment.runs_on);
    let unreserved = split.pieces() & !(taken | reserved);
    let runs_on = match most {
        _ if groups != 0 => groups,
        // The SMs left over from the split may be more than a group, and could exceed the limit. They are used only if
        // no group is free.
        Some(most) if unreserved & split.reservable() != 0 => {
            let is_limited = |other: &&Occupant| other.assignment.runs_on != unreserved;
            let crowded =
                others.iter().filter(is_limited).fold(0, |pieces, other| pieces | other.assignment.runs_on);
            let earlier = own.assignment.runs_on;
            pick(unreserved & split.reservable(), most, [earlier & !crowded, !crowded, earlier])
        }
        _ if unreserved == split.pieces() => 0,
        _ => unreserved,
    };
    SmAssignment { runs_on, sms: split.sms_of(runs_on), reserved }
}

/// Takes `count` of the groups in `available`, or all of them. Those in an earlier preference come first.
fn pick(available: u64, count: u32, preferences: [u64; 3]) -> u64 {
    preferences.into_iter().chain([u64::MAX]).fold(0, |groups: u64, preferred| {
        let bits =
            (0..u64::BITS).map(|group| 1 << group).filter(|bit| available & preferred & !groups & bit != 0);
        groups | bits.take((count - groups.count_ones()) as usize).sum::<u64>()
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;
    use crate::prelude::*;

    const H100: Split = Split { groups: 15, group_sms: 8, left_over_sms: 12 };

    /// Assigns SMs to containers with these shares in turn, and again until nothing changes.
    fn assign_all(split: Split, shares: &[&str]) -> Vec<SmAssignment> {
        let mut occupants = vec![Occupant::default(); shares.len()];
        for (index, share) in shares.iter().enumerate().cycle().take(shares.len() * 3) {
            let own = occupants.remove(index);
            let assignment = assign(split, [share.parse().ok(), None], own, &occupants);
            occupants.insert(index, Occupant { assignment, occupied: 0 });
        }
        occupants.iter().map(|occupant| occupant.assignment).collect()
    }

    #[test]
    fn shares_get_groups_of_their_own_and_the_rest_share_what_is_left() {
        for (shares, sms) in [
            (&["25%", "75%", "none"][..], &[32, 88, 12][..]),
            (&["50%", "50%", "none"], &[56, 56, 20]),
            (&["none", "1%", "none"], &[124, 8, 124]),
            (&["25%"; 4], &[32, 32, 32, 24]),
            (&["100%", "10%"], &[120, 12]),
            (&["none", "none"], &[0, 0]),
        ] {
            let assignments = assign_all(H100, shares);
            assert_eq!(
                assignments.iter().map(|assignment| assignment.sms).collect::<Vec<_>>(),
                sms,
                "{shares:?}"
            );
            for (index, assignment) in assignments.iter().enumerate() {
                let others = assignments.iter().enumerate().filter(|other| other.0 != index);
                assert!(others.map(|other| other.1.runs_on).all(|pieces| pieces & assignment.reserved == 0));
            }
        }
    }

    proptest! {
        /// In each step one of four containers is assigned SMs for some share, and its processes may then start or end.
        #[test]
        fn no_group_is_given_twice_or_while_its_last_owner_is_on_it(
            (groups, left_over_sms) in (2..20_u32, prop_oneof![Just(0), Just(12)]),
            steps in vec((0..4_usize, option::of(1..=100_u64), 0..3_u8), 1..60),
        ) {
            let (split, mut all) = (Split { groups, group_sms: 8, left_over_sms }, vec![(Occupant::default(), 0); 4]);
            for (who, percent, processes) in steps {
                let (own, in_use) = all.remove(who);
                let (share, others): (_, Vec<_>) = (percent.map(|part| Share::of(part, 100)), all.iter().map(|other| other.0).collect());
                let assignment = assign(split, [share, None], own, &others);
                let taken = all.iter().fold(0, |taken, (other, in_use)| taken | other.assignment.reserved | in_use);
                prop_assert_eq!((assignment.reserved | assignment.runs_on) & taken, 0);
                prop_assert!(assignment.runs_on != 0 || taken == 0, "with no pieces it would run on all");
                prop_assert_eq!(assignment.reserved & in_use, in_use);

                let free = (split.reservable() & !taken).count_ones();
                prop_assert_eq!(assignment.own_groups().count_ones(), share.map_or(0, |share| split.groups_for(share).1.min(free)));
                let (occupied, in_use) = match processes {
                    0 => (0, 0),
                    1 => (own.occupied | assignment.runs_on, in_use | assignment.own_groups()),
                    _ => (own.occupied, in_use),
                };
                all.insert(who, (Occupant { assignment, occupied }, in_use));
            }
        }
    }

    #[test]
    fn a_gpu_that_splits_evenly_keeps_one_group_for_the_rest() {
        let assignments = assign_all(Split { groups: 5, group_sms: 8, left_over_sms: 0 }, &["100%", "none"]);
        assert_eq!([assignments[0].sms, assignments[1].sms], [32, 8]);
    }

    #[test]
    fn a_compute_limit_confines_to_whole_groups_and_reserves_none() {
        let limited = |share: &str, limit: &str, others: &[Occupant]| {
            assign(H100, [share.parse().ok(), limit.parse().ok()], Occupant::default(), others)
        };
        let first = limited("none", "30%", &[]);
        assert_eq!((first.sms, first.reserved), (32, 0));
        let second = limited("none", "1%", &[Occupant { assignment: first, occupied: 0 }]);
        assert_eq!((second.sms, second.runs_on & first.runs_on), (8, 0));
        assert_eq!([limited("11%", "none", &[]).sms, limited("11%", "11%", &[]).sms], [16, 8]);
        assert_eq!(limited("none", "100%", &[]), SmAssignment::default());
    }

    #[test]
    fn groups_return_only_when_no_process_is_on_them() {
        let (large, small) = (assign_all(H100, &["40%"])[0], "20%".parse().ok());
        let again =
            |assignment, occupied| assign(H100, [small, None], Occupant { assignment, occupied }, &[]);
        let shrunk = again(large, 0);
        assert_eq!(
            (shrunk.runs_on, shrunk.reserved),
            (0b111, 0b11_1111),
            "a process may be starting on them"
        );
        assert_eq!(again(shrunk, large.runs_on), shrunk);
        assert_eq!(again(shrunk, shrunk.runs_on).reserved, 0b111);
    }

    #[test]
    fn groups_that_no_neighbour_is_still_on_are_preferred() {
        let neighbour = Occupant { assignment: SmAssignment::default(), occupied: 0b1111 };
        assert_eq!(
            assign(H100, ["13%".parse().ok(), None], Occupant::default(), &[neighbour]).runs_on,
            0b11_0000
        );
    }
}
