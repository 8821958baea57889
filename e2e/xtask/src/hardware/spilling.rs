//! How fast a burst moves to the host and back, and that programs get right results meanwhile.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use testbed::{Pod, PodPlan, Session, Table, figure, kibibytes, until};

use super::{Rig, guarantees, load};

pub(super) const WORKLOADS: [&str; 8] = [
    "torch",
    "torch-expandable",
    "torch-async",
    "torch-graph",
    "torch-training",
    "torch-small",
    "jax",
    "cupy",
];
/// In MiB. It covers each workload's context, which cannot move.
const REQUEST: u64 = 1024;
/// In MiB. The notebooks get no more of the card than this, so that their spilled memory fits on a usual host.
const CARD_FOR_NOTEBOOKS: u64 = 80 << 10;

/// A pod that runs `e2e/gpu/spill_load.py`.
pub(super) struct Spiller<'a> {
    pub(super) session: Session,
    pub(super) pod: Pod<'a>,
}

/// Keeps the card full, so that each of the claimant's allocations needs a spill. The filler has no fraction, so that
/// its eviction cannot stand in for one.
struct Neighbours<'a> {
    claimant: Session,
    filler: Session,
    _pods: [Pod<'a>; 2],
}

pub(super) fn plan<'a>(rig: &'a Rig, name: &str) -> PodPlan<'a> {
    rig.python_pod(name).request(&format!("{REQUEST}Mi")).limit("20Gi").spilling("32Gi")
}

impl<'a> Spiller<'a> {
    /// The first answer says that it is ready.
    pub(super) fn start(pod: Pod<'a>, workload: &str, gibibytes: u64) -> anyhow::Result<Self> {
        pod.wait_until_running()?;
        Ok(Self {
            session: pod.session(&format!("python3 /checks/spill_load.py {workload} {gibibytes}"))?,
            pod,
        })
    }

    pub(super) fn spilled(&self) -> anyhow::Result<f64> {
        Ok(self.pod.metric("aliquot_container_memory_spilled_bytes")?.unwrap_or(0.0))
    }

    pub(super) fn wrong_results(&mut self) -> anyhow::Result<u64> {
        figure(&self.session.ask("count")?, "wrong")
    }
}

impl<'a> Neighbours<'a> {
    /// `spare_blocks` of 64 MiB stay free, because spilled memory returns only while some room is left beside it.
    fn start(rig: &'a Rig, mode: &str, spare_blocks: usize) -> anyhow::Result<Self> {
        rig.cluster.gpu_node_condition("SpillProved")?;
        let claimant = rig.cluster.pod("claimant").limit("32Gi").mode(mode).start()?;
        let filler = rig.cluster.pod("filler").with_nvidia_runtime().start()?;
        let mut both = Self {
            claimant: claimant.probe(&["context"])?,
            filler: filler.probe(&["context"])?,
            _pods: [claimant, filler],
        };
        both.filler.ask("fill")?;
        both.filler.take(&vec!["free"; spare_blocks])?;
        Ok(both)
    }
}

pub(super) fn speed(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let checkpoint = rig.python_pod("checkpoint").start()?.shell("python3 /checks/checkpoint.py");
    let mut burster = Spiller::start(plan(rig, "burster").create()?, "torch", 12)?;
    burster.session.answer()?;
    let (whole, mut neighbours) =
        (rig.nvml.usage(&burster.pod)?.now, Neighbours::start(rig, "time-slicing", 3)?);
    let mut slowest = [0.0_f64; 2];
    for _ in 0..3 {
        let start = Instant::now();
        neighbours.claimant.take(&["alloc 8192"])?;
        let claim = start.elapsed().as_secs_f64();
        let moved = whole.saturating_sub(rig.nvml.usage(&burster.pod)?.now);
        ensure!(moved > 7 << 10, "only {moved} MiB left the card");
        neighbours.claimant.take(&["free"])?;
        // NVML shows the memory as soon as it is allocated. Only the program's speed shows that the copy has ended.
        let start = Instant::now();
        burster.session.take(&["recover"])?;
        let back = start.elapsed().as_secs_f64();
        table.note(format_args!("{moved} MiB out and back, s"), format_args!("{claim:.2}, {back:.2}"));
        slowest = [slowest[0].max(claim), slowest[1].max(back)];
        until("all memory is back", || (burster.spilled()? == 0.0).then_some(()).context("some is spilled"))?;
    }
    let [claim, back] = slowest;
    table.row(
        "a neighbour has 8 GiB of its request, slowest of 3, s",
        format_args!("{claim:.2}"),
        "at most 2",
        claim <= 2.0,
    );
    table.row("from their release until full speed, s", format_args!("{back:.2}"), "at most 1", back <= 1.0);
    table.equal("wrong results", &burster.wrong_results()?, &0);
    let checkpoint: f64 = figure(&checkpoint?, "seconds")?;
    table.row(
        "the checkpoint API for 8 GiB, s",
        format_args!("{checkpoint:.2}"),
        "3 times the first",
        claim * 3.0 <= checkpoint,
    );
    Ok(())
}

