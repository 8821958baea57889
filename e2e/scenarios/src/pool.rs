//! The clusters that the tests take turns on: one for each test thread. They end with the process.
//!
//! A cluster is used again only if its test passed and left it as it was installed.

use std::{
    cell::{Cell, RefCell},
    io::Write,
    ops::Deref,
    process::{ExitCode, Termination},
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Assets, Cluster, Plan, Scheduler, until};

use crate::shared::{Admin, Outcome};

static IDLE: Mutex<Vec<Installation>> = Mutex::new(vec![]);
static STARTED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The clusters that this thread's test has finished with. If the test panics, they end with the thread.
    static RELEASED: RefCell<Vec<Installation>> = const { RefCell::new(vec![]) };
    /// The scheduler that this thread's test runs under.
    static SCHEDULER: Cell<Scheduler> = const { Cell::new(Scheduler::Kai) };
}

struct Installation {
    cluster: Cluster,
    settings_at_start: Settings,
}

/// Everything that a test may change and must put back, each with its name.
type Settings = Vec<(&'static str, Value)>;

/// A cluster for one test alone, with Aliquot Ready on it.
pub(crate) struct Lease(Option<Installation>);

pub(crate) fn cluster() -> Lease {
    let idle = IDLE.lock().unwrap().extract_if(.., |idle| idle.cluster.scheduler() == scheduler()).next();
    Lease(Some(idle.unwrap_or_else(|| Installation::start().unwrap())))
}

pub(crate) fn scheduler() -> Scheduler {
    SCHEDULER.get()
}

/// The `#[test]` attribute calls this for each test.
pub(crate) fn run_test<T: Termination>(scheduler: Scheduler, test: fn() -> T) -> ExitCode {
    SCHEDULER.set(scheduler);
    finish_test(test())
}

fn finish_test(result: impl Termination) -> ExitCode {
    let code = result.report();
    for installation in RELEASED.take().into_iter().filter(|_| code == ExitCode::SUCCESS) {
        match installation.check_clean() {
            Ok(()) => IDLE.lock().unwrap().push(installation),
            // `eprintln` would be hidden, because the test passed. A new cluster is slow, so the author should know.
            Err(error) => {
                let (thread, why) = (std::thread::current(), format!("{error:#}").replace('\n', " "));
                let test = thread.name().unwrap_or("a test");
                _ = writeln!(std::io::stderr(), "the cluster of {test} is not used again: {why:.300}");
            }
        }
    }
    code
}

impl Deref for Lease {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0.as_ref().unwrap().cluster
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            RELEASED.with_borrow_mut(|released| released.extend(self.0.take()));
        }
    }
}

impl Installation {
    fn start() -> anyhow::Result<Self> {
        let plan = Plan::named(&format!("test-{}", STARTED.fetch_add(1, Ordering::Relaxed)));
        let cluster = Cluster::start(Assets::in_workspace(), &Plan { scheduler: scheduler(), ..plan })?;
        cluster.install(&[])?;
        Ok(Self { settings_at_start: settings(&cluster)?, cluster })
    }

    fn check_clean(&self) -> Outcome {
        for ((name, now), (_, before)) in settings(&self.cluster)?.iter().zip(&self.settings_at_start) {
            ensure!(now == before, "it changed {name} to {now}");
        }
        // The agent hears of the last pod's end a moment after the test does.
        until("the node is idle and healthy", || {
            let node = self.cluster.get("gpunode/node1")?["status"].take();
            let config = self.cluster.get("gpufractioningconfig/default")?["status"].take();
            ensure!(config["conditions"][0]["status"] == "True", "the config says {}", config["conditions"]);
            let is_claimed = |gpu: &Value| gpu["offer"]["claims"].as_u64() > Some(0);
            ensure!(!items(&node["gpus"]).iter().any(is_claimed), "it has claims: {}", node["gpus"]);
            ensure!(items(&node["grants"]).is_empty(), "it has the grants {}", node["grants"]);
            let problem = items(&node["conditions"]).iter().find(|condition| condition["status"] != "True");
            ensure!(problem.is_none(), "the GpuNode says {problem:?}");
            Ok(())
        })
    }
}

fn settings(cluster: &Cluster) -> anyhow::Result<Settings> {
    let (node, config) = (cluster.get("node/node1")?, cluster.get("gpufractioningconfig/default")?);
    let namespace = cluster.read("/api/v1/namespaces/default")?;
    let values: Value = cluster.helm("get values aliquot --output=json")?.parse()?;
    let names = |path: &str| {
        let list = cluster.read(path)?;
        anyhow::Ok(items(&list["items"]).iter().map(|item| item["metadata"]["name"].clone()).collect())
    };
    Ok(vec![
        ("the node's labels", node["metadata"]["labels"].clone()),
        ("the node's cordon", node["spec"]["unschedulable"].clone()),
        ("the node's taints", node["spec"]["taints"].clone()),
        ("the namespace's labels", namespace["metadata"]["labels"].clone()),
        ("the config", config["spec"].clone()),
        // Helm prints no values as null or as an empty map.
        ("the chart's values", if values.is_null() { json!({}) } else { values }),
        ("the pods", names("/api/v1/pods?fieldSelector=metadata.namespace!=aliquot")?),
        ("the policies", names("/apis/aliquot.dev/v1alpha1/gpufractionpolicies")?),
        ("the driver", cluster.ask_driver_on(1, &json!("Describe"))?),
        (
            "the toolkit's files",
            cluster.on_node("cksum /etc/cdi/nvidia.json /etc/nvidia-toolkit.json")?.into(),
        ),
    ])
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[test]
fn a_cluster_is_used_again_only_after_a_test_that_passed_and_put_everything_back() -> Outcome {
    let mut lease = cluster();
    let installation = lease.0.as_ref().unwrap();
    let complaint = || installation.check_clean().unwrap_err().to_string();
    lease.kubectl("label node node1 left=behind")?;
    assert!(complaint().contains("the node's labels"));
    lease.kubectl("label node node1 left-")?;
    let pod = lease.pod("left-behind").never_scheduled().create()?;
    assert!(complaint().contains(r#"the pods to ["left-behind"]"#));
    drop(pod);
    installation.check_clean()?;

    // A second handle on the same cluster stands in for that of a failed test, so no real one is lost.
    let Installation { cluster, settings_at_start } = lease.0.as_mut().unwrap();
    let handle = Cluster::find(cluster.assets().clone(), cluster.folder()).unwrap();
    drop(Lease(Some(Installation { cluster: handle, settings_at_start: settings_at_start.clone() })));
    assert_eq!(finish_test(ExitCode::FAILURE), ExitCode::FAILURE);
    assert!(IDLE.lock().unwrap().iter().all(|idle| idle.cluster.folder() != cluster.folder()));
    Ok(())
}
