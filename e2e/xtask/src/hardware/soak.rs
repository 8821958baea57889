//! PyTorch pods that check their results come, go, burst, spill and are resized, while the agent is killed and upgraded.
//!
//! Every pod either keeps to its request or may spill, so none may be ended. All are time-sliced.

use std::time::{Duration, Instant};

use anyhow::ensure;
use fastrand::Rng;
use testbed::{Run, Session, Table, until};

use super::{
    Rig,
    spilling::{Spiller, WORKLOADS, plan},
};

const LENGTH: Duration = Duration::from_mins(8);
const TENANTS: usize = 4;
/// In MiB. The tenants' bursts fit only into what the claimant leaves of its request.
const CLAIMANT: u64 = 24 << 10;
const LEFT_FOR_TENANTS: u64 = 8 << 10;

#[derive(Default)]
struct Tally {
    pods: u32,
    wrong: u64,
    spills: u32,
    resizes: u32,
    kills: u32,
    upgrades: u32,
}

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let empty = rig.nvml.card()?;
    let Tally { pods, wrong, spills, resizes, kills, upgrades } = churn(rig)?;
    table.row(
        "pods; spills seen; resizes; kills and upgrades of the agent",
        format_args!("{pods}; {spills}; {resizes}; {kills} and {upgrades}"),
        "some of each",
        [pods, spills, resizes, kills, upgrades].iter().all(|&count| count > 0),
    );
    table.equal("wrong results, with no process ended", &wrong, &0);
    let tidy = until("nothing is left", || {
        let grants = rig.cluster.node_command(1, "ls").args(["-A", "/var/lib/aliquot/grants"]).read()?;
        let (fractions, used) = (rig.cluster.kubectl("get gpufractions --output=name")?, rig.nvml.card()?);
        ensure!(
            grants.is_empty() && fractions.is_empty() && used <= empty,
            "{grants} {fractions} {used} MiB"
        );
        Ok(())
    });
    table.equal(
        "left afterwards",
        &tidy.map_or_else(|error| format!("{error:#}"), |()| "nothing".into()),
        &"nothing".into(),
    );
    Ok(())
}

fn churn(rig: &Rig) -> anyhow::Result<Tally> {
    let held = rig.card_mebibytes - CLAIMANT - LEFT_FOR_TENANTS;
    let [claimant, filler] = [("claimant", CLAIMANT), ("filler", held)]
        .map(|(name, size)| rig.cluster.pod(name).limit(&format!("{size}Mi")).start());
    let (claimant, filler) = (claimant?, filler?);
    let (mut rng, mut tally, mut tenants) = (Rng::with_seed(1), Tally::default(), vec![]);
    let mut claims = claimant.probe(&["context"])?;
    let mut filling = filler.probe(&["context", &format!("alloc {}", held - 1024)])?;

    let started = Instant::now();
    while started.elapsed() < LENGTH {
        while tenants.len() < TENANTS {
            let torch = WORKLOADS.iter().filter(|name| name.starts_with("torch")).collect::<Vec<_>>();
            let pod = plan(rig, &format!("tenant-{}", tally.pods)).create()?;
            let mut tenant = Spiller::start(pod, torch[rng.usize(..torch.len())], rng.u64(2..=5))?;
            tenant.session.answer()?;
            tenants.push(tenant);
            tally.pods += 1;
        }
        take_a_step(rig, &mut rng, &mut tenants, &mut claims, &mut tally)?;
    }
    for tenant in &mut tenants {
        tally.wrong += tenant.wrong_results()?;
    }
    filling.take(&["free"]).map(|()| tally)
}

/// A claim pushes the bursts out, and its release lets them return. The disturbance comes while they do.
fn take_a_step(
    rig: &Rig,
    rng: &mut Rng,
    tenants: &mut Vec<Spiller<'_>>,
    claims: &mut Session,
    tally: &mut Tally,
) -> anyhow::Result<()> {
    let (agent, index) = (rig.cluster.agent_process()?.pid, rng.usize(..tenants.len()));
    claims.take(&[&format!("alloc {}", rng.u64(CLAIMANT * 3 / 4..CLAIMANT - 1024))])?;
    for tenant in &*tenants {
        tally.spills += u32::from(tenant.spilled()? > 0.0);
    }
    claims.take(&["free"])?;
    match rng.u8(..10) {
        0..3 => tally.wrong += tenants.remove(index).wrong_results()?,
        3..7 => {
            let limit = format!("{}Gi", rng.u8(12..=20));
            tenants[index].pod.edit(&[("gpu-memory.limit", &limit)])?;
            tally.resizes += 1;
        }
        7 | 8 => {
            rig.cluster.signal_process(agent, "KILL")?;
            tally.kills += 1;
            wait_for_an_agent_other_than(rig, agent)?;
        }
        _ => {
            tally.upgrades += 1;
            rig.cluster
                .install(&[&format!("--set=fractioningAgent.stableThreshold={}s", 100 + tally.upgrades)])?;
            wait_for_an_agent_other_than(rig, agent)?;
        }
    }
    Ok(())
}

fn wait_for_an_agent_other_than(rig: &Rig, old: u32) -> anyhow::Result<()> {
    until("a new agent answers", || {
        ensure!(rig.cluster.agent_process()?.pid != old, "the old one runs");
        rig.cluster.ask_agent("8093/usage").and_then(|_| rig.cluster.check_ready())
    })
}
