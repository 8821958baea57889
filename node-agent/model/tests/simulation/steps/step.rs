//! The steps of a sequence. Pods and GPUs are named by their indexes.

use aliquot_crds::{ComputeMode, Options, Share, gpu_node::GpuNodeSpec};

use crate::{
    agent::Startup,
    node::{Disk, Health, Sizes, Traits},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Annotations {
    pub(crate) sizes: Sizes,
    pub(crate) mode: ComputeMode,
    pub(crate) share: Option<Share>,
    pub(crate) options: Options,
}

#[derive(Debug)]
pub(crate) enum Step {
    /// A pod with no annotations is a plain one.
    Bind {
        pod: usize,
        gpus: Vec<usize>,
        annotations: Option<Annotations>,
        traits: Traits,
    },
    Edit {
        pod: usize,
        annotations: Option<Annotations>,
    },
    Delete {
        pod: usize,
        grace: u64,
        by_force: bool,
    },
    RestartContainer {
        pod: usize,
        in_new_sandbox: bool,
    },

    /// Starts one process for each amount.
    Allocate {
        pod: usize,
        gpu: usize,
        amounts: Vec<u64>,
    },
    /// Each of these containers asks for the rest of its request on each of its GPUs, at the same moment.
    ClaimRequests {
        pods: Vec<usize>,
    },
    GoRoundGuard {
        pod: usize,
        gpu: usize,
        amount: u64,
        again_and_again: bool,
    },
    Forge {
        pod: usize,
        gpu: usize,
        bytes: u64,
        duration: u64,
    },
    /// A busy container goes idle, or an idle one starts to compute.
    ToggleWork {
        pod: usize,
    },
    ExitProcesses {
        pod: usize,
        count: usize,
    },

    Configure(GpuNodeSpec),
    SetDisk(Disk),
    SetHealth {
        gpu: usize,
        health: Health,
    },
    LoseMps,
    LoseRuntime {
        duration: u64,
    },
    RestartAgent {
        startup: Startup,
        without_grant_json: Vec<usize>,
    },
}
