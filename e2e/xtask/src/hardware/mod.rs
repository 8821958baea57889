//! The checks that need a real GPU. Each runs in pods, on a real cluster, through the chart.

mod confinement;
mod enforcement;
mod frameworks;
mod graphics;
mod guarantees;
mod isolation;
mod load;
mod metrics;
mod nvml;
mod overhead;
mod paths;
mod sharing;
mod soak;
mod spilling;
mod time_shares;

use std::{process::Command, time::Instant};

use anyhow::Context;
use serde_json::json;
use testbed::{Assets, Cluster, Gpus, HOST_IMAGE, Plan, PodPlan, Run, Scheduler, Table};

use self::nvml::NvmlWatch;

type Check = fn(&Rig, &mut Table) -> anyhow::Result<()>;

const CHECKS: [(&str, Check); 25] = [
    ("time-slicing", sharing::time_slicing),
    ("sm-sharing", sharing::sm_sharing),
    ("paths", paths::run),
    ("frameworks", frameworks::run),
    ("graphics", graphics::run),
    ("import", enforcement::import),
    ("resize", enforcement::resize),
    ("watchdog", enforcement::watchdog),
    ("eviction", enforcement::eviction),
    ("spill", spilling::speed),
    ("thread-overhead", overhead::of_the_thread),
    ("spill-round-trips", spilling::round_trips),
    ("notebooks", spilling::notebooks),
    ("guarantees", guarantees::floors_and_latency),
    ("compute-limits", guarantees::limits),
    ("overhead", overhead::run),
    ("time-shares", time_shares::run),
    ("partition", confinement::partition),
    ("latency", isolation::latency),
    ("example", isolation::example),
    ("share-overhead", overhead::of_shares),
    ("mps", confinement::mps),
    ("metrics", metrics::figures),
    ("footprint", metrics::footprint),
    ("soak", soak::run),
];

/// These run on a second cluster, whose pods the real kube-scheduler places.
const STOCK_SCHEDULER_CHECKS: [(&str, Check); 2] =
    [("dra-time-slicing", sharing::time_slicing), ("dra-sm-sharing", sharing::sm_sharing)];

/// A cluster on the machine's GPU, with NVML watching from outside it.
struct Rig {
    cluster: Cluster,
    nvml: NvmlWatch,
    python: String,
    card_mebibytes: u64,
}

pub(crate) fn run(assets: &Assets, names: &[String]) -> anyhow::Result<()> {
    let known: Vec<_> = CHECKS.iter().chain(&STOCK_SCHEDULER_CHECKS).map(|check| check.0).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        anyhow::bail!("there is no check named {unknown}; choose from {}", known.join(", "));
    }
    let gpus =
        Gpus::real()?.context("nvidia-smi finds no GPU; these checks mean nothing on a simulated one")?;
    let python = Command::new("python3").args(["-c", "import sys, pynvml; print(sys.executable)"]).read();
    let python = python.context("the checks need a python3, under /usr or /opt, with PyTorch and pynvml")?;
    let (mut table, started) = (Table::default(), Instant::now());
    for (scheduler, checks) in [(Scheduler::Kai, &CHECKS[..]), (Scheduler::Kube, &STOCK_SCHEDULER_CHECKS)] {
        let chosen = names.iter().filter_map(|name| checks.iter().find(|check| check.0 == name));
        let wanted: Vec<_> = if names.is_empty() { checks.iter().collect() } else { chosen.collect() };
        if wanted.is_empty() {
            continue;
        }
        let plan =
            Plan { folder: assets.path("cluster"), nodes: 1, gpus: gpus.clone(), variant: None, scheduler };
        let rig = Rig {
            nvml: NvmlWatch::start(assets)?,
            cluster: crate::start(assets.clone(), &plan)?,
            python: python.clone(),
            card_mebibytes: gpus.mebibytes(),
        };
        for (name, check) in wanted {
            eprintln!("Checking {name}, after {} s", started.elapsed().as_secs());
            table.begin(name);
            if let Err(error) = check(&rig, &mut table) {
                eprintln!("{error:#}\n{}", rig.cluster.diagnosis());
                table.row("the check ran to its end", "no", "yes", false);
                // The check may have left them on.
                guarantees::switch(&rig, false)?;
            }
        }
    }
    println!("\nOn {}", gpus.description());
    table.conclude()
}

impl Rig {
    /// An unprivileged pod that has the machine's Python, and the scripts of e2e/gpu in /checks.
    fn python_pod(&self, name: &str) -> PodPlan<'_> {
        let python_folder = self.python.rsplit_once('/').map_or("", |(folder, _)| folder);
        // These name the driver to the Vulkan and EGL loaders, where it is not in their usual folders.
        let graphics_drivers = ["VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
            .into_iter()
            .filter_map(|name| Some((name, std::env::var(name).ok()?)));
        let env = [
            ("PATH", format!("{python_folder}:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/bin")),
            ("LD_LIBRARY_PATH", std::env::var("LD_LIBRARY_PATH").unwrap_or_default()),
            ("HOME", "/tmp".into()),
            ("USER", "tenant".into()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        let unprivileged = json!({
            "runAsUser": 1000,
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        (self
            .cluster
            .pod(name)
            .mount("/usr", "/usr")
            .mount("/opt", "/opt")
            .mount("/etc/alternatives", "/etc/alternatives"))
        .mount(self.cluster.assets().path("gpu"), "/checks")
        .container("image", HOST_IMAGE.into())
        .container(
            "env",
            env.into_iter()
                .chain(graphics_drivers)
                .map(|(name, value)| json!({ "name": name, "value": value }))
                .collect(),
        )
        .container("securityContext", unprivileged)
        .never_restarted()
    }
}
