//! The changes that make a container fractional, or keep a plain one off the GPUs.

use std::path::Path;

use aliquot_crds::{ComputeMode, config::DeviceListStrategy, gate};
use aliquot_host::{mps, store::GrantFolder};
use aliquot_ledger::{CONTAINER_FOLDER, LEDGER_FILE};
use aliquot_model::{Granted, MpsState};
use aliquot_nri::{Adjustment, Container, Hook};
use anyhow::{bail, ensure};

use super::inspect::{LIMIT_VARIABLE, VISIBLE_DEVICES, other_limiter, termination_log, values_of};
use crate::hook::{self, PRELOAD_LIST};

/// libcuda's default, so that a process with an empty environment finds MPS too.
const MPS_FOLDER: &str = "/tmp/nvidia-mps";

/// The node's paths of what a container needs.
pub(super) struct Paths<'a> {
    pub(super) grant: GrantFolder,
    pub(super) hook_command: &'a [String],
    pub(super) hook_socket: &'a Path,
    pub(super) mps: &'a mps::Folder,
}

pub(super) fn plan(
    container: &Container,
    granted: &Granted,
    paths: &Paths<'_>,
) -> anyhow::Result<Adjustment> {
    if let Some(other) = other_limiter(container) {
        bail!(
            "{other} is already acting on this container; take that off the pod or the node, or remove the fraction"
        );
    }
    if let Some(mount) =
        container.mounts.iter().find(|mount| Path::new(&mount.destination).starts_with(CONTAINER_FOLDER))
    {
        bail!(
            "the volume at {} would hide the container's limit; mount it outside {CONTAINER_FOLDER}",
            mount.destination
        );
    }
    let Granted { enforcement, mps, minors, .. } = granted;
    let mut adjustment = Adjustment::default();
    set_variables(&mut adjustment, container, granted)?;

    let mut bind = |source: &Path, destination: &str, writable| {
        adjustment.bind(source.display().to_string(), destination.into(), writable);
    };
    let (folder, shared) = (paths.grant.0.display(), paths.grant.shared());
    let mut args = vec![format!("--grant={folder}")];
    args.extend(minors.iter().map(|minor| format!("--gpu={minor}")));
    bind(&shared, CONTAINER_FOLDER, false);
    if enforcement.guard {
        bind(&shared.join(LEDGER_FILE), &format!("{CONTAINER_FOLDER}/{LEDGER_FILE}"), true);
    }
    // An sm-sharing container may need the partition library later.
    if enforcement.guard || mps.is_some() {
        bind(&paths.grant.preload_list(), PRELOAD_LIST, false);
        args.push(format!("--preload={}", paths.grant.preload_list().display()));
        let pods_own = container.mounts.iter().find(|mount| mount.destination == PRELOAD_LIST);
        args.extend(pods_own.map(|mount| format!("--pods-preload={}", mount.source)));
    }
    if enforcement.driver {
        args.push(format!("--agent={}", paths.hook_socket.display()));
    }
    // A client only connects to a socket in the MPS folder. The mount is read-only, so that no container can remove the
    // socket that its neighbours need.
    match mps {
        None => {}
        Some(MpsState::Unreported) => bind(paths.mps.path(), MPS_FOLDER, false),
        Some(_) => {
            bind(&paths.mps.for_clients(), MPS_FOLDER, false);
            args.push(format!("--mps={}", paths.mps.path().display()));
        }
    }
    // crun drops a failed hook's message. The kubelet adds what is in this file to the container's status.
    if let Some(log) = termination_log(container, &granted.write.terms.id) {
        adjustment.annotate("run.oci.hooks.stderr", log.into());
    }
    adjustment.before_start(hook(paths.hook_command, &args));
    adjustment.after_stop(hook(paths.hook_command, &[format!("--stopped={folder}")]));
    Ok(adjustment)
}

