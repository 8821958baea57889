//! Unmodified frameworks under a cap: right results, their own out-of-memory error, and NVML within the limit.

use testbed::{Table, figure};

use super::Rig;

const LIMIT: u64 = 4096;
const WORKLOADS: [&str; 9] = [
    "torch-default",
    "torch-expandable-segments",
    "torch-malloc-async",
    "torch-graph",
    "torch-compile",
    "torch-shared-tensor",
    "jax",
    "cupy",
    "triton",
];

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let peaks = rig.nvml.track_peaks()?;
    let create = |name: &&str| {
        rig.python_pod(name)
            .limit(&format!("{LIMIT}Mi"))
            .running(&format!("python3 /checks/frameworks.py {name}"))
            .create()
    };
    for pod in WORKLOADS.iter().map(create).collect::<anyhow::Result<Vec<_>>>()? {
        pod.wait_for_container("ends", |status| status["state"]["terminated"].is_object())?;
        let (log, peak) = (pod.log_with("")?, peaks.of(&pod)?.0);
        let [right, refused] =
            ["right", "refused"].map(|name| figure(&log, name).unwrap_or_else(|_| "?".to_owned()));
        let passed = right == "True" && refused == "True" && (LIMIT / 2..=LIMIT).contains(&peak);
        if !passed {
            eprintln!("--- {}\n{log}", pod.name);
        }
        let goal = format_args!("True, True, {} to {LIMIT}", LIMIT / 2);
        table.row(
            format_args!("{}: right, out of memory, NVML's peak", pod.name),
            format_args!("{right}, {refused}, {peak}"),
            goal,
            passed,
        );
    }
    Ok(())
}
