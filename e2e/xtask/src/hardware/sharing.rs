//! The main job: two PyTorch pods on one card, each held to its own memory.

use testbed::{Table, figure};

use super::Rig;

/// PyTorch is refused its last 64 MiB step, so it ends within one step of the limit.
const STEP: u64 = 64;

pub(super) fn time_slicing(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    two_tenants(rig, table, "time-slicing")
}

pub(super) fn sm_sharing(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    two_tenants(rig, table, "sm-sharing")
}

fn two_tenants(rig: &Rig, table: &mut Table, mode: &str) -> anyhow::Result<()> {
    let start = |gibibytes: u64| {
        let pod = rig.python_pod(&format!("torch-{gibibytes}gi")).limit(&format!("{gibibytes}Gi")).mode(mode);
        pod.running("python3 /checks/torch_tenant.py").create().map(|pod| (pod, gibibytes * 1024))
    };
    let peaks = rig.nvml.track_peaks()?;
    let tenants = [start(4)?, start(8)?];
    // A tenant keeps its memory once it has been refused, so from here on both are full at once.
    for (pod, _) in &tenants {
        pod.log_with("refused=")?;
    }
    table.equal("both pods have the same GPU", &(tenants[0].0.gpus()? == tenants[1].0.gpus()?), &true);
    for (pod, _) in &tenants {
        pod.shell("touch /tmp/compute")?;
    }
    for (pod, limit) in &tenants {
        let (log, name) = (pod.log_with("right=")?, &pod.name);
        println!("--- {name}, {mode}\n{log}");
        table.equal(format_args!("{name}: total that PyTorch sees, MiB"), &figure(&log, "total_mib")?, limit);
        table.equal(
            format_args!("{name}: total that nvidia-smi sees, MiB"),
            &figure(&log, "smi_total_mib")?,
            limit,
        );
        table.equal(
            format_args!("{name}: error at the limit"),
            figure::<String>(&log, "refused")?.as_str(),
            "OutOfMemoryError",
        );
        table.equal(
            format_args!("{name}: exact matrix products afterwards"),
            &figure::<u32>(&log, "right")?,
            &figure(&log, "products")?,
        );
        table.equal(
            format_args!("{name}: attached to MPS"),
            &figure(&log, "mps")?,
            &u8::from(mode == "sm-sharing"),
        );
        let (peak, least) = (peaks.of(pod)?.0, limit - STEP + 1);
        table.row(
            format_args!("{name}: NVML's peak from outside, MiB"),
            peak,
            format_args!("{least} to {limit}"),
            (least..=*limit).contains(&peak),
        );
        pod.fraction("Enforced")?;
    }
    println!("{}\n{}", rig.cluster.kubectl("get gpufractions")?, rig.cluster.kubectl("get gpunodes")?);
    Ok(())
}
