//! Recognizes the gate in a pod, and refuses anything that only resembles it.
//!
//! The gate stays closed only while its volume is exactly ours. A pod that supplied that volume itself could put a
//! folder where the file should be, and would start without the agent.

use aliquot_crds::gate::{FILE, INNER_NAME, INNER_VOLUME, OUTER_PATH, OUTER_VOLUME};
use serde_json::{Value, json};

use crate::pod::{Container, Mount, PodOutline, Volume};

pub(super) const VOLUMES: [&str; 2] = [OUTER_VOLUME, INNER_VOLUME];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// A file of a downward API volume. This gate stays closed under every runtime, and a node drain does not count
    /// it as local storage.
    File,
    /// What release 0.1 added. It is closed only under runc.
    EmptyDirs,
}

impl Form {
    pub(super) fn of(pod: &PodOutline) -> Self {
        let has_empty_dir = gate_volumes(pod).any(|volume| volume.empty_dir.is_some());
        if has_empty_dir { Self::EmptyDirs } else { Self::File }
    }

    pub(super) fn mounts(self) -> [Mount; 2] {
        let (file, inner_volume) = match self {
            Self::File => (FILE, OUTER_VOLUME),
            Self::EmptyDirs => ("", INNER_VOLUME),
        };
        let mount = |name: &str, path| Mount { name: name.into(), path, read_only: true, ..Mount::default() };
        [
            Mount { sub_path: file.into(), ..mount(OUTER_VOLUME, OUTER_PATH.into()) },
            mount(inner_volume, format!("{OUTER_PATH}/{INNER_NAME}")),
        ]
    }

    pub(super) fn volume(self, name: &str) -> Value {
        let file = json!({ "path": FILE, "fieldRef": { "apiVersion": "v1", "fieldPath": "metadata.name" } });
        match self {
            Self::File => json!({ "name": name, "downwardAPI": { "defaultMode": 0o644, "items": [file] } }),
            Self::EmptyDirs => json!({ "name": name, "emptyDir": {} }),
        }
    }

    fn is_genuine(self, volume: &Volume) -> bool {
        let files = volume.downward_api.iter().flat_map(|volume| &volume.items);
        match self {
            Self::File => volume.name == OUTER_VOLUME && files.map(|file| &file.path).eq([FILE]),
            Self::EmptyDirs => volume.empty_dir.is_some(),
        }
    }
}

/// Whether the container has the whole gate, and the pod nothing that could open it.
pub(super) fn protects(pod: &PodOutline, container: &Container) -> bool {
    let has = |mount| container.volume_mounts.contains(mount);
    Form::of(pod).mounts().iter().all(has) && check_genuine(pod).is_ok()
}

/// Refuses any use of the gate's names and paths other than the one that admission itself makes.
pub(super) fn check_genuine(pod: &PodOutline) -> Result<(), String> {
    let form = Form::of(pod);
    if let Some(volume) = gate_volumes(pod).find(|volume| !form.is_genuine(volume)) {
        return Err(format!(
            "the volume name {} is reserved for Aliquot's gate; rename the volume",
            volume.name
        ));
    }
    let genuine = form.mounts();
    for container in pod.containers() {
        if let Some(mount) = gate_mounts(container).find(|mount| !genuine.contains(mount)) {
            return Err(reserved(container, mount));
        }
    }
    Ok(())
}

fn gate_volumes(pod: &PodOutline) -> impl Iterator<Item = &Volume> {
    pod.spec.volumes.iter().filter(|volume| VOLUMES.contains(&&*volume.name))
}

/// Refuses a container that has the gate and no fraction. That is what `kubectl debug --copy-to` makes of a
/// fractional pod, and the image would give such a container every GPU of its node.
pub(super) fn check_has_fraction(pod: &PodOutline, prefix: &str) -> Result<(), String> {
    let fractional: Vec<_> = pod.fractional_containers(prefix).map(|container| &container.name).collect();
    let mut others = pod.containers().filter(|container| !fractional.contains(&&container.name));
    others.find(|container| gate_mounts(container).next().is_some()).map_or(Ok(()), |container| {
        Err(format!(
            "container {} has Aliquot's gate but no fraction annotations, as in a copy of a fractional pod, so it \
             would run without a limit; create the pod from its original manifest, or use kubectl debug without \
             --copy-to",
            container.name
        ))
    })
}

/// Refuses an edit that would leave a container with the gate and no fraction. A container that has already been
/// created is exempt, because it keeps its grant.
pub(super) fn check_keeps_fraction(pod: &PodOutline, old: &PodOutline, prefix: &str) -> Result<(), String> {
    let remaining: Vec<_> = pod.fractional_containers(prefix).map(|container| &container.name).collect();
    let mut stripped =
        old.fractional_containers(prefix).filter(|container| !remaining.contains(&&container.name));
    let needs_fraction = |container: &&Container| {
        protects(old, container) && !old.has_created(&container.name) && !old.has_ended()
    };
    stripped.find(needs_fraction).map_or(Ok(()), |container| {
        Err(format!(
            "container {} has Aliquot's gate, so it may not start without a fraction; replace its annotations in \
             one edit, or create the pod again without them",
            container.name
        ))
    })
}

