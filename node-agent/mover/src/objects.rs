//! The process's devices and channels, and the other driver objects that a move needs to know of.

use alloc::vec::Vec;
use core::ffi::c_int;

use crate::{
    abi::{MemoryParams, class},
    block::Id,
    error::{Cause, Failure, try_push},
};

/// `NV2080_ENGINE_TYPE_GRAPHICS`, which both draws and computes.
const GRAPHICS_ENGINE: u32 = 1;

pub(crate) struct Objects {
    devices: Vec<Device>,
    /// A parent comes before its children.
    children: Vec<Object>,
}

/// One client's handle on a GPU.
pub(crate) struct Device {
    pub(crate) id: Id,
    pub(crate) instance: u32,
    control_fd: c_int,
    pub(crate) gpu_fd: Option<c_int>,
    copy_engine: Option<u32>,
    /// Taken from the first mapping of its memory, which is the CUDA context's own.
    pub(crate) uuid: Option<[u32; 4]>,
    /// A CUDA context has finished starting.
    pub(crate) started: bool,
    /// The driver's answer for the last movable block that it made.
    pub(crate) last_answer: Option<MemoryParams>,
}

struct Object {
    id: Id,
    parent: Id,
    device: Id,
    class: u32,
    role: Role,
    /// The engine of a channel group.
    engine: Option<u32>,
    /// The process has told the driver to run this channel or group.
    is_scheduled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Subdevice,
    ChannelGroup,
    Channel,
    Compute,
    Copier,
    Doorbell,
}

impl Role {
    /// From Volta on, a class's high byte is the GPU's generation and its low byte is the role.
    fn of(class: u32) -> Option<Self> {
        Some(match (class, class.to_le_bytes()) {
            (class::SUBDEVICE, _) => Self::Subdevice,
            (class::CHANNEL_GROUP, _) => Self::ChannelGroup,
            (_, [0x6F, 0xA0..=0xFF, 0, 0]) => Self::Channel,
            (_, [0xC0, 0xC3..=0xFF, 0, 0]) => Self::Compute,
            (_, [0xB5, 0xC3..=0xFF, 0, 0]) => Self::Copier,
            (_, [0x61, 0xC3..=0xFF, 0, 0]) => Self::Doorbell,
            _ => return None,
        })
    }
}

/// What the mover needs for calls of its own.
pub(crate) struct Context {
    pub(crate) client: u32,
    pub(crate) device: u32,
    pub(crate) subdevice: u32,
    pub(crate) control_fd: c_int,
    gpu_fd: Option<c_int>,
}

impl Context {
    pub(crate) fn gpu_fd(&self) -> Result<c_int, Failure> {
        self.gpu_fd.ok_or(Cause::Unsupported.in_step("find the GPU's descriptor"))
    }
}

/// The engine and the classes that libcuda chose for this GPU, which the mover's copy channel uses too.
#[derive(Clone, Copy)]
pub(crate) struct Engines {
    pub(crate) copy_engine: u32,
    pub(crate) channel_class: u32,
    pub(crate) copier_class: u32,
    pub(crate) doorbell_class: u32,
}

impl Objects {
    pub(crate) const fn new() -> Self {
        Self { devices: Vec::new(), children: Vec::new() }
    }

    pub(crate) fn add_device(&mut self, id: Id, instance: u32, control_fd: c_int) -> Result<(), Failure> {
        let (gpu_fd, copy_engine, uuid, last_answer) = (None, None, None, None);
        let device =
            Device { id, instance, control_fd, gpu_fd, copy_engine, uuid, started: false, last_answer };
        try_push(&mut self.devices, device)
    }

    /// `engine` is that of a channel group.
    pub(crate) fn add(&mut self, id: Id, parent: Id, class: u32, engine: Option<u32>) -> Result<(), Failure> {
        let device_id = self.child(parent).map_or(parent, |parent| parent.device);
        let (role, device) = match (Role::of(class), self.device(device_id)) {
            (Some(role), Some(device)) => (role, device),
            // A channel that is not paused could write to a block while it is copied.
            (Some(Role::Channel), None) => return Err(Cause::Unsupported.in_step("find a channel's GPU")),
            _ => return Ok(()),
        };
        // These are `NV2080_ENGINE_TYPE_COPY0` to `COPY19`.
        device.copy_engine =
            device.copy_engine.or(engine.filter(|engine| matches!(engine, 9..=18 | 52..=61)));
        try_push(
            &mut self.children,
            Object { id, parent, device: device_id, class, role, engine, is_scheduled: false },
        )
    }

