//! The system calls behind the ledger.
//!
//! They bypass libc's wrappers, which are cancellation points, may be interposed by the tenant, and in part
//! need symbol versions that an old image lacks.

use core::{
    ffi::{CStr, c_int, c_long, c_short},
    ops::Deref,
    ptr::{self, NonNull},
    sync::atomic::AtomicU32,
    time::Duration,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

fn checked(result: c_long) -> Result<c_long, Errno> {
    // SAFETY: libc gives each thread a valid errno location.
    if result == -1 { Err(Errno(unsafe { *libc::__errno_location() })) } else { Ok(result) }
}

/// How often, and at what interval, a process tries again while another one is using the ledger. That normally takes
/// microseconds, but the other process may be descheduled or stopped, so these allow 2 s.
pub(crate) const CONTENTION_ATTEMPTS: u32 = 10_000;
pub(crate) const CONTENTION_DELAY: Duration = Duration::from_micros(200);

/// The time since the node's boot, which is also the agent's clock.
pub fn now() -> Duration {
    let mut time = timespec(Duration::ZERO);
    // SAFETY: the kernel writes one `timespec`.
    unsafe { libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_BOOTTIME, &raw mut time) };
    Duration::from_secs(time.tv_sec.cast_unsigned())
        .saturating_add(Duration::from_nanos(time.tv_nsec.cast_unsigned()))
}

fn timespec(time: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: time.as_secs().try_into().unwrap_or(c_long::MAX),
        tv_nsec: time.subsec_nanos().into(),
    }
}

/// Sleeps while a word of a shared file is `seen`, until it is woken or `timeout` has passed.
pub(crate) fn wait_on(word: &AtomicU32, seen: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, seen, timeout) };
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
}

/// Sleeps for the whole of `length`. Callers measure their timeouts in sleeps, so signals, such as a profiler's
/// timer, must not shorten it.
pub fn pause(length: Duration) {
    let time = timespec(now().saturating_add(length));
    let (clock, flags) = (libc::CLOCK_BOOTTIME, libc::TIMER_ABSTIME);
    // SAFETY: the kernel only reads `time`; the remainder pointer may be null.
    let sleep =
        || unsafe { libc::syscall(libc::SYS_clock_nanosleep, clock, flags, &raw const time, 0_usize) };
    while checked(sleep()) == Err(Errno(libc::EINTR)) {}
}

pub(crate) fn random() -> Result<u32, Errno> {
    let mut value = 0_u32;
    // SAFETY: the kernel writes at most the four bytes of `value`.
    checked(unsafe { libc::syscall(libc::SYS_getrandom, &raw mut value, size_of_val(&value), 0) })?;
    Ok(value)
}

/// An open-file-description lock on one byte. The kernel drops it when the last descriptor and the last mapping
/// of that description are gone, however the process ends. This is how the ledger detects exits and closes.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    None,
}

impl Lock {
    /// Takes, converts or drops the lock without waiting. Returns false if a conflicting lock is held.
    pub(crate) fn set(self, fd: c_int, byte: u64) -> Result<bool, Errno> {
        match self.request(fd, libc::F_OFD_SETLK, byte) {
            Err(Errno(libc::EAGAIN | libc::EACCES)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// If another description of the file has a lock on the byte, returns the first byte after that lock.
    pub(crate) fn held_until(fd: c_int, byte: u64) -> Result<Option<u64>, Errno> {
        let found = Self::Exclusive.request(fd, libc::F_OFD_GETLK, byte)?;
        Ok((c_int::from(found.l_type) != libc::F_UNLCK)
            .then(|| found.l_start.saturating_add(found.l_len).cast_unsigned()))
    }

    #[expect(clippy::cast_possible_truncation, reason = "the lock types are 0, 1 and 2")]
    fn request(self, fd: c_int, command: c_int, byte: u64) -> Result<libc::flock, Errno> {
        let kind = match self {
            Self::Shared => libc::F_RDLCK,
            Self::Exclusive => libc::F_WRLCK,
            Self::None => libc::F_UNLCK,
        };
        let mut lock = libc::flock {
            l_type: kind as c_short,
            l_whence: 0,
            l_start: byte.cast_signed(),
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take a pointer to one `flock`.
        checked(unsafe { libc::syscall(libc::SYS_fcntl, fd, command, &raw mut lock) })?;
        Ok(lock)
    }
}

/// An exclusive lock on one byte of a file, which keeps the container's other processes out until it is dropped.
pub(crate) struct HeldLock(File, u64);

impl HeldLock {
    pub(crate) fn take(path: &CStr, byte: u64) -> Result<Self, Errno> {
        let file = File::open(path, true)?;
        for _ in 0..CONTENTION_ATTEMPTS {
            if Lock::Exclusive.set(file.fd(), byte)? {
                return Ok(Self(file, byte));
            }
            pause(CONTENTION_DELAY);
        }
        Err(Errno(libc::EBUSY))
    }
}

impl Drop for HeldLock {
    fn drop(&mut self) {
        // Closing is not enough: another thread may have forked, and the child would keep the lock.
        _ = Lock::None.set(self.0.fd(), self.1);
    }
}

pub(crate) struct File(c_int);

impl File {
    pub(crate) fn open(path: &CStr, writable: bool) -> Result<Self, Errno> {
        Self::open_with(path, writable, 0)
    }

    /// Fails with `EWOULDBLOCK` if another process has a lease on the file. An ordinary open would wait for the
    /// lease's holder, for 45 s by default.
    pub(crate) fn open_nonblocking(path: &CStr, writable: bool) -> Result<Self, Errno> {
        Self::open_with(path, writable, libc::O_NONBLOCK)
    }

    fn open_with(path: &CStr, writable: bool, flags: c_int) -> Result<Self, Errno> {
        let flags = flags | libc::O_CLOEXEC | if writable { libc::O_RDWR } else { libc::O_RDONLY };
        // SAFETY: `path` ends in a NUL.
        let fd = checked(unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) })?;
        fd.try_into().map(Self).map_err(|_| Errno(libc::EBADF))
    }

    pub(crate) fn fd(&self) -> c_int {
        self.0
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: this value is the descriptor's only owner.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// A layout that other processes may change at any moment.
///
/// # Safety
/// The type consists of atomic integers only, so that any bytes are a valid value.
pub(crate) unsafe trait Shareable: Sync {}

/// A file mapped as a `T`. The mapping keeps the open file description alive, and with it the description's locks.
pub(crate) struct Mapping<T: Shareable>(NonNull<T>);

impl<T: Shareable> Mapping<T> {
    pub(crate) fn new(file: &File, writable: bool) -> Result<Self, Errno> {
        // SAFETY: no memory is involved.
        let length = checked(unsafe { libc::syscall(libc::SYS_lseek, file.0, 0_i64, libc::SEEK_END) })?;
        if !usize::try_from(length).is_ok_and(|length| length >= size_of::<T>()) {
            return Err(Errno(libc::ENODATA));
        }
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let address = checked(unsafe {
            libc::syscall(
                libc::SYS_mmap,
                0_usize,
                size_of::<T>(),
                protection,
                libc::MAP_SHARED,
                file.0,
                0_i64,
            )
        })?;
        NonNull::new(address as *mut T).map(Self).ok_or(Errno(libc::ENOMEM))
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, covers a `T` and lasts as long as `self`; any bytes are a valid `T`.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`, so none is left.
        unsafe { libc::syscall(libc::SYS_munmap, self.0.as_ptr(), size_of::<T>()) };
    }
}

// SAFETY: a mapping belongs to the process, not to a thread, and hands out only `&T` of a `Sync` type.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}
