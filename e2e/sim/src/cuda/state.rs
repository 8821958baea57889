//! What the simulated libcuda keeps for a process: its driver client, its contexts and its MPS connection.

use std::{
    cell::RefCell,
    ffi::c_int,
    mem,
    sync::{Mutex, PoisonError},
};

use super::{
    errors::{INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, cuda_error},
    mps::Connection,
    sm_groups::WHOLE_GPU,
};
use crate::{
    protocol::MIB,
    rm::{Client, Device, Status, VIDEO_MEMORY_CLASS},
    uvm::Uvm,
};

/// The time slice that the real libcuda sets for each context, in microseconds.
const TIME_SLICE: u64 = 2048;

static CUDA: Mutex<Option<Cuda>> = Mutex::new(None);

thread_local! {
    /// The handles of this thread's contexts. The last is the current one.
    pub(super) static STACK: RefCell<Vec<usize>> = const { RefCell::new(vec![]) };
}

pub(super) struct Cuda {
    pub(super) client: Client,
    pub(super) uvm: Uvm,
    /// A context's handle is its index, counted from 1. The first are the devices' primary contexts.
    pub(super) contexts: Vec<Context>,
    pub(super) mps: Option<Connection>,
    /// The total memory that `cuMemGetInfo` reported first.
    pub(super) total: Option<u64>,
}

pub(super) struct Context {
    pub(super) ordinal: c_int,
    /// The SM groups of a green context. `None` for any other context.
    pub(super) sm_groups: Option<u64>,
    /// The driver's objects. A green context has none, and a primary one none until it is retained.
    objects: Vec<u32>,
}

/// The video memory that a new context asks for, before rounding. Under MPS, one small block is the
/// server's and is not allocated again.
fn context_allocations(under_mps: bool) -> Vec<u64> {
    [vec![0x42_0000, 0x44C_6880, 0x19C8_0000], vec![2 * MIB; if under_mps { 13 } else { 14 }]].concat()
}

impl Context {
    fn primary(ordinal: c_int) -> Self {
        Self { ordinal, sm_groups: None, objects: vec![] }
    }

    pub(super) fn runs_on(&self) -> u64 {
        self.sm_groups.unwrap_or(WHOLE_GPU)
    }
}

/// Connects to the driver, and to MPS if it is there. A second call does nothing.
pub(super) fn initialize() -> Result<(), c_int> {
    let mut cuda = CUDA.lock().unwrap_or_else(PoisonError::into_inner);
    cuda.take().map_or_else(Cuda::start, Ok).map(|started| *cuda = Some(started))
}

/// Runs a CUDA call and returns its status. Under MPS the call first waits for the server, and can fail with it.
pub(super) fn with_cuda(work: impl FnOnce(&mut Cuda) -> Result<(), c_int>) -> c_int {
    let mut cuda = CUDA.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(cuda) = cuda.as_mut() else { return NOT_INITIALIZED };
    cuda.report_to_mps("call").and_then(|()| work(cuda)).err().unwrap_or(0)
}

/// Runs a CUDA call on the device with this ordinal, or on the current context's device if none is given.
pub(super) fn on_device(
    ordinal: Option<c_int>,
    work: impl FnOnce(&mut Cuda, Device) -> Result<(), Status>,
) -> c_int {
    with_cuda(|cuda| {
        let ordinal = ordinal.unwrap_or_else(|| cuda.current().map_or(0, |context| context.ordinal));
        work(cuda, cuda.device(ordinal)?).map_err(cuda_error)
    })
}

impl Cuda {
    fn start() -> Result<Self, c_int> {
        let mut client = Client::connect().or(Err(NO_DEVICE))?;
        if let Ok(visible) = std::env::var("CUDA_VISIBLE_DEVICES") {
            let is_named = |uuid: &str| visible.split(',').any(|name| name == uuid);
            client.devices.retain(|device| client.machine.uuid(device.gpu).is_some_and(is_named));
        }
        let uvm = Uvm::open(&client).ok().filter(|_| !client.devices.is_empty()).ok_or(NO_DEVICE)?;
        let contexts = (0..).take(client.devices.len()).map(Context::primary).collect();
        Ok(Self { client, uvm, contexts, mps: Connection::open()?, total: None })
    }

