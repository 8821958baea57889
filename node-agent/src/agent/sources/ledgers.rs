//! Polls the guards' ledgers, on a thread of its own.
//!
//! This is the agent's most frequent work, and it rarely finds anything. As a planned action it would wake the planner
//! before and after each poll, which costs more CPU time than the reads do.

use std::convert::Infallible;

use aliquot_model::Observation;

use crate::agent::shared::Agent;

pub(in crate::agent) fn poll(agent: &Agent) -> Infallible {
    loop {
        let period = agent.with_model(|model, _| model.ledger_period());
        let changes = agent.store.ledgers.changes_after(period);
        if !changes.is_empty() {
            agent.observe(changes.into_iter().map(|(id, hints)| Observation::Ledger(id, hints)));
        }
    }
}
