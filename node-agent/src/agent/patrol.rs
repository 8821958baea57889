//! The round that reads the guards' notices and compares grants with NVML.

use std::{convert::Infallible, sync::Arc, time::Duration};

use aliquot_crds::Reason;
use futures::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior},
};

use super::{
    Agent,
    compute::Slices,
    driver_limits::Keeper,
    node::log_failure,
    notices,
    nvml::{self, GpuSample},
    sanctions::{answer_claim, punish},
    under_mps::Clients,
    usage,
    watchdog::Watchdog,
};

const NOTICE_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// The driver's own overhead is about 6 MiB for each process. A process that is exiting shows as more for a moment.
const UNACCOUNTED_FLOOR: u64 = 256;
const UNACCOUNTED_FOR_EACH_PROCESS: u64 = 16;
const UNACCOUNTED_SAMPLES: u32 = 3;

pub(super) async fn run(agent: &Agent) -> Infallible {
    let (samples, mut latest) = watch::channel(Arc::<[GpuSample]>::default());
    // Apart from the rounds, so that a hung MPS does not hold up the watchdog.
    let follow_mps = async {
        let mut clients = Clients::default();
        loop {
            _ = latest.changed().await;
            let sample = latest.borrow_and_update().clone();
            log_failure(clients.examine(agent, &sample).await);
        }
    };
    tokio::select! {
        never = make_rounds(agent, samples) => never,
        never = follow_mps => never,
    }
}

async fn make_rounds(agent: &Agent, samples: watch::Sender<Arc<[GpuSample]>>) -> Infallible {
    let mut patrol = Patrol {
        agent,
        watchdog: Watchdog::default(),
        limits: Keeper::default(),
        slices: Slices::default(),
        samples,
        unaccounted_streak: 0,
    };
    let (mut ticks, mut next_sample) = (tokio::time::interval(NOTICE_INTERVAL), Instant::now());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let now = ticks.tick().await;
        let claimants = notices::read_all(&mut agent.node.lock());
        for claimant in claimants {
            log_failure(answer_claim(agent, &claimant).await);
        }
        if now >= next_sample {
            next_sample = now + SAMPLE_INTERVAL;
            log_failure(patrol.round().await);
        }
    }
}

struct Patrol<'a> {
    agent: &'a Agent,
    watchdog: Watchdog,
    limits: Keeper,
    slices: Slices,
    samples: watch::Sender<Arc<[GpuSample]>>,
    unaccounted_streak: u32,
}

impl Patrol<'_> {
    async fn round(&mut self) -> anyhow::Result<()> {
        let agent = self.agent;
        // With no tenant, the GPUs are left to sleep.
        let idle = agent.node.lock().held().next().is_none();
        let sample = if idle { vec![] } else { agent.nvml.call(nvml::sample).await? };
        let findings = self.watchdog.examine(agent.node.lock().held(), &sample);
        for key in &findings.settled {
            agent.node.update(|node| node.amend(key, |grant| grant.tolerated = None));
        }
        self.note_unaccounted(&sample);
        usage::note_peaks(&mut agent.node.lock(), &sample);
        join_all(findings.offences.into_iter().map(|offence| punish(agent, offence))).await;
        self.limits.catch_up(agent).await;
        self.slices.catch_up(agent, &sample).await;
        self.samples.send_replace(sample.into());
        Ok(())
    }

    fn note_unaccounted(&mut self, sample: &[GpuSample]) {
        let allowance =
            |gpu: &GpuSample| UNACCOUNTED_FLOOR + UNACCOUNTED_FOR_EACH_PROCESS * gpu.processes.len() as u64;
        let leaking = sample.iter().find(|gpu| gpu.unaccounted().0 > allowance(gpu));
        self.unaccounted_streak = leaking.map_or(0, |_| self.unaccounted_streak.saturating_add(1));
        let reported = self.agent.node.lock().unaccounted_memory.is_some();
        if reported != (self.unaccounted_streak >= UNACCOUNTED_SAMPLES) {
            let verdict = leaking.map(|gpu| {
                Reason::UnaccountedMemory.because(format_args!(
                    "{} of {} belongs to no process; look for exported memory whose descriptor is still \
                     open, or managed memory",
                    gpu.unaccounted(),
                    gpu.uuid
                ))
            });
            self.agent.node.update(|node| node.unaccounted_memory = verdict);
        }
    }
}
