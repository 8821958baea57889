//! Decides when a process may compute. Both the container's compute limit and the process's turn are windows in a
//! repeating period, and the process runs only while each window that it has is open.

use core::time::Duration;

use aliquot_ledger::{Directed, Limits, Window};

/// Returns whether the process may compute at `now`, and when that may change.
pub(crate) fn at(limits: &Limits, directed: Directed, now: Duration) -> (bool, Option<Duration>) {
    let limit = limits.compute_limit().map(|length| Window { start: directed.limit_start, length });
    let windows = [limit, directed.turn].into_iter().flatten().map(|window| window.at(now));
    let edges = windows.clone().map(|(_, left)| now.saturating_add(left));
    let expiry = directed.turn.and(limits.lease(now)).map(|lease| lease.expires_at);
    (windows.clone().all(|(is_open, _)| is_open), edges.chain(expiry).min())
}
