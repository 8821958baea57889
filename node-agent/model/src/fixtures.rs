//! A ready node for unit tests. A pod's name is also its UID and the id of its one container, `main`.

use aliquot_crds::{
    ComputeMode, Fraction, GpuUuid, Mebibytes, Options,
    dra::RUNTIME_DEVICE_KIND,
    gpu_node::{DraSetting, GpuNodeSpec},
};
use aliquot_ledger::{Direction, Order, ReclaimRequest};

use crate::{prelude::*, *};

pub(crate) const MEMORY: u64 = 80_000;
pub(crate) const ALLOCATABLE: u64 = MEMORY - 500;

pub(crate) struct Node {
    /// What NVML says of each process in a sample.
    pub(crate) process_kind: ProcessKind,
    pub(crate) state: State,
    pub(crate) now: Time,
    /// The latest directions to each container, by its name.
    pub(crate) directions: BTreeMap<String, Directions>,
    pub(crate) events: Vec<Event>,
}

pub(crate) fn uuid(index: u32) -> GpuUuid {
    GpuUuid::from_number(u128::from(index) + 1)
}

pub(crate) fn description(index: u32) -> Description {
    Description {
        uuid: uuid(index),
        index,
        minor: Some(index),
        model: "H100".into(),
        memory: Mebibytes(MEMORY),
        allocatable: Mebibytes(ALLOCATABLE),
        is_in_mig_mode: false,
        is_numa_node: false,
    }
}

pub(crate) fn id(name: &str) -> GrantId {
    GrantId { namespace: "team".into(), pod: name.into(), pod_uid: name.into(), container: "main".into() }
}

/// A time-sliced fraction of GPU 0.
pub(crate) fn fraction(request: u64, limit: u64) -> Fraction {
    let (request, limit, gpus) =
        (Mebibytes(request), Mebibytes(limit), vec![uuid(0).to_string().parse().unwrap()]);
    Fraction {
        request,
        limit,
        mode: ComputeMode::TimeSlicing,
        gpus,
        share: None,
        options: Options::default(),
    }
}

pub(crate) fn sm_sharing() -> Fraction {
    Fraction { mode: ComputeMode::SmSharing, ..fraction(1000, 1000) }
}

pub(crate) fn pod(fraction: &Fraction) -> Pod {
    Pod { fractions: [("main".into(), fraction.clone())].into(), ..Pod::default() }
}

/// A time-sliced claim on GPU 0, whose name is also its UID.
pub(crate) fn claim(name: &str, memory: u64) -> Claim {
    let id = RequestId { claim_uid: name.into(), request: "gpu".into() };
    let booking =
        Booking { id, claim_name: name.into(), gpu: uuid(0), memory: Mebibytes(memory), compute_percent: 0 };
    Claim {
        uid: name.into(),
        namespace: "team".into(),
        name: name.into(),
        mode: ComputeMode::TimeSlicing,
        device_kind: RUNTIME_DEVICE_KIND.into(),
        bookings: vec![booking],
    }
}

pub(crate) fn new_container(name: &str, asked: Asked) -> NewContainer {
    let (id, grant, sandbox_id) = (name.into(), id(name), name.into());
    NewContainer { id, grant, sandbox_id, asked, requests: vec![], has_gate: false, sees_all_gpus: false }
}

impl Node {
    pub(crate) fn new() -> Self {
        Self::with("580.1", &[description(0)])
    }

    pub(crate) fn with(version: &str, gpus: &[Description]) -> Self {
        let state = State::new(Config { namespace: "aliquot".into(), ..Config::default() });
        let mut node = Self {
            process_kind: ProcessKind::Compute,
            state,
            now: Time::ZERO,
            directions: BTreeMap::new(),
            events: vec![],
        };
        let (guard, driver) = (Some(Proof::Passed), Some(Proof::Failed("too old".into())));
        let record = NodeRecord {
            proofs: Proofs {
                driver_version: version.into(),
                guard,
                driver,
                round_trips: [(uuid(0), Proof::Passed)].into(),
            },
            ..NodeRecord::default()
        };
        node.observe(Observation::Loaded { record: Box::new(record), grants: vec![] });
        node.observe(Observation::Settings { installation: "first".into(), spec: GpuNodeSpec::default() });
        node.observe(Observation::Pods(BTreeMap::new()));
        node.observe(Observation::Synchronized(vec![]));
        let gpu_count = gpus.len().try_into().unwrap();
        node.observe(Observation::Driver(Ok(Driver { version: version.into(), gpu_count })));
        for gpu in gpus {
            node.observe(Observation::GpuDescribed(gpu.clone()));
        }
        node
    }

    pub(crate) fn observe(&mut self, observation: Observation) {
        self.state.observe(observation, self.now);
    }

    /// Replaces the agent by one that has only what this one has stored.
    pub(crate) fn restart(&mut self) {
        self.plan();
        let stored = |grant: &state::Grant| (grant.terms.clone(), FoundFiles::default());
        let (record, grants) =
            (Box::new(self.state.store.record.clone()), self.state.grants.values().map(stored).collect());
        self.state = State::new(self.state.config.clone());
        self.observe(Observation::Loaded { record, grants });
        self.observe(Observation::Driver(Ok(Driver { version: "580.1".into(), gpu_count: 1 })));
        self.observe(Observation::GpuDescribed(description(0)));
    }