fn hook(command: &[String], args: &[String]) -> Hook {
    let (path, timeout) = (command.first().cloned().unwrap_or_default(), hook::DEADLINE.as_secs());
    Hook { path, args: [command, args].concat(), env: vec![], timeout: timeout.try_into().ok() }
}

pub(super) fn open_gate(adjustment: &mut Adjustment, open_gate: &Path) {
    adjustment.bind(open_gate.display().to_string(), gate::OUTER_PATH.into(), false);
}

/// Names each GPU in a mount, as NVIDIA's device plugin does with its `volume-mounts` strategy.
pub(super) fn add_device_mounts(adjustment: &mut Adjustment, devices: &[String]) {
    for device in devices {
        let kind = if is_cdi_name(device) { "cdi/" } else { "" };
        adjustment.bind(
            "/dev/null".into(),
            format!("{}/{kind}{device}", DeviceListStrategy::MOUNT_FOLDER),
            false,
        );
    }
}

fn is_cdi_name(device: &str) -> bool {
    device.contains('=')
}

pub(super) fn hide_gpus(container: &Container) -> anyhow::Result<Adjustment> {
    let mut adjustment = Adjustment::default();
    set_variable(&mut adjustment, container, VISIBLE_DEVICES, Some("void".into()))?;
    Ok(adjustment)
}

fn set_variables(
    adjustment: &mut Adjustment,
    container: &Container,
    granted: &Granted,
) -> anyhow::Result<()> {
    let (terms, by_driver) = (&granted.write.terms, granted.enforcement.driver);
    let variables = [
        ("CUDA_MPS_PIPE_DIRECTORY", (terms.mode == ComputeMode::SmSharing).then(|| MPS_FOLDER.to_owned())),
        // NVIDIA's toolkit passes these two to the driver, and fails the container if that has no limits.
        ("NVIDIA_GPU_MEMORY_REQUEST", by_driver.then(|| terms.request.0.to_string())),
        (LIMIT_VARIABLE, by_driver.then(|| terms.limit.0.to_string())),
    ];
    variables.into_iter().try_for_each(|(name, value)| set_variable(adjustment, container, name, value))?;

    let devices = terms.devices.join(",");
    // Some webhooks hide the GPUs from every container with no nvidia.com/gpu, and their entry may come last. Ours is
    // then appended after it. If the runtime still let their value win, the hook would find no GPU and stop the
    // container.
    let is_hidden = matches!(values_of(container, VISIBLE_DEVICES).last(), Some("void" | "none" | ""));
    if is_hidden && is_cdi_name(&devices) {
        adjustment.append_env(&format!("{VISIBLE_DEVICES}={devices}"));
    } else if !devices.is_empty() {
        set_variable(adjustment, container, VISIBLE_DEVICES, Some(devices))?;
    }
    Ok(())
}

fn set_variable(
    adjustment: &mut Adjustment,
    container: &Container,
    name: &str,
    value: Option<String>,
) -> anyhow::Result<()> {
    let present: Vec<_> = values_of(container, name).collect();
    // NRI cannot remove a variable, so one that must not be set is emptied.
    let Some(value) = value.or_else(|| present.first().map(|_| String::new())) else { return Ok(()) };
    // The runtime replaces only the image's entry, and the pod's, which comes later, then wins.
    if let [_, .., last] = present[..] {
        ensure!(
            value == last,
            "both the image and the pod set {name}, and the pod's value would override ours; exempt the pod from any \
             webhook that sets it, and remove it from the container's env"
        );
    }
    adjustment.set_env(name, value);
    Ok(())
}

#[cfg(test)]
mod tests {
    use aliquot_crds::{Fraction, Mebibytes, Options};
    use aliquot_model::{Enforcement, GrantId, GrantWrite, Terms};
    use aliquot_nri::Mount;

    use super::*;

    const GPU: &str = "k8s.device-plugin.nvidia.com/gpu=GPU-11111111-2222-3333-4444-555555555555";

