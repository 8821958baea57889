//! Vulkan, EGL and NVDEC under a cap, and Vulkan and EGL under time shares.

use testbed::{Table, figure};

use super::{
    Rig, guarantees,
    load::{Tenant, together},
    time_shares::{describe, judge, set_shares},
};

const LIMIT: u64 = 4096;
const SECONDS: f64 = 1.5;

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    for api in ["vulkan", "egl", "nvdec"] {
        cap(rig, table, api)?;
    }
    ["vulkan", "egl"].into_iter().try_for_each(|api| shares(rig, table, api))?;
    floors(rig, table)
}

/// With guarantees on, containers that draw take turns, which binds draw calls too.
fn floors(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    guarantees::switch(rig, true)?;
    let mut tenants =
        [start(rig, "floor-small", "egl", "30%")?.0, start(rig, "floor-large", "egl", "70%")?.0];
    let rates = guarantees::once_seen(&mut tenants, &["work"; 2])?;
    judge(table, "egl with guarantees: [30, 70]", &rates, &[30, 70]);
    guarantees::switch(rig, false)
}

/// Also returns the size of the GPU that the program sees.
fn start<'a>(rig: &'a Rig, name: &str, api: &str, share: &str) -> anyhow::Result<(Tenant<'a>, u64)> {
    let pod = rig.python_pod(name).limit(&format!("{LIMIT}Mi")).share(share).start()?;
    let mut session = pod.session(&format!("python3 /checks/graphics.py {api}"))?;
    let total = figure(&session.answer()?, "total_mib")?;
    Ok((Tenant { session, pod, sms: 0 }, total))
}

fn cap(rig: &Rig, table: &mut Table, api: &str) -> anyhow::Result<()> {
    let peaks = rig.nvml.track_peaks()?;
    let (mut tenant, total) = start(rig, api, api, "100%")?;
    table.equal(format_args!("{api}: total that it sees, MiB"), &total, &LIMIT);
    let filled = tenant.session.ask(&format!("fill {}", 2 * LIMIT))?;
    let (peak, _) = peaks.of(&tenant.pod)?;
    table.row(
        format_args!("{api}: NVML's peak, MiB"),
        peak,
        format_args!("{} to {LIMIT}", LIMIT / 2),
        (LIMIT / 2..=LIMIT).contains(&peak),
    );
    // OpenGL puts what does not fit into host memory, and reports no error.
    let is_refused = figure::<String>(&filled, "refused")? == "True";
    table.equal(format_args!("{api}: ends in out-of-memory"), &is_refused, &(api != "egl"));
    tenant.session.take(&["free"])?;
    table.equal(format_args!("{api}: works afterwards"), tenant.session.ask("check")?.as_str(), "right=True");
    Ok(())
}

fn shares(rig: &Rig, table: &mut Table, api: &str) -> anyhow::Result<()> {
    let mut tenants = [
        start(rig, &format!("{api}-small"), api, "30%")?.0,
        start(rig, &format!("{api}-large"), api, "70%")?.0,
    ];
    for (shares, when) in [([30, 70], "from the start"), ([10, 90], "after an edit")] {
        // This fails unless the driver has each share's slice.
        set_shares(&mut tenants, &shares)?;
        let (what, rates) =
            (format!("{api}: {shares:?} {when}"), together(&mut tenants, &["work"; 2], SECONDS)?);
        // Draw calls run on past the end of a slice, so their split has no goal.
        if api == "egl" {
            table.note(what, describe(&rates));
        } else {
            judge(table, &what, &rates, &shares);
        }
    }
    Ok(())
}
