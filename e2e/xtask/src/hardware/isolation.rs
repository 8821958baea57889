//! What a busy neighbour does to a latency-bound tenant, under each way to share a GPU.

use testbed::{Estimate, PodPlan, Table, figure};

use super::{
    Rig, guarantees,
    load::{self, together},
};

const TURNS: usize = 3;

#[derive(Clone, Copy)]
struct Way {
    name: &'static str,
    mode: &'static str,
    /// For the latency-bound tenant and for the busy one.
    shares: [&'static str; 2],
    variables: [&'static str; 2],
}

const PLAIN: Way = Way { name: "time-slicing", mode: "time-slicing", shares: [""; 2], variables: [""; 2] };
const MPS: Way = Way { name: "MPS", mode: "sm-sharing", ..PLAIN };
const PARTITIONS: Way = Way { name: "partitions of 25% and 75%", shares: ["25%", "75%"], ..MPS };
const WAYS: [Way; 5] = [
    PLAIN,
    Way { name: "time shares of 25% and 75%", shares: PARTITIONS.shares, ..PLAIN },
    MPS,
    Way {
        name: "MPS thread percentages of 25 and 75",
        variables: ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=75"],
        ..MPS
    },
    PARTITIONS,
];

impl Way {
    fn pod<'a>(self, rig: &'a Rig, name: &str, side: usize) -> PodPlan<'a> {
        let plan = rig.python_pod(name).mode(self.mode);
        if self.shares[side].is_empty() { plan } else { plan.share(self.shares[side]) }
    }
}

pub(super) fn latency(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let mut whole_card = None;
    for way in WAYS {
        let plans = [("requests", 0), ("neighbour", 1)]
            .map(|(name, side)| (way.pod(rig, name, side), way.variables[side]));
        let mut tenants = load::start(plans)?;
        if whole_card.is_none() {
            whole_card = Some((together(&mut tenants[1..], &["products plain"], 2.0)?[0], tenants[1].sms));
        }
        let (mut alone, mut beside, mut throughput) = (0.0, 0.0, vec![]);
        for _ in 0..TURNS {
            alone = together(&mut tenants, &["requests alone"], 1.0)?[0];
            let both = together(&mut tenants, &["requests beside", "products plain"], 1.0)?;
            beside = both[0];
            throughput.push(both[1]);
        }
        let (ratio, tflops) = (beside / alone, Estimate::of(throughput)?.median);
        table.note(
            format_args!("{}: p99 alone and beside, µs; ratio; neighbour's TFLOP/s", way.name),
            format_args!("{alone:.0}, {beside:.0}; {ratio:.2}; {tflops:.0}"),
        );
        if let (true, Some((all_tflops, all_sms))) = (way.name == PARTITIONS.name, whole_card) {
            let sms = tenants[1].sms;
            let efficiency = tflops / (all_tflops * f64::from(sms) / f64::from(all_sms));
            table.row(
                "partitions: p99 beside over alone",
                format_args!("{ratio:.2}"),
                "at most 1.1",
                ratio <= 1.1,
            );
            table.row(
                format_args!("partitions: the neighbour over {sms}/{all_sms} of {all_tflops:.0} TFLOP/s"),
                format_args!("{efficiency:.2}"),
                "at least 0.95",
                efficiency >= 0.95,
            );
        }
    }
    Ok(())
}

/// deploy/examples/prefill-decode, with the machine's Python in place of its image.
pub(super) fn example(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    const SECONDS: usize = 3;
    const LATENCY: Way = Way { name: "the latency class", shares: PARTITIONS.shares, ..PLAIN };
    for way in [PLAIN, MPS, PARTITIONS, LATENCY] {
        let has_class = way.name == LATENCY.name;
        if has_class {
            guarantees::switch(rig, true)?;
        }
        let start = |phase: &str, side| {
            let plan = way
                .pod(rig, phase, side)
                .mount(rig.cluster.assets().path("examples/prefill-decode"), "/example");
            let plan = if has_class && phase == "decode" { plan.in_latency_class() } else { plan };
            let pod = plan.limit("4Gi").start()?;
            anyhow::Ok((
                pod.session(&format!("python3 /example/transformer.py {phase} {}", 4 * SECONDS))?,
                pod,
            ))
        };
        let (mut decode, mut prefill) = (start("decode", 0)?, start("prefill", 1)?);
        let [decoded, read] = [&mut decode.0, &mut prefill.0].map(|session| {
            let lines = (0..4 * SECONDS).map(|_| session.answer()).collect::<anyhow::Result<Vec<_>>>()?;
            // In the middle of both runs, each has the other beside it.
            anyhow::Ok(lines[SECONDS + 1..][..SECONDS].to_vec())
        });
        let (decoded, read) = (decoded?, read?);
        let middle = |lines: &[String], name| {
            let values = lines.iter().map(|line| figure(line, name)).collect::<anyhow::Result<Vec<f64>>>()?;
            anyhow::Ok(Estimate::of(values)?.median)
        };
        let [median, p99] = [middle(&decoded, "median_ms")?, middle(&decoded, "p99_ms")?];
        table.row(
            format_args!("{}: a token's median and p99, ms; prefill, tokens/s", way.name),
            format_args!("{median}, {p99}; {}", middle(&read, "tokens_a_second")?),
            "right logits",
            decoded.iter().all(|line| line.ends_with("right=True")),
        );
    }
    guarantees::switch(rig, false)
}
