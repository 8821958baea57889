//! Decodes the NVIDIA driver's `ioctl` calls that concern memory and time slices.
//!
//! The layouts are those of NVIDIA's open-gpu-kernel-modules, and are the same from r535 to r595.

use aliquot_ledger::Gpu;

use crate::buffer::Buffer;

/// The type byte of the driver's request numbers.
pub(crate) const NVIDIA: u8 = b'F';

// Request numbers, `NV_ESC_*` in the driver. Request 0x27 is left out on purpose. The graphics driver sends it with the
// class of video memory, but it then only asks for the size of the heap, and allocates nothing.
pub(crate) const FREE: u8 = 0x29;
pub(crate) const CONTROL: u8 = 0x2A;
const ALLOC: u8 = 0x2B;
const DUP: u8 = 0x34;
const SHARE: u8 = 0x35;
const HEAP_CONTROL: u8 = 0x4A;
/// Wraps any other call, with its number, size and pointer.
const TRANSFER: u8 = 0xD3;

// Object classes.
const VIDEO_MEMORY: u32 = 0x40;
const DEVICE: u32 = 0x80;
const SUBDEVICE: u32 = 0x2080;
const MPS_COMPUTE: u32 = 0x900E;
const ADDRESS_SPACE: u32 = 0x90F1;
const CHANNEL_GROUP: u32 = 0xA06C;

/// `NV2080_ENGINE_TYPE_GRAPHICS`.
const GRAPHICS_ENGINE: u32 = 1;

// Commands of the control call.
pub(crate) const FB_GET_INFO: u32 = 0x2080_1301;
const FB_GET_INFO_V2: u32 = 0x2080_1303;
pub(crate) const SET_TIME_SLICE: u32 = 0xA06C_0103;
const EXPORT_OBJECT: u32 = 0x3D05;
const IMPORT_OBJECT: u32 = 0x3D06;
const EXPORT_OBJECTS: u32 = 0x3D0B;
const IMPORT_OBJECTS: u32 = 0x3D0C;

// Functions of the heap control call.
const HEAP_ALLOC_SIZE: u32 = 2;
const HEAP_FREE: u32 = 3;
const HEAP_INFO: u32 = 5;
const HEAP_ALLOC_TILED: u32 = 6;
const HEAP_ALLOC_RANGE: u32 = 14;

/// The part of a video memory object's parameters that the driver may overwrite.
pub(crate) const PARAMS_SIZE: usize = 104;

/// A call that the guard handles. Fields named `*_at` are byte offsets in `argument`, whose first two words are always
/// the client and the parent or target object.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    argument: Buffer,
    status_at: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// `None` for a subdevice, which is on its parent's GPU.
    AllocDevice(Option<Gpu>),
    AllocVideoMemory(VideoMemory),
    /// The first step of a new context.
    AllocAddressSpace,
    /// Channels and the like, for which the driver takes a little video memory of its own.
    AllocOther {
        /// The engine, if the object is a channel group.
        channel_group: Option<Engine>,
    },
    ConnectToMps,
    Free {
        handle_at: usize,
    },
    Dup,
    Share,
    Export {
        fd: i32,
        handles: Buffer,
        count: u16,
    },
    Import {
        parent: u32,
        handles: Buffer,
        count: u16,
    },
    /// A list of `count` (index, KiB) pairs.
    MemoryInfo {
        list: Buffer,
        count: u32,
    },
    HeapInfo,
    TimeSlice {
        microseconds: Buffer,
    },
    /// A request for video memory in a form that the guard does not know.
    Unreadable,
    /// A call that matters only to `aliquot_mover`, which tracks the memory that can spill.
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Engine {
    /// The engine that runs both graphics and compute work on the SMs.
    Graphics,
    /// A copy or video engine. These are scheduled apart from the SMs, so a compute share does not apply to them.
    Other,
}

