//! What all parts of the agent share: the model, and the handles to the node.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use aliquot_host::{
    agent_lock::AgentLock,
    files, host_memory, lock,
    nvml::Nvml,
    processes::{boot_id, time_since_boot},
    store::{ClaimFiles, Store},
};
use aliquot_model::{Config, Observation, State, Time};
use anyhow::Context;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::{Notify, watch};

use super::options::Options;

pub(super) struct Agent {
    pub(super) options: Options,
    pub(super) node_lock: AgentLock,
    pub(super) store: Store,
    pub(super) claim_files: ClaimFiles,
    pub(super) nvml: Nvml,
    pub(super) host_memory: host_memory::Reader,
    pub(super) creation_seconds: Histogram,
    /// The model cannot block, so nobody waits long for this lock.
    model: Mutex<State>,
    /// Wakes the planner.
    pub(super) model_changed: Notify,
    /// Signals each plan after which the node's report may differ.
    pub(super) news: watch::Sender<()>,
    /// Signals that the store has left work for later.
    pub(super) store_changed: Notify,
    /// Held while the node's files are loaded, which must happen only once.
    pub(super) taking_charge: Mutex<()>,
}

impl Agent {
    pub(super) fn new(options: Options, namespace: String) -> anyhow::Result<Self> {
        let node_lock = AgentLock::open(&options.state_folder)?;
        // Runtimes relabel a pod's volumes, but not the mounts that a plugin adds.
        if let Some(label) = &options.selinux_file_label {
            for folder in [&options.state_folder, options.mps_folder.path()] {
                files::relabel(folder, label).with_context(|| {
                    format!("cannot label {}; check fractioningAgent.seLinuxFileLabel", folder.display())
                })?;
            }
        }
        let config = Config {
            namespace,
            boot: boot_id().context("cannot read the id of this boot")?,
            fail_open: options.fail_open,
            unbooked_containers: options.unbooked_containers,
            exempt_namespaces: options.unbooked_exempt_namespaces.clone(),
        };
        Ok(Self {
            node_lock,
            store: Store::at(&options.state_folder, &options.guard)?,
            claim_files: ClaimFiles::new(&options.state_folder, &options.dra.cdi_folder),
            nvml: Nvml::default(),
            host_memory: host_memory::Reader::default(),
            creation_seconds: Histogram::new(exponential_buckets(0.000_125, 2.0, 15)),
            model: Mutex::new(State::new(config)),
            model_changed: Notify::new(),
            news: watch::Sender::new(()),
            store_changed: Notify::new(),
            taking_charge: Mutex::new(()),
            options,
        })
    }

    /// Calls the model with the present time. The clock is read under the lock, so that time never runs backwards.
    pub(super) fn with_model<T>(&self, call: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut model = lock(&self.model);
        call(&mut model, time_since_boot())
    }

    /// Tells the model of facts that belong together, and wakes the planner.
    pub(super) fn observe(&self, observations: impl IntoIterator<Item = Observation>) {
        let observations: Vec<_> = observations.into_iter().collect();
        self.with_model(|model, now| {
            for observation in observations {
                model.observe(observation, now);
            }
        });
        self.model_changed.notify_one();
    }

    /// Runs a blocking call on a worker thread, and returns its result.
    pub(super) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let agent = self.clone();
        Ok(tokio::task::spawn_blocking(move || call(&agent)).await?)
    }

    /// Returns once the model fulfils a condition. It is checked whenever the report may have changed, and at least
    /// once in each `period`.
    pub(super) async fn wait_until(&self, period: Duration, condition: impl Fn(&State) -> bool) {
        let mut news = self.news.subscribe();
        while !self.with_model(|model, _| condition(model)) {
            _ = tokio::time::timeout(period, news.changed()).await;
        }
    }
}

/// An error with all its causes, as the model takes it.
pub(super) fn text<T>(result: anyhow::Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{error:#}"))
}

/// For work that the agent can go on without.
pub(super) fn log_failure<T>(result: anyhow::Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("{error:#}")).ok()
}
