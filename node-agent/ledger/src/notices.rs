//! The ledger's header as the agent reads it: what the container's guards have refused, and what they wait for.

use crate::layout::Header;

/// A copy of the ledger's header. The tenant can write it, so the agent treats every field as a hint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notices {
    /// How many allocations were refused for exceeding the limit.
    pub refusals: u64,
    /// The size of the latest refused allocation.
    pub refused_bytes: u64,
    /// The container's usage when that allocation was refused.
    pub used_at_refusal: u64,
    /// How many times a reclaim request has been posted, which is also the number of the latest one. A guard posts one
    /// when a GPU is too full for an allocation that is within the container's request. Despite its name, this field
    /// has nothing to do with Kubernetes resource claims.
    pub claims: u64,
    /// The size of the latest reclaim request, or 0 once it has been withdrawn.
    pub claimed_bytes: u64,
}

impl Notices {
    pub const SIZE: usize = size_of::<Header>();

    /// Decodes the start of a ledger. The agent reads the file and does not map it, because a tenant that
    /// truncated a mapped file would crash the agent.
    pub fn from_bytes(bytes: &[u8; Self::SIZE]) -> Self {
        let mut words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        let [refusals, refused_bytes, used_at_refusal, claims, claimed_bytes] =
            core::array::from_fn(|_| words.next().unwrap_or(0));
        Self { refusals, refused_bytes, used_at_refusal, claims, claimed_bytes }
    }
}
