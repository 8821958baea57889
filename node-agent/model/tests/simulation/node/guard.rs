//! The tenants' allocations. A guard refuses at the limits file, and waits for memory within the request.

use aliquot_crds::Mebibytes;
use aliquot_ledger::ReclaimRequest;
use aliquot_model::{Hints, MpsState, Pid};

use super::{
    pods::{Ledger, Mover, Process, Wait},
    records::{Health, Node},
};
use crate::outcome::Situation;

const MOST_RETRIES: usize = 100;

/// A wait that has ended, for the judge.
pub(crate) struct EndedWait {
    pub(crate) pod: usize,
    pub(crate) wait: Wait,
    pub(crate) end: End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    Met,
    Declined,
    TimedOut,
}

impl Ledger {
    pub(crate) fn hints(&self) -> Hints {
        Hints { notices: self.notices, reclaim_requests: self.requests.values().copied().collect() }
    }

    /// An old guard's request names no GPU, so it may be for any.
    pub(crate) fn claim_on(&self, gpu: usize) -> Option<u64> {
        let unnamed = Some(self.notices.claimed_bytes).filter(|&bytes| bytes > 0 && self.requests.is_empty());
        let bytes = self.requests.get(&gpu).map(|request| request.bytes).or(unnamed)?;
        Some(Mebibytes::from_bytes_rounding_up(bytes).0)
    }

    fn withdraw(&mut self, gpu: usize, number: u64) {
        if self.notices.claims == number {
            self.notices.claimed_bytes = 0;
        }
        self.requests.retain(|&on, request| (on, request.number) != (gpu, number));
    }
}

impl Node {
    /// Starts a process that allocates `amount`. It exits at once if it is refused.
    pub(crate) fn allocate(&mut self, index: usize, gpu: usize, amount: u64, through_guard: bool) {
        let pod = &self.pods[index];
        let is_mps_client = pod.is_under_mps();
        let can_start = pod.container.as_ref().is_some_and(|container| !container.is_ending)
            && self.gpus[gpu].health == Health::Works
            && (!is_mps_client || self.mps.state == MpsState::Serving);
        if !can_start || amount == 0 {
            return;
        }
        let sms = pod.held().and_then(|(_, folder)| folder.sms.get(&self.gpus[gpu].uuid).copied());
        self.last_pid += 1;
        let process = Process {
            pid: self.last_pid,
            gpu,
            started_at: self.now,
            is_guarded: through_guard && pod.held().is_some(),
            is_mps_client,
            sms: sms.unwrap_or_default(),
            wait: Some(Wait { amount, ..Wait::default() }),
            ..Process::default()
        };
        let has_strayed = !pod.gpus.contains(&gpu);
        let container = self.pods[index].container.as_mut().unwrap();
        container.has_strayed |= has_strayed;
        container.processes.push(process);
        self.attempt(index, self.last_pid);
    }

    /// Lets each waiting guard try again, in a random order.
    pub(crate) fn retry_allocations(&mut self) -> Vec<EndedWait> {
        let mut waiting = vec![];
        for (index, pod) in self.pods.iter().enumerate() {
            let processes = pod.container.iter().flat_map(|container| &container.processes);
            waiting.extend(
                processes.filter(|process| process.wait.is_some()).map(|process| (index, process.pid)),
            );
        }
        self.rng.shuffle(&mut waiting);
        waiting.into_iter().filter_map(|(index, pid)| self.attempt(index, pid)).collect()
    }

