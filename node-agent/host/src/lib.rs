//! Every call that can block on the node: files, NVML, CUDA programs, MPS and signals. It decides nothing.
//!
//! This crate is internal to the node programs. Its public items may change in any release.
//!
//! The agent runs these calls on worker threads, so one that hangs holds up only itself.

pub mod agent_lock;
pub mod cgroups;
pub mod cuda;
pub mod files;
pub mod host_memory;
pub mod kill;
pub mod leftovers;
pub mod mps;
pub mod nvml;
pub mod plugin_socket;
pub mod processes;
pub mod proof;
pub mod store;
pub mod time_slices;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes a lock even if a thread has panicked under it. Enforcement that goes on is better than none.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for child processes from a worker thread. The MPS supervisor awaits the same calls in its own loop.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(work)
}
