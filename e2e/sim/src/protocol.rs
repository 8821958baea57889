//! The requests that the simulated libraries, and tests, send to the daemon's socket. Each request and its answer
//! are one line of JSON, on a connection of their own.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, IoSlice},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The daemon's socket as a container sees it. On the node, it and the device files are in the daemon's folder.
pub const SOCKET: &str = "/dev/nvidia-sim";
pub const CONTROL_DEVICE: &str = "/dev/nvidiactl";

pub const MIB: u64 = 1 << 20;
/// The GPU memory that the driver keeps for itself, as on an H100.
pub const RESERVED: u64 = 480 * MIB;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Carries a seccomp listener. Answered with `()`.
    Attach,
    /// Answered with a [`Machine`].
    Describe,
    /// Answered with a list of (PID, bytes).
    Processes { gpu: u32 },
    /// Answered with each drawing process's PID, and whether it computes as well.
    Drawing,
    /// Sets a cgroup's (soft, hard) limit if `set` is given. Answered with its (soft, hard, used), or NVML's error.
    Limits { gpu: u32, cgroup: String, set: Option<(u64, u64)> },
    /// Answered with the sum of the soft limits of all cgroups, including cgroups that no longer exist.
    Reserved,
    /// Answered with the PIDs of the processes that have host memory mapped into a CUDA context.
    Spilled,
    /// Answered with each context's (PID, GPU, time slice in microseconds).
    Slices,
    /// Records a kernel launch. `sm_groups` has a bit for each SM group that it runs on. Answered with `()`.
    Launch { gpu: u32, sm_groups: u64, endless: bool },
    /// Answered with the PID of each process that has an endless kernel on the GPU, and its percent of the last second.
    Busy { gpu: u32 },
    /// Copies between the sender's buffer and its address space on the GPU. Answered with a [`Copied`].
    Copy { client: u32, space: u64, address: u64, buffer: u64, bytes: u64, to_gpu: bool },
    /// Answered with the (PID, GPU, SM groups) of each live process's last kernel.
    Launches,
    /// Replaces these fields of the [`Machine`]. Answered with `()`.
    Change(serde_json::Map<String, serde_json::Value>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Copied {
    Done,
    /// The process's channels are paused, so it must ask again.
    Paused,
    /// Nothing is mapped at the address.
    Fault,
}

/// The simulated node's driver and GPUs. A GPU's index in `uuids` is also the N of its `/dev/nvidiaN`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub driver_version: String,
    pub gpu_mebibytes: u64,
    pub uuids: Vec<String>,
    /// What the MPS server takes of each GPU.
    #[serde(default = "mps_server_on_an_h100")]
    pub mps_server_mebibytes: u64,
    #[serde(default)]
    pub faults: Vec<Fault>,
    /// Faults of single GPUs, by index. For example, `{"Change": {"gpu_faults": {"1": "Hangs"}}}` sets one, and
    /// `{"Change": {"gpu_faults": {}}}` lifts them all.
    #[serde(default)]
    pub gpu_faults: BTreeMap<u32, GpuFault>,
    /// Every (GPU, Xid) so far. To raise an Xid, replace this with a longer list.
    #[serde(default)]
    pub xids: Vec<(u32, u64)>,
    /// Each (GPU, NVML field, value) that is not 0.
    #[serde(default)]
    pub health_fields: Vec<(u32, u32, u32)>,
}

fn mps_server_on_an_h100() -> u64 {
    66
}

/// How NVML's calls on one GPU fail. Other GPUs, and CUDA programs, are not affected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuFault {
    /// They return `NVML_ERROR_GPU_IS_LOST`, as after the GPU has fallen off the bus.
    Lost,
    /// They return `NVML_ERROR_UNKNOWN`.
    Errs,
    /// They wait until the fault is lifted.
    Hangs,
}

/// A fault that affects the whole node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// NVML's calls wait until this is lifted.
    NvmlStalls,
    /// Every GPU reports that MIG is enabled.
    MigMode,
    /// NVML has no memory figures for any GPU, as on GB10.
    NoMemoryOfItsOwn,
    /// Every GPU's memory is a NUMA node, as on GH200.
    MemoryIsNumaNode,
    /// The GPUs have no green contexts, whatever the driver.
    NoGreenContexts,
    /// `cuDeviceTotalMem` learns the GPU's size without an `ioctl`, as it could from the driver's mapped page.
    CudaShowsWholeGpu,
    /// NVML does the same.
    NvmlShowsWholeGpu,
    /// The libraries make the system call themselves, so the guard sees nothing.
    BypassesLibc,
    /// Cgroup limits read back as set, and are not enforced.
    IgnoresLimits,
    /// Setting a cgroup limit succeeds, and changes nothing.
    DropsLimits,
    /// A channel that a process makes for itself leaves out the end of each copy.
    CopiesFallShort,
    /// The MPS server exits as soon as it has started.
    MpsServerCrashes,
    /// The MPS control daemon answers the flags of protocol 3 with its usage, whatever the driver.
    MpsLacksProtocol3,
}

impl Machine {
    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// A GPU that has been removed from `uuids` counts as lost.
    pub fn gpu_fault(&self, gpu: u32) -> Option<GpuFault> {
        self.uuid(gpu).map_or(Some(GpuFault::Lost), |_| self.gpu_faults.get(&gpu).copied())
    }

    pub fn uuid(&self, gpu: u32) -> Option<&str> {
        self.uuids.get(gpu as usize).map(String::as_str)
    }

    /// The UUID in binary form. `None` if the GPU is gone, or a test has replaced its UUID with other text.
    pub fn uuid_bytes(&self, gpu: u32) -> Option<[u8; 16]> {
        let digits = self.uuid(gpu)?.strip_prefix("GPU-")?.replace('-', "");
        u128::from_str_radix(&digits, 16).ok().map(u128::to_be_bytes)
    }

    pub fn branch(&self) -> u32 {
        self.driver_version.split('.').next().and_then(|branch| branch.parse().ok()).unwrap_or(0)
    }

    /// The GPUs whose device files this container was given.
    pub fn visible_gpus(&self) -> Vec<u32> {
        (0..).take(self.uuids.len()).filter(|gpu| Path::new(&format!("/dev/nvidia{gpu}")).exists()).collect()
    }
}

pub fn mps_folder() -> PathBuf {
    std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").map_or_else(|| "/tmp/nvidia-mps".into(), PathBuf::from)
}

impl Request {
    pub fn send<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.send_to(Path::new(SOCKET), &[])
    }

    pub fn send_to<T: DeserializeOwned>(
        &self,
        socket: &Path,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<T> {
        let stream = UnixStream::connect(socket)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        sendmsg(&stream, &[IoSlice::new(&serde_json::to_vec(self)?)], &mut ancillary, SendFlags::NOSIGNAL)?;
        let mut answer = String::new();
        BufReader::new(stream).read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }
}
