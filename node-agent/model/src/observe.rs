//! Hands each observation to the rule that it concerns.

use crate::{
    observation::{MpsListing, Observation},
    rules::{
        activity, api_server, claims, compute, containers, driver_limits, kills, memory, mps, offers, proofs,
        readings, refusals, sickness, spill, store, threads,
    },
    state::{Known, State},
    values::Time,
};

impl State {
    /// Records a fact. Any action that follows from it is in the next plan.
    pub fn observe(&mut self, observation: Observation, now: Time) {
        match observation {
            Observation::Loaded { record, grants } => store::on_loaded(self, *record, grants, now),
            Observation::Settings { installation, spec } => {
                api_server::on_settings(self, installation, spec, now);
            }
            Observation::Cordons(cordons) => sickness::on_cordons(self, cordons, now),
            Observation::Pods(pods) => api_server::on_pods(self, pods, now),
            Observation::Pod(uid, pod) => api_server::on_pod(self, uid, pod, now),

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
            Observation::ContainerRefused(id, message) => refusals::on_refused(self, id, &message, now),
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