    fn attempt(&mut self, index: usize, pid: Pid) -> Option<EndedWait> {
        let process = self.process_mut(index, pid);
        let (gpu, is_guarded, mut wait) = (process.gpu, process.is_guarded, process.wait.take()?);
        let pod = &self.pods[index];
        let files = pod.held().filter(|_| is_guarded).map(|(container, folder)| {
            let used = container.used(|process| process.is_guarded && process.gpu == gpu);
            (used + wait.amount, folder.sizes, folder.declined)
        });
        let on_gpu =
            pod.container.iter().flat_map(|container| &container.processes).filter(|other| other.gpu == gpu);
        let spilled: u64 = on_gpu.map(|other| other.spilled).sum();
        let is_over_limit = files.is_some_and(|(total, sizes, _)| total + spilled > sizes.limit);
        let is_on_host = wait.amount > self.free(gpu)
            && self.free(gpu) > 0
            && files.is_some_and(|(total, sizes, _)| total > sizes.request)
            && wait.amount <= pod.host_room(self.now)
            && pod.traits.mover == Mover::Complies;
        let is_met = !is_over_limit && (wait.amount <= self.free(gpu) || is_on_host);
        let is_old = pod.traits.has_old_guard
            && pod.held().is_some_and(|(container, _)| container.has_outlived_an_agent);
        let keeps_waiting = !is_old && pod.lease(self.now).is_some_and(|lease| lease.keep_waiting);
        let mut end = is_met.then_some(End::Met);
        if let Some((.., declined)) =
            files.filter(|(total, sizes, _)| !is_met && !is_over_limit && *total <= sizes.request)
        {
            let number = self.post(index, gpu, Mebibytes(wait.amount).bytes());
            let is_declined =
                !wait.numbers.is_empty() && (wait.numbers.contains(&declined) || declined >= number);
            wait.numbers.push(number);
            if !is_declined && (wait.numbers.len() <= MOST_RETRIES || keeps_waiting) {
                self.process_mut(index, pid).wait = Some(wait);
                return None;
            }
            end = Some(if is_declined { End::Declined } else { End::TimedOut });
        }

        let pod = &mut self.pods[index];
        if let Some(ledger) = pod.folder.as_mut().map(|folder| &mut folder.ledger) {
            ledger.notices.refusals += u64::from(is_over_limit);
            wait.numbers.last().into_iter().for_each(|&number| ledger.withdraw(gpu, number));
        }
        if is_met {
            let (process, spilled) =
                (self.process_mut(index, pid), if is_on_host { wait.amount - 1 } else { 0 });
            (process.used, process.spilled) = (wait.amount - spilled, spilled);
            self.outcome.reach(Situation::AllocationOnHost, is_on_host);
            self.note_overtaking(gpu);
        } else {
            pod.container.as_mut()?.processes.retain(|process| process.pid != pid);
        }
        Some(EndedWait { pod: index, wait, end: end? })
    }

    pub(super) fn note_overtaking(&mut self, gpu: usize) {
        let containers = self.pods.iter_mut().filter_map(|pod| pod.container.as_mut());
        let on_gpu =
            containers.flat_map(|container| &mut container.processes).filter(|other| other.gpu == gpu);
        for wait in on_gpu.filter_map(|other| other.wait.as_mut()) {
            wait.overtaken_at = Some(self.now);
        }
    }

    fn process_mut(&mut self, index: usize, pid: Pid) -> &mut Process {
        let container = self.pods[index].container.as_mut().unwrap();
        container.processes.iter_mut().find(|process| process.pid == pid).unwrap()
    }

    fn post(&mut self, index: usize, gpu: usize, bytes: u64) -> u64 {
        let pod = &mut self.pods[index];
        let ledger = &mut pod.folder.as_mut().unwrap().ledger;
        let number = ledger.notices.claims + 1;
        (ledger.notices.claims, ledger.notices.claimed_bytes) = (number, bytes);
        if !pod.traits.has_old_guard {
            ledger.requests.insert(gpu, ReclaimRequest { gpu: self.gpus[gpu].number, bytes, number });
        }
        number
    }

    /// Lets the tenants that forge their ledgers or keep going round their guards do so once more.
    pub(crate) fn misbehave(&mut self) {
        for index in 0..self.pods.len() {
            let Some((container, folder)) = self.pods[index].held() else { continue };
            let (forgery, limit) = (container.forgery, folder.sizes.limit);
            let has_none = container.processes.iter().all(|process| process.is_guarded);
            if let Some(gpu) = container.reoffends_on.filter(|_| has_none) {
                self.allocate(index, gpu, limit + 500, false);
            }
            if let Some((gpu, bytes, _)) = forgery.filter(|&(.., until)| self.now < until) {
                self.post(index, gpu, bytes);
            }
        }
    }
}
