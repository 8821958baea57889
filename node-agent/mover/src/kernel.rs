//! The calls through which the mover reaches the driver.

use core::{
    ffi::c_int,
    fmt::{self, Write},
    ptr,
};

use crate::error::errno;

/// The caller supplies `ioctl`, because it has replaced libc's function and knows the way past it.
/// An error is an errno.
pub trait Kernel {
    /// # Safety
    /// `argument` is what the driver expects for `request`, and the pointers in it are valid.
    unsafe fn ioctl(&self, fd: c_int, request: u32, argument: *mut u8) -> Result<(), i32>;

    /// Opens the device behind `fd` again. The caller closes the new descriptor.
    fn reopen(&self, fd: c_int) -> Result<c_int, i32> {
        let mut path = Path { bytes: [0; 32], length: 0 };
        write!(path, "/proc/self/fd/{fd}\0").map_err(|_| libc::ENAMETOOLONG)?;
        // SAFETY: the path ends in a zero.
        match unsafe { libc::open(path.bytes.as_ptr().cast(), libc::O_RDWR | libc::O_CLOEXEC) } {
            -1 => Err(errno()),
            new => Ok(new),
        }
    }

    /// May run `work` on up to `most_threads` threads at once, and returns when all have finished. The work only makes
    /// a move faster, so it need not be done.
    fn speed_up(&self, _most_threads: usize, _work: &(dyn Fn() + Sync)) {}

    /// Gives the GPU 100 µs or more to make progress.
    fn wait_for_gpu(&self) {
        let time = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
        // SAFETY: the time is valid, and the remainder is not asked for.
        unsafe { libc::nanosleep(&raw const time, ptr::null_mut()) };
    }
}

/// A short path that needs no heap.
struct Path {
    bytes: [u8; 32],
    length: usize,
}

impl Write for Path {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.length + text.len();
        self.bytes.get_mut(self.length..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.length = end;
        Ok(())
    }
}
