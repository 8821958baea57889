//! Carries out each action with a call to the host, and returns what came of it. This runs on worker threads.

use std::{sync::Arc, time::Duration};

use aliquot_crds::GpuUuid;
use aliquot_host::{cuda, kill, mps, proof, time_slices};
use aliquot_model::{Action, DriverFault, GrantId, GrantWrite, NodeRecord, Observation, ReadGpu, SmLayout};
use anyhow::Context;

use super::shared::{Agent, log_failure, text};

const DETACH_DEADLINE: Duration = Duration::from_secs(10);
/// The store's slow work waits this long, so that it does not compete with the creation that caused it.
const CATCH_UP_DELAY: Duration = Duration::from_millis(20);

pub(super) fn carry_out(agent: &Agent, action: Action) -> Vec<Observation> {
    let Agent { options, store, nvml, .. } = agent;
    let observation = match action {
        Action::ReadDriver { .. } if options.dra.standby => Observation::Driver(Err(DriverFault {
            message: "the driver is being upgraded".into(),
            library_is_missing: false,
        })),
        Action::ReadDriver { reload } => Observation::Driver(nvml.read_driver(reload)),
        Action::ReadGpu(reading) => return read_gpu(agent, reading),
        Action::Prove { backend, driver_version, gpus } => {
            let proof = text(proof::prove(nvml, &options.guard, backend, gpus));
            tracing::info!(?backend, driver = driver_version, ?proof, "tried the cap");
            Observation::Proved { backend, driver_version, proof }
        }
        Action::TryRoundTrip { gpu, driver } => {
            let proof = text(proof::try_round_trip(&options.guard, &gpu, &driver));
            tracing::info!(%gpu, driver = driver.version, ?proof, "tried a round trip of memory");
            Observation::RoundTripTried { gpu, driver_version: driver.version, proof }
        }
        Action::CountSms { driver_version, gpus } => {
            let splits =
                text(cuda::count_sms()).inspect_err(|error| tracing::warn!("cannot count the SMs: {error}"));
            Observation::SmsCounted(splits.map(|splits| SmLayout { driver_version, gpus, splits }))
        }

        Action::UpdateStore { record, writes, removals } => update_store(agent, record, writes, removals),
        Action::Repair { remove_strays, containers } => {
            log_failure(store.repair(remove_strays).context("cannot repair the state folder"));
            log_failure(agent.claim_files.repair().context("cannot repair the files of a claim"));
            agent.store_changed.notify_one();
            Observation::Repaired(
                containers.into_iter().map(|(id, pid)| (id.clone(), pid, store.damage(&id))).collect(),
            )
        }

        Action::Kill(kill) => {
            let result = text(kill::run(&kill, &options.mps_folder));
            Observation::Killed(kill, result)
        }
        Action::SetDriverLimit(id, limit) => {
            let result = text(nvml.set_driver_limit(&options.cgroup_folder, &limit));
            Observation::DriverLimitSet(id, limit, result)
        }

        Action::ReadOccupancy(grants) => read_occupancy(agent, grants),
        Action::ReadContexts(ids) => Observation::Contexts(
            ids.into_iter().map(|id| (id.clone(), store.ledgers.contexts(&id))).collect(),
        ),
        Action::SetTimeSlices(id, container_id, slices) => {
            let errors: Vec<_> =
                slices.into_iter().filter_map(|slice| time_slices::set(&container_id, slice).err()).collect();
            if let Some(error) = errors.first() {
                tracing::warn!(pod = id.pod, "cannot resize a running context's time slice: {error:#}");
            }
            Observation::TimeSlicesSet(id)
        }

        Action::PollMps { wanted } => {
            let told = wanted.map_or(Ok(()), |wanted| options.mps_folder.set_wanted(wanted));
            log_failure(told.context("cannot tell the MPS supervisor what is needed"));
            Observation::MpsPolled(options.mps_folder.observe())
        }
        Action::ListMpsClients(processes) => {
            Observation::MpsListed(log_failure(mps::list(&options.mps_folder, &processes)))
        }
        action => {
            carry_out_without_result(agent, action);
            return vec![];
        }
    };
    vec![observation]
}

