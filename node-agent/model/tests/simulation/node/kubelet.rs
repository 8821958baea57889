//! The API server's pods, and the kubelet and runtime that start and stop their containers.

use std::mem;

use aliquot_model::{self as model, Asked, Granted, Hints, NewContainer, Observation, RuntimeContainer};

use super::{
    pods::{Container, GrantJson, Kind, Ledger, Pod},
    records::{Node, Work, index_of, time},
};

const BACKOFF: u64 = 1000;

impl Pod {
    pub(crate) fn in_api(&self) -> Option<model::Pod> {
        let name = &self.id.container;
        self.is_in_api.then(|| model::Pod {
            priority: self.traits.priority,
            killed_at: self.killed_at.map(time),
            fractions: self.annotations.iter().map(|fraction| (name.clone(), fraction.clone())).collect(),
            device_plugin_containers: self
                .traits
                .from_device_plugin
                .then(|| name.clone())
                .into_iter()
                .collect(),
            ..model::Pod::default()
        })
    }

    fn asked(&self) -> Asked {
        self.sandbox.clone().map_or(Asked::Nothing, Asked::Fraction)
    }

    fn container_id(&self) -> String {
        format!("{}-{}", self.id.pod_uid, self.attempts)
    }

    pub(crate) fn in_runtime(&self) -> Option<RuntimeContainer> {
        let container = self.container.as_ref()?;
        Some(RuntimeContainer {
            requests: vec![],
            id: container.id.clone(),
            grant: self.id.clone(),
            sandbox_id: self.sandboxes.to_string(),
            asked: self.asked(),
            pid: container.pid,
            files: self.held().map(|(_, folder)| folder.found(self.traits)),
            memory_limit: self.traits.memory_limit.map(aliquot_crds::Mebibytes),
            cgroup: container.driver_limit.map(|_| container.id.clone()),
            other_limiter: None,
        })
    }
}

impl Node {
    /// Watch events are delayed, and stay in order.
    pub(crate) fn send_watch_event(&mut self, event: Observation) {
        let due = self.now + self.latency();
        if let Some(last) = &mut self.link.watch {
            *last = due.max(*last);
            self.pending.push((*last, Work::Tell(event)));
        }
    }

    pub(crate) fn publish_pod(&mut self, index: usize) {
        let pod = &self.pods[index];
        self.send_watch_event(Observation::Pod(pod.id.pod_uid.clone(), pod.in_api()));
    }

    pub(crate) fn publish_settings(&mut self) {
        self.send_watch_event(Observation::Settings { installation: "first".into(), spec: self.settings });
    }

    pub(crate) fn list_pods(&mut self) {
        self.link.watch = Some(self.now);
        self.publish_settings();
        let pods = self.pods.iter().filter_map(|pod| Some((pod.id.pod_uid.clone(), pod.in_api()?)));
        self.send_watch_event(Observation::Pods(pods.collect()));
    }

    pub(crate) fn synchronize(&mut self) -> Observation {
        (self.link.has_runtime, self.link.has_synchronized) = (true, true);
        for container in self.pods.iter_mut().filter_map(|pod| pod.container.as_mut()) {
            if container.grant_json == GrantJson::Lost {
                container.grant_json = GrantJson::Rebuilt;
            }
        }
        Observation::Synchronized(self.pods.iter().filter_map(Pod::in_runtime).collect())
    }

    pub(crate) fn stop_container(&mut self, index: usize) {
        if let Some(container) = &mut self.pods[index].container {
            container.is_ending = true;
            container.processes.clear();
        }
    }

    /// Moves one pod on. Returns its new container, if the runtime now asks the agent about one.
    pub(crate) fn sync_pod(&mut self, index: usize) -> Option<NewContainer> {
        let is_past_grace = self.pods[index].killed_at.is_some_and(|killed| self.now >= killed);
        if is_past_grace {
            self.stop_container(index);
        }
        let pod = &mut self.pods[index];
        if let Some(ended) =
            pod.container.take_if(|container| container.is_ending && container.processes.is_empty())
        {
            pod.starts_at = Some(self.now + BACKOFF);
            if self.link.has_runtime {
                let id = pod.id.clone();
                self.tell(Observation::ContainerEnded(id, ended.id));
            }
        }

        let pod = &mut self.pods[index];
        let starts_at = pod.starts_at.filter(|_| pod.container.is_none() && pod.is_in_api)?;
        if pod.killed_at.is_some() {
            pod.is_in_api = false;
            self.publish_pod(index);
            return None;
        }
        if self.now < starts_at {
            return None;
        }
        if mem::take(&mut pod.needs_new_sandbox) {
            (pod.sandbox, pod.sandboxes) = (pod.annotations.clone(), pod.sandboxes + 1);
        }
        pod.attempts += 1;
        pod.starts_at = Some(self.now + BACKOFF);
        if self.link.has_runtime {
            return Some(NewContainer {
                requests: vec![],
                id: pod.container_id(),
                grant: pod.id.clone(),
                sandbox_id: pod.sandboxes.to_string(),
                asked: pod.asked(),
                has_gate: pod.traits.has_gate,
                sees_all_gpus: false,
            });
        }
        if !pod.traits.has_gate {
            let kind = if pod.bound.is_some() { Kind::Unenforced } else { Kind::Plain };
            self.start_container(index, kind);
        }
        None
    }

    pub(crate) fn start_container(&mut self, index: usize, kind: Kind) {
        self.last_pid += 1;
        let pod = &mut self.pods[index];
        pod.container =
            Some(Container { id: pod.container_id(), pid: self.last_pid, kind, ..Container::default() });
        if let Some(started) = pod.in_runtime().filter(|_| self.link.has_runtime) {
            self.tell(Observation::ContainerStarted(Box::new(started)));
        }
    }

    /// Writes an admitted container's files. Returns whether it has started.
    pub(crate) fn create(&mut self, granted: &Granted) -> bool {
        let terms = &granted.write.terms;
        let (index, result) = (index_of(&terms.id), self.write_grant(&granted.write));
        let can_start = result.is_ok() && self.link.has_runtime;
        self.tell(Observation::GrantWritten(Box::new(granted.write.clone()), result));
        let pod = &mut self.pods[index];
        pod.starts_at = Some(self.now + BACKOFF);
        if can_start {
            let folder = pod.folder.as_mut().unwrap();
            (folder.ledger, folder.last_read, folder.declined) = (Ledger::default(), Hints::default(), 0);
            (folder.mode, folder.directions) = (terms.mode, None);
            self.start_container(index, Kind::Held);
            self.pods[index].container.as_mut().unwrap().watch.tolerated = terms.limit.0;
        } else {
            let container_id = pod.container_id();
            self.tell(Observation::ContainerEnded(terms.id.clone(), container_id));
        }
        can_start
    }
}
