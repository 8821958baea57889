//! What is refused, and what is only warned of. An edit answers only for what it changes.

use aliquot_crds::{
    Annotations, Mebibytes,
    annotations::{LIMIT, REQUEST, ROOM_FOR_A_CONTEXT},
    config::ConfigSpec,
};
use kube::ResourceExt;

use crate::pod::PodOutline;

/// What Kubernetes allows after the slash of an annotation's key.
const LONGEST_KEY_NAME: usize = 63;

pub(super) struct Review<'a> {
    pub(super) config: &'a ConfigSpec,
    pub(super) user: &'a str,
    pub(super) pod: &'a PodOutline,
    /// `None` for a new pod.
    pub(super) old: Option<&'a PodOutline>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Allowed {
    pub(super) warnings: Vec<String>,
    /// KAI has booked less than the pod now requests, so the user must have the permission for that.
    pub(super) raises_request: bool,
}

impl Review<'_> {
    pub(super) fn judge(&self) -> Result<Allowed, String> {
        if self.is_by_binder() {
            return Ok(Allowed::default());
        }
        let none = PodOutline::default();
        let (new, old) = (self.annotations(self.pod), self.annotations(self.old.unwrap_or(&none)));
        self.check_devices(&new, &old)?;
        let names = self.pod.container_names();
        let known = old.errors(&names);
        let errors: Vec<_> =
            new.errors(&names).iter().filter(|e| !known.contains(e)).map(ToString::to_string).collect();
        if !errors.is_empty() {
            return Err(errors.join("\n"));
        }

        let mut allowed = Allowed::default();
        for container in self.pod.fractional_containers(self.prefix()) {
            let name = &container.name;
            if self.old.is_none_or(|old| {
                old.fractional_containers(self.prefix()).all(|earlier| &earlier.name != name)
            }) {
                check_name(&new, name)?;
                if self.old.is_some() && self.config.admission.gate && !container.has_gate() {
                    return Err(format!(
                        "container {name} was created without a fraction, so none can be enforced; create the pod again with this annotation"
                    ));
                }
            }
            let [sizes, before] =
                [&new, &old].map(|annotations| [REQUEST, LIMIT].map(|suffix| annotations.size(name, suffix)));
            if sizes != before {
                allowed.warnings.extend(check_sizes(&new, name, sizes)?);
                let booked = |[request, limit]: [Option<Mebibytes>; 2]| request.or(limit);
                let is_placed = self.pod.spec.node_name.is_some() || !old.devices().is_empty();
                allowed.raises_request |= self.old.is_some() && is_placed && booked(sizes) > booked(before);
            }
        }
        Ok(allowed)
    }

    /// A binding has no containers, and its annotations overwrite the pod's.
    pub(super) fn judge_binding(&self) -> Result<Allowed, String> {
        self.is_by_binder().then(Allowed::default).ok_or_else(|| {
            "a binding may not carry fraction or device annotations, unless its user is in admission.binders".into()
        })
    }

    /// The API server's own error for a long key comes before validation, and does not say what to do.
    pub(super) fn check_names(&self) -> Result<(), String> {
        let annotations = self.annotations(self.pod);
        self.pod
            .fractional_containers(self.prefix())
            .try_for_each(|container| check_name(&annotations, &container.name))
    }

    fn check_devices(&self, new: &Annotations<'_>, old: &Annotations<'_>) -> Result<(), String> {
        let (new, old) = (new.devices(), old.devices());
        new.keys().chain(old.keys()).find(|key| new.get(*key) != old.get(*key)).map_or(Ok(()), |key| {
            Err(format!(
                "annotation {key}: only the scheduler may choose a GPU; leave it to KAI, or add {} to \
                 admission.binders in the GpuFractioningConfig",
                self.user
            ))
        })
    }

    fn is_by_binder(&self) -> bool {
        self.config.admission.binders.iter().any(|binder| binder == self.user)
    }

    fn prefix(&self) -> &str {
        self.config.fractioning_agent.prefix()
    }

    fn annotations<'a>(&'a self, pod: &'a PodOutline) -> Annotations<'a> {
        Annotations::new(self.prefix(), pod.annotations())
    }
}

fn check_name(annotations: &Annotations<'_>, name: &str) -> Result<(), String> {
    let key = annotations.key(name, REQUEST);
    match key.rsplit('/').next().unwrap_or_default().len().saturating_sub(LONGEST_KEY_NAME) {
        0 => Ok(()),
        excess => Err(format!(
            "container name {name} is too long for the annotation {key}, which KAI must write; shorten it to {} characters",
            name.len().saturating_sub(excess)
        )),
    }
}

