//! What containerd runs in place of runc or crun. It edits the container's spec, then becomes the real runtime.
//!
//! The test cluster is given no cgroup controllers, so it drops all resource limits but the device rules. Under the
//! name `nvidia-runtime` it also does the job of NVIDIA's toolkit: a container gets the driver's files, and the GPUs
//! that it asks for, from the node's CDI spec. Under either name it does that of the toolkit's NRI plugin, which gives
//! all GPUs to a container whose pod asks for the management device.

use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

const CDI_SPEC: &str = "/etc/cdi/nvidia.json";
/// The toolkit's settings, under its own names.
const SETTINGS: &str = "/etc/nvidia-toolkit.json";
/// Marks a node whose runtime was built without eBPF, as conda-forge's crun is. Simulated GPUs need no device rules.
const NO_DEVICE_RULES: &str = "/etc/no-device-rules";
/// The toolkit generates a CDI spec for these devices on demand, so the kind of the node's own spec does not matter.
const AUTOMATIC_PREFIX: &str = "runtime.nvidia.com/gpu=";
const MOUNT_FOLDER: &str = "/var/run/nvidia-container-devices/";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let after = |flag: &str| arguments.iter().skip_while(|argument| *argument != flag).nth(1);
    if let Some(bundle) = after("--bundle")
        && let Err(error) =
            edit(&Path::new(bundle).join("config.json"), arguments[0].ends_with("nvidia-runtime"))
    {
        // containerd shows the last error in the runtime's log on the pod.
        if let Some(log) = after("--log") {
            fs::write(log, json!({ "level": "error", "msg": format!("{error:#}") }).to_string())?;
        }
        return Err(error);
    }
    Err(Command::new("real-runtime").args(&arguments[1..]).exec()).context("cannot run the real runtime")
}

fn edit(path: &Path, nvidia: bool) -> anyhow::Result<()> {
    let mut spec: Value = serde_json::from_slice(&fs::read(path)?)?;
    spec["linux"]["resources"] = json!({ "devices": spec["linux"]["resources"]["devices"] });
    if Path::new(NO_DEVICE_RULES).exists() {
        spec["linux"]["resources"] = json!({});
    }
    let settings: Value = serde_json::from_slice(&fs::read(SETTINGS).context(SETTINGS)?)?;
    let names = if is_for_management(&spec, &settings) {
        vec!["all".into()]
    } else if nvidia {
        requested_devices(&spec, &settings)
    } else {
        vec![]
    };
    if !names.is_empty() {
        add_gpus(&mut spec, &names, &serde_json::from_slice(&fs::read(CDI_SPEC).context(CDI_SPEC)?)?)?;
    }
    Ok(fs::write(path, spec.to_string())?)
}

fn is_for_management(spec: &Value, settings: &Value) -> bool {
    let annotations = &spec["annotations"];
    let container = annotations["io.kubernetes.cri.container-name"].as_str().unwrap_or_default();
    annotations[format!("nvidia.cdi.k8s.io/container.{container}")] == "management.nvidia.com/gpu=all"
        && list(&settings["nri-management-cdi-device-namespaces"])
            .contains(&annotations["io.kubernetes.cri.sandbox-namespace"])
}

/// Devices that are named in mounts win. Otherwise the last `NVIDIA_VISIBLE_DEVICES` counts, unless the toolkit is set
/// to ignore that variable in unprivileged containers.
fn requested_devices(spec: &Value, settings: &Value) -> Vec<String> {
    let mounted = list(&spec["mounts"]).iter().filter(|mount| mount["source"] == "/dev/null");
    let mounted = mounted.filter_map(|mount| mount["destination"].as_str()?.strip_prefix(MOUNT_FOLDER));
    // The toolkit takes a CDI name only under `cdi/`.
    let mounted =
        mounted.filter_map(|name| name.strip_prefix("cdi/").or((!name.contains('=')).then_some(name)));
    let mounted: Vec<_> = mounted.map(String::from).collect();
    if settings["accept-nvidia-visible-devices-as-volume-mounts"] == true && !mounted.is_empty() {
        return mounted;
    }
    let is_privileged = list(&spec["process"]["capabilities"]["bounding"]).contains(&json!("CAP_SYS_ADMIN"));
    let is_heeded =
        is_privileged || settings["accept-nvidia-visible-devices-envvar-when-unprivileged"] != false;
    let env = list(&spec["process"]["env"]).iter().rev().filter_map(Value::as_str);
    let value = env.filter(|_| is_heeded).find_map(|entry| entry.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
    let names = value.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty());
    if names.clone().any(|name| name == "void") { vec![] } else { names.map(String::from).collect() }
}

fn add_gpus(spec: &mut Value, names: &[String], cdi: &Value) -> anyhow::Result<()> {
    let automatic = names.iter().filter(|name| name.starts_with(AUTOMATIC_PREFIX)).count();
    ensure!([0, names.len()].contains(&automatic), "automatic CDI devices cannot be mixed with others");
    let cdi_prefix = if automatic > 0 {
        AUTOMATIC_PREFIX.into()
    } else {
        format!("{}=", cdi["kind"].as_str().unwrap_or_default())
    };
    for name in names.iter().filter(|&name| name != "none").map(|name| name.trim_start_matches(&cdi_prefix)) {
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
