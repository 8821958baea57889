//! Starts threads without making libpthread a dependency, which every program of every container would have to load.

use core::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr,
};

/// Beyond this many threads, page faults get no faster.
const MOST_HELPERS: usize = 12;

pub(crate) type Start = extern "C" fn(*mut c_void) -> *mut c_void;

/// Both are null if glibc is older than 2.34 and the program itself does not use threads.
#[repr(C)]
struct Functions {
    create: Option<unsafe extern "C" fn(*mut libc::pthread_t, *const c_void, Start, *mut c_void) -> c_int>,
    join: Option<unsafe extern "C" fn(libc::pthread_t, *mut *mut c_void) -> c_int>,
}

// Stable Rust has no other way to name a weak symbol.
core::arch::global_asm!(
    ".weak pthread_create, pthread_join",
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    ".globl ALIQUOT_PTHREAD",
    ".hidden ALIQUOT_PTHREAD",
    "ALIQUOT_PTHREAD: .quad pthread_create, pthread_join",
    ".popsection",
);

unsafe extern "C" {
    safe static ALIQUOT_PTHREAD: Functions;
}

/// The new thread has all signals blocked, so that the program's handlers run where they did before.
///
/// # Safety
/// `argument` is what `start` expects, and stays valid while the thread runs.
pub(crate) unsafe fn spawn(start: Start, argument: *mut c_void) -> Option<libc::pthread_t> {
    let (create, mut thread) = (ALIQUOT_PTHREAD.create?, 0);
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read, and the caller vouches for `argument`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let error = create(&raw mut thread, ptr::null(), start, argument);
        libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        (error == 0).then_some(thread)
    }
}

/// Runs `work` on this thread and on helpers, at most `count` times at once.
pub(crate) fn run_together(count: usize, mut work: &(dyn Fn() + Sync)) {
    extern "C" fn help(work: *mut c_void) -> *mut c_void {
        // SAFETY: this is the reference below, whose owner joins every helper before it returns.
        let work = unsafe { *work.cast::<&(dyn Fn() + Sync)>() };
        work();
        ptr::null_mut()
    }

    let Some(join) = ALIQUOT_PTHREAD.join else { return };
    let mut helpers = [None; MOST_HELPERS];
    for helper in helpers.iter_mut().take(count.saturating_sub(1)) {
        // SAFETY: `help` takes a pointer to this reference, and is joined below.
        *helper = unsafe { spawn(help, (&raw mut work).cast()) };
    }
    work();
    for helper in helpers.into_iter().flatten() {
        // SAFETY: the thread was started above, and is joined once.
        unsafe { join(helper, ptr::null_mut()) };
    }
}
