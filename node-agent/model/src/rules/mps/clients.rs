//! Compares the GPU processes of sm-sharing containers with the clients that MPS lists.
//!
//! A process that is not a client has either lost its context with an earlier server, or never attached.

use core::mem;

use aliquot_crds::Reason;

use crate::{
    action::{Action, Plan},
    observation::MpsProcess,
    prelude::*,
    rules::kills,
    state::{Client, ClientState, Detach, Mps, State},
    values::{ContainerId, GrantId, MpsState, Pid, ProcessKind, Time},
};

const PERIOD: Duration = Duration::from_secs(1);

/// Takes stock of the processes in the latest samples, and asks MPS about those that are in doubt.
pub(crate) fn plan(state: &mut State, now: Time, plan: &mut Plan) {
    let is_idle = !state.mps.is_needed && state.mps.clients.is_empty();
    if is_idle || !state.is_synchronized() || !state.mps.listing.start_every(PERIOD, now, plan) {
        return;
    }
    let mut clients = mem::take(&mut state.mps.clients);
    let sharing = state.held().filter(|(grant, _)| grant.is_under_mps());
    let sharing: BTreeSet<_> = sharing.map(|(_, container)| &container.id).collect();
    clients.retain(|_, client| sharing.contains(&client.container_id));
    for client in clients.values_mut() {
        client.is_on_a_gpu = false;
    }
    for container_id in sharing {
        for process in state.gpus.samples().flat_map(|sample| sample.computing_in(container_id)) {
            let client = clients.entry(process.pid).or_insert_with(|| Client::new(container_id.clone()));
            client.is_on_a_gpu = true;
            client.draws |= process.kind == ProcessKind::ComputeAndGraphics;
        }
    }
    let is_certain = |client: &Client| {
        client.is_on_a_gpu && matches!(client.state, ClientState::Attached | ClientState::Outside)
    };
    let in_doubt = clients.iter().filter(|(_, client)| !is_certain(client));
    match in_doubt.map(|(&pid, client)| (client.container_id.clone(), pid)).collect::<Vec<_>>() {
        in_doubt if in_doubt.is_empty() => _ = state.mps.listing.finish(),
        in_doubt => plan.actions.push(Action::ListMpsClients(in_doubt)),
    }
    state.mps.clients = clients;
}

/// The status that came with the listing must have been applied first. NVML need not list a process whose server
/// has died, so such a process would otherwise look as if it had left.
pub(crate) fn on_listed(state: &mut State, processes: Vec<(Pid, Option<MpsProcess>)>, now: Time) {
    let with_gone_client = update_clients(&mut state.mps, processes);
    let lost = state.mps.clients.extract_if(.., |_, client| client.state == ClientState::Lost);
    let with_lost_client: BTreeSet<_> = lost.map(|(_, client)| client.container_id).collect();

    let attached =
        state.held().filter(|(grant, container)| grant.is_under_mps() && container.detach != Detach::Done);
    let attached: Vec<_> =
        attached.map(|(grant, container)| (grant.terms.id.clone(), container.id.clone())).collect();
    for (id, container_id) in &attached {
        note_bypasses(state, id, container_id, now);
        if with_lost_client.contains(container_id) {
            stop_after_loss(state, id, container_id, now);
        }
    }
    // A client that has gone may have been killed with work in flight.
    let needs_check = attached.iter().any(|(_, container_id)| with_gone_client.contains(container_id));
    if needs_check && state.mps.status.state == MpsState::Serving {
        state.outbox.push(Action::CheckMps);
    }
}

/// Returns the containers from which a client has gone.
fn update_clients(mps: &mut Mps, processes: Vec<(Pid, Option<MpsProcess>)>) -> BTreeSet<ContainerId> {
    let mut with_gone_client = BTreeSet::new();
    for (pid, process) in processes {
        let Some(client) = mps.clients.get_mut(&pid) else { continue };
        let is_followed = client.is_on_a_gpu || client.state == ClientState::Orphaned;
        if let Some(process) = process.filter(|_| is_followed) {
            client.has_partition_library = process.has_partition_library;
            // A Vulkan program is in the compute list with no CUDA context, so its age alone proves no loss.
            let may_have_lost_its_server = process.started_at < mps.status.lost_at && !client.draws;
            client.state = next(client.state, process.is_client, may_have_lost_its_server);
        } else {
            let gone = mps.clients.remove(&pid).filter(|client| client.state != ClientState::Outside);
            with_gone_client.extend(gone.map(|client| client.container_id));
        }
    }
    with_gone_client
}

