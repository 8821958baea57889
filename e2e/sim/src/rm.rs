//! A client of the kernel driver's resource manager (RM). It makes the same `ioctl` calls as the real libraries do in
//! e2e/recordings.

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Seek, SeekFrom},
    os::fd::{AsRawFd, RawFd},
};

use crate::{
    protocol::{CONTROL_DEVICE, Fault, MIB, Machine, Request},
    seccomp,
};

// Request numbers.
pub const ALLOC_MEMORY: u8 = 0x27;
pub const FREE: u8 = 0x29;
pub const CONTROL: u8 = 0x2A;
pub const ALLOC: u8 = 0x2B;
pub const DUP: u8 = 0x34;
pub const SHARE: u8 = 0x35;
pub const HEAP_CONTROL: u8 = 0x4A;
pub const MAP_FOR_CPU: u8 = 0x4E;
pub const MAP_FOR_GPU: u8 = 0x57;
// Those of `/dev/nvidia-uvm`.
pub const UVM_INITIALIZE: u32 = 0x3000_0001;
pub const UVM_MAP: u32 = 33;
pub const UVM_FREE_RANGE: u32 = 34;
pub const UVM_CREATE_RANGE: u32 = 73;

pub const CLIENT_CLASS: u32 = 0x41;
pub const DEVICE_CLASS: u32 = 0x80;
pub const SUBDEVICE_CLASS: u32 = 0x2080;
pub const HOST_MEMORY_CLASS: u32 = 0x3E;
pub const VIDEO_MEMORY_CLASS: u32 = 0x40;
pub const PROCESS_MEMORY_CLASS: u32 = 0x71;
const EVENT_CLASS: u32 = 0x79;
const ADDRESS_SPACE_CLASS: u32 = 0x90F1;
pub const DOORBELL_CLASS: u32 = 0xC661;
pub const CHANNEL_CLASS: u32 = 0xC86F;
pub const ENGINE_COPY_CLASS: u32 = 0xC8B5;
pub const CHANNEL_GROUP_CLASS: u32 = 0xA06C;
pub const ENGINE_3D_CLASS: u32 = 0xCB97;
pub const ENGINE_COMPUTE_CLASS: u32 = 0xCBC0;

/// The function of the heap control call that allocates by size.
pub const HEAP_ALLOC: u32 = 2;
/// The engine that both draws and computes.
const GRAPHICS_ENGINE: u64 = 1;
const COPY_ENGINE: u64 = 11;

// Commands of the control call.
/// The older form, whose parameters point to the list.
pub const MEMORY_INFO_BY_POINTER: u32 = 0x2080_1301;
pub const MEMORY_INFO: u32 = 0x2080_1303;
pub const EXPORT: u32 = 0x3D0B;
pub const IMPORT: u32 = 0x3D0C;
pub const REGISTER_FOR_RDMA: u32 = 0x503C_0104;
pub const SCHEDULE_GROUP: u32 = 0xA06C_0101;
pub const SET_TIME_SLICE: u32 = 0xA06C_0103;

// Indexes of the memory query.
pub const TOTAL_RAM: u32 = 0x08;
pub const HEAP_SIZE: u32 = 0x09;
pub const HEAP_FREE: u32 = 0x16;

pub const OUT_OF_MEMORY: u32 = 0x51;
pub const INVALID: u32 = 0x1F;

/// A driver status other than success.
pub type Status = u32;

/// A C structure as 32-bit words, with the fields at these byte offsets set.
pub(crate) fn structure(size: usize, fields: &[(usize, u64)]) -> Vec<u32> {
    let mut words = vec![0; size / 4 + 1];
    for &(offset, value) in fields {
        let halves = [value & 0xFFFF_FFFF, value >> 32].map(|half| u32::try_from(half).unwrap_or(0));
        words[offset / 4] |= halves[0];
        words[offset / 4 + 1] |= halves[1];
    }
    words.truncate(size / 4);
    words
}

fn request_number(number: u8, argument: &[u32]) -> u64 {
    0xC000_4600 | (size_of_val(argument) as u64) << 16 | u64::from(number)
}

pub fn schedule_params_size(branch: u32) -> usize {
    if branch < 575 { 2 } else { 3 }
}

