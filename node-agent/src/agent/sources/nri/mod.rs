//! Stays connected to the container runtime through NRI.
//!
//! This has a thread of its own. So the runtime's calls wait for nothing else in the agent, and the files that they
//! write hold up nothing else.

mod adjustment;
mod inspect;
mod plugin;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aliquot_model::{Observation, State};
use aliquot_nri::Identity;
use anyhow::Context;
use tokio::{net::UnixStream, sync::oneshot, task::JoinHandle};

use self::plugin::Connection;
use crate::agent::shared::Agent;

/// Late in the order, so that it sees what other plugins have done.
const IDENTITY: Identity = Identity { name: "aliquot", index: "90" };

pub(in crate::agent) struct Thread {
    /// Dropping it ends the thread.
    running: oneshot::Sender<()>,
    result: JoinHandle<anyhow::Result<()>>,
}

impl Thread {
    pub(in crate::agent) fn start(agent: Arc<Agent>) -> Self {
        let (running, stopped) = oneshot::channel();
        let result = tokio::task::spawn_blocking(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    result = stay_connected(&agent) => result,
                    _ = stopped => Ok(()),
                }
            })
        });
        Self { running, result }
    }

    /// Returns if the thread gives up.
    pub(in crate::agent) async fn failed(&mut self) -> anyhow::Result<()> {
        (&mut self.result).await?
    }

    /// Returns once the connection is closed.
    pub(in crate::agent) async fn stop(self) -> anyhow::Result<()> {
        drop(self.running);
        self.result.await?
    }
}

async fn stay_connected(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let mut backoff = agent.options.backoff.clone();
    loop {
        agent.wait_until(Duration::from_secs(1), State::may_connect).await;
        let (started, mut connection) = (Instant::now(), Connection::new(agent));
        let problem = match UnixStream::connect(&agent.options.nri_socket).await {
            Ok(stream) => {
                let Err(error) = aliquot_nri::serve(stream, IDENTITY, &mut connection).await;
                format!("the NRI connection ended ({error}); the agent is connecting again")
            }
            Err(error) => format!(
                "cannot connect to NRI ({error}); turn it on in the container runtime (containerd 1.7: \
                 disable = false under [plugins.\"io.containerd.nri.v1.nri\"]), or set \
                 fractioningAgent.nriSocketPath"
            ),
        };
        tracing::warn!("{problem}");
        if connection.was_synchronized {
            // The runtime is probably restarting, and will soon create containers with or without us.
            backoff.reset_delay();
        }
        agent.observe([Observation::RuntimeLost(problem.clone())]);
        let wait = backoff.after_failure(started.elapsed());
        tokio::time::sleep(
            wait.with_context(|| format!("fractioningAgent.maxRetries is used up: {problem}"))?,
        )
        .await;
    }
}
