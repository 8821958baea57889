//! Memory that is mapped into the process, and shared with the GPU.

use alloc::vec::Vec;
use core::{
    ffi::c_int,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    error::{Cause, Failure, try_push},
    kernel::Kernel,
};

/// What one thread faults in at a time.
const CHUNK: usize = 32 << 20;

/// Faults the pages in on several threads. The driver would do it on one, which is most of the time of a move.
pub(crate) fn prefault<'a>(
    kernel: &dyn Kernel,
    all: &(impl Iterator<Item = &'a Pages> + Clone),
) -> Result<(), Failure> {
    let mut chunks = Vec::new();
    for pages in all.clone() {
        for offset in (0..pages.length).step_by(CHUNK) {
            try_push(
                &mut chunks,
                (pages.start.expose_provenance() + offset, CHUNK.min(pages.length - offset)),
            )?;
        }
    }
    let next = AtomicUsize::new(0);
    kernel.speed_up(chunks.len(), &|| {
        while let Some(&(start, length)) = chunks.get(next.fetch_add(1, Relaxed)) {
            // SAFETY: the range lies in one of the mappings, and the advice does not change its contents.
            unsafe {
                libc::madvise(ptr::with_exposed_provenance_mut(start), length, libc::MADV_POPULATE_WRITE)
            };
        }
    });
    Ok(())
}

/// It is unmapped when dropped. The GPU may write to it at any time, so it is never held as a Rust reference.
pub(crate) struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Pages {}

impl Pages {
    /// Ordinary memory, which is charged to the container's memory cgroup.
    pub(crate) fn anonymous(bytes: u64) -> Result<Self, Failure> {
        let failure = |cause: Cause| cause.in_step("reserve host memory");
        let length = usize::try_from(bytes).map_err(|_| failure(Cause::OutOfMemory))?;
        let pages = Self::map(length, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1).map_err(failure)?;
        // Huge pages only make the move faster, so a kernel may refuse them.
        _ = pages.advise(libc::MADV_HUGEPAGE);
        // A fork would otherwise copy every pinned page.
        pages.advise(libc::MADV_DONTFORK).map_err(failure)?;
        Ok(pages)
    }

    /// Whatever the driver has attached to `fd`.
    pub(crate) fn of_device(fd: c_int, length: usize) -> Result<Self, Cause> {
        Self::map(length, libc::MAP_SHARED, fd)
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.length as u64
    }

    /// `None` if the word lies outside the pages.
    pub(crate) fn read(&self, offset: usize) -> Option<u32> {
        // SAFETY: `word` checked the bounds and the alignment.
        self.word(offset).map(|word| unsafe { word.read_volatile() })
    }

    /// Leaves out the words that lie outside the pages.
    pub(crate) fn write(&self, offset: usize, values: &[u32]) {
        for (offset, &value) in (offset..).step_by(4).zip(values) {
            if let Some(word) = self.word(offset) {
                // SAFETY: as in `read`.
                unsafe { word.write_volatile(value) }
            }
        }
    }

    fn word(&self, offset: usize) -> Option<*mut u32> {
        (offset.is_multiple_of(4) && offset.checked_add(4)? <= self.length)
            .then(|| self.start.wrapping_add(offset).cast())
    }

    fn map(length: usize, flags: c_int, fd: c_int) -> Result<Self, Cause> {
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) }
        {
            libc::MAP_FAILED => Err(Cause::last_errno()),
            start => Ok(Self { start: start.cast(), length }),
        }
    }

    fn advise(&self, advice: c_int) -> Result<(), Cause> {
        // SAFETY: the range is this mapping, and neither kind of advice changes its contents.
        match unsafe { libc::madvise(self.start.cast(), self.length, advice) } {
            0 => Ok(()),
            _ => Err(Cause::last_errno()),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping exists. Pages that the driver has pinned stay valid for the GPU.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