#[derive(Clone, Copy)]
pub(crate) struct VideoMemory {
    pub(crate) handle_at: usize,
    /// The requested size, rounded up as the driver is expected to round it.
    pub(crate) expected_bytes: u64,
    pub(crate) params: Buffer,
    /// Where in `params` the driver writes the actual size.
    pub(crate) size_at: usize,
}

/// Whether a request could be a [`Call`]. This test is the guard's only overhead on any other `ioctl`.
pub(crate) fn may_be_handled(request: u32) -> bool {
    let [number, kind, ..] = request.to_le_bytes();
    kind == NVIDIA && matches!(number, FREE | CONTROL | ALLOC | DUP | SHARE | HEAP_CONTROL | TRANSFER)
}

impl Call {
    /// # Safety
    /// `argument` is what the driver expects for `request`, and stays valid while the call is in use.
    pub(crate) unsafe fn decode(request: u32, argument: *mut u8) -> Option<Self> {
        let [mut number, ..] = request.to_le_bytes();
        // SAFETY: the request states the argument's size.
        let mut argument = unsafe { Buffer::new(argument, (request >> 16 & 0x3FFF) as usize) };
        if number == TRANSFER {
            number = argument.u32(0)?.try_into().ok()?;
            // SAFETY: a transfer is a number, a size and a pointer to that many bytes.
            argument = unsafe { argument.follow(8, argument.u32(4)? as usize) }?;
        }
        let (kind, status_at) = match (number, argument.len()) {
            (ALLOC, 32) => (alloc(argument).unwrap_or(Kind::Unreadable), 28),
            (ALLOC, 48) => (alloc(argument).unwrap_or(Kind::Unreadable), 40),
            (ALLOC, _) if argument.u32(12)? == VIDEO_MEMORY => (Kind::Unreadable, usize::MAX),
            (HEAP_CONTROL, 184) => (heap_control(argument)?, 20),
            (HEAP_CONTROL, _)
                if matches!(argument.u32(8)?, HEAP_ALLOC_SIZE | HEAP_ALLOC_TILED | HEAP_ALLOC_RANGE) =>
            {
                (Kind::Unreadable, usize::MAX)
            }
            (FREE, 16) => (Kind::Free { handle_at: 8 }, 12),
            (DUP, 28) => (Kind::Dup, 24),
            (SHARE, 24) => (Kind::Share, 20),
            (CONTROL, 32) => (control(argument)?, 28),
            _ => return None,
        };
        Some(Self { kind, argument, status_at })
    }

    pub(crate) fn other() -> Self {
        // SAFETY: the pointer is null.
        Self { kind: Kind::Other, argument: unsafe { Buffer::new(core::ptr::null_mut(), 0) }, status_at: 0 }
    }

    pub(crate) fn argument(self) -> Buffer {
        self.argument
    }

    pub(crate) fn word(self, offset: usize) -> u32 {
        self.argument.u32(offset).unwrap_or(0)
    }

    pub(crate) fn client(self) -> u32 {
        self.word(0)
    }

    pub(crate) fn target(self) -> u32 {
        self.word(4)
    }

    /// `None` if the layout is unknown.
    pub(crate) fn status(self) -> Option<u32> {
        self.argument.u32(self.status_at)
    }

    pub(crate) fn set_status(self, status: u32) {
        self.argument.write(self.status_at, status.to_ne_bytes());
    }
}

