//! Decides whether a new container may start, and on what terms. When in doubt a fractional one does not start.

use aliquot_crds::{ComputeMode, Fraction, config::UnbookedContainers};

use super::{
    api_server, claims, compute,
    fit::{self, Counting},
    health, mps, proofs, refusals, sickness, spill, threads,
};
use crate::{
    action::{Action, GrantWrite},
    observation::{Asked, NewContainer},
    prelude::*,
    state::{Container, Grant, State},
    values::{Enforcement, MpsState, Terms, Time},
};

#[derive(Debug)]
pub enum Admission {
    Granted(Box<Granted>),
    /// The container has no fraction.
    Plain {
        hide_gpus: bool,
    },
}

/// The caller writes the grant and reports `GrantWritten`. If it then cannot adjust the container, it reports
/// `ContainerEnded`.
#[derive(Debug)]
pub struct Granted {
    pub write: GrantWrite,
    pub enforcement: Enforcement,
    /// The state of MPS, for an sm-sharing container.
    pub mps: Option<MpsState>,
    /// The minor numbers of the device files that the container must have.
    pub minors: Vec<u32>,
}

impl State {
    /// # Errors
    /// Says why the container must not start, and what to do about it.
    pub fn admit(&mut self, new: &NewContainer, now: Time) -> Result<Admission, String> {
        refusals::forget(self, &new.grant);
        // A grant belongs to the pod. Whatever a new sandbox's annotations say, only a resize changes it.
        let terms = if let Some(grant) = self.grants.get(&new.grant) {
            let mut terms = Terms { sandbox_id: new.sandbox_id.clone(), ..grant.terms.clone() };
            terms.forget_container();
            terms
        } else if !new.requests.is_empty() {
            let asked = asked_fraction(self, new)?;
            claims::terms(self, &new.grant, &new.sandbox_id, &new.requests, asked.as_ref())?
        } else if let Some(fraction) = asked_fraction(self, new)? {
            Terms::new(new.grant.clone(), new.sandbox_id.clone(), &fraction)
        } else {
            self.plain_containers.insert(new.id.clone(), new.grant.clone());
            return Ok(Admission::Plain { hide_gpus: must_hide_gpus(self, new) });
        };
        // Even a refusal needs a review, because it may have asked for a trial of spilling.
        self.review_soon(now);
        Ok(Admission::Granted(Box::new(grant(self, terms, &new.id, now)?)))
    }
}

fn asked_fraction(state: &mut State, new: &NewContainer) -> Result<Option<Fraction>, String> {
    // NRI never shows an edit, so a correction reaches us only through the API server.
    let edited = state.fraction_in_pod(&new.grant);
    match &new.asked {
        Asked::Fraction(first) => {
            let is_lowered = |edited: &&Fraction| {
                edited.request < first.request && (edited.mode, &edited.gpus) == (first.mode, &first.gpus)
            };
            // A container cannot get a guard thread after its creation, so an option that was added since the sandbox
            // was made is taken now.
            let options = edited.filter(|edited| edited.mode == first.mode).unwrap_or(first).options;
            Ok(Some(Fraction { options, ..edited.filter(is_lowered).unwrap_or(first).clone() }))
        }
        Asked::Invalid { .. } if edited.is_some() => Ok(edited.cloned()),
        Asked::Invalid { error, salvaged } if state.config.fail_open => {
            let message = format!("ignored, because failOpen is set: {error}");
            state.outbox.push(Action::Log(new.grant.clone(), message));
            Ok(salvaged.clone())
        }
        Asked::Invalid { error, .. } => Err(error.clone()),
        _ if !new.requests.is_empty() => Ok(None),
        Asked::AwaitsKai if new.has_gate => Err(
            "only KAI Scheduler turns gpu-fraction and gpu-memory into a limit; set schedulerName: kai-scheduler".into(),
        ),
        Asked::Nothing if new.has_gate => Err(
            "this container has Aliquot's gate but no fraction, as in a copy of a pod that has lost its \
             annotations; create the pod from its manifest"
                .into(),
        ),
        Asked::Nothing | Asked::AwaitsKai | Asked::OnlySiblings => Ok(None),
    }
}

fn must_hide_gpus(state: &State, new: &NewContainer) -> bool {
    let (config, namespace) = (&state.config, &new.grant.namespace);
    let is_exempt = *namespace == config.namespace || config.exempt_namespaces.contains(namespace);
    let is_denied = config.unbooked_containers == UnbookedContainers::Deny && !is_exempt;
    let has_lost_its_fraction = new.has_gate && matches!(new.asked, Asked::OnlySiblings);
    has_lost_its_fraction || (is_denied && new.sees_all_gpus)
}