    fn adjust(mode: ComputeMode, gpus: &[&str], container: &Container) -> anyhow::Result<Adjustment> {
        let gpus = gpus.iter().map(|gpu| gpu.parse().unwrap()).collect();
        let fraction = Fraction {
            request: Mebibytes(1),
            limit: Mebibytes(1),
            mode,
            gpus,
            share: None,
            options: Options::default(),
        };
        let granted = Granted {
            write: GrantWrite {
                terms: Terms::new(GrantId::default(), String::new(), &fraction),
                revision: 1,
            },
            enforcement: Enforcement { driver: false, guard: true },
            mps: (mode == ComputeMode::SmSharing).then_some(MpsState::Serving),
            minors: vec![],
        };
        let mps = std::ffi::OsString::from("/node/mps").into();
        let paths = Paths {
            grant: GrantFolder("/node".into()),
            hook_command: &[],
            hook_socket: "/node/socket".as_ref(),
            mps: &mps,
        };
        plan(container, &granted, &paths)
    }

    fn with_env(env: &[&str]) -> Container {
        Container { env: env.iter().map(|&entry| entry.into()).collect(), ..Container::default() }
    }

    #[test]
    fn only_the_ledger_is_writable_and_only_sm_sharing_gets_mps() {
        let mounts = |mode| -> Vec<_> {
            let adjustment = adjust(mode, &[GPU], &Container::default()).unwrap();
            adjustment
                .mounts()
                .iter()
                .map(|mount| format!("{} {}", mount.destination, mount.options[3]))
                .collect()
        };
        let guard = ["/run/aliquot ro", "/run/aliquot/ledger rw", "/etc/ld.so.preload ro"];
        assert_eq!(mounts(ComputeMode::TimeSlicing), guard);
        assert_eq!(mounts(ComputeMode::SmSharing), [&guard[..], &["/tmp/nvidia-mps ro"]].concat());
    }

    #[test]
    fn the_assigned_gpus_replace_the_images_and_the_toolkits_variables_are_emptied() {
        let container = with_env(&["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_GPU_MEMORY_LIMIT=99999"]);
        let adjustment = adjust(ComputeMode::TimeSlicing, &[GPU], &container).unwrap();
        assert_eq!(
            adjustment.env().collect::<Vec<_>>(),
            [("NVIDIA_GPU_MEMORY_LIMIT", ""), ("NVIDIA_VISIBLE_DEVICES", GPU)]
        );
    }

    #[test]
    fn a_gpu_is_named_in_a_mount_as_kai_spelled_it() {
        let mut adjustment = Adjustment::default();
        add_device_mounts(&mut adjustment, &["GPU-1".into(), "vendor/gpu=GPU-2".into()]);
        let paths: Vec<_> = adjustment.mounts().iter().map(|mount| &mount.destination).collect();
        let expected = ["GPU-1", "cdi/vendor/gpu=GPU-2"];
        assert_eq!(
            paths,
            expected.map(|name| format!("/var/run/nvidia-container-devices/{name}")).each_ref()
        );
    }

    #[test]
    fn a_container_that_got_its_gpu_without_kai_keeps_it() {
        let container =
            with_env(&["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=GPU-from-the-device-plugin"]);
        assert_eq!(adjust(ComputeMode::TimeSlicing, &[], &container).unwrap().env().count(), 0);
    }

    #[test]
    fn a_pod_whose_own_setting_would_win_is_refused_with_the_fix() {
        let mount = Mount { destination: "/run/aliquot/limits".into(), ..Mount::default() };
        for (container, fix) in [
            (
                with_env(&["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=all"]),
                "remove it from the container's env",
            ),
            (Container { mounts: vec![mount], ..Container::default() }, "mount it outside /run/aliquot"),
        ] {
            assert!(
                adjust(ComputeMode::TimeSlicing, &[GPU], &container).unwrap_err().to_string().ends_with(fix)
            );
        }
    }
}
