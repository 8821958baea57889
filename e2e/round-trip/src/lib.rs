//! A preloaded library that shows the process's driver calls to the mover, and moves its memory when
//! `e2e/gpu/round_trip.py` asks. `DRIVER_BRANCH` names the driver's branch, such as 580.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_ulong, c_void},
    io, mem,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use aliquot_mover::{Branch, Call, Growth, Kernel, Mover, Place};

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut u8) -> c_int;

/// The recorder's, if it is preloaded after this library, so that the mover's own calls are recorded too.
static NEXT_IOCTL: LazyLock<Ioctl> =
    // SAFETY: libc has the symbol, with this type.
    LazyLock::new(|| unsafe {
        mem::transmute::<*mut c_void, Ioctl>(libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr()))
    });

/// The driver numbers its GPUs below this.
const MOST_GPUS: u32 = 32;

struct Next;

impl Kernel for Next {
    unsafe fn ioctl(&self, fd: c_int, request: u32, argument: *mut u8) -> Result<(), i32> {
        // SAFETY: the caller vouches for the argument.
        match unsafe { NEXT_IOCTL(fd, request.into(), argument) } {
            -1 => Err(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
            _ => Ok(()),
        }
    }
}

fn mover() -> MutexGuard<'static, Mover> {
    static MOVER: LazyLock<Mutex<Mover>> = LazyLock::new(|| {
        let Some(branch) = std::env::var("DRIVER_BRANCH").ok().and_then(|branch| branch.parse().ok()) else {
            eprintln!("round trip: set DRIVER_BRANCH to the first number of the driver's version");
            std::process::exit(2);
        };
        Mutex::new(Mover::new(Branch(branch)))
    });
    MOVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// As for libc's `ioctl`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads only the low half")]
    // SAFETY: the caller passes what the device expects, and the call is not used after this function.
    let call = unsafe { Call::decode(fd, request as u32, argument) };
    let locked = call.map(|call| (call, mover()));
    // SAFETY: the caller's own arguments go on unchanged.
    let result = unsafe { NEXT_IOCTL(fd, request, argument) };
    if let Some((call, mut mover)) = locked.filter(|_| result == 0) {
        mover.record(&Next, &call);
    }
    result
}

/// Moves every block that can move. Returns the bytes moved, or -1 after printing why the move failed.
#[unsafe(no_mangle)]
pub extern "C" fn move_everything(to_host: bool) -> i64 {
    let (mut mover, mut total) = (mover(), 0);
    for gpu in 0..MOST_GPUS {
        let bytes = mover.movable_bytes(gpu, if to_host { Place::Card } else { Place::Host });
        if to_host {
            _ = mover.select_to_spill(gpu, bytes, bytes);
        } else {
            mover.select_to_restore(gpu, bytes, bytes, Growth::ByAnyAmount);
        }
        total += bytes.cast_signed();
    }
    match mover.move_selected(&Next) {
        Ok(()) => total,
        Err(error) => {
            eprintln!("round trip: {error}");
            -1
        }
    }
}