    pub(crate) fn schedule(&mut self, id: Id) {
        if let Some(object) = self.children.iter_mut().find(|object| object.id == id) {
            object.is_scheduled = true;
        }
    }

    /// The instance number of the GPU, if this is a channel.
    pub(crate) fn gpu_of_channel(&self, id: Id) -> Option<u32> {
        let channel = self.child(id).filter(|object| object.role == Role::Channel)?;
        self.devices.iter().find(|device| device.id == channel.device).map(|device| device.instance)
    }

    /// The driver frees an object's descendants with it. A client's handle is its own name.
    pub(crate) fn remove(&mut self, freed: Id) {
        self.devices.retain(|device| device.id != freed && device.id.client != freed.handle);
        let mut index = 0;
        while let Some(object) = self.children.get(index) {
            let has_parent = |parent| self.has_device(parent) || self.child(parent).is_some();
            if object.id != freed && has_parent(object.parent) {
                index += 1;
            } else {
                self.children.remove(index);
            }
        }
    }

    pub(crate) fn has_device(&self, id: Id) -> bool {
        self.devices.iter().any(|device| device.id == id)
    }

    pub(crate) fn device(&mut self, id: Id) -> Option<&mut Device> {
        self.devices.iter_mut().find(|device| device.id == id)
    }

    pub(crate) fn device_of_compute_object(&mut self, id: Id) -> Option<&mut Device> {
        self.device(self.child(id).filter(|object| object.role == Role::Compute)?.device)
    }

    pub(crate) fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub(crate) fn devices_on(&self, gpu: u32) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(move |device| device.instance == gpu)
    }

    /// The channels of every client. A video decoder has its own client, and still writes to CUDA's memory.
    pub(crate) fn channels_on(&self, gpu: u32) -> Result<Vec<Id>, Failure> {
        let mut channels = Vec::new();
        for channel in self.devices_on(gpu).flat_map(|device| self.with_role(device.id, Role::Channel)) {
            try_push(&mut channels, channel.id)?;
        }
        Ok(channels)
    }

    /// The channels that run on the SMs. Resuming one that libcuda is still setting up would start it too early.
    pub(crate) fn compute_channels(&self, device: &Device) -> Result<Vec<Id>, Failure> {
        let mut channels = Vec::new();
        for channel in self.with_role(device.id, Role::Channel) {
            let group = self.child(channel.parent).filter(|group| group.engine == Some(GRAPHICS_ENGINE));
            if group.is_some_and(|group| group.is_scheduled || channel.is_scheduled) {
                try_push(&mut channels, channel.id)?;
            }
        }
        Ok(channels)
    }

    pub(crate) fn context(&self, device: &Device) -> Result<Context, Failure> {
        let subdevice = self.with_role(device.id, Role::Subdevice).next();
        Ok(Context {
            client: device.id.client,
            device: device.id.handle,
            subdevice: subdevice.ok_or(Cause::Unsupported.in_step("find the process's subdevice"))?.id.handle,
            control_fd: device.control_fd,
            gpu_fd: device.gpu_fd,
        })
    }

    pub(crate) fn engines(&self, device: &Device) -> Result<Engines, Failure> {
        let missing = |step| Cause::Unsupported.in_step(step);
        let first = |role, step| self.with_role(device.id, role).next().ok_or(missing(step));
        Ok(Engines {
            copy_engine: device.copy_engine.ok_or(missing("find a copy engine"))?,
            channel_class: first(Role::Channel, "find the class of channels")?.class,
            copier_class: first(Role::Copier, "find the class of copy objects")?.class,
            doorbell_class: first(Role::Doorbell, "find the class of doorbells")?.class,
        })
    }

    fn child(&self, id: Id) -> Option<&Object> {
        self.children.iter().find(|object| object.id == id)
    }

    fn with_role(&self, device: Id, role: Role) -> impl Iterator<Item = &Object> {
        self.children.iter().filter(move |object| object.device == device && object.role == role)
    }
}
