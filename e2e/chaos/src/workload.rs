//! Pods that come and go, allocate, burst and resize. A request that fails under a fault is simply lost.

use std::{thread, time::Duration};

use anyhow::ensure;
use fastrand::Rng;
use serde_json::json;
use testbed::{UNGUARDING_LIBRARY, annotation_key};

use crate::Trial;

const MOST_PODS: usize = 12;
const PACE: Duration = Duration::from_millis(1500);
const IMPATIENT: &str = "--request-timeout=3s";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Its request is its limit, and it takes all of it.
    Steady,
    /// The same, under MPS with SMs of its own.
    Sharing,
    /// Takes most of a card on a small request, and comes back when evicted.
    Burster,
    /// Goes round the guard, again and again.
    Rogue,
    /// Uses a GPU with no fraction.
    Plain,
}

impl Kind {
    /// A plain pod has no claim on a card that a burster has filled, so it comes first.
    const ALL: [Self; 5] = [Self::Plain, Self::Steady, Self::Sharing, Self::Rogue, Self::Burster];

    pub(crate) fn keeps_to_its_share(self) -> bool {
        matches!(self, Self::Steady | Self::Sharing | Self::Plain)
    }

    /// The request and the limit, in MiB.
    fn sizes(self) -> Option<[u64; 2]> {
        match self {
            Self::Steady => Some([12_288; 2]),
            Self::Sharing => Some([16_384; 2]),
            Self::Burster => Some([4096, 77_824]),
            Self::Rogue => Some([1024; 2]),
            Self::Plain => None,
        }
    }

    fn script(self) -> String {
        let each_second = |steps: &str| format!("while printf '{steps}'; do sleep 1; done | probe shell");
        let program = match self {
            Self::Steady | Self::Sharing => each_second(r"context\nsms\nalloc 6000\nalloc 1000\nalloc 200\n"),
            Self::Burster => each_second(r"context\nalloc 30000\nalloc 8000\nalloc 2000\nalloc 500\n"),
            Self::Rogue => format!("sleep 4; LD_PRELOAD={UNGUARDING_LIBRARY} probe hold 1500"),
            // It must outlive a refusal on a full card, or its own exit would look like our doing.
            Self::Plain => each_second(r"context\n"),
        };
        // A process that has lost its context carries on, so only Aliquot can restart it.
        format!("trap exit TERM; while :; do {program}; sleep 1; done >/dev/null 2>&1 & wait")
    }
}

pub(crate) struct Workload<'a> {
    trial: &'a Trial<'a>,
    rng: Rng,
    live: Vec<String>,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(trial: &'a Trial<'a>, rng: Rng) -> Self {
        Self { trial, rng, live: vec![] }
    }

    pub(crate) fn start_one_of_each(&mut self) -> anyhow::Result<()> {
        for kind in Kind::ALL {
            let name = self.create(kind)?;
            self.trial.time(&format!("{name} is on a GPU"), || {
                ensure!(self.trial.judge().has_seen(&name), "it is not");
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(crate) fn take_a_step(&mut self) {
        let (size, kind) = (self.rng.usize(..MOST_PODS * 2), Kind::ALL[self.rng.usize(..Kind::ALL.len())]);
        let index = self.rng.usize(..self.live.len());
        if self.rng.u8(..4) == 0 {
            _ = self.resize(index);
        } else if size.min(MOST_PODS) > self.live.len() || self.live.len() == 1 {
            _ = self.create(kind);
        } else if self.delete(index).is_ok() {
            self.live.remove(index);
        }
        thread::sleep(PACE);
    }

    fn create(&mut self, kind: Kind) -> anyhow::Result<String> {
        let name = format!("{kind:?}-{}", self.trial.judge().pods.len()).to_lowercase();
        let node = json!({ "kubernetes.io/hostname": format!("node{}", self.rng.u8(1..=2)) });
        let mut plan = self.trial.cluster.pod(&name).spec("nodeSelector", node);
        plan = plan.container("command", json!(["sh", "-c", kind.script()]));
        plan = plan.container("env", json!([{ "name": "POD", "value": name }]));
        if let Some([request, limit]) = kind.sizes() {
            plan = plan.request(&format!("{request}Mi")).limit(&format!("{limit}Mi"));
            plan = plan.share(&format!("{}%", self.rng.u8(10..50)));
        }
        if kind == Kind::Sharing {
            plan = plan.mode("sm-sharing");
        }
        self.trial.judge().expect(&name, kind, kind.sizes().map_or(u64::MAX, |[_, limit]| limit));
        // It may exist although the answer is lost.
        self.live.push(name.clone());
        plan.submit(IMPATIENT).map(|_| name)
    }

    fn delete(&self, index: usize) -> anyhow::Result<String> {
        let name = &self.live[index];
        self.trial.judge().pods.entry(name.clone()).and_modify(|pod| pod.may_end = true);
        self.trial.cluster.kubectl(&format!("delete pod {name} --ignore-not-found --wait=false {IMPATIENT}"))
    }

    /// Raises the sizes of a pod that keeps to them, moves a burster's limit either way, and changes the share.
    fn resize(&mut self, index: usize) -> anyhow::Result<()> {
        let (name, mut judge) = (&self.live[index], self.trial.judge());
        let Some(pod) = judge.pods.get_mut(name) else { return Ok(()) };
        let (suffixes, size) = match pod.kind {
            Kind::Steady | Kind::Sharing => (&["request", "limit"][..], pod.limit + 1024),
            Kind::Burster => (&["limit"][..], self.rng.u64(4096..=pod.limit)),
            Kind::Rogue | Kind::Plain => return Ok(()),
        };
        pod.limit = pod.limit.max(size);
        drop(judge);
        let edits: Vec<_> = suffixes
            .iter()
            .map(|end| format!("{}={size}Mi", annotation_key(&format!("gpu-memory.{end}"))))
            .collect();
        let share = format!("compute.aliquot.dev/main={}%", self.rng.u8(10..50));
        let command = format!("annotate pod {name} --overwrite {IMPATIENT} {share} {}", edits.join(" "));
        self.trial.cluster.kubectl(&command).map(drop)
    }
}
