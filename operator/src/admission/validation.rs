//! Decides whether a pod is refused, and what its user is warned of. An edit is judged only by what it changes.

use aliquot_crds::{
    Annotations, Mebibytes,
    annotations::{LIMIT, REQUEST, ROOM_FOR_A_CONTEXT},
    config::ConfigSpec,
};
use kube::ResourceExt;

use super::{claims, edits::Edit, gate, warnings};
use crate::pod::{Container, PodOutline};

/// What Kubernetes allows after the slash of an annotation's key.
const LONGEST_KEY_NAME: usize = 63;

#[derive(Clone, Copy)]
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
    /// The edit lowers a booked request, so undoing it would need that permission.
    pub(super) lowers_request: bool,
}

impl Review<'_> {
    pub(super) fn judge(&self) -> Result<Allowed, String> {
        let edit = self.old.map(|old| Edit { prefix: self.prefix(), old, new: self.pod });
        let mut allowed =
            Allowed { warnings: edit.iter().flat_map(Edit::warnings).collect(), ..Allowed::default() };
        if self.is_by_binder() {
            return Ok(allowed);
        }
        let none = PodOutline::default();
        let (new, old) = (self.annotations(self.pod), self.annotations(self.old.unwrap_or(&none)));
        self.check_devices(&new, &old)?;
        let names = self.pod.container_names();
        let known = old.errors(&names);
        let errors: Vec<_> =
            new.errors(&names).iter().filter(|e| !known.contains(e)).map(ToString::to_string).collect();
        // On a running pod a bad value could only take away a size that is in force.
        if self.config.fractioning_agent.fail_open && self.old.is_none() {
            allowed.warnings.extend(errors.iter().map(|error| format!("ignored under failOpen: {error}")));
        } else if !errors.is_empty() {
            return Err(errors.join("\n"));
        }

        if let Some(edit) = &edit {
            edit.check_keeps_booking()?;
            allowed.warnings.extend(claims::check_edit(self.prefix(), edit.old, self.pod)?);
            gate::check_keeps_fraction(self.pod, edit.old, self.prefix())?;
            gate::check_new_ephemeral_containers(self.pod, edit.old)?;
        } else {
            gate::check_genuine(self.pod)?;
            gate::check_has_fraction(self.pod, self.prefix())?;
            allowed
                .warnings
                .extend(self.pod.fractional_containers(self.prefix()).flat_map(warnings::for_container));
            allowed.warnings.extend(warnings::for_pod(self.pod, self.prefix()));
        }

        for container in self.pod.fractional_containers(self.prefix()) {
            let name = &container.name;
            if self.old.is_none_or(|old| {
                old.fractional_containers(self.prefix()).all(|earlier| &earlier.name != name)
            }) {
                check_name(&new, name)?;
                if self.old.is_some() && self.config.admission.gate && !gate::protects(self.pod, container) {
                    return Err(format!(
                        "container {name} was created without a fraction, so none can be enforced; create the pod again with this annotation"
                    ));
                }
            }
            let [sizes, before] =
                [&new, &old].map(|annotations| [REQUEST, LIMIT].map(|suffix| annotations.size(name, suffix)));
            let spilling = |pod| warnings::for_spilling(pod, container, self.config);
            allowed
                .warnings
                .extend(spilling(self.pod).filter(|new| self.old.and_then(spilling).as_ref() != Some(new)));
            if sizes != before {
                allowed.warnings.extend(check_sizes(&new, name, sizes)?);
                let booked = |[request, limit]: [Option<Mebibytes>; 2]| request.or(limit);
                // Under a claim, the agent keeps a request within what the scheduler has booked.
                let is_bound = self.pod.spec.node_name.is_some() && container.resources.claims.is_empty();
                let is_placed = is_bound || !old.devices().is_empty();
                allowed.raises_request |= self.old.is_some() && is_placed && booked(sizes) > booked(before);
                allowed.lowers_request |= is_placed && booked(sizes) < booked(before);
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

    /// Runs during mutation, because the API server or KAI would refuse these faults before our validation runs, and
    /// would not say how to fix them.
    pub(super) fn check_before_others(&self) -> Result<(), String> {
        let annotations = self.annotations(self.pod);
        for Container { name, .. } in self.pod.fractional_containers(self.prefix()) {
            check_name(&annotations, name)?;
            check_sizes(&annotations, name, [REQUEST, LIMIT].map(|suffix| annotations.size(name, suffix)))?;
        }
        gate::check_genuine(self.pod)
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

    pub(super) fn is_by_binder(&self) -> bool {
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

/// Refuses a request above its limit, and returns a warning for a limit that is too small for CUDA.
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
mod tests;
