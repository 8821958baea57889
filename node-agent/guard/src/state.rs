//! The guard's global state, behind a mutex that is safe across a fork.

use core::{
    cell::UnsafeCell,
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering},
};

use aliquot_ledger::Paths;

use crate::process::Process;

/// The guard's state for this process, in memory that the kernel zeroes in a forked child. All zeros is an unlocked
/// mutex and no `Process`, so the child starts afresh even if another thread held the mutex during the fork.
pub(crate) struct State {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    opened: UnsafeCell<bool>,
    process: UnsafeCell<MaybeUninit<Process>>,
}

/// Whether this process may spill or be paused. If not, calls that matter only to the mover need not take the mutex.
static HAS_WORKER: AtomicBool = AtomicBool::new(false);

impl State {
    pub(crate) fn has_worker() -> bool {
        HAS_WORKER.load(Ordering::Relaxed)
    }

    pub(crate) fn with_process<T>(work: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let state = Self::get()?;
        // SAFETY: the mutex is zeroed or was made by these same functions, and never moves.
        unsafe { libc::pthread_mutex_lock(state.mutex.get()) };
        // SAFETY: the mutex makes this thread the only one to touch the two cells.
        let (opened, process) = unsafe { (&mut *state.opened.get(), &mut *state.process.get()) };
        if !*opened && let Ok(new) = Process::open(Paths::IN_CONTAINER) {
            HAS_WORKER.store(process.write(new).worker.is_some(), Ordering::Relaxed);
            *opened = true;
        }
        // SAFETY: `opened` is set only after `process` is written.
        let result = opened.then(|| work(unsafe { process.assume_init_mut() }));
        // SAFETY: this thread locked it above.
        unsafe { libc::pthread_mutex_unlock(state.mutex.get()) };
        result
    }

    fn get() -> Option<&'static Self> {
        static STATE: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());
        if STATE.load(Ordering::Acquire).is_null() {
            let (size, protection) = (size_of::<Self>(), libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: the kernel picks the address. The mapping is unmapped only if no other thread has seen it.
            unsafe {
                let new = libc::mmap(
                    ptr::null_mut(),
                    size,
                    protection,
                    libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                    -1,
                    0,
                );
                if new == libc::MAP_FAILED {
                    return None;
                }
                if libc::madvise(new, size, libc::MADV_WIPEONFORK) != 0
                    || STATE
                        .compare_exchange(ptr::null_mut(), new.cast(), Ordering::AcqRel, Ordering::Acquire)
                        .is_err()
                {
                    libc::munmap(new, size);
                }
            }
        }
        // SAFETY: a published mapping is never unmapped, and zeros are a valid `State`.
        unsafe { STATE.load(Ordering::Acquire).as_ref() }
    }
}
