//! Random faults on a two-node cluster while pods come and go, allocate, burst and are edited.
//!
//! The judge believes only the simulated driver and the kernel. A seed fixes which faults and pods come, not when.

mod books;
mod edits;
mod faults;
mod judge;
mod kind;
mod leftovers;
mod oddities;
mod recovery;
mod starts;
mod statuses;
mod workload;

use std::{
    collections::BTreeSet,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use fastrand::Rng;
use testbed::{Cluster, Plan, Run, Scheduler, Table};

use crate::{judge::Judge, workload::Workload};

pub const NODES: [u32; 2] = [1, 2];
const GPUS: [u32; 2] = [0, 1];
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// An option of kubectl, so that the workload goes on while the API server is away.
const IMPATIENT: &str = "--request-timeout=3s";
/// Short, so that MPS recovers between faults.
const VALUES: &str =
    "--set=mpsDaemon.gracefulStopDelay=2s,mpsDaemon.probeInterval=2s,mpsDaemon.probeTimeout=8s";

/// The namespace's quota of requests, in MiB. The workload meets it now and then.
const QUOTA: u64 = 72 << 10;

pub struct Options {
    pub seed: u64,
    pub faults: usize,
    /// How long a container may stay above its limit while its node's agent is able to act.
    pub watchdog_delay: Duration,
}

/// What the threads of a run share.
struct Trial<'a> {
    cluster: &'a Cluster,
    judge: Mutex<Judge>,
    kept_down: Mutex<BTreeSet<String>>,
    /// The first thing that went wrong. It ends the run.
    failure: OnceLock<String>,
}

pub fn plan(name: &str, scheduler: Scheduler) -> Plan {
    Plan { nodes: 2, scheduler, ..Plan::named(name) }
}

/// Installs the chart, with each state folder on a small disk of its own that can be filled, and sets a quota.
pub fn prepare(cluster: &Cluster) -> anyhow::Result<()> {
    let mount = "mkdir /var/lib/aliquot && mount -t tmpfs -o size=64m tmpfs /var/lib/aliquot";
    for node in NODES {
        cluster.node_command(node, "sh").args(["-c", mount]).read()?;
    }
    cluster.install(&[VALUES])?;
    let policy = serde_json::json!({
        "apiVersion": "aliquot.dev/v1alpha1",
        "kind": "GpuFractionPolicy",
        "metadata": { "name": "default" },
        "spec": { "quota": { "request": format!("{QUOTA}Mi") } },
    });
    cluster.apply(&policy.to_string())
}

/// Breaks enforcement, to show that the judge can fail: programs go round the guard, and the watchdog only reports.
pub fn sabotage(cluster: &Cluster) -> anyhow::Result<()> {
    cluster.kubectl("label nodes --all aliquot.dev/watchdog=Report")?;
    NODES.into_iter().try_for_each(|node| faults::set_in_driver(cluster, node, &["BypassesLibc"]))
}

/// An error is a broken promise. Otherwise `table` gets the figures.
pub fn run(cluster: &Cluster, options: &Options, table: &mut Table) -> anyhow::Result<()> {
    let trial = Trial {
        cluster,
        judge: Judge::new(options.watchdog_delay).into(),
        kept_down: Mutex::default(),
        failure: OnceLock::new(),
    };
    let (mut rng, is_over) = (Rng::with_seed(options.seed), AtomicBool::new(false));
    let times = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) && !trial.has_failed() {
                let start_was_cancelled = |holding: &_| starts::was_cancelled(cluster, holding);
                let verdict = books::read(cluster)
                    .and_then(|books| trial.judge().examine(&books, Instant::now(), start_was_cancelled));
                trial.note(verdict.and_then(|()| faults::revive_daemons(&trial)));
                thread::sleep(SAMPLE_INTERVAL);
            }
        });
        let times = trial.conduct(&mut rng, options.faults);
        is_over.store(true, Relaxed);
        times
    });
    let [recovery, truth, tidiness] =
        trial.note(times).filter(|_| !trial.has_failed()).with_context(|| {
            format!("{}\n\n{}", trial.failure.get().map_or("", String::as_str), cluster.diagnosis())
        })?;

    table.begin("chaos");
    table.note(format_args!("faults, with seed {}", options.seed), options.faults);
    trial.judge().report(table, options.faults >= 200);
    table.note("from the last fault until Kubernetes itself has recovered, s", recovery.as_secs() + 1);
    table.at_most("from then until every status is true, s", truth.as_secs() + 1, 60);
    table.at_most("from the last pod's deletion until nothing is left, s", tidiness.as_secs() + 1, 60);
    Ok(())
}

impl Trial<'_> {
    fn conduct(&self, rng: &mut Rng, faults: usize) -> anyhow::Result<[Duration; 3]> {
        let (mut workload, faults_have_ended) = (Workload::new(self, rng.fork()), AtomicBool::new(false));
        workload.start_one_of_each()?;
        thread::scope(|scope| {
            scope.spawn(|| {
                while !faults_have_ended.load(Relaxed) {
                    workload.take_a_step();
                }
            });
            faults::inflict(self, rng, faults);
            faults_have_ended.store(true, Relaxed);
        });
        // No daemon is revived after a failure, so waiting would only age the logs that explain it.
        ensure!(!self.has_failed(), "a promise was broken");
        let recovery = recovery::wait_for_kubernetes(self.cluster)?;
        let mut passed_once = BTreeSet::new();
        let truth = self.time("every status is true", || statuses::check(self, &mut passed_once))?;
        self.judge().expect_every_pod_to_end();
        self.cluster.kubectl("delete pods --all --wait=false")?;
        Ok([recovery, truth, self.time("nothing is left", || leftovers::check(self.cluster))?])
    }

    /// How long it takes until `check` passes, unless the run fails first.
    fn time(&self, goal: &str, mut check: impl FnMut() -> anyhow::Result<()>) -> anyhow::Result<Duration> {
        let (started, mut last_obstacle) = (Instant::now(), String::new());
        let mut noting_check = || check().inspect_err(|error| last_obstacle = format!("{error:#}"));
        testbed::until(goal, || if self.has_failed() { Ok(()) } else { noting_check() })?;
        if started.elapsed() > Duration::from_secs(30) {
            eprintln!("It took long until {goal}. The last obstacle was: {last_obstacle}");
        }
        Ok(started.elapsed())
    }

    fn uses_dra(&self) -> bool {
        self.cluster.scheduler() == Scheduler::Kube
    }

    fn judge(&self) -> MutexGuard<'_, Judge> {
        self.judge.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn kept_down(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.kept_down.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    fn note<T>(&self, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.set(format!("{error:#}"))).ok()
    }
}
