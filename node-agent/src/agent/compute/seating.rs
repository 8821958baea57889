//! Which of a GPU's SM groups each container gets. A set of pieces has one bit for each group, and then one for the
//! SMs left over from the split.

use aliquot_crds::Share;
use aliquot_ledger::Partition;
use serde::{Deserialize, Serialize};

use crate::cuda::survey::Split;

/// One container's place on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::agent) struct Seat {
    /// The pieces that its new processes run on. With none they run on the whole GPU.
    pub(in crate::agent) runs_on: u64,
    pub(in crate::agent) sms: u16,
    /// The groups that nobody else is given: its own, and earlier ones that its processes are still on.
    pub(in crate::agent) reserved: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Occupant {
    pub(super) seat: Seat,
    /// The pieces that its live processes are on.
    pub(super) occupied: u64,
}

impl Seat {
    pub(in crate::agent) fn own_groups(self) -> u64 {
        self.runs_on & self.reserved
    }
}

impl From<Seat> for Partition {
    fn from(seat: Seat) -> Self {
        Self { pieces: seat.runs_on, sms: seat.sms, reserved: seat.own_groups() != 0 }
    }
}

impl From<Partition> for Seat {
    fn from(Partition { pieces, sms, reserved }: Partition) -> Self {
        Self { runs_on: pieces, sms, reserved: if reserved { pieces } else { 0 } }
    }
}

impl Split {
    pub(super) fn all_sms(self) -> u64 {
        self.sms_of(u64::MAX).into()
    }

    pub(super) fn sms_of(self, pieces: u64) -> u16 {
        let left_over = if pieces >> self.groups & 1 == 1 { self.left_over_sms } else { 0 };
        ((pieces & first(self.groups)).count_ones() * self.group_sms + left_over)
            .try_into()
            .unwrap_or(u16::MAX)
    }

    /// The fewest groups that honour a share, and the number nearest to it. Half a group is rounded down, so that
    /// two halves of a GPU fit on it.
    pub(super) fn groups_for(self, share: Share) -> (u32, u32) {
        let exact = u32::from(share.ten_thousandths()) * self.reservable().count_ones();
        ((exact / 10_000).max(1), ((exact + 4_999) / 10_000).max(1))
    }

    fn pieces(self) -> u64 {
        first(self.groups + u32::from(self.left_over_sms > 0))
    }

    /// All but the last piece, so that containers with no share always have somewhere to run.
    fn reservable(self) -> u64 {
        self.pieces() >> 1
    }
}

/// The seat that a container should have now. Groups that it gives up stay reserved for one more call, since a
/// process may be starting on them.
pub(super) fn reseat(split: Split, share: Option<Share>, own: Occupant, others: &[Occupant]) -> Seat {
    let union = |part: fn(&Occupant) -> u64| others.iter().fold(0, |pieces, other| pieces | part(other));
    let (taken, busy) = (union(|other| other.seat.reserved), union(|other| other.occupied));
    let wanted = share.map_or(0, |share| split.groups_for(share).1);

    let mut groups = 0_u64;
    for preferred in [own.seat.own_groups(), own.seat.reserved, !busy, u64::MAX] {
        let candidates = preferred & split.reservable() & !taken & !groups;
        let bits = (0..split.groups).map(|group| 1 << group).filter(|bit| candidates & bit != 0);
        groups |= bits.take((wanted - groups.count_ones()) as usize).sum::<u64>();
    }
    let reserved = groups | own.seat.reserved & (own.occupied | own.seat.runs_on);
    let runs_on = match (groups, taken | reserved) {
        (0, 0) => 0,
        (0, unavailable) => split.pieces() & !unavailable,
        _ => groups,
    };
    Seat { runs_on, sms: split.sms_of(runs_on), reserved }
}

fn first(count: u32) -> u64 {
    (1 << count) - 1
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    const H100: Split = Split { groups: 15, group_sms: 8, left_over_sms: 12 };

    /// Seats containers with these shares in turn, and again until nothing changes.
    fn seat_all(split: Split, shares: &[&str]) -> Vec<Seat> {
        let mut occupants = vec![Occupant::default(); shares.len()];
        for (index, share) in shares.iter().enumerate().cycle().take(shares.len() * 3) {
            let own = occupants.remove(index);
            let seat = reseat(split, share.parse().ok(), own, &occupants);
            occupants.insert(index, Occupant { seat, occupied: 0 });
        }
        occupants.iter().map(|occupant| occupant.seat).collect()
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
            let seats = seat_all(H100, shares);
            assert_eq!(seats.iter().map(|seat| seat.sms).collect::<Vec<_>>(), sms, "{shares:?}");
            for (index, seat) in seats.iter().enumerate() {
                let others = seats.iter().enumerate().filter(|other| other.0 != index);
                assert!(others.map(|other| other.1.runs_on).all(|pieces| pieces & seat.reserved == 0));
            }
        }
    }

    proptest! {
        /// In each step one of four containers is seated with some share, and its processes may then start or end.
        #[test]
        fn no_group_is_given_twice_or_while_its_last_owner_is_on_it(
            (groups, left_over_sms) in (2..20_u32, prop_oneof![Just(0), Just(12)]),
            steps in vec((0..4_usize, option::of(1..=100_u64), 0..3_u8), 1..60),
        ) {
            let (split, mut all) = (Split { groups, group_sms: 8, left_over_sms }, vec![(Occupant::default(), 0); 4]);
            for (who, percent, processes) in steps {
                let (own, in_use) = all.remove(who);
                let (share, others): (_, Vec<_>) = (percent.map(|part| Share::of(part, 100)), all.iter().map(|other| other.0).collect());
                let seat = reseat(split, share, own, &others);
                let taken = all.iter().fold(0, |taken, (other, in_use)| taken | other.seat.reserved | in_use);
                prop_assert_eq!((seat.reserved | seat.runs_on) & taken, 0);
                prop_assert!(seat.runs_on != 0 || taken == 0, "with no pieces it would run on all");
                prop_assert_eq!(seat.reserved & in_use, in_use);

                let free = (split.reservable() & !taken).count_ones();
                prop_assert_eq!(seat.own_groups().count_ones(), share.map_or(0, |share| split.groups_for(share).1.min(free)));
                let (occupied, in_use) = match processes {
                    0 => (0, 0),
                    1 => (own.occupied | seat.runs_on, in_use | seat.own_groups()),
                    _ => (own.occupied, in_use),
                };
                all.insert(who, (Occupant { seat, occupied }, in_use));
            }
        }
    }

    #[test]
    fn a_gpu_that_splits_evenly_keeps_one_group_for_the_rest() {
        let seats = seat_all(Split { groups: 5, group_sms: 8, left_over_sms: 0 }, &["100%", "none"]);
        assert_eq!([seats[0].sms, seats[1].sms], [32, 8]);
    }

    #[test]
    fn groups_return_only_when_no_process_is_on_them() {
        let (large, small) = (seat_all(H100, &["40%"])[0], "20%".parse().ok());
        let again = |seat, occupied| reseat(H100, small, Occupant { seat, occupied }, &[]);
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
        let neighbour = Occupant { seat: Seat::default(), occupied: 0b1111 };
        assert_eq!(reseat(H100, "13%".parse().ok(), Occupant::default(), &[neighbour]).runs_on, 0b11_0000);
    }
}
