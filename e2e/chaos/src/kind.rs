//! What the pods of a run do with their GPU.

use testbed::UNGUARDING_LIBRARY;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Its request is its limit, and it takes all of it.
    Steady,
    /// The same, under MPS with SMs of its own.
    Sharing,
    /// Fills its card to the last mebibytes on a small request, so that others spill. It comes back when evicted.
    Burster,
    /// Bursts under a compute limit, may spill, and keeps allocating and checking its data.
    Spiller,
    /// Goes round the guard, again and again.
    Rogue,
    /// Uses a GPU with no fraction.
    Plain,
}

impl Kind {
    /// A plain pod has no claim on a card that a burster has filled, so it comes first.
    pub(crate) const ALL: [Self; 6] =
        [Self::Plain, Self::Steady, Self::Sharing, Self::Rogue, Self::Spiller, Self::Burster];

    pub(crate) fn keeps_to_its_share(self) -> bool {
        matches!(self, Self::Steady | Self::Sharing | Self::Plain)
    }

    /// The request and the limit, in MiB.
    pub(crate) fn sizes(self) -> Option<[u64; 2]> {
        match self {
            Self::Steady => Some([12_288; 2]),
            Self::Sharing => Some([16_384; 2]),
            Self::Burster => Some([4096, 81_000]),
            Self::Spiller => Some([640, 900]),
            Self::Rogue => Some([1024; 2]),
            Self::Plain => None,
        }
    }

    /// A shell command that never ends.
    pub(crate) fn command(self) -> String {
        let each_second = |steps: &str| format!("while printf '{steps}'; do sleep 1; done | probe shell");
        let program = match self {
            Self::Steady | Self::Sharing => {
                each_second(r"context\nsms\nalloc 6000\nalloc 1000\nalloc 200\nalloc 10\n")
            }
            Self::Burster => each_second(
                r"context\nalloc 30000\nalloc 8000\nalloc 2000\nalloc 500\nalloc 100\nalloc 20\nalloc 4\n",
            ),
            Self::Spiller => {
                let first = r"printf 'context\nalloc 100\ndata 16\nalloc 100\ndata 16\n'";
                let again =
                    r"while printf 'data 4\ncheck\n'; do sleep 2; printf 'check\nfree-data\n'; sleep 1; done";
                // Error 700 is an address with no memory behind it.
                let is_wrong = "grep -qE 'data has changed| 700$'";
                format!("({first}; {again}) | probe shell | {is_wrong} && WRONG_RESULT=1 probe hold 1")
            }
            // It keeps growing, because an agent that rebuilds a grant leaves a container what it already holds.
            Self::Rogue => {
                let steps = "echo create 2000; while echo create 16; do sleep 0.2; done";
                format!("sleep 4; ({steps}) | LD_PRELOAD={UNGUARDING_LIBRARY} probe shell")
            }
            // It must outlive a refusal on a full card, or its own exit would look like our doing.
            Self::Plain => each_second(r"context\n"),
        };
        // A process that has lost its context carries on, so only Aliquot can restart it.
        format!("while :; do {program}; sleep 1; done")
    }
}
