//! Retries an allocation while the agent frees GPU memory for it.

use crate::{
    call::Kind,
    dispatch,
    driver::{Driver, Reply},
    process::Process,
    reclaim::{Outcome, PostedRequest},
};

/// The wait ends after this many retries, unless the agent says that it is still moving memory for it.
pub(crate) const MAX_RETRIES: usize = 100;

/// One thread's wait. Each retry that fails posts the reclaim request again, under a new number.
pub(crate) struct Retries {
    latest: PostedRequest,
    /// The latest numbers of the request, by which this thread recognizes the agent's answer to it.
    numbers: [u64; MAX_RETRIES],
    count: usize,
}

impl Retries {
    pub(crate) fn new(request: PostedRequest) -> Self {
        Self { latest: request, numbers: [request.number; MAX_RETRIES], count: 0 }
    }

    /// Tries the call again. Returns the program's reply once the wait is over, and `None` while it goes on.
    pub(crate) fn try_again(&mut self, process: &mut Process, driver: Driver<'_>) -> Option<Reply> {
        // This is read first, so that the call gets one more attempt after the agent has declined.
        let declined = process.ledger.limits().last_declined();
        let reply = match dispatch::handle(process, driver) {
            Outcome::Done(reply) => reply,
            Outcome::NeedsMemory(reply, request) => {
                self.latest = request;
                self.count = self.count.saturating_add(1);
                let lease = || process.ledger.limits().lease(aliquot_ledger::now());
                let may_wait = self.count < MAX_RETRIES || lease().is_some_and(|lease| lease.keep_waiting);
                let goes_on = may_wait && !self.is_ended_by(declined);
                if let Some(number) = self.numbers.get_mut(self.count % MAX_RETRIES).filter(|_| goes_on) {
                    *number = request.number;
                    return None;
                }
                // The wait before a new context is only a precaution. A small context may still fit, so the driver
                // decides.
                if matches!(driver.call.kind, Kind::AllocAddressSpace) { driver.forward() } else { reply }
            }
        };
        process.ledger.withdraw_reclaim_request(self.latest.gpu, self.latest.number);
        Some(reply)
    }

    /// Another thread's or process's request may be for more memory, or for another GPU, so the agent's answer to
    /// that one says nothing about this one. A number that nobody has posted yet declines every request.
    fn is_ended_by(&self, declined: u64) -> bool {
        self.numbers.contains(&declined) || declined >= self.latest.number
    }
}
