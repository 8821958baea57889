//! Pods that come and go, allocate, burst and are edited. A request that fails under a fault is simply lost.

use std::{thread, time::Duration};

use anyhow::ensure;
use fastrand::Rng;
use serde_json::json;

use crate::{IMPATIENT, Trial, edits::Edit, kind::Kind, oddities::Oddities};

const MOST_PODS: usize = 12;
const PACE: Duration = Duration::from_millis(1500);
const REJECTIONS: [&str; 3] = ["is invalid", "BadRequest", "denied the request"];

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
            let name = self.create(kind, Oddities::default())?;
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
        let (edit, oddities) = (Edit::random(&mut self.rng), Oddities::random(&mut self.rng));
        if self.rng.u8(..3) == 0 {
            eprintln!("   {}: {edit:?}", self.live[index]);
            _ = edit.make(self.trial, &self.live[index], &mut self.rng.fork());
        } else if size.min(MOST_PODS) > self.live.len() || self.live.len() == 1 {
            // A manifest that the API server never accepts would test nothing.
            let result = self.create(kind, oddities);
            let message = result.as_ref().err().map(ToString::to_string).unwrap_or_default();
            if message.contains("quota") {
                self.trial.judge().refused_by_quota += 1;
                self.live.pop();
            } else if REJECTIONS.iter().any(|text| message.contains(text)) {
                self.trial.note(result);
            }
        } else if self.delete(index).is_ok() {
            self.live.remove(index);
        }
        thread::sleep(PACE);
    }

    fn create(&mut self, kind: Kind, oddities: Oddities) -> anyhow::Result<String> {
        let name = format!("{kind:?}-{}", self.trial.judge().pods.len()).to_lowercase();
        // Memory spills only where a burster has filled the card, so these two kinds meet on one node.
        let node = if matches!(kind, Kind::Spiller | Kind::Burster) { 1 } else { self.rng.u8(1..=2) };
        let node = json!({ "kubernetes.io/hostname": format!("node{node}") });
        let mut plan = self.trial.cluster.pod(&name).spec("nodeSelector", node);
        plan = plan.container("env", json!([{ "name": "POD", "value": name }]));
        if let Some([request, limit]) = kind.sizes() {
            plan = plan.request(&format!("{request}Mi")).limit(&format!("{limit}Mi"));
            plan = plan.share(&format!("{}%", self.rng.u8(10..50)));
        }
        if kind == Kind::Plain {
            plan = plan.with_nvidia_runtime();
        }
        if kind == Kind::Spiller {
            plan = plan.spilling("1Gi").compute_limit("50%");
        }
        if kind == Kind::Sharing {
            plan = plan.mode("sm-sharing");
        }
        plan = oddities.apply(plan, &kind.command());
        eprintln!("   {name}: {oddities:?}");
        self.trial.judge().expect(&name, kind, oddities, kind.sizes().map_or(u64::MAX, |[_, limit]| limit));
        // It may exist although the answer is lost.
        self.live.push(name.clone());
        plan.submit(IMPATIENT).map(|_| name)
    }

    fn delete(&mut self, index: usize) -> anyhow::Result<String> {
        // The stock scheduler books the pod's room again at once, while its containers still run.
        let force = format!("--force={}", self.trial.uses_dra() && self.rng.bool());
        let name = &self.live[index];
        self.trial.judge().pods.entry(name.clone()).and_modify(|pod| pod.may_end = true);
        self.trial
            .cluster
            .kubectl(&format!("delete pod {name} --ignore-not-found --wait=false {force} {IMPATIENT}"))
    }
}