/// An ephemeral container has no fraction, so it has no reason to mount the gate.
pub(super) fn check_new_ephemeral_containers(pod: &PodOutline, old: &PodOutline) -> Result<(), String> {
    let is_new =
        |container: &&Container| old.spec.ephemeral_containers.iter().all(|old| old.name != container.name);
    let mut added = pod.spec.ephemeral_containers.iter().filter(is_new);
    added.find_map(|container| Some(reserved(container, gate_mounts(container).next()?))).map_or(Ok(()), Err)
}

/// The mounts that use one of the gate's volumes, or a path inside it.
fn gate_mounts(container: &Container) -> impl Iterator<Item = &Mount> {
    let mounts = container.volume_mounts.iter();
    mounts.filter(|mount| VOLUMES.contains(&&*mount.name) || mount.resolved_path().starts_with(OUTER_PATH))
}

fn reserved(container: &Container, mount: &Mount) -> String {
    format!(
        "container {} mounts volume {} at {}, but {OUTER_PATH} and the volumes {OUTER_VOLUME} and {INNER_VOLUME} are \
         reserved for Aliquot's gate; remove the mount, or use another name and path",
        container.name, mount.name, mount.path
    )
}

#[cfg(test)]
pub(super) mod tests {
    use aliquot_crds::annotations::DEFAULT_PREFIX;

    use super::*;

    /// A pod as admission leaves it, whose container `main` has a fraction and `side` has none.
    pub(in crate::admission) fn gated() -> Value {
        gated_with(Form::File)
    }

    pub(in crate::admission) fn gated_with(form: Form) -> Value {
        let count = if form == Form::File { 1 } else { 2 };
        json!({
            "metadata": { "annotations": { "nvidia.com/container.main.gpu-memory.limit": "1Gi" } },
            "spec": {
                "containers": [
                    { "name": "main", "volumeMounts": form.mounts() },
                    { "name": "side", "volumeMounts": [] },
                ],
                "volumes": VOLUMES[..count].iter().map(|name| form.volume(name)).collect::<Value>(),
            },
        })
    }

    fn changed(pointer: &str, value: Value) -> PodOutline {
        let mut pod = gated();
        *pod.pointer_mut(pointer).unwrap() = value;
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn every_imitation_is_refused_and_does_not_count_as_a_gate() {
        let (outer, side) = ("/spec/containers/0/volumeMounts/0", "/spec/containers/1/volumeMounts");
        for (pointer, value) in [
            ("/spec/volumes/0", json!({ "name": OUTER_VOLUME, "configMap": { "name": "filled" } })),
            ("/spec/volumes/0", json!({ "name": OUTER_VOLUME, "emptyDir": {} })),
            ("/spec/volumes/0/downwardAPI/items/0/path", json!(format!("{FILE}/{INNER_NAME}/file"))),
            (outer, json!({ "name": OUTER_VOLUME, "mountPath": OUTER_PATH, "readOnly": true })),
            (outer, json!({ "name": OUTER_VOLUME, "mountPath": "/elsewhere", "readOnly": true })),
            (
                outer,
                json!({ "name": OUTER_VOLUME, "mountPath": OUTER_PATH, "readOnly": true, "subPath": "a" }),
            ),
            (outer, json!({ "name": "own", "mountPath": OUTER_PATH, "readOnly": true })),
            (side, json!([{ "name": OUTER_VOLUME, "mountPath": "/writable" }])),
            (side, json!([{ "name": "own", "mountPath": "/var/run/aliquot-gate/" }])),
            (side, json!([{ "name": "own", "mountPath": "/run/a/..//./aliquot-gate/b" }])),
        ] {
            let pod = changed(pointer, value.clone());
            assert!(check_genuine(&pod).unwrap_err().contains("reserved for Aliquot's gate"), "{value}");
            assert!(!protects(&pod, &pod.spec.containers[0]), "{value}");
        }
        let pod = changed(side, json!([{ "name": "own", "mountPath": "/run/aliquot-gateway" }]));
        assert!(protects(&pod, &pod.spec.containers[0]) && !protects(&pod, &pod.spec.containers[1]));
    }

    #[test]
    fn the_gate_of_an_older_pod_still_counts() {
        let pod: PodOutline = serde_json::from_value(gated_with(Form::EmptyDirs)).unwrap();
        assert!(protects(&pod, &pod.spec.containers[0]));
    }

    #[test]
    fn a_gate_without_a_fraction_is_refused() {
        let check =
            |annotations| check_has_fraction(&changed("/metadata/annotations", annotations), DEFAULT_PREFIX);
        assert_eq!(check(json!({ "gpu-fraction": "0.5" })), Ok(()));
        for annotations in [json!({}), json!({ "nvidia.com/container.side.gpu-memory.limit": "1Gi" })] {
            assert!(
                check(annotations)
                    .unwrap_err()
                    .starts_with("container main has Aliquot's gate but no fraction")
            );
        }
    }

    #[test]
    fn a_debug_container_may_not_mount_the_gate() {
        let with = |volume: &str| -> PodOutline {
            let container =
                json!({ "name": "debug", "volumeMounts": [{ "name": volume, "mountPath": "/mnt" }] });
            serde_json::from_value(json!({ "spec": { "ephemeralContainers": [container] } })).unwrap()
        };
        let (before, writer) = (PodOutline::default(), with(OUTER_VOLUME));
        assert!(check_new_ephemeral_containers(&writer, &before).is_err());
        assert_eq!(check_new_ephemeral_containers(&writer, &writer), Ok(()), "it was there before");
        assert_eq!(check_new_ephemeral_containers(&with("data"), &before), Ok(()));
    }
}
