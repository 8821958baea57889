//! An allocator that runs out when a test says so, on that test's thread alone.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr,
};

thread_local! {
    /// `None` means that there is no end to them.
    static ALLOCATIONS_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

#[global_allocator]
static HEAP: Heap = Heap;

struct Heap;

// SAFETY: each call either fails or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let left = ALLOCATIONS_LEFT.get();
        ALLOCATIONS_LEFT.set(left.map(|left| left.saturating_sub(1)));
        // SAFETY: the caller has kept the same contract.
        if left == Some(0) { ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `alloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Does `work` with a heap that serves this many allocations, or any number for `None`.
pub(crate) fn with_allocations<T>(count: Option<usize>, work: impl FnOnce() -> T) -> T {
    let outer = ALLOCATIONS_LEFT.replace(count);
    let result = work();
    ALLOCATIONS_LEFT.set(outer);
    result
}
