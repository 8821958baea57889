//! A short run of random faults. `cargo xtask chaos` runs longer ones, and also checks how long recovery takes.

use std::time::Duration;

use chaos::Options;
use testbed::{Assets, Cluster, Table};

use crate::shared::{Outcome, scheduler};

#[test(each_scheduler)]
fn every_promise_holds_through_random_faults_and_the_judge_sees_one_that_is_broken() -> Outcome {
    let cluster = Cluster::start(
        Assets::in_workspace(),
        &chaos::plan(&format!("faults-{:?}", scheduler()), scheduler()),
    )?;
    let options = Options { seed: 1, faults: 20, watchdog_delay: Duration::from_mins(1) };
    chaos::prepare(&cluster)?;
    let operators = cluster.kubectl(
        "get pods --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-operator --output=wide",
    )?;
    assert!(operators.contains("node1") && operators.contains("node2"), "{operators}");
    chaos::run(&cluster, &options, &mut Table::default())?;

    chaos::sabotage(&cluster)?;
    let verdict = chaos::run(&cluster, &Options { faults: 0, ..options }, &mut Table::default()).unwrap_err();
    assert!(verdict.to_string().lines().next().unwrap().contains("above its limit of"), "{verdict}");
    Ok(())
}
