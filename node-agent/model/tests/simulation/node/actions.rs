//! Carries out the model's actions, and reports what the comments of `Action` promise.

use std::collections::BTreeMap;

use aliquot_crds::{GpuUuid, gpu_node::Backend};
use aliquot_ledger::{Context, Gpu};
use aliquot_model::{Action, DriverLimit, GrantId, Observation, Proof, SmLayout, Split};

use super::{
    pods::Process,
    records::{Disk, Node, TICK, Work, index_of},
};
use crate::outcome::Situation;

const SPLIT: Split = Split { groups: 15, group_sms: 8, left_over_sms: 12 };

impl Node {
    pub(crate) fn carry_out(&mut self, action: Action) {
        let mut delay = self.latency();
        let mut results = vec![];
        match action {
            Action::ReadDriver { .. } => results.push(Observation::Driver(Ok(self.driver()))),
            Action::ReadGpu(reading) => self.read_gpu(&reading, delay),
            Action::Prove { backend, driver_version, .. } => {
                let holds = backend == Backend::Guard || driver_version.starts_with("615");
                let proof = Ok(if holds { Proof::Passed } else { Proof::Failed("too old".into()) });
                results.push(Observation::Proved { backend, driver_version, proof });
            }
            Action::TryRoundTrip { gpu, driver } => {
                results.push(Observation::RoundTripTried {
                    gpu,
                    driver_version: driver.version,
                    proof: Ok(Proof::Passed),
                });
            }
            Action::Direct(all) => all.into_iter().for_each(|(id, directions)| self.direct(&id, directions)),
            Action::CountSms { driver_version, gpus } => {
                let splits = gpus.iter().map(|gpu| (gpu.clone(), SPLIT)).collect();
                results.push(Observation::SmsCounted(Ok(SmLayout { driver_version, gpus, splits })));
            }
            Action::UpdateStore { record, writes, removals } => {
                if let Some(record) = record.filter(|_| self.disk != Disk::Fails) {
                    self.record = *record;
                }
                for write in writes {
                    let result = self.write_grant(&write);
                    results.push(Observation::GrantWritten(Box::new(write), result));
                }
                for (id, revision) in removals {
                    self.remove_grant(&id, revision);
                }
                results.push(Observation::StoreUpdated);
            }
            Action::Repair { remove_strays, containers } => {
                if remove_strays {
                    self.remove_strays();
                }
                results.push(Observation::Repaired(
                    containers.into_iter().map(|(id, pid)| (id, pid, None)).collect(),
                ));
            }
            Action::Kill(kill) => {
                delay += self.kill(&kill) + TICK;
                results.push(Observation::Killed(kill, Ok(())));
            }
            Action::Decline(id, number) => {
                if let Some(folder) = &mut self.pods[index_of(&id)].folder
                    && number <= folder.ledger.notices.claims
                {
                    folder.declined = number;
                }
            }
            Action::SetDriverLimit(id, limit) => {
                let result = self.set_driver_limit(&id, &limit);
                results.push(Observation::DriverLimitSet(id, limit, result));
            }
            Action::ReadOccupancy(grants) => {
                let read = |(id, revision, gpus): (_, _, Vec<_>)| {
                    let occupied = self.occupancy(&id, &gpus);
                    (id, revision, occupied)
                };
                results.push(Observation::Occupancy(grants.into_iter().map(read).collect()));
            }
            Action::ReadContexts(ids) => {
                results.push(Observation::Contexts(
                    ids.iter().map(|id| (id.clone(), self.contexts(id))).collect(),
                ));
            }
            Action::SetTimeSlices(id, ..) => results.push(Observation::TimeSlicesSet(id)),
            Action::PollMps { wanted } => {
                self.mps.is_wanted = wanted.unwrap_or(self.mps.is_wanted);
                results.push(Observation::MpsPolled(self.mps.clone()));
            }
            Action::ListMpsClients(asked) => {
                results.push(Observation::MpsListed(Some(self.list_mps_clients(&asked))));
            }
            // These have no result, and change nothing that the node keeps a record of.
            Action::CheckMps | Action::DetachFromMps(_) | Action::SendEvent(_) | Action::Log(..) => {}
            Action::Exit(why) => panic!("the agent exits although it has NVML: {why}"),
        }
        for result in results {
            self.after(delay, Work::Tell(result));
        }
    }

    /// Reports the ledgers that have changed, and polls again a period later.
    pub(crate) fn poll_ledgers(&mut self, period: u64) {
        let (delay, mut changes) = (self.latency(), vec![]);
        for pod in &mut self.pods {
            let Some(folder) = &mut pod.folder else { continue };
            let hints = folder.ledger.hints();
            if hints != folder.last_read {
                folder.last_read = hints.clone();
                changes.push(Observation::Ledger(pod.id.clone(), hints));
            }
        }
        for change in changes {
            self.after(delay, Work::Tell(change));
        }
        self.after(delay + period, Work::PollLedgers);
    }

    fn set_driver_limit(&mut self, id: &GrantId, limit: &DriverLimit) -> Result<bool, String> {
        let container = self.pods[index_of(id)].container.as_mut();
        let container = container.filter(|container| container.id == limit.cgroup).ok_or("no such cgroup")?;
        let earlier = container.driver_limit.replace(limit.limit.0);
        self.outcome.reach(Situation::DriverLimitResized, earlier != container.driver_limit);
        Ok(true)
    }

    fn processes_of(&self, id: &GrantId) -> impl Iterator<Item = &Process> {
        self.pods[index_of(id)].container.iter().flat_map(|container| &container.processes)
    }

    fn occupancy(&self, id: &GrantId, gpus: &[GpuUuid]) -> BTreeMap<GpuUuid, u64> {
        let pieces_on = |uuid: &GpuUuid| {
            let on_gpu = self.processes_of(id).filter(|process| self.gpus[process.gpu].uuid == *uuid);
            on_gpu.fold(0, |pieces, process| pieces | process.sms.runs_on)
        };
        gpus.iter().map(|uuid| (uuid.clone(), pieces_on(uuid))).collect()
    }

    fn contexts(&self, id: &GrantId) -> Vec<Context> {
        let context = |process: &Process| {
            let gpu = Gpu::new(process.gpu.try_into().unwrap()).unwrap();
            Context { pid: process.pid, fd: 3, client: 1, channel_group: 1, gpu, is_graphics: false }
        };
        self.processes_of(id).map(context).collect()
    }
}
