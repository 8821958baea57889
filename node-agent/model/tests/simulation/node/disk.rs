//! The agent's state folder.

use aliquot_crds::Mebibytes;
use aliquot_ledger::Partition;
use aliquot_model::{Action, FoundFiles, GrantId, GrantWrite, Observation, Terms};

use super::{
    pods::{Folder, GrantJson, Sizes, Traits},
    records::{Disk, Node, Work, index_of},
};
use crate::outcome::{Invariant, Situation};

impl Folder {
    pub(crate) fn found(&self, traits: Traits) -> FoundFiles {
        FoundFiles {
            sizes: Some((Mebibytes(self.sizes.request), Mebibytes(self.sizes.limit))),
            sms: self.sms.clone(),
            refusals: self.ledger.notices.refusals,
            guard_sizes_slices: true,
            guard_follows_directions: !traits.has_old_guard,
            thread: self.thread,
        }
    }

    /// The limits file has only the SMs that new processes run on, and not the earlier ones that are still reserved.
    fn write_limits(&mut self, terms: &Terms) {
        let in_file = terms.compute.sms.iter().filter(|(_, assignment)| assignment.runs_on != 0);
        self.sms =
            in_file.map(|(gpu, &assignment)| (gpu.clone(), Partition::from(assignment).into())).collect();
        (self.sizes, self.thread) = (Sizes::from(terms), terms.thread);
        self.history.push(self.sizes);
        self.is_grant_json_behind = true;
    }
}

impl Node {
    pub(crate) fn write_delay(&mut self) -> u64 {
        if self.disk == Disk::Slow { self.rng.u64(200..1500) } else { self.latency() }
    }

    pub(crate) fn write_grant(&mut self, write: &GrantWrite) -> Result<(), String> {
        let pod = &mut self.pods[index_of(&write.terms.id)];
        if self.disk == Disk::Fails {
            // The limits file is written first, so it may have changed all the same.
            let folder =
                pod.folder.as_mut().filter(|_| write.revision >= pod.revision && self.rng.u8(..4) == 0);
            if let Some(folder) = folder {
                folder.write_limits(&write.terms);
            }
            return Err("no space left on device".into());
        }
        if write.revision >= pod.revision {
            pod.revision = write.revision;
            let folder =
                pod.folder.get_or_insert_with(|| Folder { mode: write.terms.mode, ..Folder::default() });
            folder.write_limits(&write.terms);
            (folder.grant_json, folder.is_grant_json_behind) = (Some(write.terms.clone()), false);
        }
        Ok(())
    }

    pub(crate) fn remove_grant(&mut self, id: &GrantId, revision: u64) {
        let pod = &mut self.pods[index_of(id)];
        if revision >= pod.revision {
            pod.revision = revision;
            self.remove_folder(index_of(id));
        }
    }

    pub(crate) fn remove_strays(&mut self) {
        for index in 0..self.pods.len() {
            if self.pods[index].folder.as_ref().is_some_and(|folder| folder.grant_json.is_none()) {
                self.remove_folder(index);
            }
        }
    }

    fn remove_folder(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        // A pod that the watch has yet to deliver looks to the agent like one that has gone.
        let is_new = pod.known_since.is_none_or(|since| self.now < since + 2000) && pod.attempts == 1;
        let is_needed = pod.held().is_some() || (pod.is_in_api && pod.grant().is_some() && !is_new);
        self.outcome.require(
            !is_needed,
            Invariant::NoGrantIsLost,
            format_args!("pod {index} lost its files"),
        );
        pod.folder = None;
    }

    /// What a new agent reads.
    pub(crate) fn stored(&self) -> Observation {
        let folders = self.pods.iter().filter_map(|pod| Some((pod.folder.as_ref()?, pod.traits)));
        let grants =
            folders.filter_map(|(folder, traits)| Some((folder.grant_json.clone()?, folder.found(traits))));
        Observation::Loaded { record: Box::new(self.record.clone()), grants: grants.collect() }
    }

    /// An agent that ends during a write may have changed the limits file, and not `grant.json`.
    pub(crate) fn interrupt(&mut self, work: &Work) {
        let Work::CarryOut(Action::UpdateStore { writes, .. }) = work else { return };
        let Some(write) = writes.first().filter(|_| self.disk != Disk::Fails) else { return };
        let pod = &mut self.pods[index_of(&write.terms.id)];
        if let Some(folder) = pod.folder.as_mut().filter(|_| write.revision >= pod.revision) {
            folder.write_limits(&write.terms);
            self.outcome.reach(Situation::RestartDuringWrite, true);
        }
    }

    /// Nothing else on the node has a grant's GPUs and mode once its sandbox has other annotations. No agent could
    /// rebuild such a grant, so its file is spared.
    pub(crate) fn lose_grant_json(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let (Some(folder), Some(sandbox)) = (&mut pod.folder, &pod.sandbox) else { return };
        if sandbox.mode != folder.mode {
            return;
        }
        folder.grant_json = None;
        if let Some(container) = &mut pod.container {
            container.grant_json = GrantJson::Lost;
            // Only that file says which earlier groups are still reserved.
            container.processes.iter_mut().for_each(|process| process.sms.reserved = 0);
        }
    }
}
