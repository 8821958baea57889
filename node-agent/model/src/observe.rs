//! Hands each observation to the rule that it concerns.

use aliquot_crds::gpu_node::GpuNodeSpec;

use crate::{
    observation::{FoundFiles, MpsListing, Observation},
    prelude::*,
    rules::{
        activity, claims, compute, containers, driver_limits, kills, memory, mps, offers, proofs, readings,
        sickness, spill, store, threads,
    },
    state::{Known, State},
    values::{NodeRecord, Pod, Terms, Time},
};

impl State {
    /// Takes in a fact. What it calls for is in the next plan.
    pub fn observe(&mut self, observation: Observation, now: Time) {
        match observation {
            Observation::Loaded { record, grants } => load(self, *record, grants, now),
            Observation::Settings { installation, spec } => take_settings(self, installation, spec, now),
            Observation::Cordons(cordons) => sickness::on_cordons(self, cordons, now),
            Observation::Pods(pods) => take_pods(self, pods, now),
            Observation::Pod(uid, pod) => take_pod(self, uid, pod, now),

            Observation::ClaimsLoaded(all) => claims::load(self, all, now),
            Observation::ClaimReleased(uid) => claims::release(self, &uid, now),
            Observation::OtherDriver(name) => offers::on_other_driver(self, name, now),
            Observation::SlicePublished(result) => offers::on_published(self, result, now),

            Observation::Synchronized(all) => containers::synchronize(self, all, now),
            Observation::RuntimeLost(problem) => {
                self.runtime = Known::Failed(problem);
                self.review_soon(now);
            }
            Observation::ContainerStarted(container) => containers::on_started(self, *container, now),
            Observation::ContainerEnded(id, container_id) => {
                containers::on_ended(self, &id, &container_id, now);
            }
            Observation::DriverLimitStarted(id, limit) => driver_limits::on_started(self, &id, limit, now),
            Observation::DriverLimitSet(id, limit, result) => {
                driver_limits::on_set(self, &id, limit, result, now);
            }

            Observation::UsageWanted => self.gpus.usage_wanted_at = Some(now),
            Observation::Driver(reading) => readings::on_driver(self, reading, now),
            Observation::GpuDescribed(description) => readings::on_described(self, description, now),
            Observation::GpuSampled { index, sample, ledgers } => {
                if let Some(gpu) = readings::on_sampled(self, index, sample, now) {
                    activity::note(self, &gpu, now);
                    memory::judge(self, &gpu, &ledgers, now);
                    compute::schedule::plan(self, &gpu, now);
                    threads::direct(self, &gpu, now);
                }
            }
            Observation::GpuHealth { index, xids, fields } => {
                sickness::on_read(self, index, &xids, fields, now);
            }
            Observation::Reports(id, reports) => threads::on_reports(self, &id, reports, now),
            Observation::HostMemory(id, reading) => spill::host_memory::on_read(self, &id, reading, now),
            Observation::RoundTripTried { gpu, driver_version, proof } => {
                spill::round_trips::on_tried(self, gpu, &driver_version, proof, now);
            }
            Observation::Ledger(id, hints) => memory::ledger::on_changed(self, &id, &hints),
            Observation::LedgersRead => _ = self.jobs.ledgers.finish(),
            Observation::Killed(kill, result) => kills::on_killed(self, &kill, result, now),
            Observation::Proved { backend, driver_version, proof } => {
                proofs::on_proved(self, backend, driver_version, proof, now);
            }

            Observation::GrantWritten(write, result) => store::on_written(self, *write, result, now),
            Observation::StoreUpdated => {
                self.store.job.finish();
                self.review_soon(now);
            }
            Observation::Repaired(checked) => store::on_repaired(self, checked, now),

            Observation::SmsCounted(layout) => compute::sm_count::on_counted(self, layout, now),
            Observation::Occupancy(found) => compute::on_occupancy(self, found, now),
            Observation::Contexts(found) => compute::time_slices::on_contexts(self, found, now),
            Observation::TimeSlicesSet(id) => {
                _ = self.container_mut(&id).map(|container| container.slices_job.finish());
            }

            Observation::Mps(status) => mps::on_status(self, status, now),
            Observation::MpsPolled(status) => {
                self.mps.poll.finish();
                mps::on_status(self, status, now);
            }
            Observation::MpsListed(listing) => {
                self.mps.listing.finish();
                if let Some(MpsListing { status, processes }) = listing {
                    mps::on_status(self, status, now);
                    mps::clients::on_listed(self, processes, now);
                }
            }
        }
    }
}

fn load(state: &mut State, record: NodeRecord, grants: Vec<(Terms, FoundFiles)>, now: Time) {
    state.store.record = record.clone();
    let NodeRecord { installation, settings, .. } = core::mem::replace(&mut state.record, record);
    // What the API server has said meanwhile is newer.
    if let Some(spec) = settings {
        take_settings(state, installation, spec, now);
    }
    for (terms, files) in grants {
        containers::load(state, &terms, &files, now);
    }
    (state.is_loaded, state.review_at) = (true, now);
}

fn take_settings(state: &mut State, installation: String, spec: GpuNodeSpec, now: Time) {
    let record = &mut state.record;
    if state.settings_are_current && record.installation == installation && record.settings == Some(spec) {
        return;
    }
    if record.installation != installation {
        (record.installation, record.older_containers) = (installation, None);
    }
    (record.settings, state.settings_are_current) = (Some(spec), true);
    state.review_soon(now);
}

fn take_pods(state: &mut State, pods: BTreeMap<String, Pod>, now: Time) {
    let known = state.pods.seen().into_iter().flat_map(BTreeMap::keys);
    for uid in known.filter(|uid| !pods.contains_key(*uid)).cloned().collect::<Vec<_>>() {
        mps::detach::on_pod_gone(state, &uid, now);
    }
    state.pods = Known::Seen(pods);
    state.review_soon(now);
}

fn take_pod(state: &mut State, uid: String, pod: Option<Pod>, now: Time) {
    let Known::Seen(pods) = &mut state.pods else { return };
    if let Some(pod) = pod {
        if pods.get(&uid) == Some(&pod) {
            return;
        }
        pods.insert(uid, pod);
    } else {
        pods.remove(&uid);
        mps::detach::on_pod_gone(state, &uid, now);
    }
    state.review_soon(now);
}
