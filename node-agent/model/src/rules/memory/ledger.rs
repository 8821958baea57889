//! What guards tell the agent through their ledgers.

use core::mem;

use aliquot_crds::{Mebibytes, Reason, annotations::ROOM_FOR_A_CONTEXT, condition::Verdict};
use aliquot_ledger::Notices;

use super::reclaim;
use crate::{
    prelude::*,
    state::State,
    values::{GrantId, Hints, Terms},
};

const PERIOD: Duration = Duration::from_millis(250);
/// A spill takes longer than an eviction, so on a node that spills, requests are looked for more often.
const FAST_PERIOD: Duration = Duration::from_millis(100);

impl State {
    /// How long to wait before the ledgers are read again. The caller reports `Ledger` for each that has changed.
    pub fn ledger_period(&self) -> Duration {
        if self.has_spillers { FAST_PERIOD } else { PERIOD }
    }
}

pub(crate) fn on_changed(state: &mut State, id: &GrantId, hints: &Hints) {
    let Some(grant) = state.grants.get_mut(id) else { return };
    let Some(container) = &mut grant.container else { return };
    let refusals = hints.notices.refusals;
    if mem::replace(&mut container.refusals, refusals) < refusals {
        // Frameworks run into a limit again and again, so one Event stands for all refusals under it.
        let terms = grant.in_force();
        state.events.on_pod(id, terms.limit.to_string(), refusal(terms, hints.notices));
    }
    reclaim::on_posted(state, id, hints);
}

fn refusal(terms: &Terms, notices: Notices) -> Verdict {
    let (container, limit) = (&terms.id.container, terms.limit);
    if limit < ROOM_FOR_A_CONTEXT {
        return Reason::GpuMemoryLimitTooSmall.because(format_args!(
            "container {container} reached its GPU memory limit of {limit}. A CUDA context alone takes up to about \
             520Mi for each process, so CUDA may not start at all; raise gpu-memory.limit to 1Gi or more"
        ));
    }
    let [asked, used] =
        [notices.refused_bytes, notices.used_at_refusal].map(Mebibytes::from_bytes_rounding_up);
    Reason::GpuMemoryLimitReached.because(format_args!(
        "container {container} was refused {asked} of GPU memory with {used} of its {limit} in use; if it needs \
         more, raise gpu-memory.limit, which takes effect without a restart"
    ))
}
