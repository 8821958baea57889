//! The limits file. The agent changes it in place, word by word, so a running process sees a resize at once.

use core::{
    ffi::CStr,
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
    },
};

use crate::system::{self, Errno, File, Mapping, Shareable};

/// The file is a whole page, so that later releases can add words in place.
pub const LIMITS_SIZE: u64 = 4096;

/// Names the layout of both this file and the ledger beside it.
const FORMAT: u64 = u64::from_le_bytes(*b"aliquot1");

#[repr(C)]
struct Words {
    format: AtomicU64,
    limit: AtomicU64,
    request: AtomicU64,
    /// The first byte of the control device that this container locks. Containers may share that device's inode.
    lock_base: AtomicU64,
    last_declined_claim: AtomicU64,
}

// SAFETY: every field is atomic.
unsafe impl Shareable for Words {}

pub struct Limits(Mapping<Words>);

impl Limits {
    /// The guard's view, which must not call the setters: its mapping is read-only.
    pub(crate) fn open(path: &CStr) -> Result<Self, Errno> {
        Self(Mapping::new(&File::open(path, false)?, false)?).if_known_format()
    }

    /// The agent's view of a file of [`LIMITS_SIZE`] bytes. One that is all zeros gets its header.
    pub fn open_for_writing(path: &CStr) -> Result<Self, Errno> {
        let words: Mapping<Words> = Mapping::new(&File::open(path, true)?, true)?;
        if words.format.load(Relaxed) == 0 {
            words.lock_base.store(u64::from(system::random()?) << 24, Relaxed);
            words.format.store(FORMAT, Release);
        }
        Self(words).if_known_format()
    }

    fn if_known_format(self) -> Result<Self, Errno> {
        if self.0.format.load(Relaxed) == FORMAT { Ok(self) } else { Err(Errno(libc::EPROTO)) }
    }

    /// Sets the bytes that the container is guaranteed, and may use at most, on each GPU.
    pub fn set(&self, request: u64, limit: u64) {
        self.0.request.store(request, Relaxed);
        self.0.limit.store(limit, Relaxed);
    }

    pub fn limit(&self) -> u64 {
        self.0.limit.load(Relaxed)
    }

    pub fn request(&self) -> u64 {
        self.0.request.load(Relaxed).min(self.limit())
    }

    /// Tells the processes that wait on this claim, or an earlier one, that no room is coming.
    pub fn decline(&self, claim: u64) {
        self.0.last_declined_claim.store(claim, Relaxed);
    }

    pub fn has_declined(&self, claim: u64) -> bool {
        self.0.last_declined_claim.load(Relaxed) >= claim
    }

    pub(crate) fn lock_base(&self) -> u64 {
        self.0.lock_base.load(Relaxed)
    }
}
