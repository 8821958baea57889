//! The agent's loop around the model. It plans only when it is woken, so a missing wake-up shows as a late action.

use std::{collections::BTreeSet, mem};

use aliquot_ledger::{Direction, Order};
use aliquot_model::{
    Action, Admission, Config, Granted, Hints, MpsListing, MpsState, NewContainer, Observation, Pid, Report,
    State,
};

use crate::{
    judge,
    node::{Folder, GrantJson, Kind, Link, Node, Sizes, TICK, Work, index_of, time},
    outcome::{Detail, Invariant, Situation},
};

pub(crate) struct Agent {
    state: State,
    started_at: u64,
    wake: u64,
    /// The status as it was last published.
    pub(crate) report: Option<Report>,
    /// The processes that this agent has decided to kill.
    killed: BTreeSet<Pid>,
    /// When it last planned anything but a routine reading.
    pub(crate) acted_at: u64,
}

/// How long after an agent's end each thing happens for the next one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Startup {
    pub(crate) start: u64,
    pub(crate) api: u64,
    pub(crate) synchronize: u64,
}

impl Agent {
    /// Ends whatever the last agent was doing, and starts another.
    pub(crate) fn start(node: &mut Node, startup: Startup) -> Self {
        for (_, work) in mem::take(&mut node.pending) {
            node.interrupt(&work);
        }
        node.link = Link::default();
        for pod in &mut node.pods {
            (pod.revision, pod.known_since, pod.heard, pod.failed_request) = (0, None, vec![], 0);
            pod.starts_at.get_or_insert(node.now);
            pod.folder.iter_mut().for_each(|folder| folder.last_read = Hints::default());
            if let Some(container) = &mut pod.container {
                container.watch.offences = 0;
                container.has_outlived_an_agent = true;
                // Only `grant.json` says which earlier SM groups are still reserved.
                if pod.folder.as_ref().is_some_and(|folder| folder.is_grant_json_behind) {
                    for process in &mut container.processes {
                        process.sms.reserved = 0;
                    }
                }
                // If the two files differ in the limit, no file says which limits came between them.
                let has_lost_limits = |folder: &Folder| {
                    folder.grant_json.as_ref().is_some_and(|stored| stored.limit.0 != folder.sizes.limit)
                };
                if pod.folder.as_ref().is_some_and(has_lost_limits) {
                    container.watch.learning_for = judge::limits::TIME_TO_LEARN;
                }
                // The last agent may have rebuilt the grant and not been able to save it.
                if pod.folder.as_ref().is_some_and(|folder| folder.grant_json.is_none()) {
                    container.grant_json = GrantJson::Lost;
                }
            }
        }
        node.outcome.reach(Situation::RestartWithGrants, node.pods.iter().any(|pod| pod.held().is_some()));
        let load = startup.start + node.latency();
        node.after(load, Work::Load);
        node.after(startup.start + startup.api, Work::ListPods);
        node.after(load + startup.synchronize, Work::Synchronize);
        let state = State::new(Config { namespace: "aliquot".into(), ..Config::default() });
        let started_at = node.now + startup.start;
        Self {
            state,
            started_at,
            wake: started_at,
            report: None,
            killed: BTreeSet::new(),
            acted_at: node.now,
        }
    }

    /// Does all that is due. Each round takes a millisecond, so that cause and effect have different times.
    pub(crate) fn run(&mut self, node: &mut Node) {
        let tick_ends = node.now + TICK - 1;
        while node.now >= self.started_at {
            while let Some(place) =
                node.pending.iter().position(|(due, work)| *due <= node.now && can_go(node, work))
            {
                let (_, work) = node.pending.remove(place);
                self.work(node, work);
            }
            if node.now < self.wake {
                return;
            }
            self.plan(node);
            node.now += 1;
            if node.now >= tick_ends {
                return node.outcome.require(
                    false,
                    Invariant::PlanGoesQuiet,
                    format_args!("the loop never rests"),
                );
            }
        }
    }

    pub(crate) fn admit(&mut self, node: &mut Node, new: &NewContainer) {
        let (index, answer) = (index_of(&new.grant), self.state.admit(new, time(node.now)));
        node.outcome.note(Detail::Everything, node.now, format_args!("  admit {}: {answer:?}", new.id));
        judge::grants::check_admission(node, index, &answer);
        self.wake = node.now;
        match answer {
            Ok(Admission::Granted(granted)) => {
                node.pods[index].starts_at = None;
                let delay = node.write_delay();
                node.after(delay, Work::Create(granted));
            }
            Ok(Admission::Plain { .. }) => node.start_container(index, Kind::Plain),
            Err(_) => {}
        }
    }

    fn work(&mut self, node: &mut Node, work: Work) {
        match work {
            Work::Load => {
                node.link.loaded_at = Some(node.now);
                node.link.settings = node.link.settings.or(node.record.settings);
                self.observe(node, node.stored());
                node.after(self.ledger_period(), Work::PollLedgers);
            }
            Work::ListPods => node.list_pods(),
            Work::Synchronize => {
                let containers = node.synchronize();
                self.observe(node, containers);
            }
            Work::PollLedgers => node.poll_ledgers(self.ledger_period()),
            Work::Create(granted) => self.create(node, &granted),
            Work::CarryOut(action) => node.carry_out(action),
            Work::Tell(observation) => self.observe(node, observation),
            Work::TellSample(observation, gpu, snapshot) => {
                node.gpus[gpu].last_sampled = snapshot;
                self.observe(node, observation);
                // The judge compares each kill with what was true of the sample that led to it.
                self.plan(node);
            }
        }
    }

