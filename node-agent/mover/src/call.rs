//! Decodes the process's own calls to the driver. All access to the process's buffers happens here.

use core::{ffi::c_int, mem::offset_of};

use bytemuck::Pod;

use crate::{
    abi::{Branch, Control, Dup, Free, MemoryParams, NVIDIA, RegisterMemory, class, command, request, uvm},
    block::{Block, Id, Mapping},
};

/// The size of `NV00F8_ALLOCATION_PARAMETERS`, which name the video memory behind the fabric memory.
const FABRIC_PARAMS_SIZE: usize = 48;

/// A call that may matter to the mover. It is decoded before the kernel sees it, and recorded afterwards.
pub struct Call {
    pub(crate) fd: c_int,
    kind: Kind,
    argument: Buffer,
}

enum Kind {
    /// The driver overwrites the parameters of video memory, so they are copied first.
    Alloc(Option<MemoryParams>),
    Free,
    Duplicate,
    RegisterMemory,
    /// With the block's handle.
    RegisterForRdma(u32),
    Schedule,
    /// The call shares, exports or maps the objects that the buffer names.
    Use(Buffer),
    Uvm(u32),
}

/// What a successful call did.
pub(crate) enum Effect {
    MadeObject { id: Id, parent: u32, class: u32, detail: Option<u32> },
    MadeBlock { id: Id, parent: u32, asked: MemoryParams, given: MemoryParams },
    Freed(Id),
    Duplicated { id: Id, parent: u32, source: u32 },
    RegisteredMemory { device: Id },
    Scheduled(Id),
    Used(Buffer),
    OpenedUvm,
    MadeRange(uvm::Range),
    FreedRange { base: u64 },
    Mapped(Mapping),
    Unmapped(uvm::Range),
}

impl Call {
    /// The first call on `/dev/nvidia-uvm`, which the mover must see even if no other call has come before it.
    pub const FIRST_UVM_REQUEST: u32 = uvm::INITIALIZE;

    /// `None` for nearly every call, at the cost of a few comparisons.
    ///
    /// # Safety
    /// `argument` is what the device expects for `request`, and stays valid while the call is in use.
    pub unsafe fn decode(fd: c_int, request: u32, argument: *mut u8) -> Option<Self> {
        if let uvm::INITIALIZE | uvm::MAP | uvm::FREE_RANGE | uvm::UNMAP | uvm::CREATE_RANGE = request {
            // These numbers carry no size, and could be another device's. Nothing is read until that is known.
            return Some(Self { fd, kind: Kind::Uvm(request), argument: Buffer::new(argument, usize::MAX) });
        }
        let [mut number, NVIDIA, ..] = request.to_le_bytes() else { return None };
        let mut argument = Buffer::new(argument, (request >> 16 & 0x3FFF) as usize);
        if number == request::TRANSFER {
            number = argument.read::<u32>(0)?.try_into().ok()?;
            argument = argument.follow(8, argument.read::<u32>(4)? as usize)?;
        }
        let kind = match number {
            request::ALLOC => match argument.read(12)? {
                class::VIDEO_MEMORY => Kind::Alloc(argument.params()),
                class::FABRIC_MEMORY => Kind::Use(argument.follow(16, FABRIC_PARAMS_SIZE)?),
                _ => Kind::Alloc(None),
            },
            request::FREE => Kind::Free,
            request::DUP => Kind::Duplicate,
            request::REGISTER_MEMORY => Kind::RegisterMemory,
            request::CONTROL => {
                let control: Control = argument.read(0)?;
                match control.command {
                    command::SCHEDULE | command::SCHEDULE_GROUP => Kind::Schedule,
                    command::REGISTER_FOR_RDMA => {
                        Kind::RegisterForRdma(argument.follow(16, control.params_size as usize)?.read(0)?)
                    }
                    other if shares_memory(other) => {
                        Kind::Use(argument.follow(16, control.params_size as usize)?)
                    }
                    _ => return None,
                }
            }
            request::SHARE
            | request::HEAP_CONTROL
            | request::MAP_FOR_CPU
            | request::MAP_FOR_GPU
            | request::EXPORT_DMA_BUFFER => Kind::Use(argument),
            _ => return None,
        };
        Some(Self { fd, kind, argument })
    }

    /// `None` if the driver refused the call. `on_uvm` says whether the descriptor is known to be `/dev/nvidia-uvm`.
    pub(crate) fn effect(&self, branch: Branch, on_uvm: bool) -> Option<Effect> {
        let argument = self.argument;
        match self.kind {
            Kind::Alloc(asked) => allocated(argument, asked),
            Kind::Free => {
                let Free { client, handle, status, .. } = argument.read(0)?;
                (status == 0).then_some(Effect::Freed(Id { client, handle }))
            }
            Kind::Duplicate => {
                let Dup { client, parent, handle, source, status, .. } = argument.read(0)?;
                (status == 0).then_some(Effect::Duplicated { id: Id { client, handle }, parent, source })
            }
            Kind::RegisterMemory => {
                let RegisterMemory { client, parent, class, status, .. } = argument.read(0)?;
                let device = Id { client, handle: parent };
                (status == 0 && class == class::PROCESS_MEMORY).then_some(Effect::RegisteredMemory { device })
            }
            Kind::Schedule => {
                let Control { client, object: handle, status, .. } = argument.read(0)?;
                (status == 0).then_some(Effect::Scheduled(Id { client, handle }))
            }
            Kind::RegisterForRdma(_) => None,
            Kind::Use(handles) => Some(Effect::Used(handles)),
            Kind::Uvm(uvm::INITIALIZE) => Some(Effect::OpenedUvm),
            Kind::Uvm(_) if !on_uvm => None,
            Kind::Uvm(uvm::CREATE_RANGE) => argument.read(0).map(Effect::MadeRange),
            Kind::Uvm(uvm::FREE_RANGE) => argument.read(0).map(|base| Effect::FreedRange { base }),
            Kind::Uvm(uvm::UNMAP) => argument.read(0).map(Effect::Unmapped),
            Kind::Uvm(_) => {
                let mapping = self.mapping(branch)?;
                // A mapping that fails has already removed whatever was there.
                Some(if mapping.tail.status == 0 {
                    Effect::Mapped(mapping)
                } else {
                    Effect::Unmapped(mapping.head.range)
                })
            }
        }
    }

