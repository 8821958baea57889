//! The part of each period in which a process may compute. All processes of a node go by the same clock, so they need
//! no signal to take turns.

use core::time::Duration;

/// Pausing and resuming each take about a millisecond of CPU time, so this keeps them under 1% of a core.
pub const PERIOD: Duration = Duration::from_micros(WHOLE as u64 * STEP_MICROS);

const WHOLE: u16 = 10_000;
const STEP_MICROS: u64 = 25;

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
        let micros = |steps: u16| u64::from(steps.min(WHOLE)) * STEP_MICROS;
        let (period, length) = (micros(WHOLE), micros(self.length));
        let now = u64::try_from(now.as_micros()).unwrap_or(0) % period;
        let since_start = (now + period - micros(self.start)) % period;
        let is_open = since_start < length;
        (is_open, Duration::from_micros(if is_open { length } else { period } - since_start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_open_for_its_part_of_each_period_also_across_the_end_of_one() {
        let (window, ms) = (Window { start: 8000, length: 4000 }, Duration::from_millis);
        for (now, is_open, left) in [(0, true, 50), (50, false, 150), (200, true, 100), (1010, true, 40)] {
            assert_eq!(window.at(ms(now)), (is_open, ms(left)), "at {now}");
        }
    }
}
