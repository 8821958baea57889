//! The agent's main loop: asks the model what is due, starts it, and sleeps until there may be more.

use std::sync::Arc;

use aliquot_model::{Action, Event, GrantId};
use anyhow::bail;
use tokio::{sync::mpsc, task::JoinSet};

use super::{shared::Agent, workers};

pub(super) async fn run(agent: Arc<Agent>, events: mpsc::Sender<Event>) -> anyhow::Result<()> {
    let mut running = JoinSet::new();
    loop {
        // The model would wait for ever for the result of a worker that has panicked, so that ends the agent.
        while let Some(finished) = running.try_join_next() {
            finished?;
        }
        let (plan, now) = agent.with_model(|model, now| (model.plan(now), now));
        for action in plan.actions {
            match action {
                Action::Exit(reason) => bail!(reason),
                Action::Log(GrantId { namespace, pod, container, .. }, message) => {
                    tracing::info!(namespace, pod, container, "{message}");
                }
                Action::SendEvent(event) => queue(&events, event),
                action => {
                    let agent = agent.clone();
                    running.spawn_blocking(move || agent.observe(workers::carry_out(&agent, action)));
                }
            }
        }
        if plan.has_news {
            agent.news.send_replace(());
        }
        _ = tokio::time::timeout(plan.wake.saturating_sub(now), agent.model_changed.notified()).await;
    }
}

fn queue(events: &mpsc::Sender<Event>, event: Event) {
    let (reason, message) = (event.verdict.reason, &event.verdict.message);
    if let Some(GrantId { namespace, pod, container, .. }) = &event.grant {
        tracing::info!(namespace, pod, container, %reason, "{message}");
    } else {
        tracing::info!(%reason, "{message}");
    }
    if events.try_send(event).is_err() {
        tracing::warn!("too many Events are waiting for the API server; that one is only logged");
    }
}
