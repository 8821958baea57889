//! What one sequence has shown: the first invariant that it broke, and the situations that it reached.

use std::fmt::{Arguments, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Invariant {
    /// A container within its booked request loses no process, unless it lost MPS or started without its limit.
    NoKillWithinRequest,
    PlainContainersAreUntouched,
    /// A container above its limit loses processes within 3 s, whatever other GPUs and tenants do.
    OverLimitEndsInTime,
    RepeatOffenderIsStopped,
    /// The watchdog kills only for memory that went round the guard.
    LoweringALimitKillsNothing,
    EvictionOnlyWhereShort,
    /// An eviction makes room for a claim, and for all at once if they all fit.
    EvictionFreesEnough,
    /// Unless the memory is held by the driver, or by something that Aliquot may not evict.
    BookedRequestIsMet,
    /// A container that moves memory when told to, and has room for it, loses no process to an eviction.
    SpillerIsNotEvicted,
    RequestStaysOnTheCard,
    HostMemoryKeepsItsMargin,
    SmGroupHasOneOwner,
    RequestsFitTheCard,
    ModesNeverMix,
    NoGrantIsLost,
    /// Only an edit of the pod changes a grant. A restart or a new sandbox does not.
    OnlyEditsChangeAGrant,
    ReportModeKillsNobody,
    StatusShowsWrittenTerms,
    /// The status names a failed GPU, and no container is admitted to it.
    FailedGpuIsNotHealthy,
    /// Once the steps end, the plan soon has nothing but routine readings.
    PlanGoesQuiet,
    /// By then the files, the containers and the status are what the pods ask for.
    NodeConverges,
}

macro_rules! situations {
    ($($name:ident,)*) => {
        /// Something that must happen for an invariant to have been tested.
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Situation { $($name,)* }

        impl Situation {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

situations! {
    WatchdogKill,
    WatchdogKillWhileAnotherGpuHangs,
    WatchdogKillDuringEviction,
    WatchdogKillOfRebuiltGrant,
    WatchdogKillBeforeSynchronize,
    RepeatOffenderStopped,
    AboveLoweredLimit,
    OverLimitInReportMode,
    ShortInReportMode,
    UnenforcedInReportMode,
    Eviction,
    EvictionFromWrongGpu,
    EvictionForMps,
    EvictionForManyClaimants,
    EvictionBesidePlainContainer,
    EvictionOfOneThatCouldNotSpill,
    Spill,
    Restore,
    AllocationOnHost,
    HostMemoryFull,
    RequestMetAfterWaiting,
    RequestMetAmongManyClaimants,
    RequestMetBeforeSynchronize,
    RequestCouldNotBeMet,
    ClaimWhileOwnOtherGpuIsFull,
    ForgedClaimOnFullGpu,
    StoppedForLostMps,
    StoppedAsUnenforced,
    TwoOwnersOfSmGroups,
    ProcessOnEarlierSmGroups,
    RefusedForRoom,
    RefusedForMode,
    RefusedForFailedGpu,
    RaiseWaitsForRoom,
    RestartWithGrants,
    RestartDuringWrite,
    SandboxDiffersFromGrant,
    StatusWhileWriteFails,
    ErringGpuReported,
    HungGpuReported,
    LostGpuReported,
    DriverLimitResized,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    Nothing,
    Steps,
    Everything,
}

pub(crate) struct Outcome {
    pub(crate) violation: Option<(Invariant, String)>,
    pub(crate) log: String,
    detail: Detail,
    reached: u64,
}

impl Outcome {
    pub(crate) fn new(detail: Detail) -> Self {
        Self { violation: None, log: String::new(), detail, reached: 0 }
    }

    pub(crate) fn note(&mut self, detail: Detail, now: u64, text: Arguments<'_>) {
        if detail <= self.detail && self.violation.is_none() {
            writeln!(self.log, "{now:>6} ms  {text}").unwrap();
        }
    }

    pub(crate) fn require(&mut self, holds: bool, invariant: Invariant, what: Arguments<'_>) {
        if !holds && self.violation.is_none() {
            writeln!(self.log, "{invariant:?} is broken: {what}").unwrap();
            self.violation = Some((invariant, what.to_string()));
        }
    }

    pub(crate) fn reach(&mut self, situation: Situation, is_reached: bool) {
        self.reached |= u64::from(is_reached) << situation as u32;
    }

    pub(crate) fn has_reached(&self, situation: Situation) -> bool {
        self.reached >> situation as u32 & 1 == 1
    }
}
