//! The two calls for cgroup memory limits that r615 adds, and nvml-wrapper lacks.

use std::{
    ffi::{CString, c_char, c_uint, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::{Context, bail};
use nvml_wrapper::{Device, Nvml};

const SET: &str = "nvmlDeviceSetMemoryLimits_v1";
const GET: &str = "nvmlDeviceGetMemoryLimits_v1";
const NOT_FOUND: c_uint = 6;

/// In bytes. `soft` is reserved for the cgroup, and `hard` is the most that it may use.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Sizes {
    pub(crate) soft: u64,
    pub(crate) hard: u64,
}

impl Sizes {
    pub(crate) const UNLIMITED: Self = Self { soft: 0, hard: u64::MAX };
}

/// The argument of both calls. Set does not have the last field, and never reads it.
#[repr(C)]
struct Argument {
    cgroup: *const c_char,
    sizes: Sizes,
    used: u64,
}

type Function = unsafe extern "C" fn(*mut c_void, *mut Argument) -> c_uint;

pub(crate) fn is_offered(nvml: &Nvml) -> bool {
    function(nvml, SET).is_some()
}

/// Sets a cgroup's limit on one GPU and reads it back. Returns whether it is all in force.
///
/// The driver refuses or drops a limit below the current use. In that case the limit is set to the current use, which
/// still stops new allocations.
pub(crate) fn set_limit(device: &Device<'_>, cgroup: &Path, wanted: Sizes) -> anyhow::Result<bool> {
    let hard =
        if wanted == Sizes::UNLIMITED { wanted.hard } else { wanted.hard.min(device.memory_info()?.total) };
    let wanted = Sizes { soft: wanted.soft.min(hard), hard };
    // Before the first Set, Get may fail in several ways.
    let used = call(device, cgroup, GET, wanted).ok().flatten().map_or(0, |now| now.1);
    call(device, cgroup, SET, Sizes { hard: hard.max(used), ..wanted })?;
    Ok(wanted == Sizes::UNLIMITED
        || call(device, cgroup, GET, Sizes::UNLIMITED)?.is_some_and(|now| now.0 == wanted))
}

/// The sizes and the use as the call leaves them, or `None` if the cgroup has no limit.
fn call(
    device: &Device<'_>,
    cgroup: &Path,
    name: &str,
    sizes: Sizes,
) -> anyhow::Result<Option<(Sizes, u64)>> {
    let function = function(device.nvml(), name).with_context(|| format!("NVML has no {name}"))?;
    let path = CString::new(cgroup.as_os_str().as_bytes())?;
    let mut argument = Argument { cgroup: path.as_ptr(), sizes, used: 0 };
    // SAFETY: the handle is this library's own, and the argument and its string outlive the call.
    let meaning = match unsafe { function(device.handle().cast(), &raw mut argument) } {
        0 => return Ok(Some((argument.sizes, argument.used))),
        NOT_FOUND => return Ok(None),
        2 => "the sizes are invalid".into(),
        3 => "it is not supported; it needs cgroup v2 and no MIG".into(),
        4 => "it needs root".into(),
        17 => format!("{} is not a cgroup", cgroup.display()),
        code => format!("error {code}"),
    };
    bail!("{name} failed: {meaning}")
}

fn function(nvml: &Nvml, name: &str) -> Option<Function> {
    // SAFETY: the type is that of nvml.h. Callers hold `nvml`, and so the library, while they use the pointer.
    unsafe { nvml.lib().__library.get::<Function>(name.as_bytes()).ok().map(|symbol| *symbol) }
}
