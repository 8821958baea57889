//! The changes that make a container fractional.

use std::path::Path;

use aliquot_crds::{ComputeMode, Fraction, gate};
use aliquot_ledger::{CONTAINER_FOLDER, LEDGER_FILE};
use aliquot_nri::{Adjustment, Container, Hook};
use anyhow::{bail, ensure};

use super::{
    proof::Enforcement,
    store::{ContainerFiles, SHARED_FOLDER},
    under_mps::Access,
};
use crate::hook;

const PRELOAD: &str = "/etc/ld.so.preload";
/// libcuda's default, so that a process with an empty environment finds MPS too.
const MPS_FOLDER: &str = "/tmp/nvidia-mps";
const LIMIT_VARIABLE: &str = "NVIDIA_GPU_MEMORY_LIMIT";

pub(super) fn plan(
    container: &Container,
    fraction: &Fraction,
    enforcement: Enforcement,
    files: &ContainerFiles,
    mps: Option<&Access>,
) -> anyhow::Result<Adjustment> {
    if let Some(rival) = rival(container) {
        bail!(
            "{rival} is already acting on this container; take that off the pod or the node, or remove the fraction"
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
    let mut adjustment = Adjustment::default();
    set_variables(&mut adjustment, container, fraction, enforcement)?;

    let mut bind = |source: &Path, destination: &str, writable| {
        adjustment.bind(source.display().to_string(), destination.into(), writable);
    };
    let mut args = files.hook_command.clone();
    bind(&files.shared, CONTAINER_FOLDER, false);
    if enforcement.guard {
        bind(&files.shared.join(LEDGER_FILE), &format!("{CONTAINER_FOLDER}/{LEDGER_FILE}"), true);
    }
    // An sm-sharing container may need the partition library later.
    if enforcement.guard || mps.is_some() {
        bind(&files.preload, PRELOAD, false);
        args.push(format!("--preload={}", files.preload.display()));
        let pods_own = container.mounts.iter().find(|mount| mount.destination == PRELOAD);
        args.extend(pods_own.map(|mount| format!("--pods-preload={}", mount.source)));
    }
    if enforcement.driver {
        args.push(format!("--agent={}", files.agent_socket.display()));
    }
    if let Some(mps) = mps {
        // A client only connects to a socket there. Read-only, it cannot remove it from under its neighbours.
        bind(&mps.mount, MPS_FOLDER, false);
        args.extend(mps.supervisor.iter().map(|folder| format!("--mps={}", folder.display())));
    }
    adjustment.before_start(hook(args));
    let stopped = format!("--stopped={}", files.folder.display());
    adjustment.after_stop(hook([&files.hook_command[..], &[stopped]].concat()));
    Ok(adjustment)
}

fn hook(args: Vec<String>) -> Hook {
    let (path, timeout) = (args.first().cloned().unwrap_or_default(), hook::DEADLINE.as_secs());
    Hook { path, args, env: vec![], timeout: timeout.try_into().ok() }
}

/// Whatever else has been put in the container to limit its GPU memory.
pub(super) fn rival(container: &Container) -> Option<&'static str> {
    container.mounts.iter().find_map(|mount| {
        if Path::new(&mount.destination).ends_with("libvgpu.so") {
            Some("HAMi's library")
        } else {
            let is_nvidias =
                Path::new(&mount.source).starts_with("/run/nvidia-mps") && has_limit_variable(container);
            is_nvidias.then_some("NVIDIA's GPU Fractioning Operator")
        }
    })
}

/// Variables say nothing here: NVIDIA's CDI specs add some of the same names. Of the mount's source only the
/// end counts, since a runtime may have resolved links in it.
pub(super) fn was_applied(container: &Container) -> bool {
    let is_ours = |source: &str| Path::new(source).ends_with(SHARED_FOLDER);
    container.mounts.iter().any(|mount| mount.destination == CONTAINER_FOLDER && is_ours(&mount.source))
}

pub(super) fn has_gate(container: &Container) -> bool {
    container.mounts.iter().any(|mount| mount.destination == gate::OUTER_PATH)
}

pub(super) fn open_gate(adjustment: &mut Adjustment, open_gate: &Path) {
    adjustment.bind(open_gate.display().to_string(), gate::OUTER_PATH.into(), false);
}

pub(super) fn has_guard(container: &Container) -> bool {
    container
        .mounts
        .iter()
        .any(|mount| Path::new(&mount.destination) == Path::new(CONTAINER_FOLDER).join(LEDGER_FILE))
}

pub(super) fn has_driver_limit(container: &Container) -> bool {
    was_applied(container) && has_limit_variable(container)
}

fn has_limit_variable(container: &Container) -> bool {
    values_of(container, LIMIT_VARIABLE).any(|value| !value.is_empty())
}

fn values_of<'a>(container: &'a Container, name: &'a str) -> impl Iterator<Item = &'a str> {
    container.env.iter().filter_map(move |entry| entry.strip_prefix(name)?.strip_prefix('='))
}

fn set_variables(
    adjustment: &mut Adjustment,
    container: &Container,
    fraction: &Fraction,
    enforcement: Enforcement,
) -> anyhow::Result<()> {
    let mut variables = vec![
        ("CUDA_MPS_PIPE_DIRECTORY", (fraction.mode == ComputeMode::SmSharing).then(|| MPS_FOLDER.to_owned())),
        // NVIDIA's toolkit passes these two to the driver, and fails the container if that has no limits.
        ("NVIDIA_GPU_MEMORY_REQUEST", enforcement.driver.then(|| fraction.request.0.to_string())),
        (LIMIT_VARIABLE, enforcement.driver.then(|| fraction.limit.0.to_string())),
    ];
    if !fraction.gpus.is_empty() {
        let names: Vec<_> = fraction.gpus.iter().map(ToString::to_string).collect();
        variables.push(("NVIDIA_VISIBLE_DEVICES", Some(names.join(","))));
    }
    for (name, value) in variables {
        let present: Vec<_> = values_of(container, name).collect();
        // One that we do not want cannot be removed, so it is emptied.
        let Some(value) = value.or_else(|| present.first().map(|_| String::new())) else { continue };
        // The runtime replaces only the image's entry, and the pod's, which comes later, then wins.
        if let [_, .., last] = present[..] {
            ensure!(
                value == last,
                "both the image and the pod set {name}, and the pod's value would override ours; remove it \
                 from the container's env"
            );
        }
        adjustment.set_env(name, value);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aliquot_crds::Mebibytes;
    use aliquot_nri::Mount;

    use super::*;

    const GPU: &str = "k8s.device-plugin.nvidia.com/gpu=GPU-11111111-2222-3333-4444-555555555555";

    fn adjust(mode: ComputeMode, gpus: &[&str], container: &Container) -> anyhow::Result<Adjustment> {
        let gpus = gpus.iter().map(|gpu| gpu.parse().unwrap()).collect();
        let files = ContainerFiles {
            folder: "/node".into(),
            shared: "/node/shared".into(),
            preload: "/node/preload".into(),
            hook_command: vec![],
            agent_socket: "/node/socket".into(),
        };
        plan(
            container,
            &Fraction { request: Mebibytes(1), limit: Mebibytes(1), mode, gpus, share: None },
            Enforcement { driver: false, guard: true },
            &files,
            (mode == ComputeMode::SmSharing)
                .then_some(&Access { mount: "/node/mps".into(), supervisor: None }),
        )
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
