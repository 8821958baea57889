//! Every way to take video memory, run into the cap by one process and by eight at once.

use testbed::{Table, figure};

use super::Rig;

const LIMIT: u64 = 8192;
/// What the card shows for a context beyond NVML's figure for its process.
const CONTEXT_OVERHEAD: u64 = 10;

pub(super) fn run(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let pod = rig.python_pod("paths").limit(&format!("{LIMIT}Mi")).start()?;
    let (idle, tracked) = (rig.nvml.card()?, rig.nvml.track_peaks()?);
    let mut filler = pod.session("python3 /checks/fill_paths.py")?;
    for path in filler.answer()?.split(' ') {
        let (mut peaks, mut gaps, mut all_refused) = ([0; 2], [0; 2], true);
        for (position, processes) in [1, 8].into_iter().enumerate() {
            let answer = filler.ask(&format!("{path} {processes}"))?;
            let (peak, usage) = tracked.of(&pod)?;
            filler.take(&["end"])?;
            // NVML gives memory that only a descriptor holds to no process, but the card's total shows it.
            let exported = figure::<u64>(&answer, "exported_mib")?;
            let on_card = usage.card.saturating_sub(idle + processes * CONTEXT_OVERHEAD);
            peaks[position] = peak.max(if exported > 0 { on_card } else { 0 });
            gaps[position] = figure::<u64>(&answer, "counted_mib")?.abs_diff(usage.now + exported);
            all_refused &= figure::<u64>(&answer, "out_of_memory")? == processes;
            eprintln!("  {path}, {processes}: {answer} nvml_mib={} card_mib={}", usage.now, usage.card);
        }
        let both = |[one, eight]: [u64; 2]| format!("{one}, {eight}");
        table.row(
            format_args!("{path}: NVML's peak with 1 and 8 processes, MiB"),
            both(peaks),
            format_args!("at most {LIMIT}"),
            peaks.iter().all(|&peak| peak <= LIMIT),
        );
        table.row(
            format_args!("{path}: the guard's count less NVML's, MiB"),
            both(gaps),
            "at most 4",
            gaps.iter().all(|&gap| gap <= 4),
        );
        table.equal(format_args!("{path}: each process ends in out-of-memory"), &all_refused, &true);
    }
    Ok(())
}