    pub(crate) fn under_dra() -> Self {
        let mut node = Self::new();
        node.set_dra(DraSetting::Enabled);
        node
    }

    pub(crate) fn set_dra(&mut self, dra: DraSetting) {
        self.configure(GpuNodeSpec { dra, ..GpuNodeSpec::default() });
    }

    pub(crate) fn configure(&mut self, spec: GpuNodeSpec) {
        self.observe(Observation::Settings { installation: "first".into(), spec });
    }

    pub(crate) fn prepare(&mut self, claim: &Claim) -> Result<(), Refusal> {
        self.state.prepare(claim, self.now)
    }

    pub(crate) fn start(&mut self, name: &str, fraction: &Fraction) -> Result<Terms, String> {
        self.create(&new_container(name, Asked::Fraction(fraction.clone())))
    }

    pub(crate) fn start_under(&mut self, name: &str, claim: &Claim, asked: Asked) -> Result<Terms, String> {
        let requests = claim.bookings.iter().map(|booking| booking.id.clone()).collect();
        self.create(&NewContainer { requests, has_gate: true, ..new_container(name, asked) })
    }

    fn create(&mut self, new: &NewContainer) -> Result<Terms, String> {
        let name = &new.id;
        let Admission::Granted(granted) = self.state.admit(new, self.now)? else {
            panic!("{name} was taken for a plain container");
        };
        self.observe(Observation::GrantWritten(Box::new(granted.write.clone()), Ok(())));
        self.state.container_mut(&id(name)).unwrap().pid = 1000;
        Ok(granted.write.terms)
    }

    pub(crate) fn stop(&mut self, name: &str) {
        self.observe(Observation::ContainerEnded(id(name), name.into()));
    }

    pub(crate) fn set_pod(&mut self, name: &str, pod: Pod) {
        self.observe(Observation::Pod(name.into(), Some(pod)));
    }

    /// What the container was last told to move.
    pub(crate) fn order(&self, name: &str) -> Option<Order> {
        let mut list = self.directions.get(name)?.list.iter();
        list.find_map(
            |(_, direction)| if let Direction::Move(order) = direction { Some(*order) } else { None },
        )
    }

    /// Lets half a second pass, plans, and carries out the writes and kills. Returns the kills.
    pub(crate) fn plan(&mut self) -> Vec<Kill> {
        self.now += Duration::from_millis(500);
        let mut kills = vec![];
        for action in self.state.plan(self.now).actions {
            match action {
                Action::UpdateStore { writes, .. } => {
                    for write in writes {
                        self.observe(Observation::GrantWritten(Box::new(write), Ok(())));
                    }
                    self.observe(Observation::StoreUpdated);
                }
                Action::Kill(kill) => {
                    self.observe(Observation::Killed(kill.clone(), Ok(())));
                    kills.push(kill);
                }
                Action::Direct(all) => self.directions.extend(all.into_iter().map(|(id, own)| (id.pod, own))),
                Action::SendEvent(event) => self.events.push(event),
                _ => {}
            }
        }
        kills
    }

    /// Shows the model GPU 0 one second on, with PIDs that count from 1. Returns the kills that follow.
    pub(crate) fn sample(
        &mut self,
        free: u64,
        processes: &[(&str, u64)],
        claims: &[(&str, u64)],
    ) -> Vec<Kill> {
        self.sample_with(free, processes, claims, None)
    }

    pub(crate) fn sample_with(
        &mut self,
        free: u64,
        processes: &[(&str, u64)],
        claims: &[(&str, u64)],
        utilization: Option<BTreeMap<Pid, u32>>,
    ) -> Vec<Kill> {
        self.show_sample(free, processes, claims, utilization);
        self.plan()
    }

    /// Shows the model GPU 0 half a second on, and does not plan.
    pub(crate) fn show_sample(
        &mut self,
        free: u64,
        processes: &[(&str, u64)],
        claims: &[(&str, u64)],
        utilization: Option<BTreeMap<Pid, u32>>,
    ) {
        self.now += Duration::from_millis(500);
        self.state.gpus.slots[0].utilization_asked_at = Some(self.now);
        let job = &mut self.state.gpus.slots[0].job;
        job.finish();
        job.start(self.now);
        let used = processes.iter().map(|&(_, used)| Mebibytes(used)).sum();
        let mut sample =
            Sample { gpu: uuid(0), free: Mebibytes(free), used, processes: BTreeMap::new(), utilization };
        for (pid, &(name, used)) in (1..).zip(processes) {
            sample.processes.entry(name.into()).or_default().push(GpuProcess {
                pid,
                own_pid: pid,
                used: Mebibytes(used),
                kind: self.process_kind,
            });
        }
        let hints = |amount| Hints {
            reclaim_requests: vec![ReclaimRequest {
                gpu: uuid(0).number(),
                bytes: Mebibytes(amount).bytes(),
                number: self.now.as_secs(),
            }],
            ..Hints::default()
        };
        let ledgers = claims.iter().map(|&(name, amount)| (id(name), hints(amount))).collect();
        self.observe(Observation::GpuSampled { index: 0, sample: Ok(sample), ledgers });
    }
}