fn grant(state: &mut State, mut terms: Terms, container_id: &str, now: Time) -> Result<Granted, String> {
    let enforcement = proofs::enforcement(state)
        .map_err(|fault| format!("the node cannot hold a limit: {}", fault.message))?;
    terms.gpus.iter().try_for_each(|gpu| health::check_gpu(&state.gpus, gpu))?;
    if !state.grants.contains_key(&terms.id) {
        let is_from_kai = !terms.gpus.is_empty() && !terms.is_claimed();
        if is_from_kai && state.settings().is_ok_and(|settings| settings.dra.is_enabled()) {
            return Err(
                "this node's GPUs belong to the stock scheduler; delete the pod, so that it is placed again"
                    .into(),
            );
        }
        // A cordon keeps out only new pods. One that has a claim or another grant was already on the GPU.
        if is_from_kai && state.grants.keys().all(|id| id.pod_uid != terms.id.pod_uid) {
            terms.gpus.iter().try_for_each(|gpu| sickness::check_open(state, gpu))?;
        }
        fit::check(state, &terms, terms.request, Counting::Granted).map_err(|misfit| {
            misfit.with_advice("the container starts when there is room, or lower a request on that GPU")
        })?;
        fit::check_share(state, &terms, terms.share)?;
        fit::check_mode(state, &terms)?;
    }
    spill::round_trips::admit(state, &terms)?;
    terms.thread = threads::for_new_container(state, &terms, enforcement);
    let container = Container {
        guard_sizes_slices: enforcement.guard,
        guard_follows_directions: enforcement.guard,
        ..Container::new(container_id.into())
    };
    terms.container_id = Some(container_id.into());
    compute::admit(state, &mut terms, &container)?;
    let is_sm_sharing = terms.mode == ComputeMode::SmSharing;
    if is_sm_sharing {
        mps::admit(state, &terms)?;
    }

    let own_gpus = terms.gpus.iter().filter_map(|gpu| state.gpus.known.get(gpu));
    let minors = own_gpus.filter_map(|gpu| gpu.description.minor).collect();
    let awaits_pod_until = api_server::pod_deadline(state, &terms.id, now);
    let first = || Grant { awaits_pod_until, ..Grant::new(terms.clone()) };
    let grant = state.grants.entry(terms.id.clone()).or_insert_with(first);
    (grant.terms, grant.container) = (terms, Some(container));
    let write = state.store.start_write(grant);
    state.has_containers = true;
    state.mps.is_needed |= is_sm_sharing;
    Ok(Granted { write, enforcement, mps: is_sm_sharing.then_some(state.mps.status.state), minors })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MEMORY, Node, fraction, new_container, pod};

    fn hides_gpus(node: &mut Node, new: &NewContainer) -> Result<bool, String> {
        match node.state.admit(new, node.now)? {
            Admission::Plain { hide_gpus } => Ok(hide_gpus),
            Admission::Granted(granted) => panic!("{granted:?}"),
        }
    }

    #[test]
    fn a_gate_with_no_fraction_never_leads_to_a_gpu() {
        let mut node = Node::new();
        let gated = |asked| NewContainer { has_gate: true, ..new_container("pod", asked) };
        assert!(hides_gpus(&mut node, &gated(Asked::Nothing)).unwrap_err().contains("copy"));
        assert!(hides_gpus(&mut node, &gated(Asked::AwaitsKai)).unwrap_err().contains("kai-scheduler"));
        assert_eq!(hides_gpus(&mut node, &gated(Asked::OnlySiblings)), Ok(true));
    }

    #[test]
    fn deny_hides_the_gpus_only_from_containers_that_would_see_all_outside_exempt_namespaces() {
        use UnbookedContainers::{Deny, Report};
        for (setting, namespace, sees_all_gpus, is_hidden) in [
            (Deny, "team", true, true),
            (Report, "team", true, false),
            (Deny, "team", false, false),
            (Deny, "exempt", true, false),
            (Deny, "aliquot", true, false),
        ] {
            let mut node = Node::new();
            node.state.config.unbooked_containers = setting;
            node.state.config.exempt_namespaces = vec!["exempt".into()];
            let mut new = NewContainer { sees_all_gpus, ..new_container("pod", Asked::Nothing) };
            new.grant.namespace = namespace.into();
            assert_eq!(hides_gpus(&mut node, &new), Ok(is_hidden), "{setting:?} in {namespace}");
        }
    }

    #[test]
    fn a_restarted_container_keeps_its_grant_whatever_its_new_sandbox_says() {
        let invalid = Asked::Invalid { error: "no".into(), salvaged: None };
        for asked in [Asked::Nothing, Asked::Fraction(fraction(MEMORY, MEMORY)), invalid] {
            let mut node = Node::new();
            node.start("pod", &fraction(10, 20)).unwrap();
            node.stop("pod");
            let Ok(Admission::Granted(granted)) = node.state.admit(&new_container("pod", asked), node.now)
            else {
                panic!("it was not granted");
            };
            assert_eq!((granted.write.terms.request.0, granted.write.terms.limit.0), (10, 20));
        }
    }

    #[test]
    fn a_container_that_was_refused_for_its_size_starts_once_its_request_is_lowered() {
        let (mut node, large) = (Node::new(), fraction(MEMORY, MEMORY));
        node.start("neighbour", &fraction(10, 10)).unwrap();
        assert!(node.start("pod", &large).is_err());
        node.set_pod("pod", pod(&fraction(20, 20)));
        assert_eq!(node.start("pod", &large).unwrap().request.0, 20);
    }
}
