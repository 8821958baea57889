//! The guard between a program and a scripted driver.

mod forms;
mod noise;
mod replay;

use std::{
    ffi::{CStr, CString},
    fs::File,
    os::fd::AsRawFd,
};

use aliquot_ledger::{Gpu, LEDGER_SIZE, LIMITS_SIZE, Ledger, Limits, Paths};

use crate::{
    call::{self, Call, NVIDIA},
    driver::{Driver, Reply},
    process::{Outcome, Process},
};

const MIB: u64 = 1 << 20;

struct Container {
    _folder: tempfile::TempDir,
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
        Self { _folder: folder, paths, limits }
    }

    fn process(&self) -> Process {
        Process::open(self.paths).unwrap()
    }

    fn open_device(&self) -> File {
        File::open(self.paths.device.to_str().unwrap()).unwrap()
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
    let ioctl = |_, request: u32, argument: *mut u8| -> Reply {
        // SAFETY: the request states the argument's size.
        driver(request.to_le_bytes()[0], unsafe {
            std::slice::from_raw_parts_mut(argument, (request >> 16 & 0xFF) as usize)
        });
        Ok(0)
    };
    let request = u32::from_le_bytes([number, NVIDIA, argument.len().try_into().unwrap(), 0xC0]);
    let (fd, argument) = (device.as_raw_fd(), argument.as_mut_ptr());
    assert!(call::may_matter(request));
    // SAFETY: the tests' arguments have the driver's layouts.
    match unsafe { Call::decode(request, argument) } {
        Some(call) => {
            process.handle(Driver { call, client: call.client(), fd, request, argument, ioctl: &ioctl })
        }
        None => Outcome::Done(ioctl(fd, request, argument)),
    }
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
    // SAFETY: the caller vouches for the pointer.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) }
}
