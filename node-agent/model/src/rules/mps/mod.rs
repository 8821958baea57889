//! The agent's side of MPS: says when it is needed, and lets sm-sharing containers in only while it can take them.

pub(crate) mod clients;
pub(crate) mod detach;
pub(crate) mod server_memory;

use core::mem;

use aliquot_crds::{GpuUuid, Reason, condition::Verdict, gpu_node::MpsSetting};

use crate::{
    action::{Action, Plan},
    prelude::*,
    state::{ClientState, Gpu, Grant, State},
    values::{Driver, MpsState, MpsStatus, Terms, Time},
};

const PERIOD: Duration = Duration::from_millis(500);
const IDLE_PERIOD: Duration = Duration::from_secs(2);
/// Earlier control daemons cannot run one server for the clients of every user, and their green contexts cannot
/// join SM groups.
const OLDEST_BRANCH: u32 = 555;
const ADVICE: &str = "see the log of the node's aliquot-mps pod";

pub(crate) fn plan_poll(state: &mut State, now: Time, plan: &mut Plan) {
    // Until the runtime has listed its containers, the agent cannot know that MPS is not needed, so it says nothing.
    let needed = state.is_synchronized().then_some(state.mps.is_needed);
    let mps = &mut state.mps;
    let period = if mps.is_needed { PERIOD } else { IDLE_PERIOD };
    let is_news = mps.told != needed;
    let has_started = if is_news { mps.poll.start(now) } else { mps.poll.start_every(period, now, plan) };
    if has_started {
        mps.told = needed;
        plan.actions.push(Action::PollMps {
            wanted: needed.filter(|&needed| is_news || needed != mps.status.is_wanted),
        });
    }
}

pub(crate) fn on_status(state: &mut State, status: MpsStatus, now: Time) {
    let earlier = mem::replace(&mut state.mps.status, status);
    let status = &state.mps.status;
    if status.lost_at > earlier.lost_at || !status.has_daemon {
        for client in state.mps.clients.values_mut().filter(|client| client.state == ClientState::Attached) {
            client.state = ClientState::Orphaned;
        }
    }
    if status.restarts > earlier.restarts && earlier.state != MpsState::Down {
        let verdict = Reason::MpsRestarted.because(format_args!("MPS was restarted: {}", status.fault));
        state.events.on_gpu_node(&state.record.installation, verdict);
    }
    if *status != earlier {
        state.review_soon(now);
    }
}

/// The `MpsReady` condition.
pub(crate) fn readiness(state: &State) -> Verdict {
    let status = &state.mps.status;
    let is_in_use = || state.grants.values().any(Grant::is_under_mps) && status.state != MpsState::Down;
    let old_driver = state.gpus.driver.as_ref().filter(|driver| driver.branch() < Some(OLDEST_BRANCH));
    match (state.record.settings.unwrap_or_default().mps, status.state) {
        (MpsSetting::Disabled, _) => Reason::MpsDisabled
            .because("MPS is turned off; use time-slicing, or set the chart's supportSmSharing to true"),
        // The operator replaces the MPS pod when it sees this reason. New sm-sharing containers are refused from now
        // on, so none can start in between.
        (MpsSetting::Outdated, _) if state.is_synchronized() && !is_in_use() => Reason::MpsUpdating
            .because("the node's aliquot-mps pod is being replaced, which takes a few seconds"),
        _ if let Some(Driver { version, .. }) = old_driver => Reason::MpsUnsupported.because(format_args!(
            "the MPS of driver {version} cannot serve containers of several users; use time-slicing, or upgrade the \
             driver to r{OLDEST_BRANCH} or later"
        )),
        (_, MpsState::Down) => {
            Reason::MpsDown.because(format_args!("the MPS supervisor is not running; {ADVICE}"))
        }
        (_, MpsState::Failing) => Reason::MpsFailing.because(format_args!("{}; {ADVICE}", status.fault)),
        (_, MpsState::Idle) => Reason::MpsIdle.because("MPS starts when an sm-sharing container needs it"),
        (_, MpsState::Serving | MpsState::Unreported) => Reason::MpsServing.because("MPS takes clients"),
    }
}

pub(crate) fn admit(state: &State, terms: &Terms) -> Result<(), String> {
    let verdict = readiness(state);
    if !verdict.reason.is_good() {
        return Err(format!("sm-sharing needs MPS, and {}", verdict.message));
    }
    // MPS takes this many clients on each GPU. The number rose after CUDA 13.0, which is driver r580.
    let most = if state.gpus.driver.as_ref().and_then(Driver::branch) > Some(580) { 60 } else { 48 };
    match terms.gpus.iter().find(|gpu| places_taken(state, gpu) >= most) {
        Some(full) => {
            Err(format!("MPS is full: it takes {most} processes on {full}; end one, or move the pod"))
        }
        None => Ok(()),
    }
}

/// Counts the MPS clients on a GPU. A container with no process there yet counts as one, since it is about to start
/// one.
fn places_taken(state: &State, gpu: &GpuUuid) -> usize {
    let sample = state.gpus.known.get(gpu).and_then(Gpu::sample);
    let sharing = state.held().filter(|(grant, _)| grant.is_under_mps());
    let places = sharing.map(|(grant, container)| {
        let processes = sample.map_or(0, |sample| sample.computing_in(&container.id).count());
        processes.max(grant.terms.gpus.contains(gpu).into())
    });
    places.sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Node, description, fraction, sm_sharing};

    fn with_idle_mps(version: &str) -> Node {
        let mut node = Node::with(version, &[description(0)]);
        node.state.mps.status.state = MpsState::Idle;
        node
    }

    #[test]
    fn before_r555_sm_sharing_is_refused_with_the_cause_and_time_slicing_works() {
        for version in ["535.261.03", "550.163.01"] {
            let mut node = with_idle_mps(version);
            assert_eq!(readiness(&node.state).reason, Reason::MpsUnsupported);
            let refusal = node.start("sharing", &sm_sharing()).unwrap_err();
            assert!(refusal.contains(version) && refusal.contains("upgrade the driver to r555"), "{refusal}");
            assert!(!node.state.mps.is_needed, "MPS would start, and fail in a loop");
            node.start("sliced", &fraction(10, 10)).unwrap();
        }
        with_idle_mps("555.42.02").start("sharing", &sm_sharing()).unwrap();
    }

    #[test]
    fn the_mps_pod_of_an_old_driver_is_still_replaced() {
        let mut node = with_idle_mps("550.163.01");
        node.state.record.settings.as_mut().unwrap().mps = MpsSetting::Outdated;
        assert_eq!(readiness(&node.state).reason, Reason::MpsUpdating);
    }
}
