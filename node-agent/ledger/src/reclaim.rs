//! Reclaim requests: a guard asks the agent to free memory on one GPU, because the GPU is too full for an allocation
//! that is within the container's request. A container that may spill can also ask for more than its request.

use core::{mem::offset_of, sync::atomic::Ordering::SeqCst};

use crate::{
    budget::Ledger,
    gpu::{GPUS, Gpu},
    layout::{ExtendedLayout, ReclaimEntry},
};

/// The latest reclaim request for one GPU. The tenant can write it, so it is a hint that the agent must check.
///
/// A waiting process posts its request again every 50 ms, with a new number. A request whose number has stopped
/// changing was left by a process that died while it waited. When several processes wait for the same GPU, the
/// entry shows the one that posted last, and may be empty for 50 ms after that one has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReclaimRequest {
    /// The GPU's UUID as a number, or 0 if the guard could not learn it.
    pub gpu: u128,
    /// The size of the allocation that is waiting.
    pub bytes: u64,
    /// The value of the header's `claims` counter when the request was last posted.
    pub number: u64,
}

impl ReclaimRequest {
    /// Reads the open requests with one call of `read_at`, which fills a buffer from an offset of the ledger.
    /// The shorter ledger of an older release has none.
    pub fn read_all(read_at: impl Fn(&mut [u8], u64) -> Option<()>) -> impl Iterator<Item = Self> {
        let mut entries = [[[0; 8]; size_of::<ReclaimEntry>() / 8]; GPUS];
        let offset = offset_of!(ExtendedLayout, reclaim_requests) as u64;
        let read = read_at(entries.as_flattened_mut().as_flattened_mut(), offset);
        read.map(|()| entries).into_iter().flatten().filter_map(|entry| {
            let [bytes, number, high, low] = entry.map(u64::from_ne_bytes);
            (bytes > 0).then_some(Self { gpu: u128::from(high) << 64 | u128::from(low), bytes, number })
        })
    }
}

impl Ledger {
    /// Asks the agent to free `bytes` on a GPU, whose `uuid` is 0 if unknown. Returns the request's number.
    #[expect(clippy::cast_possible_truncation, reason = "the UUID is stored as two halves")]
    pub fn post_reclaim_request(&self, gpu: Gpu, uuid: u128, bytes: u64) -> u64 {
        let Some(entry) = self.reclaim_entry(gpu) else { return self.post_claim(bytes) };
        // A process that could not learn the UUID keeps the one that another process wrote.
        if uuid != 0 {
            entry.uuid[0].store((uuid >> 64) as u64, SeqCst);
            entry.uuid[1].store(uuid as u64, SeqCst);
        }
        // The entry comes before the header, so that an agent that sees the counter change also sees the GPU.
        entry.number.store(self.layout.header.reclaim_count.load(SeqCst).wrapping_add(1), SeqCst);
        entry.bytes.store(bytes, SeqCst);
        let number = self.post_claim(bytes);
        // Another process may have taken the expected number in between.
        entry.number.store(number, SeqCst);
        number
    }

    /// Ends the request that was last posted with this number. A request that another thread or process has posted
    /// since then stays, both in the header and in the GPU's entry.
    pub fn withdraw_reclaim_request(&self, gpu: Gpu, number: u64) {
        if self.layout.header.reclaim_count.load(SeqCst) == number {
            self.withdraw_claim();
        }
        if let Some(entry) = self.reclaim_entry(gpu).filter(|entry| entry.number.load(SeqCst) == number) {
            entry.bytes.store(0, SeqCst);
        }
    }

    /// Posts a reclaim request in the header only, where it names no GPU. Returns the request's number.
    pub fn post_claim(&self, bytes: u64) -> u64 {
        let header = &self.layout.header;
        header.reclaim_bytes.store(bytes, SeqCst);
        header.reclaim_count.fetch_add(1, SeqCst).wrapping_add(1)
    }

    /// Clears the header's reclaim request. A process that is still waiting posts its own again.
    pub fn withdraw_claim(&self) {
        self.layout.header.reclaim_bytes.store(0, SeqCst);
    }

    fn reclaim_entry(&self, gpu: Gpu) -> Option<&ReclaimEntry> {
        self.extended.as_ref().map(|layout| gpu.pick(&layout.reclaim_requests))
    }
}