/// Returns a warning.
fn check_sizes(
    annotations: &Annotations<'_>,
    name: &str,
    sizes: [Option<Mebibytes>; 2],
) -> Result<Option<String>, String> {
    // With KAI's own keys, the request is one that its admission has written.
    if let [Some(request), Some(limit)] = sizes
        && request > limit
        && !annotations.has_kai_keys()
    {
        let key = annotations.key(name, REQUEST);
        return Err(format!(
            "annotation {key}: {request} is above the limit of {limit}; lower it, or raise {LIMIT}"
        ));
    }
    Ok(sizes[1].or(sizes[0]).filter(|&limit| limit < ROOM_FOR_A_CONTEXT).map(|limit| {
        format!("container {name}: a CUDA context alone takes about 520Mi, so CUDA may not start under a limit of {limit}")
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const BINDER: &str = "system:serviceaccount:kai-scheduler:binder";
    const GPU: &str = "GPU-11111111-2222-3333-4444-555555555555";

    /// Keys that start with a dot are the container's own.
    fn pod(annotations: &Value, node: Option<&str>) -> PodOutline {
        let full = |key: &String| {
            if key.starts_with('.') { format!("nvidia.com/container.main{key}") } else { key.clone() }
        };
        let annotations: Value =
            annotations.as_object().unwrap().iter().map(|(key, value)| (full(key), value.clone())).collect();
        let containers =
            json!([{ "name": "main", "volumeMounts": [{ "name": "aliquot-gate" }] }, { "name": "side" }]);
        let pod = json!({ "metadata": { "annotations": annotations }, "spec": { "nodeName": node, "containers": containers } });
        serde_json::from_value(pod).unwrap()
    }

    fn judge(user: &str, old: Option<&Value>, new: &Value, node: Option<&str>) -> Result<Allowed, String> {
        let old = old.map(|old| pod(old, node));
        Review { config: &ConfigSpec::default(), user, pod: &pod(new, node), old: old.as_ref() }.judge()
    }

    #[test]
    fn what_kai_writes_is_never_refused() {
        let limited = json!({ ".gpu-memory.limit": "4Gi" });
        let rounded_up =
            json!({ ".gpu-memory.limit": "4Gi", ".gpu-memory.request": "4100Mi", ".gpus.devices": GPU });
        assert_eq!(judge(BINDER, Some(&limited), &rounded_up, None), Ok(Allowed::default()));
        let converted =
            json!({ "gpu-memory": "4100", ".gpu-memory.limit": "4Gi", ".gpu-memory.request": "4100Mi" });
        assert_eq!(judge("ann", None, &converted, None), Ok(Allowed::default()));
    }

    #[test]
    fn an_edit_is_not_refused_for_what_was_wrong_before() {
        let old = json!({ ".gpu-memory.limit": "4Gi", ".gpu-memory.request": "4100Mi", ".gpu-compute.mode": "fast" });
        let mut new = old.clone();
        new["compute.aliquot.dev/main"] = "25%".into();
        assert_eq!(judge("ann", Some(&old), &new, Some("node")), Ok(Allowed::default()));
        new["compute.aliquot.dev/main"] = "25".into();
        assert!(judge("ann", Some(&old), &new, Some("node")).unwrap_err().ends_with("write 25%"));
    }

    #[test]
    fn only_a_higher_booking_of_a_placed_pod_needs_the_permission() {
        let sizes = |request: &str, limit: &str| json!({ ".gpu-memory.request": request, ".gpu-memory.limit": limit });
        let limit = |limit: &str| json!({ ".gpu-memory.limit": limit });
        for (old, new, node, raises) in [
            (sizes("1Gi", "4Gi"), sizes("2Gi", "4Gi"), Some("node"), true),
            (sizes("1Gi", "4Gi"), sizes("2Gi", "4Gi"), None, false),
            (sizes("1Gi", "4Gi"), sizes("1Gi", "8Gi"), Some("node"), false),
            (sizes("1Gi", "4Gi"), limit("4Gi"), Some("node"), true),
            (limit("4Gi"), limit("8Gi"), Some("node"), true),
            (limit("4Gi"), sizes("2Gi", "8Gi"), Some("node"), false),
            (json!({}), limit("4Gi"), Some("node"), true),
        ] {
            assert_eq!(
                judge("ann", Some(&old), &new, node).unwrap().raises_request,
                raises,
                "{old} to {new}"
            );
        }
    }

    #[test]
    fn a_container_that_has_no_gate_cannot_be_given_a_fraction_later() {
        let new = json!({ "nvidia.com/container.side.gpu-memory.limit": "1Gi" });
        assert!(judge("ann", Some(&json!({})), &new, None).unwrap_err().contains("create the pod again"));
    }
}