    pub(super) fn device(&self, ordinal: c_int) -> Result<Device, c_int> {
        self.client.devices.get(ordinal.cast_unsigned() as usize).copied().ok_or(INVALID_DEVICE)
    }

    pub(super) fn report_to_mps(&mut self, event: &str) -> Result<(), c_int> {
        self.mps.as_mut().map_or(Ok(()), |mps| mps.report(event))
    }

    pub(super) fn current(&self) -> Result<&Context, c_int> {
        self.context(current_handle())
    }

    pub(super) fn context(&self, handle: usize) -> Result<&Context, c_int> {
        self.contexts.get(handle.wrapping_sub(1)).ok_or(INVALID_CONTEXT)
    }

    pub(super) fn retain_primary(&mut self, ordinal: c_int) -> Result<usize, c_int> {
        let handle = self.device(ordinal).map(|_| ordinal.cast_unsigned() as usize + 1)?;
        self.activate(handle).map(|()| handle)
    }

    pub(super) fn add_context(&mut self, ordinal: c_int, sm_groups: Option<u64>) -> usize {
        self.contexts.push(Context { sm_groups, ..Context::primary(ordinal) });
        self.contexts.len()
    }

    /// Creates the context's memory and channel group in the driver, unless it has them already.
    pub(super) fn activate(&mut self, handle: usize) -> Result<(), c_int> {
        let context = self.context(handle)?;
        if !context.objects.is_empty() {
            return Ok(());
        }
        let device = self.device(context.ordinal)?;
        self.report_to_mps("context")?;
        let objects = &mut self.contexts[handle - 1].objects;
        objects.push(self.client.alloc_address_space(device).map_err(cuda_error)?);
        for bytes in context_allocations(self.mps.is_some()) {
            objects.push(self.client.alloc_memory(device, VIDEO_MEMORY_CLASS, bytes).map_err(cuda_error)?);
        }
        let channels = self.client.alloc_channel_group(device).map_err(cuda_error)?;
        objects.push(channels);
        objects.extend(self.client.start_channels(device, channels).map_err(cuda_error)?);
        if self.mps.is_some() {
            Ok(())
        } else {
            self.client.set_time_slice(channels, TIME_SLICE).map_err(cuda_error)
        }
    }

    pub(super) fn deactivate(&mut self, handle: usize) -> Result<(), c_int> {
        let device = self.device(self.context(handle)?.ordinal)?;
        let objects = mem::take(&mut self.contexts[handle - 1].objects);
        objects.into_iter().try_for_each(|object| self.client.free(device, object)).map_err(cuda_error)
    }
}

pub(super) fn current_handle() -> usize {
    STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_asks_for_what_the_real_one_was_recorded_asking() {
        let recordings = [
            (include_str!("../../../recordings/paths.txt"), false),
            (include_str!("../../../recordings/paths-under-mps.txt"), true),
        ];
        for (recording, under_mps) in recordings {
            let size_asked = |line: &str| {
                let buffer = |field: usize| hex::decode(line.split(' ').nth(field)?.split_once(':')?.1).ok();
                let is_video_memory = line.split(' ').nth(3)? == "2b"
                    && *buffer(4)?.get(12)? == 0x40
                    && *buffer(4)?.get(13)? == 0;
                is_video_memory.then(|| Some(u64::from_le_bytes(*buffer(6)?.get(64..)?.first_chunk()?)))?
            };
            let start = recording.lines().take_while(|line| !line.starts_with("mark start"));
            let (mut recorded, mut simulated) =
                (start.filter_map(size_asked).collect::<Vec<_>>(), context_allocations(under_mps));
            recorded.sort_unstable();
            simulated.sort_unstable();
            assert_eq!(simulated, recorded);
        }
    }
}
