//! The driver's numbers and layouts, from the headers of NVIDIA's open-gpu-kernel-modules, r535 to r595.
//!
//! `Pod` refuses a structure with hidden padding, so every gap is a named field.

use bytemuck::{Pod, Zeroable};

/// The first number of the driver's version, such as 580.
#[derive(Clone, Copy, Debug)]
pub struct Branch(pub u32);

impl Branch {
    /// Before r550 the argument had attributes for 32 GPUs, and since then for 256.
    pub(crate) fn uvm_map_size(self) -> usize {
        if self.0 < 550 { 1200 } else { uvm::LARGEST_MAP }
    }

    pub(crate) fn schedule_params_size(self) -> usize {
        if self.0 < 575 { 2 } else { 3 }
    }

    pub(crate) fn has_long_map_for_gpu(self) -> bool {
        self.0 >= 580
    }
}

/// The type byte of the driver's request numbers.
pub(crate) const NVIDIA: u8 = b'F';

/// `NV_ESC_*` in the driver.
pub(crate) mod request {
    pub(crate) const REGISTER_MEMORY: u8 = 0x27;
    pub(crate) const FREE: u8 = 0x29;
    pub(crate) const CONTROL: u8 = 0x2A;
    pub(crate) const ALLOC: u8 = 0x2B;
    pub(crate) const DUP: u8 = 0x34;
    pub(crate) const SHARE: u8 = 0x35;
    pub(crate) const HEAP_CONTROL: u8 = 0x4A;
    pub(crate) const MAP_FOR_CPU: u8 = 0x4E;
    pub(crate) const MAP_FOR_GPU: u8 = 0x57;
    /// Wraps any other call, with its number, size and pointer.
    pub(crate) const TRANSFER: u8 = 0xD3;
    pub(crate) const EXPORT_DMA_BUFFER: u8 = 0xD9;
}

pub(crate) mod class {
    pub(crate) const SYSTEM_MEMORY: u32 = 0x3E;
    pub(crate) const VIDEO_MEMORY: u32 = 0x40;
    pub(crate) const VIRTUAL_MEMORY: u32 = 0x70;
    pub(crate) const PROCESS_MEMORY: u32 = 0x71;
    pub(crate) const EVENT: u32 = 0x79;
    pub(crate) const DEVICE: u32 = 0x80;
    pub(crate) const EXPORTED_MEMORY: u32 = 0xE0;
    pub(crate) const FABRIC_MEMORY: u32 = 0xF8;
    pub(crate) const MULTICAST_MEMORY: u32 = 0xFD;
    pub(crate) const SUBDEVICE: u32 = 0x2080;
    pub(crate) const ADDRESS_SPACE: u32 = 0x90F1;
    pub(crate) const CHANNEL_GROUP: u32 = 0xA06C;
}

pub(crate) mod command {
    pub(crate) const DISABLE_CHANNELS: u32 = 0x2080_110B;
    /// Tells the driver where a block is mapped, in case a network card later asks for that address.
    pub(crate) const REGISTER_FOR_RDMA: u32 = 0x503C_0104;
    pub(crate) const SCHEDULE_GROUP: u32 = 0xA06C_0101;
    pub(crate) const SCHEDULE: u32 = 0xA06F_0103;
    pub(crate) const BIND: u32 = 0xA06F_0104;
    pub(crate) const GET_SUBMIT_TOKEN: u32 = 0xC36F_0108;
}

/// The calls on `/dev/nvidia-uvm`, which maps memory into a CUDA context.
pub(crate) mod uvm {
    use super::{Pod, Zeroable};

    pub(crate) const INITIALIZE: u32 = 0x3000_0001;
    pub(crate) const MAP: u32 = 33;
    pub(crate) const FREE_RANGE: u32 = 34;
    pub(crate) const UNMAP: u32 = 66;
    pub(crate) const CREATE_RANGE: u32 = 73;

    pub(crate) const LARGEST_MAP: usize = 9264;

    /// How the arguments of `MAP`, `UNMAP` and `CREATE_RANGE` start.
    #[repr(C)]
    #[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
    pub(crate) struct Range {
        pub(crate) base: u64,
        pub(crate) length: u64,
    }

    impl Range {
        pub(crate) fn contains(self, other: Self) -> bool {
            self.base <= other.base && other.end() <= self.end()
        }

        pub(crate) fn overlaps(self, other: Self) -> bool {
            self.base < other.end() && other.base < self.end()
        }

        fn end(self) -> u64 {
            self.base.saturating_add(self.length)
        }
    }

    /// The start of the argument of `MAP`, up to and including the attributes of its first GPU.
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub(crate) struct MapHead {
        pub(crate) range: Range,
        pub(crate) offset: u64,
        pub(crate) gpu_uuid: [u32; 4],
        attributes: [u32; 5],
        start_of_second_gpu: u32,
    }

    /// The end of the argument of `MAP`.
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub(crate) struct MapTail {
        pub(crate) gpus: u64,
        pub(crate) control_fd: i32,
        pub(crate) client: u32,
        pub(crate) memory: u32,
        pub(crate) status: u32,
    }

    const _: () = assert!(size_of::<MapHead>() == 64 && size_of::<MapTail>() == 24);
}

/// The argument of a call, which ends with the driver's verdict.
pub(crate) trait Argument: Pod {
    const REQUEST: u8;

    fn status(&self) -> u32;
}

