//! The mover's own calls to the driver, made on the process's client.

use core::{cell::Cell, ffi::c_int};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};

use crate::{
    abi::{
        Alloc, Argument, Branch, Control, DisableChannelsParams, Dup, Free, MapForCpu, NVIDIA,
        RegisterMemory, class, command, uvm,
    },
    block::{Id, Mapping},
    error::{Cause, Failure},
    kernel::Kernel,
    objects::Context,
    pages::Pages,
};

/// The mover's handles share this high byte. libcuda's have 0x5C, and the driver's own 0xC1 to 0xCA.
const HANDLE_PREFIX: u32 = 0xA1 << 24;

pub(crate) struct Client<'a> {
    pub(crate) kernel: &'a dyn Kernel,
    pub(crate) branch: Branch,
    pub(crate) context: Context,
    handles_made: &'a Cell<u32>,
}

/// An object that the mover made. Dropping it frees it, and the driver then removes its mappings.
pub(crate) struct Object<'a> {
    client: &'a Client<'a>,
    parent: u32,
    pub(crate) handle: u32,
    is_kept: bool,
}

impl Object<'_> {
    /// Lets the object outlive this value, and returns its handle.
    pub(crate) fn keep(&mut self) -> u32 {
        self.is_kept = true;
        self.handle
    }
}

impl Drop for Object<'_> {
    fn drop(&mut self) {
        if !self.is_kept {
            // An object that cannot be freed goes when the process ends.
            _ = with_retries(|| self.client.free(self.parent, self.handle));
        }
    }
}

/// For steps that undo or finish others, where giving up costs the process its life or its memory.
pub(crate) fn with_retries(mut step: impl FnMut() -> Result<(), Failure>) -> Result<(), Failure> {
    step().or_else(|_| step()).or_else(|_| step())
}

impl<'a> Client<'a> {
    pub(crate) fn new(
        kernel: &'a dyn Kernel,
        branch: Branch,
        context: Context,
        handles_made: &'a Cell<u32>,
    ) -> Self {
        Self { kernel, branch, context, handles_made }
    }

    /// `params` is the start of the class's parameters. Their length differs between branches, so the rest is zeros.
    pub(crate) fn alloc<P: Pod>(
        &self,
        step: &'static str,
        parent: u32,
        class: u32,
        params: Option<P>,
    ) -> Result<Object<'_>, Failure> {
        #[repr(C)]
        struct Padded<P>(P, [u8; 512]);

