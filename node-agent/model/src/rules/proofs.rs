//! No back end is used until a real allocation above a small cap has been seen to fail under it, on this driver.

use aliquot_crds::{
    Reason,
    condition::Verdict,
    gpu_node::{Backend, BackendChoice},
};

use super::health::usable_driver;
use crate::{
    action::{Action, Plan},
    prelude::*,
    state::{Attempts, State},
    values::{Driver, Enforcement, Proof, Proofs, Time},
};

/// The first branch whose driver keeps a limit on a cgroup.
const DRIVER_LIMITS_BRANCH: u32 = 615;
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// How a new container would be held to its limit.
pub(crate) fn enforcement(state: &State) -> Result<Enforcement, Verdict> {
    let version = &usable_driver(&state.gpus)?.version;
    choose(&state.record.proofs, version, state.settings()?.backend).unwrap_or_else(|| {
        Err(match &state.proof.obstacle {
            Some(obstacle) => Reason::ProofFailed
                .because(format_args!("the cap cannot be tried: {obstacle}; the agent keeps trying")),
            None => Reason::AgentNotReady.because("the agent is proving that its cap holds"),
        })
    })
}

/// Returns `None` while a proof that matters is missing.
fn choose(proofs: &Proofs, version: &str, choice: BackendChoice) -> Option<Result<Enforcement, Verdict>> {
    if missing(proofs, version, choice).is_some() {
        return None;
    }
    let passed = |proof: &Option<Proof>| *proof == Some(Proof::Passed);
    let enforcement = Enforcement {
        driver: choice != BackendChoice::Guard && passed(&proofs.driver),
        guard: passed(&proofs.guard),
    };
    let (name, needed) =
        if choice == BackendChoice::Driver { ("Driver", &proofs.driver) } else { ("Guard", &proofs.guard) };
    Some(match needed {
        Some(Proof::Failed(why)) if !enforcement.driver => Err(Reason::ProofFailed.because(format_args!(
            "the {name} back end does not hold on driver {version}: {why}; use another driver or back end if \
             this stays so while the agent tries again"
        ))),
        _ => Ok(enforcement),
    })
}

fn missing(proofs: &Proofs, version: &str, choice: BackendChoice) -> Option<Backend> {
    if proofs.driver_version != version || proofs.guard.is_none() {
        Some(Backend::Guard)
    } else {
        (proofs.driver.is_none() && choice != BackendChoice::Guard).then_some(Backend::Driver)
    }
}

pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    let (Ok(driver), Ok(settings)) = (usable_driver(&state.gpus), state.settings()) else { return };
    let first = missing(&state.record.proofs, &driver.version, settings.backend);
    let Some(backend) = first.or_else(|| to_try_again(state, driver, settings.backend)) else { return };
    let must_pause = first.is_none() || state.proof.obstacle.is_some();
    if (!must_pause || plan.has_come(state.proof.not_before, now)) && state.proof.job.start(now) {
        let (driver_version, gpus) = (driver.version.clone(), driver.gpu_count);
        plan.actions.push(Action::Prove { backend, driver_version, gpus });
    }
}

/// A proof can fail by bad luck, as when the GPU is full for just that moment.
fn to_try_again(state: &State, driver: &Driver, choice: BackendChoice) -> Option<Backend> {
    // A trial takes GPU memory that a tenant may need. That risk is not worth taking while the other back end works.
    if state.has_containers && enforcement(state).is_ok() {
        return None;
    }
    let has_failed = |proof: &Option<Proof>| matches!(proof, Some(Proof::Failed(_)));
    let driver_can_pass = choice != BackendChoice::Guard && driver.branch() >= Some(DRIVER_LIMITS_BRANCH);
    let proofs = &state.record.proofs;
    match (has_failed(&proofs.guard), driver_can_pass && has_failed(&proofs.driver)) {
        (true, true) if state.proof.failures % 2 == 1 => Some(Backend::Driver),
        (true, _) => Some(Backend::Guard),
        (false, true) => Some(Backend::Driver),
        (false, false) => None,
    }
}

pub(crate) fn on_proved(
    state: &mut State,
    backend: Backend,
    driver_version: String,
    proof: Result<Proof, String>,
    now: Time,
) {
    state.review_at = now;
    let Some(proof) = state.proof.finish(proof, now) else { return };
    let proofs = &mut state.record.proofs;
    if proofs.driver_version != driver_version {
        *proofs = Proofs { driver_version, ..Proofs::default() };
        state.proof.failures = 0;
        for gpu in state.gpus.known.values_mut() {
            gpu.round_trip = None;
        }
    }
    let last = if backend == Backend::Guard { &mut proofs.guard } else { &mut proofs.driver };
    if last.replace(proof.clone()).is_some() && proof != Proof::Passed {
        state.proof.failures += 1;
    }
    let pause = Attempts::PAUSE.saturating_mul(2_u32.saturating_pow(state.proof.failures));
    state.proof.not_before = now + pause.min(LONGEST_PAUSE);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Node;

    #[test]
    fn the_driver_is_preferred_and_no_back_end_is_used_unproven() {
        use BackendChoice::{Auto, Driver, Guard};
        let proof = |passed| Some(if passed { Proof::Passed } else { Proof::Failed("no".into()) });
        for (choice, driver, guard, expected) in [
            (Auto, true, true, Some((true, true))),
            (Auto, true, false, Some((true, false))),
            (Auto, false, true, Some((false, true))),
            (Auto, false, false, None),
            (Guard, true, true, Some((false, true))),
            (Guard, true, false, None),
            (Driver, false, true, None),
        ] {
            let proofs = Proofs {
                driver_version: "615.1".into(),
                guard: proof(guard),
                driver: proof(driver),
                ..Proofs::default()
            };
            let chosen = choose(&proofs, "615.1", choice).unwrap().ok();
            let chosen = chosen.map(|chosen| (chosen.driver, chosen.guard));
            assert_eq!(chosen, expected, "{choice:?} with driver {driver} and guard {guard}");
            assert_eq!(choose(&proofs, "615.2", choice), None, "another driver has proved nothing");
        }
    }

    #[test]
    fn a_failed_proof_is_tried_again_with_growing_pauses() {
        let mut node = Node::new();
        node.state.record.proofs.guard = Some(Proof::Failed("no".into()));
        let mut tried_at = vec![];
        for second in 0..1200 {
            node.now = Duration::from_secs(second);
            let mut plan = Plan::new(Duration::MAX);
            review(&mut node.state, node.now, &mut plan);
            if let Some(Action::Prove { backend, driver_version, .. }) = plan.actions.pop() {
                tried_at.push(second);
                let proof = if second < 700 { Proof::Failed("no".into()) } else { Proof::Passed };
                on_proved(&mut node.state, backend, driver_version, Ok(proof), node.now);
            }
        }
        assert_eq!(tried_at, [0, 30, 90, 210, 450, 750]);
        assert!(enforcement(&node.state).is_ok());
    }
}
