//! When to try again something that should never stop.

use std::time::Duration;

use aliquot_crds::config::GoDuration;
use kube::runtime::{utils::ResetTimerBackoff, watcher::ExponentialBackoff};

/// The first retry is prompt: containers that start while the agent is away from NRI go unadjusted.
const FIRST_WAIT: Duration = Duration::from_millis(50);

#[derive(Clone, clap::Args)]
pub(crate) struct Backoff {
    /// The longest wait between attempts.
    #[arg(long, default_value = "5s", value_parser = GoDuration::parse)]
    retry_interval: Duration,
    /// How long an attempt must last to reset the count of failures.
    #[arg(long, default_value = "5m", value_parser = GoDuration::parse)]
    stable_threshold: Duration,
    /// Exit after this many retries in a row; 0 means never.
    #[arg(long, default_value_t = 0)]
    max_retries: u32,
    #[arg(skip)]
    failures: u32,
    #[arg(skip)]
    doublings: u32,
}

impl Backoff {
    /// Makes the next retry prompt again. It still counts towards giving up.
    pub(crate) fn reset_delay(&mut self) {
        self.doublings = 0;
    }

    /// The wait after an attempt that lasted this long, or `None` if it is time to give up.
    pub(crate) fn after_failure(&mut self, lasted: Duration) -> Option<Duration> {
        if lasted >= self.stable_threshold {
            (self.failures, self.doublings) = (0, 0);
        }
        let wait = FIRST_WAIT.saturating_mul(2_u32.saturating_pow(self.doublings));
        self.doublings = self.doublings.saturating_add(1);
        self.failures = self.failures.saturating_add(1);
        (self.max_retries == 0 || self.failures <= self.max_retries)
            .then(|| wait.min(self.retry_interval).max(FIRST_WAIT))
    }
}

/// The usual backoff grows to a minute, and would leave us that far behind an API server that is back.
pub(crate) fn for_watches() -> ResetTimerBackoff<ExponentialBackoff> {
    let delays = backon::ExponentialBuilder::new().with_max_delay(Duration::from_secs(4)).with_jitter();
    ResetTimerBackoff::new(delays.without_max_times().into(), Duration::from_mins(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(max_retries: u32, attempts: &[u64]) -> Vec<Option<u128>> {
        let (retry_interval, stable_threshold) = (Duration::from_millis(300), Duration::from_secs(10));
        let mut backoff =
            Backoff { retry_interval, stable_threshold, max_retries, failures: 0, doublings: 0 };
        attempts
            .iter()
            .map(|&lasted| backoff.after_failure(Duration::from_secs(lasted)).map(|wait| wait.as_millis()))
            .collect()
    }

    #[test]
    fn the_wait_doubles_up_to_the_interval_and_resets_after_a_stable_run() {
        assert_eq!(waits(0, &[0, 0, 0, 0, 0, 10]), [50, 100, 200, 300, 300, 50].map(Some));
    }

    #[test]
    fn it_gives_up_after_the_last_retry() {
        assert_eq!(waits(2, &[0, 0, 0]), [Some(50), Some(100), None]);
    }
}
