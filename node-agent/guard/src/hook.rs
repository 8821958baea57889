//! The exported `ioctl`, and the loop of the guard's thread.

use core::{
    ffi::{c_int, c_ulong, c_void},
    ptr,
    time::Duration,
};

use aliquot_ledger::{Limits, Paths, now, pause};
use aliquot_mover::Kernel;

use crate::{
    call::{self, Call, Kind},
    dispatch,
    driver::{Driver, Reply, Watched},
    process::Process,
    reclaim::{Outcome, PostedRequest},
    retry::Retries,
    state::State,
    stderr, threads, work,
};

/// With the 100 retries that [`Retries`] allows, an allocation usually waits for at most 5 s.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// # Safety
/// As for libc's `ioctl`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    // SAFETY: libc gives each thread a valid errno location.
    let (errno, errno_before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads only the low half")]
    let request = request as u32;
    // SAFETY: the caller passes what the driver expects, and the call is not used after this function.
    let call = call::may_be_handled(request).then(|| unsafe { Call::decode(request, argument) }).flatten();
    let may_be_watched = State::has_worker() || request == aliquot_mover::Call::FIRST_UVM_REQUEST;
    // SAFETY: the same.
    let watched =
        may_be_watched.then(|| unsafe { aliquot_mover::Call::decode(fd, request, argument) }).flatten();
    let watched = watched.as_ref().map(|call| Watched { call, kernel: &System });
    let reply = match call.or(watched.map(|_| Call::other())) {
        Some(call) => {
            guarded(Driver { call, client: call.client(), fd, request, argument, ioctl: &kernel, watched })
        }
        None => kernel(fd, request, argument),
    };
    // SAFETY: the location is still this thread's.
    unsafe { *errno = reply.err().unwrap_or(errno_before) };
    reply.unwrap_or(-1)
}

/// Makes the system call directly. That avoids `dlsym`, which an old glibc keeps in a library that may not be loaded.
/// The guard is the last preloaded library, so any other wrapper of `ioctl` has already run.
fn kernel(fd: c_int, request: u32, argument: *mut u8) -> Reply {
    // SAFETY: the arguments are the program's own, or describe a buffer on the guard's stack.
    match unsafe { libc::syscall(libc::SYS_ioctl, fd, c_ulong::from(request), argument) } {
        // SAFETY: as in `ioctl`.
        -1 => Err(unsafe { *libc::__errno_location() }),
        #[expect(clippy::cast_possible_truncation, reason = "libc does the same")]
        result => Ok(result as c_int),
    }
}

struct System;

impl Kernel for System {
    unsafe fn ioctl(&self, fd: c_int, request: u32, argument: *mut u8) -> Result<(), i32> {
        kernel(fd, request, argument).map(drop)
    }

    fn speed_up(&self, most_threads: usize, work: &(dyn Fn() + Sync)) {
        threads::run_together(most_threads, work);
    }
}

/// Starts the guard's thread with the process's first channel. A program that only asks about the GPU gets none.
fn with_thread<T>(process: &mut Process, handle: impl FnOnce(&mut Process) -> T) -> T {
    let needs_thread =
        |process: &Process| process.worker.as_ref().is_some_and(|worker| !worker.gpus.is_empty());
    let (has_thread, result) = (needs_thread(process), handle(process));
    // SAFETY: `run_thread` takes no argument.
    let start = || unsafe { threads::spawn(run_thread, ptr::null_mut()) };
    if !has_thread && needs_thread(process) && start().is_none() {
        stderr::warn("cannot start the guard's thread, so this process is neither paused nor spilled");
    }
    result
}

extern "C" fn run_thread(_: *mut c_void) -> *mut c_void {
    // SAFETY: the name ends in a NUL.
    unsafe { libc::syscall(libc::SYS_prctl, libc::PR_SET_NAME, c"aliquot-guard".as_ptr()) };
    let Ok(limits) = Limits::open(Paths::IN_CONTAINER.limits) else { return ptr::null_mut() };
    let argument = ptr::null_mut();
    let driver = Driver {
        call: Call::other(),
        client: 0,
        fd: -1,
        request: 0,
        argument,
        ioctl: &kernel,
        watched: None,
    };
    loop {
        let seen = limits.version();
        let wake = State::with_process(|process| work::round(process, driver, &System, now())).flatten();
        limits.wait_for_change(seen, wake.map(|wake| wake.saturating_sub(now())));
    }
}

fn guarded(driver: Driver<'_>) -> Reply {
    match State::with_process(|process| with_thread(process, |process| dispatch::handle(process, driver))) {
        Some(Outcome::Done(reply)) => reply,
        Some(Outcome::NeedsMemory(reply, request)) => wait_for_memory(driver, request).unwrap_or(reply),
        None => without_ledger(driver),
    }
}

/// Sleeps without the mutex between retries, so that the process's other threads can use the driver meanwhile.
#[cold]
#[inline(never)]
fn wait_for_memory(driver: Driver<'_>, request: PostedRequest) -> Option<Reply> {
    let mut retries = Retries::new(request);
    loop {
        pause(RETRY_INTERVAL);
        let try_again = |process: &mut Process| retries.try_again(process, driver);
        if let Some(reply) = State::with_process(|process| with_thread(process, try_again))? {
            return Some(reply);
        }
    }
}

/// A process that cannot open the ledger gets no video memory, because its limit could not be enforced.
fn without_ledger(driver: Driver<'_>) -> Reply {
    match driver.call.kind {
        Kind::AllocVideoMemory(_) | Kind::Unreadable | Kind::Dup | Kind::Import { .. } => {
            stderr::warn("GPU memory refused: /run/aliquot is missing or damaged; restart the container");
            driver.refuse()
        }
        _ => driver.forward(),
    }
}
