//! Warns of what in a new fractional container is allowed, but probably not what its author wants.

use std::path::Path;

use aliquot_crds::{Annotations, Mebibytes, Reclaim, config::ConfigSpec};
use kube::ResourceExt;

use crate::pod::{Container, Mount, PodOutline};

/// Where the agent mounts the guard and its files.
const AGENT_PATHS: [&str; 2] = ["/run/aliquot", "/etc/ld.so.preload"];

pub(super) fn for_pod(pod: &PodOutline, prefix: &str) -> Option<String> {
    (pod.awaits_kai() && pod.fractional_containers(prefix).count() > 1).then(|| {
        "KAI books a GPU for only one container of a pod; give each fractional container a pod of its own"
            .into()
    })
}

/// Spilled memory counts against the container's ordinary memory limit, and none moves without one.
pub(super) fn for_spilling(pod: &PodOutline, container: &Container, config: &ConfigSpec) -> Option<String> {
    let (name, agent) = (&container.name, &config.fractioning_agent);
    let fraction = Annotations::new(agent.prefix(), pod.annotations()).fraction(name).ok()??;
    let burst = fraction.limit.saturating_sub(fraction.request);
    if fraction.options.reclaim.unwrap_or(agent.reclaim) != Reclaim::Spill || burst == Mebibytes(0) {
        return None;
    }
    let mut resources = [Some(&container.resources), pod.spec.resources.as_deref()].into_iter().flatten();
    let cause =
        match resources.find_map(|resources| resources.limits.get("memory")?.parse::<Mebibytes>().ok()) {
            None => "has no memory limit, so it cannot spill".into(),
            Some(limit) if Reclaim::host_room_under(limit) < burst => {
                format!("has a memory limit of {limit}, which cannot hold its burst of {burst}")
            }
            Some(_) => return None,
        };
    Some(format!(
        "container {name} {cause}, and may be evicted instead; set resources.limits.memory to what the program needs, \
         plus {burst}, plus a tenth"
    ))
}

pub(super) fn for_container(container: &Container) -> Vec<String> {
    let name = &container.name;
    let privileged = container.security_context.privileged.then(|| {
        format!(
            "container {name} is privileged, so it sees every GPU of its node, but is booked only on its own; \
             remove privileged, or keep the program to the GPU that it was given"
        )
    });
    let hiding = container.volume_mounts.iter().filter_map(|mount| {
        let hidden = AGENT_PATHS.into_iter().find(|path| is_likely_to_hide(mount, Path::new(path)))?;
        Some(format!(
            "container {name}: volume {} at {} is likely to hide {hidden}, and the container does not start without \
             that; mount the volume elsewhere",
            mount.name, mount.path
        ))
    });
    privileged.into_iter().chain(hiding).collect()
}

/// The runtime makes mounts with short paths first, so a volume at `/run` or `/etc` lies under the agent's mounts,
/// and does no harm unless it is read-only. Written as `/var/run`, the same folder may be mounted after them.
fn is_likely_to_hide(mount: &Mount, path: &Path) -> bool {
    let resolved = mount.resolved_path();
    let is_through_a_link = Path::new(&mount.path).starts_with("/var");
    resolved.starts_with(path) || (path.starts_with(&resolved) && (mount.read_only || is_through_a_link))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn warnings(container: Value) -> String {
        for_container(&serde_json::from_value(container).unwrap()).join("\n")
    }

    #[test]
    fn a_container_that_may_spill_is_warned_unless_its_memory_limit_holds_its_burst() {
        let warning = |reclaim, request, limits| {
            let annotations = json!({
                "nvidia.com/container.main.gpu-memory.request": request,
                "nvidia.com/container.main.gpu-memory.limit": "20Gi",
                "reclaim.aliquot.dev/main": reclaim,
            });
            let containers = json!([{ "name": "main", "resources": { "limits": limits } }]);
            let pod =
                json!({ "metadata": { "annotations": annotations }, "spec": { "containers": containers } });
            let pod: PodOutline = serde_json::from_value(pod).unwrap();
            for_spilling(&pod, &pod.spec.containers[0], &ConfigSpec::default()).unwrap_or_default()
        };
        assert!(warning("spill", "1Gi", json!({})).contains("has no memory limit"));
        assert!(
            warning("spill", "1Gi", json!({ "memory": "20Gi" })).contains("cannot hold its burst of 19Gi")
        );
        assert_eq!(warning("spill", "1Gi", json!({ "memory": "24Gi" })), "");
        assert_eq!([warning("evict", "1Gi", json!({})), warning("spill", "20Gi", json!({}))], ["", ""]);
    }

    #[test]
    fn a_privileged_container_is_told_that_it_sees_every_gpu() {
        assert!(warnings(json!({ "securityContext": { "privileged": true } })).contains("sees every GPU"));
        assert_eq!(warnings(json!({ "securityContext": { "runAsUser": 0 } })), "");
    }

    #[test]
    fn only_a_volume_that_is_in_the_way_of_the_guard_is_warned_of() {
        let at = |path, read_only| {
            warnings(json!({ "volumeMounts": [{ "mountPath": path, "readOnly": read_only }] }))
        };
        for path in ["/var/run", "/var/run/", "/var/run/aliquot", "/run/aliquot/own"] {
            assert!(at(path, false).contains("hide /run/aliquot,"), "{path}");
        }
        assert!(at("/etc/ld.so.preload", false).contains("hide /etc/ld.so.preload,"));
        assert!(at("/etc", true).contains("hide /etc/ld.so.preload,"));
        assert_eq!([at("/run", false), at("/etc", false)], ["", ""]);
        for path in
            ["/var/run/secrets/kubernetes.io/serviceaccount", "/run/aliquot-gate", "/etc/config", "/var/log"]
        {
            assert_eq!(at(path, true), "", "{path}");
        }
    }
}
