//! Which agent is in charge of the node. During a rollout two run, and the newer takes over inside NRI's
//! Synchronize, when the runtime creates no container. So every container meets exactly one of them.

use std::{sync::Arc, time::Duration};

use aliquot_host::{agent_lock::HANDOVER_DEADLINE, lock};
use aliquot_model::Observation;

use super::shared::Agent;

const POLL: Duration = Duration::from_millis(200);

/// Takes charge if no other agent has it, and returns whether this one now does. The node's files are read and
/// written only under the lock. This blocks.
pub(super) fn try_take_charge(agent: &Agent) -> anyhow::Result<bool> {
    let _only_thread = lock(&agent.taking_charge);
    if !agent.store.is_open() && agent.node_lock.try_take() {
        let loaded = agent.store.open().and_then(|loaded| agent.store.try_programs().map(|()| loaded));
        let (record, grants) = loaded.inspect_err(|_| let_go(agent))?;
        agent.observe([
            Observation::ClaimsLoaded(agent.claim_files.load()),
            Observation::Loaded { record: Box::new(record), grants },
        ]);
    }
    Ok(agent.store.is_open())
}

/// Takes charge from the agent that has it. This blocks, as the runtime does meanwhile.
pub(super) fn take_over(agent: &Agent) -> anyhow::Result<()> {
    agent.node_lock.take_over()?;
    try_take_charge(agent).map(drop)
}

pub(super) async fn wait_until_in_charge(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let mut news = agent.news.subscribe();
    while !agent.blocking(try_take_charge).await?? {
        _ = tokio::time::timeout(POLL, news.changed()).await;
    }
    Ok(())
}

/// Lets go of the node, and returns only if the successor has gone too. If this agent exited sooner, the kubelet
/// would start it again, and it would take the node back.
pub(super) async fn hand_over(agent: &Arc<Agent>) -> anyhow::Result<()> {
    agent.blocking(let_go).await?;
    tokio::time::sleep(HANDOVER_DEADLINE).await;
    while agent.blocking(|agent| agent.node_lock.other_holder().is_some()).await? {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

fn let_go(agent: &Agent) {
    agent.store.close();
    agent.claim_files.close();
    agent.node_lock.release();
}
