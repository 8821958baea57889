//! The part of each period in which a process may compute. All processes of a node go by the same clock, so they need
//! no signal to take turns.

use core::time::Duration;

/// Pausing and resuming each take about a millisecond of CPU time, so this keeps them under 1% of a core.
///
/// NVML looks every 200 ms at which process is running. With a period of 250 ms it would look at the same five points
/// of every period, and never see a process whose window lies between them.
pub const PERIOD: Duration = Duration::from_nanos(WHOLE as u64 * STEP_NANOS);

const WHOLE: u16 = 10_000;
const STEP_NANOS: u64 = 25_600;

/// Both figures are in ten-thousandths of the period. A window may reach into the next period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: u16,
    pub length: u16,
}

impl Window {
    /// Returns whether the window is open at `now`, and for how long that stays so.
    #[expect(clippy::arithmetic_side_effects, reason = "every figure is under three periods")]
    pub fn at(self, now: Duration) -> (bool, Duration) {
        let nanos = |steps: u16| u64::from(steps.min(WHOLE)) * STEP_NANOS;
        let (period, length) = (nanos(WHOLE), nanos(self.length));
        let now = u64::try_from(now.as_nanos()).unwrap_or(0) % period;
        let since_start = (now + period - nanos(self.start)) % period;
        let is_open = since_start < length;
        (is_open, Duration::from_nanos(if is_open { length } else { period } - since_start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_open_for_its_part_of_each_period_also_across_the_end_of_one() {
        let (window, tenths) = (Window { start: 8000, length: 4000 }, |count: u32| PERIOD * count / 10);
        for (now, is_open, left) in [(0, true, 2), (2, false, 6), (8, true, 4), (41, true, 1)] {
            assert_eq!(window.at(tenths(now)), (is_open, tenths(left)), "at {now}");
        }
    }

    #[test]
    fn nvml_sees_every_window_of_a_tenth_within_three_seconds() {
        for start in (0..WHOLE).step_by(10) {
            let mut looks = (0..15).map(|look| Duration::from_millis(200) * look);
            assert!(looks.any(|now| Window { start, length: 1000 }.at(now).0), "{start}");
        }
    }
}
