//! Resizes the time slice of a running context, through a copy of its process's descriptor of the driver.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
};

use aliquot_model::Slice;
use anyhow::{Context, ensure};
use rustix::ioctl::{Updater, ioctl, opcode};

use crate::processes::Process;

const CONTROL_DEVICE: &str = "/dev/nvidiactl";
const SET_TIME_SLICE: u32 = 0xA06C_0103;

/// The driver's `NVOS54_PARAMETERS`.
#[repr(C)]
struct Control<'a> {
    client: u32,
    object: u32,
    command: u32,
    flags: u32,
    params: &'a mut u64,
    params_size: u32,
    status: u32,
}

/// `context` comes from the ledger, so the tenant can forge it. At worst it names another of the tenant's own objects,
/// because the driver accepts a client's handles only through that client's descriptor.
pub fn set(container_id: &str, Slice { pid, context, mut microseconds }: Slice) -> anyhow::Result<()> {
    let process = Process::open(pid, container_id).context("the process has ended")?;
    let device = File::from(process.descriptor(context.fd)?);
    let identity = |file: fs::Metadata| (file.file_type(), file.rdev());
    ensure!(
        identity(device.metadata()?) == identity(fs::metadata(CONTROL_DEVICE)?),
        "its descriptor is not the driver's"
    );
    let (client, object, params) = (context.client, context.channel_group, &mut microseconds);
    let mut control =
        Control { client, object, command: SET_TIME_SLICE, flags: 0, params, params_size: 8, status: 0 };
    // SAFETY: the descriptor is the driver's control device, whose call 0x2A takes this structure.
    #[expect(unsafe_code)]
    unsafe {
        ioctl(&device, Updater::<{ opcode::read_write::<Control<'_>>(b'F', 0x2A) }, _>::new(&mut control))?;
    }
    ensure!(control.status == 0, "the driver answered {:#x}", control.status);
    Ok(())
}