    /// Whether the call would use a spilled block in a way that later moves could not follow.
    pub(crate) fn needs_on_card(&self, block: &Block, branch: Branch, on_uvm: bool) -> bool {
        let cuts = |range: uvm::Range| {
            block.mapping.is_some_and(|own| range.overlaps(own.head.range) && !range.contains(own.head.range))
        };
        match self.kind {
            Kind::Duplicate => self.argument.read(0).is_some_and(|dup: Dup| dup.source == block.handle),
            Kind::Use(handles) => handles.words().any(|word| word == block.handle),
            Kind::Uvm(uvm::UNMAP) if on_uvm => self.argument.read(0).is_some_and(cuts),
            Kind::Uvm(uvm::MAP) if on_uvm => self.mapping(branch).is_some_and(|new| {
                let is_plain = block.mapping.is_none() && block.part.is_none() && new.tail.gpus == 1;
                cuts(new.head.range) || (new.block() == block.id() && !is_plain)
            }),
            _ => false,
        }
    }

    /// The parent, the new handle and the parameters, if the call asks for video memory.
    pub(crate) fn asked_block(&self) -> Option<(Id, u32, MemoryParams)> {
        let ([client, parent, handle], Kind::Alloc(asked)) = (self.argument.read::<[u32; 3]>(0)?, &self.kind)
        else {
            return None;
        };
        Some((Id { client, handle: parent }, handle, (*asked)?))
    }

    /// Answers a request for video memory in the driver's place.
    pub(crate) fn grant(&self, given: MemoryParams) {
        if let Some(params) = self.argument.follow(16, size_of::<MemoryParams>()) {
            params.write(0, given);
        }
        self.argument.write(self.argument.alloc_status_at(), 0_u32);
    }

    /// The block, if the call registers one for RDMA.
    pub(crate) fn registered_block(&self) -> Option<Id> {
        let Kind::RegisterForRdma(handle) = self.kind else { return None };
        Some(Id { client: self.argument.read(0)?, handle })
    }

    /// Answers a control call in the driver's place.
    pub(crate) fn confirm(&self) {
        self.argument.write(offset_of!(Control, status), 0_u32);
    }

    fn mapping(&self, branch: Branch) -> Option<Mapping> {
        let tail = self.argument.read(branch.uvm_map_size() - size_of::<uvm::MapTail>())?;
        Some(Mapping { fd: self.fd, head: self.argument.read(0)?, tail })
    }
}

/// A command starts with the class that it is for. The client's commands from 0x3D00 export to descriptors.
fn shares_memory(command: u32) -> bool {
    command >> 8 == 0x3D
        || matches!(command >> 16, class::EXPORTED_MEMORY | class::FABRIC_MEMORY | class::MULTICAST_MEMORY)
}

fn allocated(argument: Buffer, asked: Option<MemoryParams>) -> Option<Effect> {
    let [client, parent, handle, class] = argument.read(0)?;
    let status: u32 = argument.read(argument.alloc_status_at())?;
    let id = (status == 0).then_some(Id { client, handle })?;
    if let Some(asked) = asked {
        return Some(Effect::MadeBlock { id, parent, asked, given: argument.params()? });
    }
    let detail = match class {
        class::DEVICE => argument.params(),
        class::CHANNEL_GROUP => argument.params().map(|[_, _, _, engine]: [u32; 4]| engine),
        _ => None,
    };
    Some(Effect::MadeObject { id, parent, class, detail })
}

/// A borrowed C structure. Every buffer is the argument of a [`Call`] or is reached from one by a pointer of the
/// driver's interface, so the promise made to [`Call::decode`] covers it.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    start: *mut u8,
    length: usize,
}

impl Buffer {
    pub(crate) fn words(self) -> impl Iterator<Item = u32> {
        (0..).step_by(4).map_while(move |offset| self.read(offset))
    }

    fn new(start: *mut u8, length: usize) -> Self {
        Self { start, length: if start.is_null() { 0 } else { length } }
    }

    fn read<T: Pod>(self, offset: usize) -> Option<T> {
        let fits = offset.checked_add(size_of::<T>())? <= self.length;
        // SAFETY: the value lies inside the buffer, and any bytes are a valid `Pod`.
        fits.then(|| unsafe { self.start.add(offset).cast::<T>().read_unaligned() })
    }

    fn write<T: Pod>(self, offset: usize, value: T) {
        if self.read::<T>(offset).is_some() {
            // SAFETY: the value lies inside the buffer, to which the driver would write as well.
            unsafe { self.start.add(offset).cast::<T>().write_unaligned(value) }
        }
    }

    /// The call that allocates has a short form of 32 bytes.
    fn alloc_status_at(self) -> usize {
        if self.length == 32 { 28 } else { 40 }
    }

    fn follow(self, pointer_at: usize, length: usize) -> Option<Self> {
        Some(Self::new(core::ptr::with_exposed_provenance_mut(self.read(pointer_at)?), length))
    }

    /// The start of an allocation's parameters.
    fn params<T: Pod>(self) -> Option<T> {
        self.follow(16, size_of::<T>())?.read(0)
    }
}
