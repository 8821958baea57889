//! The request and the limit that a container's history supports.

use aliquot_crds::Mebibytes;

const LEAST_HOURS: u64 = 24;
/// A container that uses this much of its limit may be sizing itself to the limit. JAX takes three quarters of the
/// memory that it sees, and vLLM nine tenths.
const SIZES_ITSELF_FROM: f64 = 0.7;
const STEP: u64 = 256;
/// Room for a CUDA context and a little more.
const SMALLEST: Mebibytes = Mebibytes(1024);

/// One container of one workload, over all its pods.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub(super) hours: u64,
    pub(super) request: Mebibytes,
    pub(super) limit: Mebibytes,
    /// The 95th percentile of its hourly maximum use.
    pub(super) usual: Mebibytes,
    pub(super) peak: Mebibytes,
    /// The median of its use as a part of its limit.
    pub(super) limit_use: f64,
    /// The highest limit under which an allocation was refused.
    pub(super) refused_at: Option<Mebibytes>,
    /// The highest request under which it was evicted.
    pub(super) evicted_at: Option<Mebibytes>,
    /// The highest request under which it computed from host memory for much of an hour.
    pub(super) slowed_at: Option<Mebibytes>,
}

/// The new request and limit, if they should change, and the reason either way.
pub(super) fn advise(record: Record) -> (Option<[Mebibytes; 2]>, &'static str) {
    let Record { request, limit, usual, peak, refused_at, evicted_at, slowed_at, .. } = record;
    if record.hours < LEAST_HOURS {
        return (None, "it has less than 24 hours of history");
    }
    if record.limit_use >= SIZES_ITSELF_FROM {
        return (
            None,
            "its use stays near its limit, so it may take whatever it is given, as vLLM and JAX do",
        );
    }
    if peak == Mebibytes(0) && refused_at.is_none() {
        return (None, "it has never used its GPU, and may need none");
    }
    // After a refused allocation, the peak is less than the container needed. That is the only reason to raise a
    // limit.
    let new_limit = match refused_at {
        Some(refused_at) if refused_at >= limit => with_margin(limit, 50),
        Some(refused_at) => with_margin(refused_at, 50).max(with_margin(peak, 25)).min(limit),
        None => with_margin(peak, 25).min(limit),
    };
    // Only memory above the request is evicted or spilled, so after either the request should cover the peak.
    // Otherwise bursting has done no harm, and the request is not raised.
    let has_suffered = evicted_at.or(slowed_at).is_some();
    let new_request =
        if has_suffered { with_margin(peak, 10) } else { with_margin(usual, 10).min(request) }.min(new_limit);
    let is_near = |new: Mebibytes, old: Mebibytes| new <= old && new.0 * 10 >= old.0 * 9;
    let reason = if new_limit > limit {
        "allocations were refused at its limit"
    } else if new_request > request && evicted_at.is_none() {
        "it computed from host memory while it used more than its request"
    } else if new_request > request {
        "it was evicted while it used more than its request"
    } else if is_near(new_request, request) && is_near(new_limit, limit) {
        return (None, "its sizes fit its use");
    } else {
        "it uses less than it asks for"
    };
    (Some([new_request, new_limit]), reason)
}

fn with_margin(size: Mebibytes, percent: u64) -> Mebibytes {
    Mebibytes((size.0 * (100 + percent)).div_ceil(100).next_multiple_of(STEP)).max(SMALLEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_follows_use_refusals_and_evictions_and_is_withheld_where_it_would_be_a_guess() {
        let gibibytes = |count: u64| Mebibytes(count << 10);
        let roomy = Record {
            hours: 100,
            request: gibibytes(20),
            limit: gibibytes(40),
            usual: gibibytes(5),
            peak: gibibytes(8),
            limit_use: 0.1,
            ..Record::default()
        };
        for (record, expected) in [
            (roomy, "5632Mi 10Gi: it uses less"),
            (Record { hours: 23, ..roomy }, ": it has less than 24 hours"),
            (
                Record { limit_use: 0.76, refused_at: Some(roomy.limit), ..roomy },
                ": its use stays near its limit",
            ),
            (Record { peak: Mebibytes(0), ..roomy }, ": it has never used"),
            (Record { refused_at: Some(roomy.limit), ..roomy }, "5632Mi 60Gi: allocations were refused"),
            (Record { refused_at: Some(gibibytes(10)), ..roomy }, "5632Mi 15Gi: it uses less"),
            (
                Record { request: gibibytes(2), evicted_at: Some(gibibytes(2)), ..roomy },
                "9Gi 10Gi: it was evicted",
            ),
            (
                Record { request: gibibytes(2), slowed_at: Some(gibibytes(2)), ..roomy },
                "9Gi 10Gi: it computed from host",
            ),
            (Record { request: gibibytes(2), ..roomy }, "2Gi 10Gi: it uses less"),
            (Record { request: gibibytes(6), limit: gibibytes(11), ..roomy }, ": its sizes fit"),
        ] {
            let (sizes, reason) = advise(record);
            let said = format!(
                "{}: {reason}",
                sizes.map(|[request, limit]| format!("{request} {limit}")).unwrap_or_default()
            );
            assert!(said.starts_with(expected), "{said}");
        }
    }
}
