//! The simulated driver's daemon, `nvidia-smi`, the MPS programs and a graphics program in one binary.
//! The name that it runs under selects one.

mod calls;
mod channels;
mod daemon;
mod draw;
mod gpu_uuid;
mod limits;
mod mappings;
mod memory;
mod mps;
mod mps_server;
mod notifications;
mod state;

use std::path::Path;

use anyhow::{Context, bail};
use gpu_sim::rm::{Client, HEAP_FREE, HEAP_SIZE, TOTAL_RAM};

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match (arguments[0].rsplit('/').next().unwrap_or_default(), &arguments[1..]) {
        ("nvidia-smi", options) => nvidia_smi(options),
        ("nvidia-cuda-mps-control", options) => mps::control(options),
        ("nvidia-cuda-mps-server", _) => mps_server::run(),
        ("draw", []) => draw::run(),
        ("gpu-sim", ["serve", folder, machine]) => {
            daemon::serve(Path::new(folder), serde_json::from_str(machine)?)
        }
        _ => bail!("not simulated: {}", arguments.join(" ")),
    }
}

/// Answers `--query-gpu=FIELDS --format=csv,noheader[,nounits]`; with no options it shows each GPU's memory.
fn nvidia_smi(options: &[&str]) -> anyhow::Result<()> {
    let fields = options
        .iter()
        .find_map(|option| option.strip_prefix("--query-gpu="))
        .unwrap_or("uuid,memory.used,memory.total");
    let unit = if options.iter().any(|option| option.contains("nounits")) { "" } else { " MiB" };
    let client = Client::connect().context("cannot reach the simulated driver")?;
    for &device in &client.devices {
        let sizes = client.memory_info(device, [HEAP_FREE, TOTAL_RAM, HEAP_SIZE]);
        let [free, total, heap] =
            sizes.ok().context("the driver gave no memory sizes")?.map(|bytes| bytes >> 20);
        let value = |field| match field {
            "uuid" => Ok(client.machine.uuids[device.gpu as usize].clone()),
            "memory.total" => Ok(format!("{total}{unit}")),
            "memory.used" => Ok(format!("{}{unit}", heap - free)),
            "memory.free" => Ok(format!("{free}{unit}")),
            _ => bail!("not simulated: {field}"),
        };
        println!("{}", fields.split(',').map(value).collect::<Result<Vec<_>, _>>()?.join(", "));
    }
    Ok(())
}
