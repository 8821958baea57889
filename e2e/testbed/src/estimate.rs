//! The median of some measurements, and how well they determine it.

use std::fmt;

/// `low` and `high` bound the true median with 95% confidence, whatever the distribution, if the measurements are
/// independent and there are at least six.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn of(values: impl IntoIterator<Item = f64>) -> anyhow::Result<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        let last = values.len().checked_sub(1).ok_or_else(|| anyhow::anyhow!("nothing was measured"))?;
        values.sort_by(f64::total_cmp);
        let outside = left_outside(u32::try_from(values.len())?);
        let median = f64::midpoint(values[last / 2], values[last.div_ceil(2)]);
        Ok(Self { median, low: values[outside], high: values[last - outside] })
    }
}

/// How many values the interval leaves out at each end, by the sign test. The number of values below the true median is
/// binomial with p = 0.5. This returns the largest k for which the chance of k or fewer is at most 2.5%.
fn left_outside(count: u32) -> usize {
    let chances = (0..count).scan((0.5_f64.powf(count.into()), 0.0), |(exactly, at_most), heads| {
        *at_most += *exactly;
        *exactly *= f64::from(count - heads) / f64::from(heads + 1);
        Some(*at_most)
    });
    chances.take_while(|&chance| chance <= 0.025).count().saturating_sub(1)
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:+.2} (95% interval {:+.2} to {:+.2})", self.median, self.low, self.high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_sign_test() {
        for (count, low, median, high) in [(6, 1.0, 3.5, 6.0), (21, 6.0, 11.0, 16.0), (100, 40.0, 50.5, 61.0)]
        {
            assert_eq!(
                Estimate::of((1..=count).rev().map(f64::from)).unwrap(),
                Estimate { median, low, high }
            );
        }
        assert!(Estimate::of([]).is_err());
    }
}
