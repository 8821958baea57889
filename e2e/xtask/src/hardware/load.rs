//! Tenants that run e2e/gpu/load.py, and work over the same span of time.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use testbed::{Pod, PodPlan, Session, figure};

/// In seconds: what passes before anything is counted.
const WARM_UP: f64 = 0.3;

pub(super) struct Tenant<'a> {
    // Dropped first, so that its pod is deleted with no work in flight.
    pub(super) session: Session,
    pub(super) pod: Pod<'a>,
    pub(super) sms: u32,
}

/// Each plan comes with the variables to run under. Each tenant gets a core of its own.
pub(super) fn start<'a, const N: usize>(plans: [(PodPlan<'a>, &str); N]) -> anyhow::Result<Vec<Tenant<'a>>> {
    let mut started = vec![];
    for (core, (plan, variables)) in (1..).map(|number| 2 * number).zip(plans) {
        let pod = plan.limit("4Gi").start()?;
        let command = format!("env {variables} python3 /checks/load.py {core}").replace("  ", " ");
        started.push(Tenant { session: pod.session(&command)?, pod, sms: 0 });
    }
    for tenant in &mut started {
        tenant.sms = figure(&tenant.session.answer()?, "sms")?;
    }
    Ok(started)
}

/// Runs one load in each of the first tenants, and returns their figures. A wrong result is an error.
pub(super) fn together(tenants: &mut [Tenant<'_>], loads: &[&str], seconds: f64) -> anyhow::Result<Vec<f64>> {
    together_after(tenants, loads, WARM_UP, seconds)
}

pub(super) fn together_after(
    tenants: &mut [Tenant<'_>],
    loads: &[&str],
    warm_up: f64,
    seconds: f64,
) -> anyhow::Result<Vec<f64>> {
    let start = unix_time()? + warm_up;
    for (tenant, load) in tenants.iter_mut().zip(loads) {
        tenant.session.tell(&format!("{load} {start} {}", start + seconds))?;
    }
    tenants.iter_mut().take(loads.len()).map(finish).collect()
}

/// Starts a load that runs while the caller does something else.
pub(super) fn begin(tenant: &mut Tenant<'_>, load: &str, seconds: f64) -> anyhow::Result<()> {
    let start = unix_time()?;
    tenant.session.tell(&format!("{load} {start} {}", start + seconds))
}

pub(super) fn finish(tenant: &mut Tenant<'_>) -> anyhow::Result<f64> {
    let answer = tenant.session.answer()?;
    ensure!(answer.ends_with("right=True"), "{} got a wrong result: {answer}", tenant.pod.name);
    figure(&answer, "rate").or_else(|_| figure(&answer, "p99_us"))
}

fn unix_time() -> anyhow::Result<f64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64())
}
