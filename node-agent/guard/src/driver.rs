//! Calls into the kernel driver: forwarding the program's call, and the few calls that the guard makes itself.

use core::ffi::c_int;

use crate::call::{CONTROL, Call, FB_GET_INFO, FREE, NVIDIA, SET_TIME_SLICE};

pub(crate) const OK: u32 = 0;
pub(crate) const OUT_OF_MEMORY: u32 = 0x51;

// Control commands on a memory object (`NV0041_CTRL_CMD_*`).
const GET_SURFACE_INFO: u32 = 0x41_0110;
const SET_TAG: u32 = 0x41_0120;
const GET_TAG: u32 = 0x41_0121;
/// `NV2080_CTRL_CMD_GPU_GET_GID_INFO`, a control command on a subdevice. It needs no privilege.
const GET_GID_INFO: u32 = 0x2080_014A;

/// What an `ioctl` returns, or its error number.
pub(crate) type Reply = Result<c_int, c_int>;

/// An intercepted call, with what is needed to forward it.
#[derive(Clone, Copy)]
pub(crate) struct Driver<'a> {
    pub(crate) call: Call,
    /// The client in whose name the guard makes its own calls.
    pub(crate) client: u32,
    pub(crate) fd: c_int,
    pub(crate) request: u32,
    pub(crate) argument: *mut u8,
    pub(crate) ioctl: &'a dyn Fn(c_int, u32, *mut u8) -> Reply,
    pub(crate) watched: Option<Watched<'a>>,
}

/// The same call as `aliquot_mover` decodes it. Only a process that may spill or be paused has a mover.
#[derive(Clone, Copy)]
pub(crate) struct Watched<'a> {
    pub(crate) call: &'a aliquot_mover::Call,
    pub(crate) kernel: &'a dyn aliquot_mover::Kernel,
}

impl Driver<'_> {
    pub(crate) fn forward(self) -> Reply {
        (self.ioctl)(self.fd, self.request, self.argument)
    }

    /// The driver reports most failures in a status field, not as the system call's result.
    pub(crate) fn succeeded(self, reply: Reply) -> bool {
        reply.is_ok() && self.call.status() == Some(OK)
    }

    pub(crate) fn is_out_of_memory(self, reply: Reply) -> bool {
        reply.is_ok() && self.call.status() == Some(OUT_OF_MEMORY)
    }

    /// Answers as the driver does when the GPU is full, so that CUDA gives its ordinary error.
    pub(crate) fn refuse(self) -> Reply {
        self.call.set_status(OUT_OF_MEMORY);
        self.call.status().map(|_| 0).ok_or(libc::ENOMEM)
    }

    pub(crate) fn as_client(self, client: u32, fd: c_int) -> Self {
        Self { client, fd, ..self }
    }

    pub(crate) fn free(self, parent: u32, handle: u32) {
        _ = self.own_call(FREE, [self.client, parent, handle, 0]);
    }

    pub(crate) fn set_time_slice(self, channel_group: u32, microseconds: u64) -> Option<()> {
        self.control(channel_group, SET_TIME_SLICE, &mut [microseconds.try_into().ok()?, 0])
    }

    pub(crate) fn set_tag(self, memory: u32, tag: u32) -> Option<()> {
        self.control(memory, SET_TAG, &mut [tag])
    }

    pub(crate) fn tag(self, memory: u32) -> Option<u32> {
        let mut tag = [0];
        self.control(memory, GET_TAG, &mut tag).map(|()| tag[0])
    }

    /// The size of an object, or `None` if it is not video memory.
    pub(crate) fn video_memory_size(self, handle: u32) -> Option<u64> {
        const SIZE_IN_PAGES: u32 = 7;
        const ADDRESS_SPACE: u32 = 9;
        const VIDEO: u32 = 2;
        let mut list = [SIZE_IN_PAGES, 0, ADDRESS_SPACE, 0];
        let [low, high] = halves(list.as_mut_ptr());
        self.control(handle, GET_SURFACE_INFO, &mut [2, 0, low, high])?;
        let [_, pages, _, space] = list;
        (space == VIDEO).then_some(u64::from(pages) << 12)
    }

    /// The free memory of a subdevice's GPU. This form of the query is the same on every driver branch.
    pub(crate) fn free_bytes(self, subdevice: u32) -> Option<u64> {
        const HEAP_FREE: u32 = 0x16;
        let mut list = [HEAP_FREE, 0];
        let [low, high] = halves(list.as_mut_ptr());
        self.control(subdevice, FB_GET_INFO, &mut [1, 0, low, high])?;
        Some(u64::from(list[1]) << 10)
    }

    /// The UUID of a subdevice's GPU, as the number that its hexadecimal digits spell.
    pub(crate) fn gpu_uuid(self, subdevice: u32) -> Option<u128> {
        const BINARY_SHA1: u32 = 2;
        // The parameters are an index, flags, the length of the answer, and 256 bytes for the answer.
        let mut params = [0; 3 + 64];
        params[1] = BINARY_SHA1;
        self.control(subdevice, GET_GID_INFO, &mut params)?;
        let [_, _, 16, first, second, third, fourth, ..] = params else { return None };
        let bytes = [first, second, third, fourth].map(u32::to_ne_bytes);
        bytes.as_flattened().try_into().ok().map(u128::from_be_bytes)
    }

    fn control<const N: usize>(self, object: u32, command: u32, params: &mut [u32; N]) -> Option<()> {
        let size = size_of_val(params).try_into().ok()?;
        let [low, high] = halves(params.as_mut_ptr());
        self.own_call(CONTROL, [self.client, object, command, 0, low, high, size, 0])
    }

    /// Makes a call whose last word is its status.
    fn own_call<const N: usize>(self, number: u8, mut words: [u32; N]) -> Option<()> {
        const READ_AND_WRITE: u8 = 0xC0;
        let request =
            u32::from_le_bytes([number, NVIDIA, size_of_val(&words).try_into().ok()?, READ_AND_WRITE]);
        (self.ioctl)(self.fd, request, words.as_mut_ptr().cast()).ok()?;
        (words.last() == Some(&OK)).then_some(())
    }
}

/// A pointer as two words of a little-endian structure.
#[expect(clippy::cast_possible_truncation, reason = "the address is split into two halves")]
fn halves(pointer: *mut u32) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}