        let mut params = params.map(|params| Padded(params, [0; 512]));
        let params = params.as_mut().map_or(0, address_of);
        let (client, handle) = (self.context.client, self.new_handle());
        // SAFETY: no class that the mover makes has more than 512 bytes of parameters, or follows a pointer in them.
        unsafe { self.call(step, Alloc { client, parent, handle, class, params, ..Alloc::default() }) }?;
        Ok(Object { client: self, parent, handle, is_kept: false })
    }

    /// Takes charge of an object under the device.
    pub(crate) fn adopt(&self, handle: u32) -> Object<'_> {
        Object { client: self, parent: self.context.device, handle, is_kept: false }
    }

    /// Pins the pages, and makes a memory object of them, under a handle of the mover's own unless one is given.
    pub(crate) fn register(&self, pages: &Pages, handle: Option<u32>) -> Result<Object<'_>, Failure> {
        /// Not contiguous, cached, and not mapped again for the CPU.
        const FLAGS: u32 = 1 << 4 | 1 << 12 | 1 << 30;
        let Context { client, device: parent, .. } = self.context;
        let (gpu_fd, handle) = (self.context.gpu_fd()?, handle.unwrap_or_else(|| self.new_handle()));
        let argument = RegisterMemory {
            client,
            parent,
            handle,
            class: class::PROCESS_MEMORY,
            flags: FLAGS,
            address: pages.address(),
            last_byte: pages.bytes().saturating_sub(1),
            fd: -1,
            ..RegisterMemory::default()
        };
        // SAFETY: the address is that of pages to which no Rust reference exists.
        unsafe { self.call_on(gpu_fd, "pin host memory", argument) }?;
        Ok(self.adopt(handle))
    }

    /// A second handle on a memory object, which keeps the memory alive.
    pub(crate) fn duplicate(&self, memory: u32) -> Result<Object<'_>, Failure> {
        let handle = self.new_handle();
        self.duplicate_as(memory, handle)?;
        Ok(self.adopt(handle))
    }

    pub(crate) fn duplicate_as(&self, source: u32, handle: u32) -> Result<(), Failure> {
        let Context { client, device: parent, .. } = self.context;
        let argument = Dup { client, parent, handle, source_client: client, source, ..Dup::default() };
        // SAFETY: the argument holds no pointer.
        unsafe { self.call("duplicate a handle", argument) }.map(drop)
    }

    pub(crate) fn free(&self, parent: u32, handle: u32) -> Result<(), Failure> {
        // SAFETY: the argument holds no pointer.
        unsafe { self.call("free a handle", Free { client: self.context.client, parent, handle, status: 0 }) }
            .map(drop)
    }

    /// None of the mover's commands has a pointer in its parameters.
    pub(crate) fn control(
        &self,
        step: &'static str,
        object: u32,
        command: u32,
        params: &mut [u8],
    ) -> Result<(), Failure> {
        let params_size = params.len().try_into().map_err(|_| Cause::Unsupported.in_step(step))?;
        let (client, params) = (self.context.client, address_of(params));
        let argument = Control { client, object, command, params, params_size, ..Control::default() };
        // SAFETY: the pointer and the size are those of one slice.
        unsafe { self.call(step, argument) }.map(drop)
    }

    /// Takes at most `CHANNELS_PER_CALL` channels. Pausing returns only when their work has been preempted.
    pub(crate) fn set_paused<'c>(
        &self,
        mut channels: impl Iterator<Item = &'c Id>,
        paused: bool,
    ) -> Result<(), Failure> {
        let step = if paused { "pause the channels" } else { "resume the channels" };
        let mut params = DisableChannelsParams { disable: paused.into(), ..Zeroable::zeroed() };
        let places = params.clients.iter_mut().zip(&mut params.channels);
        for ((client, handle), channel) in places.zip(&mut channels) {
            (*client, *handle) = (channel.client, channel.handle);
            params.count += 1;
        }
        if channels.next().is_some() {
            return Err(Cause::Unsupported.in_step(step));
        }
        if params.count == 0 {
            return Ok(());
        }
        self.control(step, self.context.subdevice, command::DISABLE_CHANNELS, bytes_of_mut(&mut params))
    }

    /// `device_fd` is the control device for system memory, and the GPU's own for registers.
    pub(crate) fn map_for_cpu(
        &self,
        object: &Object<'_>,
        device_fd: c_int,
        length: usize,
    ) -> Result<Pages, Failure> {
        const STEP: &str = "map an object for the CPU";
        // The driver allows one mapping for each descriptor.
        let fd =
            self.kernel.reopen(device_fd).map_err(|errno| Cause::Errno(errno).in_step("open the device"))?;
        let argument = MapForCpu {
            client: self.context.client,
            device: object.parent,
            memory: object.handle,
            length: length as u64,
            fd,
            ..MapForCpu::default()
        };
        // SAFETY: the argument holds no pointer.
        let prepared = unsafe { self.call(STEP, argument) };
        let pages = prepared.and_then(|_| Pages::of_device(fd, length).map_err(|cause| cause.in_step(STEP)));
        // SAFETY: the descriptor was opened above, and a mapping does not need it.
        unsafe { libc::close(fd) };
        pages
    }

    /// Puts `memory` at the mapping's addresses. After a failure nothing may be mapped there.
    pub(crate) fn remap(&self, mapping: &Mapping, memory: u32) -> Result<(), Failure> {
        const STEP: &str = "map a block into the CUDA context";
        let tail = uvm::MapTail { memory, ..mapping.tail };
        let mut buffer = [0; uvm::LARGEST_MAP];
        let argument = buffer.get_mut(..self.branch.uvm_map_size()).unwrap_or_default();
        argument.iter_mut().zip(bytes_of(&mapping.head)).for_each(|(byte, value)| *byte = *value);
        argument.iter_mut().rev().zip(bytes_of(&tail).iter().rev()).for_each(|(byte, value)| *byte = *value);
        // SAFETY: the buffer has this branch's size, and holds no pointer.
        let result = unsafe { self.kernel.ioctl(mapping.fd, uvm::MAP, argument.as_mut_ptr()) };
        verdict(STEP, result, argument.last_chunk().map_or(u32::MAX, |status| u32::from_ne_bytes(*status)))
    }

    /// Returns the argument as the driver left it.
    ///
    /// # Safety
    /// The pointers in `argument` are valid for what the driver does with them.
    pub(crate) unsafe fn call<A: Argument>(&self, step: &'static str, argument: A) -> Result<A, Failure> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.call_on(self.context.control_fd, step, argument) }
    }

    unsafe fn call_on<A: Argument>(
        &self,
        fd: c_int,
        step: &'static str,
        mut argument: A,
    ) -> Result<A, Failure> {
        const READ_AND_WRITE: u8 = 0xC0;
        const { assert!(size_of::<A>() < 256) };
        let [size, ..] = size_of::<A>().to_le_bytes();
        let request = u32::from_le_bytes([A::REQUEST, NVIDIA, size, READ_AND_WRITE]);
        // SAFETY: the request states the argument's size, and the caller vouches for its pointers.
        let result = unsafe { self.kernel.ioctl(fd, request, (&raw mut argument).cast()) };
        verdict(step, result, argument.status()).map(|()| argument)
    }

    fn new_handle(&self) -> u32 {
        self.handles_made.set(self.handles_made.get().wrapping_add(1));
        HANDLE_PREFIX | self.handles_made.get() & 0xFF_FFFF
    }
}

fn verdict(step: &'static str, result: Result<(), i32>, status: u32) -> Result<(), Failure> {
    match (result, status) {
        (Ok(()), 0) => Ok(()),
        (Ok(()), status) => Err(Cause::Status(status).in_step(step)),
        (Err(errno), _) => Err(Cause::Errno(errno).in_step(step)),
    }
}

fn address_of<T: ?Sized>(value: &mut T) -> u64 {
    core::ptr::from_mut(value).expose_provenance() as u64
}
