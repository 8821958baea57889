//! What each Xid, the driver's code for an error, means. The classification follows NVIDIA's catalogue.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Meaning {
    /// A program caused it, and only that program is affected.
    ProgramFault(&'static str),
    /// The card is at fault.
    Sick(&'static str, Remedy),
    /// It follows from another Xid, or is not known here. If it matters, the driver asks for a recovery.
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Remedy {
    Reset,
    Reboot,
    /// Neither of those is known to help.
    Investigate,
}

pub(crate) fn meaning(xid: u64) -> Meaning {
    use Meaning::{Other, ProgramFault, Sick};
    match xid {
        8 => ProgramFault("its work did not finish in time"),
        13 => ProgramFault("a kernel did something illegal, such as an access out of bounds"),
        31 => ProgramFault("it accessed memory that it has not allocated"),
        32 => ProgramFault("its stream of commands was invalid"),
        68 => ProgramFault("the video decoder failed on its input"),
        69 => ProgramFault("it sent the graphics engine an invalid command"),
        94 => ProgramFault("it met a memory error, which the GPU kept from spreading"),
        // The catalogue asks for a reset, but a program can cause this one.
        109 => ProgramFault("it did not give way to the next context in time"),
        48 => Sick("a memory error could not be corrected", Remedy::Investigate),
        62 => Sick("an internal controller has halted", Remedy::Reset),
        64 => Sick("a faulty row of memory could not be remapped", Remedy::Reset),
        74 => Sick("an NVLink has failed", Remedy::Investigate),
        79 => Sick("it has fallen off the bus", Remedy::Reboot),
        95 => Sick("a memory error has spread beyond one program", Remedy::Reset),
        119 | 120 => Sick("its system processor has failed", Remedy::Reset),
        140 => Sick("a memory error could not be handled", Remedy::Reset),
        143 => Sick("it could not be initialized", Remedy::Reset),
        _ => Other,
    }
}

impl Remedy {
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Reset => "drain the GPU, and reset it with nvidia-smi --gpu-reset",
            Self::Reboot => "drain the node, and reboot it",
            Self::Investigate => "drain the GPU, test it with dcgmi diag, and uncordon it if it passes",
        }
    }
}