pub(super) fn round_trips(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    guarantees::switch(rig, true)?;
    let mut all_trips = 0;
    for mode in ["time-slicing", "sm-sharing"] {
        let pods = WORKLOADS
            .iter()
            .map(|name| plan(rig, name).mode(mode).create())
            .collect::<anyhow::Result<Vec<_>>>()?;
        let started = pods.into_iter().zip(WORKLOADS).map(|(pod, name)| Spiller::start(pod, name, 2));
        let mut spillers = started.collect::<anyhow::Result<Vec<_>>>()?;
        spillers.iter_mut().try_for_each(|spiller| spiller.session.answer().map(drop))?;
        let is_time_sliced = mode == "time-slicing";
        let latency =
            is_time_sliced.then(|| load::start([(rig.python_pod("latency").in_latency_class(), "")]));
        let (mut latency, mut neighbours) =
            (latency.transpose()?, Neighbours::start(rig, mode, WORKLOADS.len())?);
        let mut measure = |what: &str, cycles, spillers: &mut [Spiller<'_>]| {
            // By the time that an error reaches the caller, the pods are gone.
            let trips = go_round(rig, &mut neighbours, spillers, cycles).inspect_err(|error| {
                eprintln!(
                    "{error:#}\n{}",
                    rig.cluster.kubectl("aliquot top --output=wide").unwrap_or_default()
                );
            })?;
            all_trips += trips;
            let wrong = spillers.iter_mut().map(Spiller::wrong_results).sum::<anyhow::Result<u64>>()?;
            table.row(
                format_args!("{what}: wrong results in {trips} round trips"),
                wrong,
                0,
                wrong == 0 && trips >= cycles * 7,
            );
            anyhow::Ok(())
        };
        if let Some(latency) = &mut latency {
            load::begin(&mut latency[0], "paced beside", 12.0)?;
            measure("beside the latency class", 2, &mut spillers)?;
            load::finish(&mut latency[0])?;
            // Its memory stays taken, or one of the others would not have to move.
            rig.cluster.kubectl("annotate pod latency compute-class.aliquot.dev/main-")?;
            guarantees::set_limit(rig, &WORKLOADS, 10)?;
            measure("under a limit of 10%", 2, &mut spillers)?;
            guarantees::set_limit(rig, &WORKLOADS, 100)?;
        }
        // Under MPS nobody is known to be busy, so each return waits for 10 s of calm.
        measure(mode, if is_time_sliced { 22 } else { 2 }, &mut spillers)?;
        drop(neighbours);
        end_together(rig, spillers)?;
    }
    table.row("round trips in all", all_trips, "at least 200", all_trips >= 200);
    guarantees::switch(rig, false)
}

/// The programs end before their pods, so that none has work in flight.
fn end_together(rig: &Rig, mut spillers: Vec<Spiller<'_>>) -> anyhow::Result<()> {
    spillers.iter_mut().try_for_each(|spiller| spiller.session.tell("end"))?;
    let pods: Vec<_> = spillers.into_iter().map(|spiller| spiller.pod).collect();
    let names: Vec<_> = pods.iter().map(|pod| pod.name.as_str()).collect();
    rig.cluster.kubectl(&format!("delete pods --wait=false {}", names.join(" "))).map(drop)
}

