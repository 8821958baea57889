//! What the agent's Events say about a pod whose program fails.

use aliquot_crds::{Reason, condition::split_advice};
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;

use super::{Finding, stuck, stuck_with};

const RAISE_LIMIT: &str = "raise the limit with `kubectl aliquot resize --limit`";

/// The Events that explain a failing program, each with its step and what to do.
const TROUBLES: [(Reason, &str, &str); 8] = [
    (
        Reason::GpuProgramFault,
        "program",
        "look for the bug in the program, for example with compute-sanitizer",
    ),
    (Reason::GpuMemoryEvicted, "eviction", "raise the request with `kubectl aliquot resize --request`"),
    (Reason::GpuMemoryLimitReached, "cap", RAISE_LIMIT),
    (Reason::GpuMemoryLimitTooSmall, "cap", RAISE_LIMIT),
    (Reason::GpuMemoryOverLimit, "cap", "use a program that is linked to glibc, or raise the limit"),
    (Reason::MpsLost, "MPS", "see `kubectl aliquot status` for the state of MPS on its node"),
    (
        Reason::GpuMemoryRequestRefused,
        "request",
        "ask an administrator: `kubectl aliquot status` names the holder",
    ),
    (Reason::UnassignedGpu, "GPU", "keep the program to the GPU that it was given"),
];

/// These concern memory that is held without a booking. A resize does not settle them, and their own advice may
/// name the holder.
const UNBOOKED_MEMORY: [Reason; 2] = [Reason::GpuMemoryRequestRefused, Reason::UnassignedGpu];

/// The latest trouble since the last resize, which is taken to have settled the earlier ones.
pub(super) fn latest_trouble(events: &[Event]) -> Option<Finding> {
    latest_first(events).take_while(|event| !has_reason(event, Reason::GpuMemoryResized)).find_map(|event| {
        let (reason, at, next) = TROUBLES.into_iter().find(|(reason, ..)| has_reason(event, *reason))?;
        let message = event.message.as_deref().unwrap_or_default();
        Some(if UNBOOKED_MEMORY.contains(&reason) {
            stuck_with(at, message, next)
        } else {
            stuck(at, split_advice(message).0, next)
        })
    })
}

/// The latest message of each kind about a sick GPU, an ignored compute limit, or memory that is held without a booking.
pub(super) fn notices(events: &[Event]) -> Vec<String> {
    let latest = |reason| latest_first(events).find(|event| has_reason(event, reason))?.message.clone();
    UNBOOKED_MEMORY
        .into_iter()
        .chain([Reason::GpuSick, Reason::ComputeLimitNotHeld])
        .filter_map(latest)
        .collect()
}

/// Sorts by resource version, because an Event's time counts only whole seconds.
fn latest_first(events: &[Event]) -> impl Iterator<Item = &Event> {
    let mut sorted: Vec<_> = events.iter().collect();
    sorted.sort_by_key(|event| event.resource_version().and_then(|version| version.parse::<u64>().ok()));
    sorted.into_iter().rev()
}

fn has_reason(event: &Event, reason: Reason) -> bool {
    event.reason == Some(reason.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refused_request_keeps_its_own_advice_and_no_later_event_hides_it() {
        let event = |version: u32, reason: Reason, message: &str| -> Event {
            let metadata = json!({ "resourceVersion": version.to_string() });
            serde_json::from_value(
                json!({ "metadata": metadata, "reason": reason.to_string(), "message": message }),
            )
            .unwrap()
        };
        let refusal = "the request was refused; stop pod hog";
        let mut events =
            vec![event(10, Reason::GpuMemoryRequestRefused, refusal), event(9, Reason::MpsLost, "lost")];
        let trouble = latest_trouble(&events).unwrap();
        assert_eq!((trouble.stuck_at, trouble.next.as_deref()), (Some("request"), Some("stop pod hog")));

        events.extend([
            event(11, Reason::UnassignedGpu, "on another GPU"),
            event(12, Reason::GpuMemoryResized, ""),
        ]);
        assert!(latest_trouble(&events).is_none());
        assert_eq!(notices(&events), [refusal, "on another GPU"]);
    }
}
