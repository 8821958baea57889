//! The two calls for cgroup memory limits that r615 adds, and nvml-wrapper lacks.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_uint, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use aliquot_crds::GpuUuid;
use anyhow::{Context, bail};
use nvml_wrapper::{Device, Nvml};

const SET: &str = "nvmlDeviceSetMemoryLimits_v1";
const GET: &str = "nvmlDeviceGetMemoryLimits_v1";
const NOT_FOUND: c_uint = 6;

/// The limit of one cgroup on some GPUs, or on all if none is named.
#[derive(Clone)]
pub(in crate::agent) struct CgroupLimit {
    pub(in crate::agent) folder: PathBuf,
    pub(in crate::agent) gpus: Vec<GpuUuid>,
}

/// In bytes: what is reserved, and what may be used.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(in crate::agent) struct Sizes {
    pub(in crate::agent) soft: u64,
    pub(in crate::agent) hard: u64,
}

impl Sizes {
    pub(in crate::agent) const UNLIMITED: Self = Self { soft: 0, hard: u64::MAX };
}

/// The argument of both calls. Set does not have the last field, and never reads it.
#[repr(C)]
struct Argument {
    cgroup: *const c_char,
    sizes: Sizes,
    used: u64,
}

type Function = unsafe extern "C" fn(*mut c_void, *mut Argument) -> c_uint;

impl CgroupLimit {
    pub(in crate::agent) fn is_offered(nvml: &Nvml) -> bool {
        function(nvml, SET).is_some()
    }

    /// Sets the limit and reads it back. Returns whether it is all in force.
    ///
    /// The driver refuses or drops a limit below the current use. That use is set instead, which stops new allocations.
    pub(in crate::agent) fn set(&self, nvml: &Nvml, wanted: Sizes) -> anyhow::Result<bool> {
        let mut in_force = true;
        for index in 0..nvml.device_count()? {
            let device = nvml.device_by_index(index)?;
            if !self.gpus.is_empty() && !self.gpus.contains(&device.uuid()?.parse()?) {
                continue;
            }
            let hard = if wanted == Sizes::UNLIMITED {
                wanted.hard
            } else {
                wanted.hard.min(device.memory_info()?.total)
            };
            let wanted = Sizes { soft: wanted.soft.min(hard), hard };
            // Before the first Set, Get may fail in several ways.
            let used = self.call(&device, GET, wanted).ok().flatten().map_or(0, |now| now.1);
            self.call(&device, SET, Sizes { hard: hard.max(used), ..wanted })?;
            in_force &= wanted == Sizes::UNLIMITED
                || self.call(&device, GET, Sizes::UNLIMITED)?.is_some_and(|now| now.0 == wanted);
        }
        Ok(in_force)
    }

    /// The sizes and the use as the call leaves them, or `None` if the cgroup has no limit.
    fn call(&self, device: &Device<'_>, name: &str, sizes: Sizes) -> anyhow::Result<Option<(Sizes, u64)>> {
        let function = function(device.nvml(), name).with_context(|| format!("NVML has no {name}"))?;
        let cgroup = CString::new(self.folder.as_os_str().as_bytes())?;
        let mut argument = Argument { cgroup: cgroup.as_ptr(), sizes, used: 0 };
        // SAFETY: the handle is this library's own, and the argument and its string outlive the call.
        let meaning = match unsafe { function(device.handle().cast(), &raw mut argument) } {
            0 => return Ok(Some((argument.sizes, argument.used))),
            NOT_FOUND => return Ok(None),
            2 => "the sizes are invalid".into(),
            3 => "it is not supported; it needs cgroup v2 and no MIG".into(),
            4 => "it needs root".into(),
            17 => format!("{} is not a cgroup", self.folder.display()),
            code => format!("error {code}"),
        };
        bail!("{name} failed: {meaning}")
    }
}

fn function(nvml: &Nvml, name: &str) -> Option<Function> {
    // SAFETY: the type is that of nvml.h. Callers hold `nvml`, and so the library, while they use the pointer.
    unsafe { nvml.lib().__library.get::<Function>(name.as_bytes()).ok().map(|symbol| *symbol) }
}