    fn ledger_period(&self) -> u64 {
        self.state.ledger_period().as_millis().try_into().unwrap()
    }

    fn create(&mut self, node: &mut Node, granted: &Granted) {
        if !node.create(granted) || !granted.enforcement.driver {
            return;
        }
        let container = node.pods[index_of(&granted.write.terms.id)].container.as_mut().unwrap();
        let (id, limit) = self.state.first_driver_limit(&container.id, container.id.clone()).unwrap();
        container.driver_limit = Some(limit.limit.0);
        node.tell(Observation::DriverLimitStarted(id, limit));
    }

    pub(crate) fn observe(&mut self, node: &mut Node, observation: Observation) {
        node.outcome.note(Detail::Everything, node.now, format_args!("  < {observation:?}"));
        note_what_is_heard(node, &observation);
        self.state.observe(observation, time(node.now));
        self.wake = node.now;
    }

    fn plan(&mut self, node: &mut Node) {
        let plan = self.state.plan(time(node.now));
        self.wake = plan.wake.as_millis().try_into().unwrap();
        if plan.has_news {
            let report = self.state.report();
            judge::status::check_terms(node, &report);
            self.report = Some(report);
        }
        for action in &plan.actions {
            let detail = if matches!(action, Action::Kill(_)) { Detail::Steps } else { Detail::Everything };
            node.outcome.note(detail, node.now, format_args!("  > {action:?}"));
        }
        judge::kills::check(node, &plan.actions, &mut self.killed);
        for action in plan.actions {
            if !is_routine(&action) {
                self.acted_at = node.now;
            }
            if let Action::Direct(all) = &action {
                for (id, directions) in all {
                    judge::spills::check_directions(node, id, directions);
                }
            }
            let delay = if let Action::UpdateStore { writes, .. } = &action {
                for write in writes {
                    judge::grants::check_decision(node, &write.terms);
                }
                node.write_delay()
            } else {
                node.latency()
            };
            node.after(delay, Work::CarryOut(action));
        }
    }
}

fn can_go(node: &Node, work: &Work) -> bool {
    match work {
        Work::CarryOut(Action::ReadGpu(reading)) => !node.is_hanging(reading),
        // The runtime does not synchronize a plugin while it creates a container.
        Work::Synchronize => !node
            .pending
            .iter()
            .any(|(_, other)| matches!(other, Work::Create(_) | Work::Tell(Observation::ContainerEnded(..)))),
        _ => true,
    }
}

fn is_routine(action: &Action) -> bool {
    match action {
        // A reading that has ledgers follows up a reclaim request.
        Action::ReadGpu(reading) => reading.ledgers.is_empty(),
        Action::PollMps { wanted } => wanted.is_none(),
        // Leases are renewed for ever. Memory that keeps moving shows in the orders.
        Action::Direct(all) => !all
            .iter()
            .flat_map(|(_, own)| &own.list)
            .any(|(_, direction)| matches!(direction, Direction::Move(Order::Shrink(_)))),
        Action::ReadDriver { .. }
        | Action::Repair { .. }
        | Action::ReadOccupancy(_)
        | Action::ReadContexts(_) => true,
        _ => false,
    }
}

/// The agent cannot be blamed for an edit, a setting or a result that is still on its way.
fn note_what_is_heard(node: &mut Node, observation: &Observation) {
    let mut hear = |uid: &String, seen: &aliquot_model::Pod| {
        let pod = &mut node.pods[uid.parse::<usize>().unwrap()];
        pod.known_since.get_or_insert(node.now);
        pod.heard.extend(seen.fractions.values().map(|fraction| (node.now, Sizes::from(fraction))));
    };
    match observation {
        Observation::Pods(pods) => pods.iter().for_each(|(uid, pod)| hear(uid, pod)),
        Observation::Pod(uid, Some(pod)) => hear(uid, pod),
        Observation::GrantWritten(write, Err(_)) => {
            let pod = &mut node.pods[index_of(&write.terms.id)];
            pod.failed_request = pod.failed_request.max(write.terms.request.0);
        }
        Observation::GrantWritten(write, Ok(())) => {
            node.pods[index_of(&write.terms.id)].failed_request = 0;
            if let Some(folder) = &mut node.pods[index_of(&write.terms.id)].folder {
                let place = folder.history.iter().rposition(|&sizes| sizes == Sizes::from(&write.terms));
                folder.confirmed = place.unwrap_or(folder.confirmed);
            }
        }
        Observation::Settings { spec, .. } => node.link.settings = Some(*spec),
        Observation::MpsPolled(status) | Observation::MpsListed(Some(MpsListing { status, .. })) => {
            node.link.knows_mps_serves = status.state == MpsState::Serving;
        }
        _ => {}
    }
}
