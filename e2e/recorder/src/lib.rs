//! A preloaded library that appends each memory-related call to the NVIDIA driver to the file named by
//! `IOCTL_RECORDING`. e2e/recordings/README.md gives the format. With `IOCTL_RECORD_MOVES` set, it also records the
//! calls that map memory and drive channels.
//!
//! It shares no code with the guard, so that a mistake in the guard's layouts cannot hide in a recording.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_ulong},
    fs::OpenOptions,
    io::Write,
    sync::LazyLock,
};

const ALLOC: u8 = 0x2B;
const CONTROL: u8 = 0x2A;
const OTHER_CALLS: [u8; 6] = [0x27, 0x29, 0x34, 0x35, 0x4A, 0xD3];
const MEMORY_INFO_BY_POINTER: u32 = 0x2080_1301;
const UVM_MAP_SIZE: usize = 9264;

static RECORD_MOVES: LazyLock<bool> = LazyLock::new(|| std::env::var_os("IOCTL_RECORD_MOVES").is_some());

/// # Safety
/// As for libc's `ioctl`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    // SAFETY: the caller's own arguments go to the kernel unchanged.
    let call =
        || c_int::try_from(unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) }).unwrap_or(-1);
    let [number, ..] = request.to_le_bytes();
    let Some(size) = argument_size(request).filter(|_| !argument.is_null()) else {
        return call();
    };
    // SAFETY: the driver reads as much.
    let before = unsafe { copy(argument, size) };
    let Some((params, params_size)) = params_of(number, &before) else {
        return call();
    };
    let has_list = number == CONTROL && before.get(8..12) == Some(&MEMORY_INFO_BY_POINTER.to_le_bytes());
    // SAFETY: `params_of` gives the pointer and size that the driver itself reads, and they outlive the call.
    let copy_params = || unsafe {
        let params = copy(params, params_size);
        let list = list_of(&params).filter(|_| has_list).map(|(list, size)| copy(list, size));
        [params, list.unwrap_or_default()].concat()
    };
    let params_before = copy_params();
    let result = call();
    // SAFETY: the argument outlives the call.
    let (after, params_after) = (unsafe { copy(argument, size) }, copy_params());
    if result == 0 {
        append(fd, number, [&before, &after, &params_before, &params_after]);
    }
    result
}

/// `None` for another driver's call.
fn argument_size(request: c_ulong) -> Option<usize> {
    if request.to_le_bytes()[1] == b'F' {
        return usize::try_from((request >> 16) & 0x3FFF).ok();
    }
    // The calls on /dev/nvidia-uvm state no size. These hold from r550 on.
    let size = match request {
        0x21 => UVM_MAP_SIZE,
        0x22 => 16,
        0x42 => 40,
        0x49 => 24,
        _ => return None,
    };
    RECORD_MOVES.then_some(size)
}

/// The buffer that a call points to, or `None` if the call is not worth recording.
fn params_of(number: u8, argument: &[u8]) -> Option<(*const u8, usize)> {
    let word = |at: usize| Some(u32::from_le_bytes(*argument.get(at..)?.first_chunk()?));
    let pointer = || Some(usize::from_le_bytes(*argument.get(16..)?.first_chunk()?) as *const u8);
    match number {
        ALLOC => match word(12)? {
            0x3E | 0x40 => Some((pointer()?, 128)),
            0x80 => Some((pointer()?, 56)),
            0xA06C => Some((pointer()?, 20)),
            0x70 if *RECORD_MOVES => Some((pointer()?, 24)),
            0xC86F if *RECORD_MOVES => Some((pointer()?, 136)),
            _ => Some((std::ptr::null(), 0)),
        },
        CONTROL => match word(8)? {
            0x3D00..=0x3DFF | MEMORY_INFO_BY_POINTER | 0x2080_1303 | 0xA06C_0103 => {
                Some((pointer()?, word(24)? as usize))
            }
            0x2080_110B | 0xA06F_0103 | 0xA06F_0104 | 0xC36F_0108 | 0x503C_0000..=0x503C_FFFF
                if *RECORD_MOVES =>
            {
                Some((pointer()?, word(24)? as usize))
            }
            _ => None,
        },
        0x21 | 0x22 | 0x42 | 0x49 | 0x4E | 0x57 | 0x58 if *RECORD_MOVES => Some((std::ptr::null(), 0)),
        _ => OTHER_CALLS.contains(&number).then_some((std::ptr::null(), 0)),
    }
}

/// The list of pairs that the parameters of [`MEMORY_INFO_BY_POINTER`] point to.
fn list_of(params: &[u8]) -> Option<(*const u8, usize)> {
    let count = u32::from_le_bytes(*params.first_chunk()?) as usize;
    Some((usize::from_le_bytes(*params.get(8..)?.first_chunk()?) as *const u8, 8 * count))
}

unsafe fn copy(from: *const u8, size: usize) -> Vec<u8> {
    if from.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller guarantees that `size` bytes are readable.
    unsafe { std::slice::from_raw_parts(from, size) }.to_vec()
}

fn append(fd: c_int, number: u8, buffers: [&[u8]; 4]) {
    let Some(path) = std::env::var_os("IOCTL_RECORDING") else { return };
    let buffers = buffers.map(|bytes| format!("{}:{}", bytes.len(), digits(bytes)));
    let line = format!("call {} {fd} {number:02x} {}\n", std::process::id(), buffers.join(" "));
    let written =
        OpenOptions::new().append(true).open(path).and_then(|mut file| file.write_all(line.as_bytes()));
    if let Err(error) = written {
        eprintln!("ioctl recorder: {error}");
    }
}

/// The argument that maps memory has 9 KiB of zeros between its start and its last 24 bytes.
fn digits(bytes: &[u8]) -> String {
    if bytes.len() == UVM_MAP_SIZE {
        let (start, end) = bytes.split_at(UVM_MAP_SIZE - 24);
        return format!("{}..{}", digits(start), digits(end));
    }
    hex::encode(&bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)])
}
