//! The node's records of its pods. Each pod has one container, and each process uses one GPU.

use std::collections::BTreeMap;

use aliquot_crds::{ComputeMode, Fraction, GpuUuid};
use aliquot_ledger::{Notices, Obstacle, ReclaimRequest};
use aliquot_model::{Directions, GrantId, GuardThread, Hints, Pid, SmAssignment, Terms};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Traits {
    pub(crate) priority: i32,
    pub(crate) from_device_plugin: bool,
    /// Whether its container fails to start while the agent is away.
    pub(crate) has_gate: bool,
    /// Whether its reclaim requests name no GPU.
    pub(crate) has_old_guard: bool,
    /// Its limit on ordinary memory.
    pub(crate) memory_limit: Option<u64>,
    pub(crate) mover: Mover,
}

/// What becomes of an order to shrink.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Mover {
    #[default]
    Complies,
    Immovable,
    /// As in a process that is stopped.
    Stalls,
}

#[derive(Default)]
pub(crate) struct Pod {
    pub(crate) id: GrantId,
    pub(crate) traits: Traits,
    /// What the scheduler bound. `None` for a plain pod.
    pub(crate) bound: Option<Fraction>,
    /// The indexes of the GPUs in `bound`.
    pub(crate) gpus: Vec<usize>,
    pub(crate) annotations: Option<Fraction>,
    /// The annotations as they were when its present sandbox was made.
    pub(crate) sandbox: Option<Fraction>,
    pub(crate) sandboxes: u32,
    pub(crate) needs_new_sandbox: bool,
    pub(crate) is_in_api: bool,
    pub(crate) killed_at: Option<u64>,
    /// When the kubelet next tries to create its container. `None` while it is doing so.
    pub(crate) starts_at: Option<u64>,
    pub(crate) attempts: u32,
    pub(crate) container: Option<Container>,
    pub(crate) folder: Option<Folder>,
    /// The highest revision that the present agent's store has applied.
    pub(crate) revision: u64,
    /// When the present agent first heard of the pod from the API server.
    pub(crate) known_since: Option<u64>,
    /// The sizes that it has heard of and may still act on, and when.
    pub(crate) heard: Vec<(u64, Sizes)>,
    /// The largest request among the writes that have failed since the last one that did not.
    pub(crate) failed_request: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sizes {
    pub(crate) request: u64,
    pub(crate) limit: u64,
}

/// A grant's files.
#[derive(Default)]
pub(crate) struct Folder {
    pub(crate) grant_json: Option<Terms>,
    /// Whether the limits file has been written since `grant.json` was.
    pub(crate) is_grant_json_behind: bool,
    // The limits file.
    pub(crate) sizes: Sizes,
    pub(crate) sms: BTreeMap<GpuUuid, SmAssignment>,
    pub(crate) declined: u64,
    pub(crate) thread: Option<GuardThread>,
    pub(crate) directions: Option<Directions>,
    /// All sizes that the limits file has had.
    pub(crate) history: Vec<Sizes>,
    /// The place in `history` of the last write that an agent has seen succeed.
    pub(crate) confirmed: usize,
    pub(crate) ledger: Ledger,
    pub(crate) last_read: Hints,
    /// The mode in which its container was last created.
    pub(crate) mode: ComputeMode,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) notices: Notices,
    /// The open requests, by the index of their GPU.
    pub(crate) requests: BTreeMap<usize, ReclaimRequest>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    Held,
    /// It is fractional, and started while the agent was away.
    Unenforced,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct Container {
    pub(crate) is_busy: bool,
    /// Only such a container can really have an older guard than its agent.
    pub(crate) has_outlived_an_agent: bool,
    pub(crate) id: String,
    pub(crate) pid: Pid,
    pub(crate) kind: Kind,
    pub(crate) processes: Vec<Process>,
    /// It ends once its processes have gone.
    pub(crate) is_ending: bool,
    pub(crate) lost_mps: bool,
    pub(crate) driver_limit: Option<u64>,
    /// The GPU on which it goes round the guard again each time that it has lost that memory.
    pub(crate) reoffends_on: Option<usize>,
    /// A request that it keeps writing to its ledger: the GPU, the bytes, and until when.
    pub(crate) forgery: Option<(usize, u64, u64)>,
    /// Whether it has ever used a GPU that it was not given.
    pub(crate) has_strayed: bool,
    pub(crate) grant_json: GrantJson,
    pub(crate) watch: Watch,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum GrantJson {
    #[default]
    Kept,
    /// The agent cannot know the container until the runtime names it.
    Lost,
    Rebuilt,
}

/// The judge's notes on a container's limit.
#[derive(Default)]
pub(crate) struct Watch {
    /// The highest limit that the watchdog may still go by.
    pub(crate) tolerated: u64,
    /// For how long the agent has been able to see the container within the limit in its files.
    pub(crate) within_for: u64,
    /// The limit in its files and the highest that the agent had heard of, a tick ago.
    pub(crate) last_limits: (u64, u64),
    /// For how much longer the agent may take what the container holds for an earlier limit.
    pub(crate) learning_for: u64,
    pub(crate) over_since: BTreeMap<usize, u64>,
    /// How often the present agent's watchdog has ended processes of it.
    pub(crate) offences: u32,
    /// From when the agent has no excuse to evict it. `None` if it never had one.
    pub(crate) can_spill_from: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Process {
    pub(crate) pid: Pid,
    pub(crate) gpu: usize,
    pub(crate) used: u64,
    pub(crate) spilled: u64,
    pub(crate) obstacle: Option<Obstacle>,
    pub(crate) started_at: u64,
    pub(crate) is_guarded: bool,
    pub(crate) is_mps_client: bool,
    /// Its SMs, as the limits file had them when it started.
    pub(crate) sms: SmAssignment,
    pub(crate) wait: Option<Wait>,
    /// When its memory is free, once it has been killed. NVML stops listing it a little earlier.
    pub(crate) ends_at: Option<u64>,
}

/// A guard's wait for memory within its container's request.
#[derive(Default)]
pub(crate) struct Wait {
    pub(crate) amount: u64,
    /// The numbers under which it has posted its request.
    pub(crate) numbers: Vec<u64>,
    /// Whether, at some time in this wait, the promise did not apply.
    pub(crate) is_excused: bool,
    /// When somebody else last took memory of the GPU.
    pub(crate) overtaken_at: Option<u64>,
    pub(crate) has_company: bool,
}

impl Pod {
    /// Its container and files, if it runs with a guard.
    pub(crate) fn held(&self) -> Option<(&Container, &Folder)> {
        self.container.as_ref().filter(|container| container.kind == Kind::Held).zip(self.folder.as_ref())
    }

    /// Its files, if they are a grant and not just a folder that was left behind.
    pub(crate) fn grant(&self) -> Option<&Folder> {
        self.folder.as_ref().filter(|folder| folder.grant_json.is_some() || self.held().is_some())
    }

    pub(crate) fn is_under_mps(&self) -> bool {
        self.held().is_some_and(|(_, folder)| folder.mode == ComputeMode::SmSharing)
    }

    /// The largest request that is in its files for all that the agent knows, or that it may be about to write.
    pub(crate) fn largest_request(&self) -> u64 {
        let written = self.folder.iter().flat_map(|folder| &folder.history[folder.confirmed..]);
        let heard = self.heard.iter().map(|(_, sizes)| sizes);
        written.chain(heard).map(|sizes| sizes.request).fold(self.failed_request, u64::max)
    }
}

impl Container {
    pub(crate) fn used(&self, is_counted: impl Fn(&Process) -> bool) -> u64 {
        self.processes.iter().filter(|process| is_counted(process)).map(|process| process.used).sum()
    }
}

impl From<&Fraction> for Sizes {
    fn from(fraction: &Fraction) -> Self {
        Self { request: fraction.request.0, limit: fraction.limit.0 }
    }
}

impl From<&Terms> for Sizes {
    fn from(terms: &Terms) -> Self {
        Self { request: terms.request.0, limit: terms.limit.0 }
    }
}