/// Opens the control device. The device is an ordinary file, so the daemon cannot see opens and closes. Each open
/// file therefore seeks to a random position, which identifies it, and locks that byte until its last close.
pub(crate) fn open_control() -> io::Result<File> {
    let mut file = File::options().read(true).write(true).open(CONTROL_DEVICE)?;
    let id = file.seek(SeekFrom::Start(1 << 61 | RandomState::new().hash_one(std::process::id()) >> 4))?;
    let lock = libc::flock { l_type: 0, l_whence: 0, l_start: id.cast_signed(), l_len: 1, l_pid: 0 };
    // SAFETY: this command takes a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

#[derive(Clone, Copy)]
pub struct Device {
    pub gpu: u32,
    handle: u32,
    subdevice: u32,
}

pub struct Client {
    pub machine: Machine,
    /// The GPUs that this container can see.
    pub devices: Vec<Device>,
    pub handle: u32,
    control: File,
    /// The GPUs' own device files, which stay open once a context has used them.
    gpu_files: Vec<File>,
    last_handle: u32,
}

impl Client {
    pub fn connect() -> io::Result<Self> {
        let machine: Machine = Request::Describe.send()?;
        seccomp::attach([UVM_INITIALIZE, UVM_CREATE_RANGE, UVM_MAP, UVM_FREE_RANGE])?;
        let mut client = Self {
            machine,
            devices: vec![],
            handle: 0,
            control: open_control()?,
            gpu_files: vec![],
            last_handle: 0x5C00_0000,
        };
        client.open_devices().map_err(|status| io::Error::other(format!("driver status {status:#x}")))?;
        Ok(client)
    }

    fn open_devices(&mut self) -> Result<(), Status> {
        self.handle = self.alloc(0, CLIENT_CLASS, &mut [])?;
        for gpu in self.machine.visible_gpus() {
            let handle = self.alloc(self.handle, DEVICE_CLASS, &mut structure(56, &[(0, gpu.into())]))?;
            let subdevice = self.alloc(handle, SUBDEVICE_CLASS, &mut [0])?;
            self.devices.push(Device { gpu, handle, subdevice });
        }
        Ok(())
    }

    pub fn alloc_memory(&mut self, device: Device, class: u32, bytes: u64) -> Result<u32, Status> {
        let fields = [(8, 0x1_C101), (24, 0x1800_0000), (64, bytes), (72, 2 * MIB)];
        self.alloc(device.handle, class, &mut structure(128, &fields))
    }

    pub fn alloc_address_space(&mut self, device: Device) -> Result<u32, Status> {
        self.alloc(device.handle, ADDRESS_SPACE_CLASS, &mut structure(56, &[]))
    }

    pub fn alloc_channel_group(&mut self, device: Device) -> Result<u32, Status> {
        self.alloc(device.handle, CHANNEL_GROUP_CLASS, &mut structure(20, &[(12, GRAPHICS_ENGINE)]))
    }

    /// `parent` is normally a channel. The simulated graphics program makes no channels, and passes its channel group.
    pub fn alloc_engine(&mut self, parent: u32, class: u32) -> Result<u32, Status> {
        self.alloc(parent, class, &mut [])
    }

    /// Makes the last objects of a new context: a doorbell, pinned memory, a compute channel in `group`, a copy channel
    /// and an event. Returns those that the caller must free, because freeing `group` does not free them.
    pub fn start_channels(&mut self, device: Device, group: u32) -> Result<[u32; 3], Status> {
        let (doorbell, pinned) = (self.alloc(device.subdevice, DOORBELL_CLASS, &mut [])?, self.pin(device)?);
        let channel = self.alloc(group, CHANNEL_CLASS, &mut [0; 92])?;
        let compute = self.alloc_engine(channel, ENGINE_COMPUTE_CLASS)?;
        let copy_group =
            self.alloc(device.handle, CHANNEL_GROUP_CLASS, &mut structure(20, &[(12, COPY_ENGINE)]))?;
        let copy_channel = self.alloc(copy_group, CHANNEL_CLASS, &mut [0; 92])?;
        self.alloc_engine(copy_channel, ENGINE_COPY_CLASS)?;
        self.control_with_size(group, SCHEDULE_GROUP, &mut [1], schedule_params_size(self.machine.branch()))?;
        self.alloc(compute, EVENT_CLASS, &mut [0; 6]).map(|_| [doorbell, pinned, copy_group])
    }

    fn pin(&mut self, device: Device) -> Result<u32, Status> {
        #[repr(align(4096))]
        struct Page(#[expect(dead_code, reason = "only the driver would use it")] [u8; 4096]);
        static PAGE: Page = Page([0; 4096]);

        let file = File::open(format!("/dev/nvidia{}", device.gpu)).or(Err(INVALID))?;
        let (handle, address) = (self.next_handle(), (&raw const PAGE).addr() as u64);
        let mut argument = structure(56, &[(24, address), (32, 4095)]);
        argument[..4].copy_from_slice(&[self.handle, device.handle, handle, PROCESS_MEMORY_CLASS]);
        self.ioctl(file.as_raw_fd(), request_number(ALLOC_MEMORY, &argument), &mut argument, 10)?;
        self.gpu_files.push(file);
        Ok(handle)
    }

    pub(crate) fn control_fd(&self) -> RawFd {
        self.control.as_raw_fd()
    }

    /// Looks like a request for 4 GiB of video memory, and allocates nothing.
    pub fn open_heap(&mut self, device: Device) -> Result<(), Status> {
        let (handle, mut argument) = (self.next_handle(), structure(56, &[(32, u32::MAX.into())]));
        argument[..4].copy_from_slice(&[self.handle, device.handle, handle, VIDEO_MEMORY_CLASS]);
        self.call(ALLOC_MEMORY, &mut argument, 10)
    }

    pub fn alloc_from_heap(&mut self, device: Device, bytes: u64) -> Result<u32, Status> {
        let handle = self.next_handle();
        let mut argument = structure(184, &[(44, handle.into()), (88, bytes), (96, 2 * MIB)]);
        argument[..3].copy_from_slice(&[self.handle, device.handle, HEAP_ALLOC]);
        self.call(HEAP_CONTROL, &mut argument, 5).map(|()| handle)
    }

    pub fn set_time_slice(&self, channel_group: u32, microseconds: u64) -> Result<(), Status> {
        self.control(channel_group, SET_TIME_SLICE, &mut structure(8, &[(0, microseconds)]))
    }

    pub fn free(&self, device: Device, handle: u32) -> Result<(), Status> {
        self.call(FREE, &mut [self.handle, device.handle, handle, 0], 3)
    }

    /// Returns the memory sizes with these indexes, such as [`HEAP_FREE`], in bytes.
    pub fn memory_info<const N: usize>(&self, device: Device, indexes: [u32; N]) -> Result<[u64; N], Status> {
        let mut params = structure(1028, &[(0, N as u64)]);
        params[1..].chunks_mut(2).zip(indexes).for_each(|(pair, index)| pair[0] = index);
        self.control(device.subdevice, MEMORY_INFO, &mut params)?;
        Ok(std::array::from_fn(|position| u64::from(params[2 + 2 * position]) << 10))
    }

    pub(crate) fn register_for_rdma(&self, device: Device, memory: u32) -> Result<(), Status> {
        self.control(device.subdevice, REGISTER_FOR_RDMA, &mut structure(32, &[(0, memory.into())]))
    }

    pub fn share(&self, handle: u32) -> Result<(), Status> {
        self.call(SHARE, &mut [self.handle, handle, self.handle, 1, 1, 0], 5)
    }

    pub fn duplicate(&mut self, device: Device, source_client: u32, source: u32) -> Result<u32, Status> {
        let handle = self.next_handle();
        self.call(DUP, &mut [self.handle, device.handle, handle, source_client, source, 0, 0], 6)
            .map(|()| handle)
    }

    pub fn export(&self, device: Device, handle: u32) -> Result<File, Status> {
        let file = open_control().map_err(|_| INVALID)?;
        let fields =
            [(0, file.as_raw_fd().cast_unsigned()), (4, device.handle), (8, 1), (76, handle), (2124, 1)];
        self.control(
            self.handle,
            EXPORT,
            &mut structure(2128, &fields.map(|(at, value)| (at, value.into()))),
        )?;
        Ok(file)
    }

    pub fn import(&mut self, device: Device, fd: RawFd) -> Result<u32, Status> {
        let handle = self.next_handle();
        let fields = [(0, fd.cast_unsigned()), (4, device.handle), (8, handle), (648, 1)];
        self.control(
            self.handle,
            IMPORT,
            &mut structure(652, &fields.map(|(at, value)| (at, value.into()))),
        )?;
        Ok(handle)
    }

    fn next_handle(&mut self) -> u32 {
        self.last_handle += 1;
        self.last_handle
    }

    fn alloc(&mut self, parent: u32, class: u32, params: &mut [u32]) -> Result<u32, Status> {
        let pointer = if params.is_empty() { 0 } else { params.as_mut_ptr().expose_provenance() as u64 };
        let mut argument = structure(48, &[(16, pointer)]);
        let handle = self.next_handle();
        argument[..4].copy_from_slice(&[self.handle, parent, handle, class]);
        self.call(ALLOC, &mut argument, 10).map(|()| argument[2])
    }

    fn control(&self, object: u32, command: u32, params: &mut [u32]) -> Result<(), Status> {
        self.control_with_size(object, command, params, size_of_val(params))
    }

    fn control_with_size(
        &self,
        object: u32,
        command: u32,
        params: &mut [u32],
        size: usize,
    ) -> Result<(), Status> {
        let mut argument =
            structure(32, &[(16, params.as_mut_ptr().expose_provenance() as u64), (24, size as u64)]);
        argument[..3].copy_from_slice(&[self.handle, object, command]);
        self.call(CONTROL, &mut argument, 7)
    }

    fn call(&self, number: u8, argument: &mut [u32], status_word: usize) -> Result<(), Status> {
        self.ioctl(self.control_fd(), request_number(number, argument), argument, status_word)
    }

    pub(crate) fn ioctl(
        &self,
        fd: RawFd,
        request: u64,
        argument: &mut [u32],
        status_word: usize,
    ) -> Result<(), Status> {
        let pointer = argument.as_mut_ptr();
        // SAFETY: the argument has the request's size, and the pointers in it are to live buffers.
        let result = unsafe {
            if self.machine.has(Fault::BypassesLibc) {
                libc::syscall(libc::SYS_ioctl, fd, request, pointer)
            } else {
                libc::ioctl(fd, request, pointer).into()
            }
        };
        match (result, argument[status_word]) {
            (0, 0) => Ok(()),
            (0, status) => Err(status),
            _ => Err(INVALID),
        }
    }
}
