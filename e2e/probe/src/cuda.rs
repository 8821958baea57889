//! The calls that the probe makes into libcuda.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    fmt,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::Context;
use libloading::Library;

pub(crate) const MIB: u64 = 1 << 20;

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
pub(crate) const NOT_FOUND: c_int = 500;
const MPS_ENABLED: c_int = 133;
const POSIX_DESCRIPTOR: c_int = 1;

pub(crate) struct Cuda(pub(crate) Library);

#[derive(Clone, Copy)]
pub(crate) enum Place {
    FirstGpu = 1,
    Host = 3,
}

#[repr(C, align(8))]
struct Properties([c_int; 8]);

#[repr(C, align(8))]
pub(crate) struct IpcHandle(pub(crate) [u8; 64]);

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) function: &'static str,
    pub(crate) code: c_int,
}

/// Calls a function of libcuda, with each argument's C type beside it.
macro_rules! call {
    ($cuda:expr, $function:ident($($argument:expr => $type:ty),*)) => {{
        let function = stringify!($function);
        // SAFETY: the types are those of cuda.h.
        let code = unsafe {
            let symbol = $cuda.0.get::<unsafe extern "C" fn($($type),*) -> c_int>(function.as_bytes());
            symbol.map_or($crate::cuda::NOT_FOUND, |symbol| symbol($($argument),*))
        };
        if code == 0 { Ok(()) } else { Err(Error { function, code }) }
    }};
}

pub(crate) use call;

impl Cuda {
    pub(crate) fn load() -> anyhow::Result<Self> {
        // SAFETY: libcuda's initializers have no preconditions.
        let cuda = Self(unsafe { Library::new("libcuda.so.1") }.context("this container has no GPU driver")?);
        call!(cuda, cuInit(0 => u32))?;
        Ok(cuda)
    }

    pub(crate) fn use_device(&self, ordinal: c_int) -> Result<(), Error> {
        let mut context = 0;
        call!(self, cuDevicePrimaryCtxRetain(&mut context => &mut usize, ordinal => c_int))?;
        call!(self, cuCtxSetCurrent(context => usize))
    }

    pub(crate) fn info(&self) -> Result<String, Error> {
        let (mut free, mut total, mut mps) = (0, 0, 0);
        call!(self, cuMemGetInfo_v2(&mut free => &mut u64, &mut total => &mut u64))?;
        // Drivers before r545 do not know this attribute.
        call!(self, cuDeviceGetAttribute(&mut mps => &mut c_int, MPS_ENABLED => c_int, 0 => c_int))
            .or_else(|error| if error.code == INVALID_VALUE { Ok(()) } else { Err(error) })?;
        Ok(format!("total_mib={} free_mib={} mps={mps}", total / MIB, free / MIB))
    }

    pub(crate) fn alloc(&self, bytes: u64) -> Result<u64, Error> {
        let mut pointer = 0;
        call!(self, cuMemAlloc_v2(&mut pointer => &mut u64, bytes => u64)).map(|()| pointer)
    }

    pub(crate) fn free(&self, pointer: u64) -> Result<(), Error> {
        call!(self, cuMemFree_v2(pointer => u64))
    }

    /// Fills the block with words that depend on `seed` and on their place.
    pub(crate) fn write(&self, (pointer, bytes): (u64, u64), seed: u64) -> Result<(), Error> {
        let words = pattern(bytes, seed);
        call!(self, cuMemcpyHtoD_v2(pointer => u64, words.as_ptr() => *const u64, bytes => u64))
    }

    /// Whether the block still holds what `write` put there.
    pub(crate) fn holds(&self, (pointer, bytes): (u64, u64), seed: u64) -> Result<bool, Error> {
        let mut words = pattern(bytes, !seed);
        call!(self, cuMemcpyDtoH_v2(words.as_mut_ptr() => *mut u64, pointer => u64, bytes => u64))?;
        Ok(words == pattern(bytes, seed))
    }

    pub(crate) fn pin_host_memory(&self, bytes: u64) -> Result<(), Error> {
        call!(self, cuMemAllocHost_v2(&mut 0 => &mut u64, bytes => u64))
    }

    /// Makes exportable memory through the virtual memory calls, which need no context.
    pub(crate) fn create(&self, bytes: u64, place: Place) -> Result<u64, Error> {
        let (mut handle, properties) = (0, Properties([1, POSIX_DESCRIPTOR, place as c_int, 0, 0, 0, 0, 0]));
        call!(self, cuMemCreate(&mut handle => &mut u64, bytes => u64, &properties => &Properties, 0 => u64))
            .map(|()| handle)
    }

    pub(crate) fn release(&self, handle: u64) -> Result<(), Error> {
        call!(self, cuMemRelease(handle => u64))
    }

    pub(crate) fn export(&self, handle: u64) -> Result<OwnedFd, Error> {
        let mut fd = -1;
        call!(self, cuMemExportToShareableHandle(
            &mut fd => &mut c_int, handle => u64, POSIX_DESCRIPTOR => c_int, 0 => u64
        ))?;
        // SAFETY: the descriptor is new, and the caller's to close.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub(crate) fn import(&self, exported: &OwnedFd) -> Result<u64, Error> {
        let (mut handle, fd) = (0, exported.as_raw_fd().into());
        call!(self, cuMemImportFromShareableHandle(
            &mut handle => &mut u64, fd => i64, POSIX_DESCRIPTOR => c_int
        ))?;
        Ok(handle)
    }

    pub(crate) fn ipc_export(&self, pointer: u64) -> Result<IpcHandle, Error> {
        let mut handle = IpcHandle([0; 64]);
        call!(self, cuIpcGetMemHandle(&mut handle => &mut IpcHandle, pointer => u64)).map(|()| handle)
    }

    pub(crate) fn ipc_open(&self, handle: IpcHandle) -> Result<(), Error> {
        call!(self, cuIpcOpenMemHandle_v2(&mut 0 => &mut u64, handle => IpcHandle, 1 => u32))
    }
}

fn pattern(bytes: u64, seed: u64) -> Vec<u64> {
    (0..bytes / 8).map(|index| (index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ seed).collect()
}

impl Error {
    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.code == OUT_OF_MEMORY
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = if self.is_out_of_memory() { " (out of memory)" } else { "" };
        write!(f, "{} returned {}{meaning}", self.function, self.code)
    }
}

impl std::error::Error for Error {}
