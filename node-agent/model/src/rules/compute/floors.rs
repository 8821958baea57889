//! Divides a GPU's time among containers that have floors and limits. All figures are in ten-thousandths of it.

use crate::{prelude::*, values::Terms};

pub(super) const WHOLE: u64 = 10_000;
/// The least that the containers with no share get, all together.
const LEAST_FOR_THE_REST: u64 = 500;

pub(super) fn floor_of(terms: &Terms) -> Option<u64> {
    terms.compute.share.map(|share| u64::from(share.ten_thousandths()).min(limit_of(terms)))
}

pub(super) fn limit_of(terms: &Terms) -> u64 {
    terms.time_limit().map_or(WHOLE, |limit| limit.ten_thousandths().into())
}

/// Gives each container its floor, and divides what is left among those that have none. Floors that do not fit shrink
/// in proportion.
pub(super) fn fit(floors: &[Option<u64>]) -> Vec<u64> {
    let without = floors.iter().filter(|floor| floor.is_none()).count() as u64;
    let room = if without > 0 { WHOLE - LEAST_FOR_THE_REST } else { WHOLE };
    let asked: u64 = floors.iter().flatten().sum();
    let part = |floor: &Option<u64>| match floor {
        Some(floor) => floor * room / asked.max(room),
        None => (WHOLE - asked.min(room)) / without,
    };
    floors.iter().map(|floor| part(floor).max(1)).collect()
}

/// Divides all of the time in the ratio of the weights. Time that a container cannot use because of its limit goes to
/// the others.
pub(super) fn fill(weights_and_limits: &[(u64, u64)]) -> Vec<u64> {
    let mut order: Vec<_> = weights_and_limits.iter().enumerate().collect();
    order.sort_by_key(|&(_, (weight, limit))| limit * WHOLE / weight);
    let (mut time, mut weights) = (WHOLE, weights_and_limits.iter().map(|(weight, _)| weight).sum::<u64>());
    let mut parts = vec![0; order.len()];
    for (index, &(weight, limit)) in order {
        parts[index] = (time * weight / weights).min(limit);
        (time, weights) = (time - parts[index], weights - weight);
    }
    parts
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    #[test]
    fn those_with_no_share_divide_the_rest_and_floors_that_do_not_fit_shrink() {
        assert_eq!(fit(&[Some(6000), None, None]), [6000, 2000, 2000]);
        assert_eq!(fit(&[Some(9000), Some(3000)]), [7500, 2500]);
        assert_eq!(fit(&[Some(10_000), None, None]), [9500, 250, 250]);
    }

    proptest! {
        #[test]
        fn each_part_is_between_its_floor_and_its_limit_and_no_time_is_wasted(
            tenants in vec((option::of(1..=WHOLE), 1..=WHOLE), 1..12),
        ) {
            let floors: Vec<_> = tenants.iter().map(|&(floor, limit)| floor.map(|floor| floor.min(limit))).collect();
            let weighted: Vec<_> = fit(&floors).into_iter().zip(&tenants).map(|(weight, tenant)| (weight, tenant.1)).collect();
            let parts = fill(&weighted);
            // Each division may round down by one.
            let rounding = parts.len() as u64;
            for (&part, &(weight, limit)) in parts.iter().zip(&weighted) {
                prop_assert!(part <= limit && part + rounding >= weight.min(limit));
            }
            let usable = weighted.iter().map(|tenant| tenant.1).sum::<u64>().min(WHOLE);
            prop_assert!((usable.saturating_sub(rounding)..=WHOLE).contains(&parts.iter().sum()));
        }
    }
}