/// Notes whether a process of the container runs outside MPS, and where one runs without the partition library.
fn note_bypasses(state: &mut State, id: &GrantId, container_id: &str, now: Time) {
    let own = || state.mps.clients.iter().filter(|(_, client)| client.container_id == container_id);
    let is_outside = own().any(|(_, client)| client.state == ClientState::Outside);
    let unconfined: Vec<_> =
        own().filter(|(_, client)| !client.has_partition_library).map(|(&pid, _)| pid).collect();
    let samples = state
        .gpus
        .samples()
        .filter(|sample| sample.all_processes().any(|process| unconfined.contains(&process.pid)));
    let unconfined_on = samples.map(|sample| sample.gpu.clone()).collect();

    let Some(container) = state.container_mut(id) else { return };
    if container.runs_outside_mps != is_outside || container.unconfined_on != unconfined_on {
        (container.runs_outside_mps, container.unconfined_on) = (is_outside, unconfined_on);
        state.review_soon(now);
    }
}

/// A process cannot recover from the loss of its MPS server. Few programs exit on that error, so the container is
/// stopped.
fn stop_after_loss(state: &mut State, id: &GrantId, container_id: &str, now: Time) {
    if kills::stop_container(state, id, Reason::MpsLost, now) {
        let fault = &state.mps.status.fault;
        let cause = if fault.is_empty() { "its pod was stopped" } else { fault };
        let message = format!(
            "container {} lost its CUDA context with MPS ({cause}), and is stopped to start again",
            id.container
        );
        state.events.on_pod(id, container_id.into(), Reason::MpsLost.because(message));
    }
}

fn next(state: ClientState, is_listed: bool, may_have_lost_its_server: bool) -> ClientState {
    use ClientState::{Attached, Lost, New, Orphaned, Outside, Unlisted};
    match state {
        Attached | Outside | Lost => state,
        _ if is_listed => Attached,
        New => Unlisted,
        Unlisted if !may_have_lost_its_server => Outside,
        Unlisted | Orphaned => Lost,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        ClientState::{Attached, Lost, New, Orphaned, Outside},
        *,
    };
    use crate::{
        fixtures::{Node, sm_sharing},
        state::TimedSample,
    };

    fn after(start: ClientState, listings: &[bool], is_older_than_loss: bool) -> ClientState {
        listings.iter().fold(start, |state, &is_listed| next(state, is_listed, is_older_than_loss))
    }

    #[test]
    fn only_a_process_that_may_have_had_the_lost_server_is_given_up() {
        assert_eq!(after(New, &[false, true], true), Attached, "it was still starting");
        assert_eq!(after(New, &[false, false], false), Outside);
        assert_eq!(after(New, &[false, false], true), Lost);
        assert_eq!(after(Orphaned, &[false], false), Lost);
        assert_eq!(after(Orphaned, &[true], true), Attached, "it had attached to the new server");
        assert_eq!(after(Outside, &[false], true), Outside, "it had nothing to lose");
    }

    /// Shows the model a process that is older than the loss of MPS, as an agent meets it after a restart.
    fn is_stopped_after_a_loss(kind: ProcessKind) -> bool {
        let mut node = Node::new();
        node.state.mps.status.state = MpsState::Serving;
        node.state.mps.status.lost_at = Duration::from_secs(5);
        node.start("pod", &sm_sharing()).unwrap();
        node.sample(1000, &[("pod", 100)], &[]);
        let TimedSample { sample, .. } =
            node.state.gpus.known.values_mut().find_map(|gpu| gpu.latest.as_mut()).unwrap();
        sample.processes.get_mut("pod").unwrap()[0].kind = kind;
        node.state.mps.clients.clear();

        for _ in 0..3 {
            node.state.mps.listing.finish();
            node.now += PERIOD;
            let mut planned = Plan::new(Duration::MAX);
            plan(&mut node.state, node.now, &mut planned);
            if let Some(Action::ListMpsClients(asked)) = planned.actions.pop() {
                let unlisted =
                    MpsProcess { is_client: false, started_at: Time::ZERO, has_partition_library: true };
                let processes = asked.into_iter().map(|(_, pid)| (pid, Some(unlisted))).collect();
                on_listed(&mut node.state, processes, node.now);
            }
        }
        !node.plan().is_empty()
    }

    #[test]
    fn a_process_that_draws_is_not_stopped_for_the_loss_of_mps() {
        let kinds = [ProcessKind::Compute, ProcessKind::Graphics, ProcessKind::ComputeAndGraphics];
        assert_eq!(kinds.map(is_stopped_after_a_loss), [true, false, false]);
    }
}
