//! The guard's few messages, which appear in the container's log.

use core::fmt::{self, Write};

struct Stderr;

impl Write for Stderr {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the pointer and length are those of one string.
        unsafe { libc::syscall(libc::SYS_write, libc::STDERR_FILENO, text.as_ptr(), text.len()) };
        Ok(())
    }
}

pub(crate) fn warn(message: impl fmt::Display) {
    _ = writeln!(Stderr, "aliquot: {message}");
}
