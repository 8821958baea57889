//! Floors, compute limits and the latency class, each beside plain time-slicing.

use std::{thread, time::Duration};

use testbed::Table;

use super::{
    Rig,
    load::{self, Tenant, together},
    time_shares::describe,
};

/// A change must be in force after this long, so the checks wait no longer than this.
const TIME_TO_APPLY: Duration = Duration::from_secs(2);
/// How long the agent may take to see that a neighbour has become busy, and to give it turns.
const TIME_TO_SEE: Duration = Duration::from_secs(4);
/// A whole number of the guard's periods.
const SECONDS: f64 = 12.0 * aliquot_ledger::PERIOD.as_secs_f64();

pub(super) fn switch(rig: &Rig, on: bool) -> anyhow::Result<()> {
    rig.cluster.kubectl(&format!("label node node1 --overwrite aliquot.dev/compute-guarantees={on}"))?;
    thread::sleep(TIME_TO_APPLY);
    Ok(())
}

pub(super) fn set_limit(rig: &Rig, pods: &[&str], percent: u8) -> anyhow::Result<()> {
    let pods = pods.join(" ");
    rig.cluster
        .kubectl(&format!("annotate pods {pods} --overwrite compute-limit.aliquot.dev/main={percent}%"))
        .map(drop)
}

/// The agent plans by what each container has lately used, so the load runs for a while before it counts.
fn settled(tenants: &mut [Tenant<'_>], loads: &[&str]) -> anyhow::Result<Vec<f64>> {
    load::together_after(tenants, loads, TIME_TO_APPLY.as_secs_f64(), SECONDS)
}

/// For loads that must take turns, which they get only once the agent has seen them busy.
pub(super) fn once_seen(tenants: &mut [Tenant<'_>], loads: &[&str]) -> anyhow::Result<Vec<f64>> {
    load::together_after(tenants, loads, TIME_TO_SEE.as_secs_f64(), SECONDS)
}

pub(super) fn floors_and_latency(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    switch(rig, true)?;
    let mut tenants = load::start(["first", "a", "b", "c", "d"].map(|name| (rig.python_pod(name), "")))?;
    let annotate = |change| rig.cluster.kubectl(&format!("annotate pod first {change}"));
    let alone = together(&mut tenants, &["paced alone"], SECONDS)?[0];
    table.note("a small model alone: p99, µs", format_args!("{alone:.0}"));

    let mut plain_throughput = [0.0; 2];
    for on in [false, true] {
        switch(rig, on)?;
        // This comes first, because a container that has just computed without pause has lost its class.
        annotate("compute-class.aliquot.dev/main=latency")?;
        for (neighbours, plain) in [1, 3].into_iter().zip(&mut plain_throughput) {
            let label = format!("paced {on}{neighbours}");
            let loads = [vec![label.as_str()], vec!["products plain"; neighbours]].concat();
            let figures = once_seen(&mut tenants, &loads)?;
            let (extra, throughput) = (figures[0] - alone, figures[1..].iter().sum::<f64>());
            let what = format!("guarantees {on}: p99 beside {neighbours} above that alone, µs");
            if on {
                table.row(what, format_args!("{extra:.0}"), "at most 500", extra <= 500.0);
                let loss = 100.0 * (1.0 - throughput / *plain);
                table.row(
                    "what those neighbours lose, %",
                    format_args!("{loss:.1}"),
                    "at most 5",
                    loss <= 5.0,
                );
            } else {
                table.note(what, format_args!("{extra:.0}"));
                *plain = throughput;
            }
        }

        annotate("compute-class.aliquot.dev/main- compute.aliquot.dev/main=60%")?;
        let rates = settled(&mut tenants, &["products plain"; 5])?;
        let part = 100.0 * rates[0] / rates.iter().sum::<f64>();
        let what = format_args!("guarantees {on}: 60% beside four with no share");
        if on {
            table.row(what, describe(&rates), "at least 58", part >= 58.0);
        } else {
            table.note(what, describe(&rates));
        }
        annotate("compute.aliquot.dev/main-")?;
    }
    switch(rig, false)
}

pub(super) fn limits(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let mut tenants = load::start([(rig.python_pod("limited").compute_limit("100%"), "")])?;
    // One integer kernel, because matrix products run at a higher clock when the GPU rests in between.
    let mut measure = |limit: u8, way: &str| {
        set_limit(rig, &[&tenants[0].pod.name], limit)?;
        let (started, before) =
            (std::time::Instant::now(), tenants[0].session.ask("guard-cpu")?.parse::<f64>()?);
        let rate = settled(&mut tenants, &[&format!("launches {way}")])?[0];
        let cpu = tenants[0].session.ask("guard-cpu")?.parse::<f64>()? - before;
        anyhow::Ok((rate, 100.0 * cpu / started.elapsed().as_secs_f64()))
    };
    let (whole, cpu) = measure(100, "plain")?;
    table.row(
        "no limit: the guard's thread, % of a core",
        format_args!("{cpu:.3}"),
        "under 0.01",
        cpu < 0.01,
    );
    for (limit, way) in [(10, "plain"), (60, "plain"), (30, "plain"), (30, "cooperative"), (30, "graph")] {
        let (rate, cpu) = measure(limit, way)?;
        let part = 100.0 * rate / whole;
        let what = format_args!("a limit of {limit}%, {way} launches: % of the GPU");
        table.row(what, format_args!("{part:.1}"), "within 2 points", (part - f64::from(limit)).abs() <= 2.0);
        table.row("the guard's thread, % of a core", format_args!("{cpu:.2}"), "at most 1", cpu <= 1.0);
    }
    Ok(())
}