/// Returns how often a container's memory was seen to leave and return.
fn go_round(
    rig: &Rig,
    neighbours: &mut Neighbours<'_>,
    spillers: &[Spiller<'_>],
    cycles: usize,
) -> anyhow::Result<usize> {
    let bursts = spillers.iter().map(|spiller| Ok(rig.nvml.usage(&spiller.pod)?.now.saturating_sub(REQUEST)));
    let (claim, mut trips) = (bursts.sum::<anyhow::Result<u64>>()?.saturating_sub(256), 0);
    for _ in 0..cycles {
        let start = Instant::now();
        neighbours.claimant.take(&[&format!("alloc {claim}")])?;
        let out = start.elapsed();
        for spiller in spillers {
            trips += usize::from(rig.nvml.usage(&spiller.pod)?.now < REQUEST + 1024);
        }
        neighbours.claimant.take(&["free"])?;
        until("all memory is back", || {
            spillers.iter().try_for_each(|spiller| {
                ensure!(spiller.spilled()? == 0.0, "{} has some spilled", spiller.pod.name);
                Ok(())
            })
        })?;
        eprintln!("  {claim} MiB left the card after {out:.1?}, and were back after {:.1?}", start.elapsed());
    }
    Ok(trips)
}

pub(super) fn notebooks(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    const GIBIBYTES: u64 = 16;
    let card = rig.card_mebibytes.min(CARD_FOR_NOTEBOOKS);
    let filler = rig.cluster.pod("filler").with_nvidia_runtime().start()?;
    let surplus = format!("alloc {}", rig.card_mebibytes - card);
    let _filling = (rig.card_mebibytes > card).then(|| filler.probe(&["context", &surplus])).transpose()?;
    let count = (card * 3 / 2).div_ceil(GIBIBYTES << 10);
    let pods = (0..count).map(|number| plan(rig, &format!("notebook-{number}")).create());
    let (mut notebooks, mut full_speed) = (vec![], None);
    for pod in pods.collect::<anyhow::Result<Vec<_>>>()? {
        let mut notebook = Spiller::start(pod, "torch", GIBIBYTES)?;
        notebook.session.answer()?;
        notebook.session.take(&["rest"])?;
        if full_speed.is_none() {
            rig.cluster.gpu_node_condition("SpillProved")?;
            full_speed = Some(figure::<f64>(&notebook.session.ask("rate 1")?, "rate")?);
        }
        notebooks.push(notebook);
    }
    for notebook in &mut notebooks {
        let spilled = notebook.spilled()? / f64::from(1 << 30);
        notebook.session.tell("rate 6")?;
        eprintln!(
            "  GiB each half second, its own on the card/all on the card/all on the host: {}",
            watch_memory(rig, &notebook.pod)?
        );
        let part =
            100.0 * figure::<f64>(&notebook.session.answer()?, "rate")? / full_speed.unwrap_or(f64::NAN);
        let what =
            format_args!("{}, with {spilled:.0} GiB spilled: % of full speed after 6 s", notebook.pod.name);
        table.row(what, format_args!("{part:.1}"), "at least 98", part >= 98.0);
    }
    let wrong = notebooks.iter_mut().map(Spiller::wrong_results).sum::<anyhow::Result<u64>>()?;
    table.equal(format_args!("wrong results in {count} notebooks, all still running"), &wrong, &0);
    end_together(rig, notebooks)
}

/// Shows which step of a notebook's turn takes the time. Host memory fills as a neighbour's burst gets ready to leave.
fn watch_memory(rig: &Rig, pod: &Pod<'_>) -> anyhow::Result<String> {
    let reading = |_| {
        thread::sleep(Duration::from_millis(500));
        let (usage, host) = (rig.nvml.usage(pod)?, fs::read_to_string("/proc/meminfo")?);
        Ok(format!("{}/{}/{}", usage.now >> 10, usage.card >> 10, kibibytes(&host, "AnonPages")? >> 20))
    };
    Ok((0..13).map(reading).collect::<anyhow::Result<Vec<_>>>()?.join(" "))
}
