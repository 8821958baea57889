//! A client of `/dev/nvidia-uvm`, which maps video memory into a process's CUDA contexts. The simulator has no such
//! device file, and uses another open file of the control device in its place.

use std::{fs::File, io, io::Seek, os::fd::AsRawFd};

use crate::rm::{
    Client, Device, INVALID, Status, UVM_CREATE_RANGE, UVM_FREE_RANGE, UVM_INITIALIZE, UVM_MAP, open_control,
    structure,
};

/// The size of a request's argument on this branch, and the offset of its status.
pub fn layout(request: u32, branch: u32) -> Option<(usize, usize)> {
    Some(match (request, branch) {
        (UVM_INITIALIZE, _) | (UVM_FREE_RANGE, 590..) => (16, 8),
        (UVM_CREATE_RANGE | UVM_FREE_RANGE, _) => (24, 16),
        (UVM_MAP, ..550) => (1200, 1196),
        (UVM_MAP, _) => (9264, 9260),
        _ => return None,
    })
}

pub(crate) struct Uvm {
    file: File,
    /// Names the address space to the daemon.
    pub(crate) id: u64,
}

impl Uvm {
    pub(crate) fn open(client: &Client) -> io::Result<Self> {
        let mut file = open_control()?;
        let uvm = Self { id: file.stream_position()?, file };
        uvm.call(client, UVM_INITIALIZE, |_| vec![])
            .map_err(|status| io::Error::other(format!("{status:#x}")))?;
        Ok(uvm)
    }

    pub(crate) fn map(
        &self,
        client: &Client,
        device: Device,
        memory: u32,
        base: u64,
        length: u64,
    ) -> Result<(), Status> {
        self.call(client, UVM_CREATE_RANGE, |_| vec![(0, base), (8, length)])?;
        self.call(client, UVM_MAP, |size| {
            let gpu = [(24, u64::from(device.gpu) + 1), (size - 24, 1)];
            let object = [
                (size - 16, client.control_fd().cast_unsigned()),
                (size - 12, client.handle),
                (size - 8, memory),
            ];
            [[(0, base), (8, length)], gpu]
                .concat()
                .into_iter()
                .chain(object.map(|(at, word)| (at, word.into())))
                .collect()
        })
    }

    pub(crate) fn unmap(&self, client: &Client, base: u64) -> Result<(), Status> {
        self.call(client, UVM_FREE_RANGE, |_| vec![(0, base)])
    }

    fn call(
        &self,
        client: &Client,
        request: u32,
        fields: impl FnOnce(usize) -> Vec<(usize, u64)>,
    ) -> Result<(), Status> {
        let (size, status_at) = layout(request, client.machine.branch()).ok_or(INVALID)?;
        client.ioctl(
            self.file.as_raw_fd(),
            request.into(),
            &mut structure(size, &fields(size)),
            status_at / 4,
        )
    }
}