fn alloc(argument: Buffer) -> Option<Kind> {
    Some(match argument.u32(12)? {
        VIDEO_MEMORY => {
            // The driver can also take parameters in a serialized form, which this flag announces.
            if argument.u32(36).is_some_and(|flags| flags & 1 != 0) {
                return None;
            }
            // SAFETY: this class takes a structure of at least 120 bytes.
            let params = unsafe { argument.follow(16, PARAMS_SIZE) }?;
            let expected_bytes = rounded(params.u64(64)?, params.u64(72)?);
            Kind::AllocVideoMemory(VideoMemory { handle_at: 8, expected_bytes, params, size_at: 64 })
        }
        DEVICE => {
            // SAFETY: this class's parameters, if there are any, start with the instance number.
            let instance = unsafe { argument.follow(16, 4) }.and_then(|params| params.u32(0));
            Kind::AllocDevice(Some(Gpu::new(instance.unwrap_or(0))?))
        }
        SUBDEVICE => Kind::AllocDevice(None),
        ADDRESS_SPACE => Kind::AllocAddressSpace,
        MPS_COMPUTE => Kind::ConnectToMps,
        CHANNEL_GROUP => {
            // SAFETY: this class's parameters, if there are any, are three handles and then the engine.
            let engine = unsafe { argument.follow(16, 16) }.and_then(|params| params.u32(12));
            let engine = if engine == Some(GRAPHICS_ENGINE) { Engine::Graphics } else { Engine::Other };
            Kind::AllocOther { channel_group: Some(engine) }
        }
        _ => Kind::AllocOther { channel_group: None },
    })
}

fn heap_control(argument: Buffer) -> Option<Kind> {
    const VIRTUAL: u32 = 0x8_0000;
    let (attributes_at, size_at, alignment_at, surface) = match argument.u32(8)? {
        HEAP_ALLOC_SIZE => (56, 88, 96, 0),
        HEAP_ALLOC_TILED => {
            (64, 88, 96, u64::from(argument.u32(56)?).saturating_mul(argument.u32(60)?.into()))
        }
        HEAP_ALLOC_RANGE => (56, 80, 88, 0),
        HEAP_FREE => return Some(Kind::Free { handle_at: 44 }),
        HEAP_INFO => return Some(Kind::HeapInfo),
        _ => return None,
    };
    let in_system_memory = argument.u32(attributes_at)? >> 25 & 3 != 0;
    if in_system_memory || argument.u32(52)? & VIRTUAL != 0 {
        return None;
    }
    let expected_bytes = rounded(argument.u64(size_at)?.max(surface), argument.u64(alignment_at)?);
    Some(Kind::AllocVideoMemory(VideoMemory { handle_at: 44, expected_bytes, params: argument, size_at }))
}

fn control(argument: Buffer) -> Option<Kind> {
    // SAFETY: a control call states the size of its parameters.
    let params = unsafe { argument.follow(16, argument.u32(24)? as usize) }?;
    let fd = |offset| params.u32(offset).map(u32::cast_signed);
    Some(match argument.u32(8)? {
        FB_GET_INFO => {
            let count = params.u32(0)?;
            // SAFETY: this command's parameters are a count and a pointer to that many pairs.
            let list = unsafe { params.follow(8, (count as usize).saturating_mul(8)) }?;
            Kind::MemoryInfo { list, count }
        }
        FB_GET_INFO_V2 => Kind::MemoryInfo { list: params.after(4)?, count: params.u32(0)? },
        SET_TIME_SLICE => Kind::TimeSlice { microseconds: params },
        EXPORT_OBJECT => Kind::Export { fd: fd(16)?, handles: params.after(12)?, count: 1 },
        EXPORT_OBJECTS => Kind::Export { fd: fd(0)?, handles: params.after(76)?, count: params.u16(2124)? },
        IMPORT_OBJECT => Kind::Import { parent: params.u32(12)?, handles: params.after(16)?, count: 1 },
        IMPORT_OBJECTS => {
            Kind::Import { parent: params.u32(4)?, handles: params.after(8)?, count: params.u16(648)? }
        }
        _ => return None,
    })
}

/// The driver rounds a size up to its page size, which libcuda passes as the alignment.
fn rounded(size: u64, alignment: u64) -> u64 {
    size.checked_next_multiple_of(alignment.clamp(4 << 10, 2 << 20)).unwrap_or(u64::MAX)
}
