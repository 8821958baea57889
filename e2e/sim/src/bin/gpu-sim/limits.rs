//! The cgroup memory limits of r615, as NVIDIA's nvml.h and documents describe them. No such driver was at hand.

use std::{fs, os::unix::fs::MetadataExt};

use gpu_sim::protocol::{Fault, MIB};
use rustix::net::UCred;

use crate::books::Books;

const INVALID_ARGUMENT: i32 = 2;
const NOT_SUPPORTED: i32 = 3;
const NO_PERMISSION: i32 = 4;
const NOT_FOUND: i32 = 6;
const BAD_PATH: i32 = 17;

/// The cgroup's soft limit, hard limit and use, after any change.
pub(crate) fn answer(
    books: &mut Books,
    caller: &UCred,
    gpu: u32,
    path: &str,
    set: Option<(u64, u64)>,
) -> Result<(u64, u64, u64), i32> {
    if books.machine.branch() < 615
        || books.machine.has(Fault::MigMode)
        || (set.is_none() && books.limits.is_empty())
    {
        return Err(NOT_SUPPORTED);
    }
    // The path is the caller's, in its own mount namespace.
    let folder = format!("/proc/{}/root{path}", caller.pid.as_raw_nonzero());
    let cgroup = fs::metadata(format!("{folder}/cgroup.procs"))
        .and_then(|_| fs::metadata(&folder))
        .or(Err(BAD_PATH))?
        .ino();
    let used = books.charged(gpu, cgroup);
    let Some((soft, hard)) = set else {
        return books.limits.get(&(gpu, cgroup)).map(|&(soft, hard)| (soft, hard, used)).ok_or(NOT_FOUND);
    };
    if !caller.uid.is_root() {
        return Err(NO_PERMISSION);
    }
    if soft > hard || (hard != u64::MAX && hard > books.machine.gpu_mebibytes * MIB) {
        return Err(INVALID_ARGUMENT);
    }
    // A limit below the current use is dropped without a word.
    if hard >= used && !books.machine.has(Fault::DropsLimits) {
        books.limits.insert((gpu, cgroup), (soft, hard));
    }
    Ok((soft, hard, used))
}
