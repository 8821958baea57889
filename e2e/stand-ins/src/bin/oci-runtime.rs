//! What containerd runs in place of runc. It edits the container's spec, then becomes the real runc.
//!
//! The test cluster is given no cgroup controllers, so it drops all resource limits but the device rules. Under the
//! name `nvidia-runtime` it also does the job of NVIDIA's toolkit: a container gets the driver's files, and the GPUs
//! that `NVIDIA_VISIBLE_DEVICES` names, from the node's CDI spec. Under either name it does that of the toolkit's NRI
//! plugin, which gives all GPUs to a container whose pod asks for the management device.

use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, bail};
use serde_json::{Value, json};

const CDI_SPEC: &str = "/etc/cdi/nvidia.json";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let after = |flag: &str| arguments.iter().skip_while(|argument| *argument != flag).nth(1);
    if let Some(bundle) = after("--bundle")
        && let Err(error) =
            edit(&Path::new(bundle).join("config.json"), arguments[0].ends_with("nvidia-runtime"))
    {
        // containerd shows the last error in runc's log on the pod.
        if let Some(log) = after("--log") {
            fs::write(log, json!({ "level": "error", "msg": format!("{error:#}") }).to_string())?;
        }
        return Err(error);
    }
    Err(Command::new("runc").args(&arguments[1..]).exec()).context("cannot run runc")
}

fn edit(path: &Path, nvidia: bool) -> anyhow::Result<()> {
    let mut spec: Value = serde_json::from_slice(&fs::read(path)?)?;
    spec["linux"]["resources"] = json!({ "devices": spec["linux"]["resources"]["devices"] });
    let container = spec["annotations"]["io.kubernetes.cri.container-name"].as_str().unwrap_or_default();
    let manages = spec["annotations"][format!("nvidia.cdi.k8s.io/container.{container}")]
        == "management.nvidia.com/gpu=all";
    if nvidia || manages {
        add_gpus(&mut spec, &serde_json::from_slice(&fs::read(CDI_SPEC).context(CDI_SPEC)?)?)?;
    }
    Ok(fs::write(path, spec.to_string())?)
}

fn add_gpus(spec: &mut Value, cdi: &Value) -> anyhow::Result<()> {
    let mut env = list(&spec["process"]["env"]).iter().filter_map(Value::as_str);
    let names = env
        .rfind(|entry| entry.starts_with("NVIDIA_VISIBLE_DEVICES="))
        .and_then(|entry| entry.split_once('='));
    let names = names.map_or("", |(_, names)| names).to_owned();
    if matches!(names.as_str(), "" | "void") {
        return Ok(());
    }
    let cdi_prefix = format!("{}=", cdi["kind"].as_str().unwrap_or_default());
    for name in
        names.split(',').filter(|&name| name != "none").map(|name| name.trim_start_matches(&cdi_prefix))
    {
        let devices: Vec<_> =
            list(&cdi["devices"]).iter().filter(|device| name == "all" || device["name"] == name).collect();
        if devices.is_empty() {
            bail!("unresolvable CDI device {name}");
        }
        for device in devices {
            apply(spec, &device["containerEdits"]);
        }
    }
    apply(spec, &cdi["containerEdits"]);
    Ok(())
}

fn apply(spec: &mut Value, edits: &Value) {
    // A container that mounts a whole /usr of its own has no room there for the driver's files.
    let has_own_usr = list(&spec["mounts"]).iter().any(|mount| mount["destination"] == "/usr");
    for mount in list(&edits["mounts"]) {
        let destination = mount["containerPath"].as_str().unwrap_or_default();
        if !(has_own_usr && destination.starts_with("/usr/")) {
            let mount = json!({
                "source": mount["hostPath"],
                "destination": destination,
                "type": "bind",
                "options": mount["options"],
            });
            push(&mut spec["mounts"], mount);
        }
    }
    for node in list(&edits["deviceNodes"]) {
        push(&mut spec["linux"]["devices"], node.clone());
        let rule = json!({
            "allow": true,
            "type": "c",
            "major": node["major"],
            "minor": node["minor"],
            "access": "rwm",
        });
        push(&mut spec["linux"]["resources"]["devices"], rule);
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn push(array: &mut Value, item: Value) {
    *array = list(array).iter().cloned().chain([item]).collect();
}