fn carry_out_without_result(agent: &Agent, action: Action) {
    let mps_folder = &agent.options.mps_folder;
    match action {
        // A failure here is the tenant's own doing, and its guard gives up by itself.
        Action::Decline(id, number) => _ = agent.store.decline(&id, number),
        // A container may have just ended, and damage to a running one's files is reported elsewhere.
        Action::Direct(all) => all.iter().for_each(|(id, directions)| _ = agent.store.direct(id, directions)),
        Action::CheckMps => mps_folder.ask_for_check(),
        Action::DetachFromMps(container_id) => {
            log_failure(mps::detach(mps_folder, &container_id, |_| true, DETACH_DEADLINE));
        }
        _ => tracing::error!(?action, "no worker carries out this action"),
    }
}

fn read_gpu(agent: &Agent, reading: ReadGpu) -> Vec<Observation> {
    let ReadGpu { index, describe, utilization, ledgers, reports, host_memory } = reading;
    let description = text(describe.then(|| agent.nvml.describe(index)).transpose());
    let sample = description.clone().and_then(|_| text(agent.nvml.sample(index, utilization)));
    let ledgers = ledgers.into_iter().map(|id| (id.clone(), agent.store.ledgers.read(&id))).collect();
    let reports =
        reports.into_iter().map(|id| Observation::Reports(id.clone(), agent.store.ledgers.reports(&id)));
    let host_memory = host_memory.into_iter().map(|(id, container_id, pid)| {
        Observation::HostMemory(id, agent.host_memory.read(&agent.options.cgroup_folder, &container_id, pid))
    });
    let described = description.ok().flatten().map(Observation::GpuDescribed);
    let (xids, fields) = agent.nvml.health(index, describe);
    let results =
        [Observation::GpuSampled { index, sample, ledgers }, Observation::GpuHealth { index, xids, fields }];
    described.into_iter().chain(reports).chain(host_memory).chain(results).collect()
}

fn update_store(
    agent: &Agent,
    record: Option<Box<NodeRecord>>,
    writes: Vec<GrantWrite>,
    removals: Vec<(GrantId, u64)>,
) -> Observation {
    for (id, revision) in removals {
        log_failure(agent.store.remove(&id, revision));
    }
    for write in writes {
        // The refusals so far were under the old limit, so the model hears of them first.
        let id = &write.terms.id;
        let ledger = agent.store.ledgers.change(id).map(|hints| Observation::Ledger(id.clone(), hints));
        let result = text(agent.store.update(&write));
        agent.observe(ledger.into_iter().chain([Observation::GrantWritten(Box::new(write), result)]));
    }
    if let Some(record) = record {
        log_failure(agent.store.save_record(*record));
    }
    agent.store_changed.notify_one();
    Observation::StoreUpdated
}

fn read_occupancy(agent: &Agent, grants: Vec<(GrantId, u64, Vec<GpuUuid>)>) -> Observation {
    let read = |(id, revision, gpus): (GrantId, u64, Vec<GpuUuid>)| {
        let pieces =
            gpus.into_iter().map(|gpu| Some((gpu.clone(), agent.store.occupied_pieces(&id, &gpu).ok()?)));
        let pieces = pieces.collect::<Option<_>>()?;
        Some((id, revision, pieces))
    };
    Observation::Occupancy(grants.into_iter().filter_map(read).collect())
}

/// Makes spare folders, deletes old ones and flushes grants to the disk, after each change to the store.
pub(super) async fn catch_up_on_store(agent: &Arc<Agent>) -> anyhow::Result<()> {
    loop {
        agent.blocking(|agent| agent.store.catch_up()).await?;
        agent.store_changed.notified().await;
        tokio::time::sleep(CATCH_UP_DELAY).await;
    }
}
