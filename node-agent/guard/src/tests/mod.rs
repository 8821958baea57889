//! Tests that run the guard between a program's calls and a fake driver.

mod accounting;
mod fake_driver;
mod forms;
mod fuzz;
mod graphics;
mod pausing;
mod recorded_objects;
mod replay;
mod waiting;

use std::{
    ffi::{CStr, CString},
    fs::File,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::FileExt,
    },
};

use aliquot_ledger::{Context, Gpu, LEDGER_SIZE, LIMITS_SIZE, Ledger, Limits, Paths, ReclaimRequest};

use crate::{
    call::{self, Call, NVIDIA},
    dispatch,
    driver::{Driver, Reply},
    process::Process,
    reclaim::Outcome,
};

const MIB: u64 = 1 << 20;

struct Container {
    folder: tempfile::TempDir,
    paths: Paths,
    limits: Limits,
}

impl Container {
    fn new(request: u64, limit: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [limits, ledger, device] =
            [("limits", LIMITS_SIZE), ("ledger", LEDGER_SIZE), ("device", 0)].map(|(name, size)| -> &CStr {
                let path = folder.path().join(name);
                File::create(&path).unwrap().set_len(size).unwrap();
                Box::leak(CString::new(path.to_str().unwrap()).unwrap().into_boxed_c_str())
            });
        let paths = Paths { limits, ledger, device };
        let limits = Limits::open_for_writing(limits).unwrap();
        limits.set(request, limit);
        Self { folder, paths, limits }
    }

    fn process(&self) -> Process {
        Process::open(self.paths).unwrap()
    }

    fn open_device(&self) -> File {
        File::open(self.paths.device.to_str().unwrap()).unwrap()
    }

    fn reclaim_requests(&self) -> Vec<ReclaimRequest> {
        let file = File::open(self.folder.path().join("ledger")).unwrap();
        ReclaimRequest::read_all(|bytes, offset| file.read_exact_at(bytes, offset).ok()).collect()
    }

    /// What the agent would read.
    fn contexts(&self) -> Vec<Context> {
        let file = File::open(self.folder.path().join("ledger")).unwrap();
        Context::read_all(|bytes, offset| file.read_exact_at(bytes, offset).ok()).collect()
    }

    fn used(&self, gpu: u32) -> u64 {
        Ledger::open(self.paths).unwrap().used(Gpu::new(gpu).unwrap())
    }
}

/// Does what the exported `ioctl` does, with `driver` in place of the kernel.
fn intercept(
    process: &mut Process,
    device: &File,
    number: u8,
    argument: &mut [u8],
    driver: &dyn Fn(u8, &mut [u8]),
) -> Outcome {
    with_call(device, number, argument, driver, |driver| dispatch::handle(process, driver))
        .unwrap_or(Outcome::Done(Ok(0)))
}

/// Decodes a call and passes it to `handle`. A call that the guard ignores goes straight to `driver`.
fn with_call<T>(
    device: &File,
    number: u8,
    argument: &mut [u8],
    driver: &dyn Fn(u8, &mut [u8]),
    handle: impl FnOnce(Driver<'_>) -> T,
) -> Option<T> {
    with_call_by_descriptor(device, number, argument, &|_, number, argument| driver(number, argument), handle)
}

/// The same, for a driver that also checks the descriptor of each call.
fn with_call_by_descriptor<T>(
    device: &File,
    number: u8,
    argument: &mut [u8],
    driver: &dyn Fn(RawFd, u8, &mut [u8]),
    handle: impl FnOnce(Driver<'_>) -> T,
) -> Option<T> {
    let ioctl = |fd, request: u32, argument: *mut u8| -> Reply {
        // SAFETY: the request states the argument's size.
        driver(fd, request.to_le_bytes()[0], unsafe {
            std::slice::from_raw_parts_mut(argument, (request >> 16 & 0xFF) as usize)
        });
        Ok(0)
    };
    let request = u32::from_le_bytes([number, NVIDIA, argument.len().try_into().unwrap(), 0xC0]);
    let (fd, argument) = (device.as_raw_fd(), argument.as_mut_ptr());
    // SAFETY: the tests' arguments have the driver's layouts.
    let Some(call) =
        call::may_be_handled(request).then(|| unsafe { Call::decode(request, argument) }).flatten()
    else {
        ioctl(fd, request, argument).unwrap();
        return None;
    };
    Some(handle(Driver { call, client: call.client(), fd, request, argument, ioctl: &ioctl, watched: None }))
}

/// A C structure of `length` bytes that starts with these words.
fn argument(length: usize, words: &[u32]) -> Vec<u8> {
    let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    bytes.resize(length, 0);
    bytes
}

/// The parameters of a request for video memory.
fn memory_params(bytes: u64) -> Vec<u8> {
    let mut params = vec![0; 128];
    put(&mut params, 64, &bytes.to_le_bytes());
    params
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap())
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..offset + value.len()].copy_from_slice(value);
}

fn put_pointer(bytes: &mut [u8], offset: usize, target: &mut [u8]) {
    put(bytes, offset, &target.as_mut_ptr().expose_provenance().to_le_bytes());
}

/// # Safety
/// A pointer to `length` bytes is stored at `offset`.
unsafe fn follow<'a>(bytes: &[u8], offset: usize, length: usize) -> &'a mut [u8] {
    let address = usize::from_le_bytes(*bytes[offset..].first_chunk().unwrap());
    // SAFETY: the caller guarantees that the pointer is valid.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) }
}