macro_rules! arguments {
    ($($name:ty = $request:ident, $size:literal bytes;)*) => {$(
        const _: () = assert!(size_of::<$name>() == $size);

        impl Argument for $name {
            const REQUEST: u8 = request::$request;

            fn status(&self) -> u32 {
                self.status
            }
        }
    )*};
}

arguments! {
    Alloc = ALLOC, 48 bytes;
    Control = CONTROL, 32 bytes;
    Dup = DUP, 28 bytes;
    Free = FREE, 16 bytes;
    MapForCpu = MAP_FOR_CPU, 56 bytes;
    MapForGpu<1> = MAP_FOR_GPU, 56 bytes;
    MapForGpu<3> = MAP_FOR_GPU, 64 bytes;
    RegisterMemory = REGISTER_MEMORY, 56 bytes;
}

/// `NVOS64_PARAMETERS`. With a `params_size` of 0 the driver reads as much as the class has on its branch.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Alloc {
    pub(crate) client: u32,
    pub(crate) parent: u32,
    pub(crate) handle: u32,
    pub(crate) class: u32,
    pub(crate) params: u64,
    pub(crate) rights: u64,
    pub(crate) params_size: u32,
    pub(crate) flags: u32,
    pub(crate) status: u32,
    pub(crate) padding: u32,
}

/// `NVOS54_PARAMETERS`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Control {
    pub(crate) client: u32,
    pub(crate) object: u32,
    pub(crate) command: u32,
    pub(crate) flags: u32,
    pub(crate) params: u64,
    pub(crate) params_size: u32,
    pub(crate) status: u32,
}

/// `NVOS55_PARAMETERS`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Dup {
    pub(crate) client: u32,
    pub(crate) parent: u32,
    pub(crate) handle: u32,
    pub(crate) source_client: u32,
    pub(crate) source: u32,
    pub(crate) flags: u32,
    pub(crate) status: u32,
}

/// `NVOS00_PARAMETERS`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Free {
    pub(crate) client: u32,
    pub(crate) parent: u32,
    pub(crate) handle: u32,
    pub(crate) status: u32,
}

/// `NVOS33_PARAMETERS`, and the descriptor on which `mmap` will be called.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct MapForCpu {
    pub(crate) client: u32,
    pub(crate) device: u32,
    pub(crate) memory: u32,
    pub(crate) padding: u32,
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) address: u64,
    pub(crate) status: u32,
    pub(crate) flags: u32,
    pub(crate) fd: i32,
    pub(crate) end_padding: u32,
}

/// `NVOS46_PARAMETERS`. r580 put two more words after the flags. Packed, because `Pod` cannot check a generic layout.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct MapForGpu<const WORDS_AFTER_FLAGS: usize> {
    pub(crate) client: u32,
    pub(crate) device: u32,
    pub(crate) virtual_memory: u32,
    pub(crate) memory: u32,
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) flags: u32,
    pub(crate) unused: [u32; WORDS_AFTER_FLAGS],
    pub(crate) address: u64,
    pub(crate) status: u32,
    pub(crate) padding: u32,
}

/// `NVOS02_PARAMETERS`, and a descriptor that is not used for process memory.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct RegisterMemory {
    pub(crate) client: u32,
    pub(crate) parent: u32,
    pub(crate) handle: u32,
    pub(crate) class: u32,
    pub(crate) flags: u32,
    pub(crate) padding: u32,
    pub(crate) address: u64,
    pub(crate) last_byte: u64,
    pub(crate) status: u32,
    pub(crate) status_padding: u32,
    pub(crate) fd: i32,
    pub(crate) end_padding: u32,
}

/// `NV_MEMORY_ALLOCATION_PARAMS`, as far as every branch has it.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct MemoryParams {
    pub(crate) owner: u32,
    pub(crate) kind: u32,
    pub(crate) flags: u32,
    pub(crate) surface: [u32; 3],
    pub(crate) attributes: u32,
    pub(crate) more_attributes_and_format: [u32; 2],
    pub(crate) middle: [u32; 7],
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) offset: u64,
    pub(crate) last_byte: u64,
    pub(crate) rest: [u64; 3],
}

/// The start of `NV_CHANNEL_ALLOC_PARAMS`. The arrays have an entry for each subdevice.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct ChannelParams {
    pub(crate) notifiers: [u32; 2],
    pub(crate) ring_address: u64,
    pub(crate) ring_entries: u32,
    pub(crate) flags: u32,
    pub(crate) context_share: u32,
    pub(crate) address_space: u32,
    pub(crate) control_memory: [u32; 8],
    pub(crate) control_offset: [u64; 8],
    pub(crate) engine: u32,
    pub(crate) id: u32,
}

/// `NV_MEMORY_VIRTUAL_ALLOCATION_PARAMS`. Zero bounds take the whole address space.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct VirtualMemoryParams {
    pub(crate) bounds: [u64; 2],
    pub(crate) address_space: u32,
    pub(crate) padding: u32,
}

/// `NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct DisableChannelsParams {
    pub(crate) disable: u32,
    pub(crate) count: u32,
    pub(crate) options: [u64; 2],
    pub(crate) clients: [u32; CHANNELS_PER_CALL],
    pub(crate) channels: [u32; CHANNELS_PER_CALL],
}

pub(crate) const CHANNELS_PER_CALL: usize = 64;

const _: () = {
    assert!(size_of::<MemoryParams>() == 120 && core::mem::offset_of!(MemoryParams, size) == 64);
    assert!(core::mem::offset_of!(ChannelParams, engine) == 128);
    assert!(size_of::<VirtualMemoryParams>() == 24 && size_of::<DisableChannelsParams>() == 536);
};
