//! How the shared files number a node's GPUs.

/// The most GPUs that the NVIDIA driver supports on one node.
pub(crate) const GPUS: usize = 32;

/// The kernel driver's instance number of a GPU. It need not equal NVML's index or the N of `/dev/nvidiaN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gpu(u8);

/// The low half of a GPU's UUID. The agent does not know instance numbers, so it and the guard name a GPU by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuTag(pub(crate) u64);

impl GpuTag {
    #[expect(clippy::cast_possible_truncation, reason = "half of a hash tells a node's GPUs apart")]
    pub fn of(uuid: u128) -> Self {
        Self(uuid as u64)
    }
}

impl Gpu {
    pub fn new(instance: u32) -> Option<Self> {
        u8::try_from(instance).ok().filter(|&instance| usize::from(instance) < GPUS).map(Self)
    }

    pub fn instance(self) -> u32 {
        self.0.into()
    }

    /// Returns this GPU's element of an array that has one for each GPU.
    #[expect(clippy::indexing_slicing, reason = "the remainder is below the length")]
    pub(crate) fn pick<T>(self, each_gpu: &[T; GPUS]) -> &T {
        &each_gpu[usize::from(self.0) % GPUS]
    }
}
