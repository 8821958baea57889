//! Routes this process's NVIDIA `ioctl` calls to the daemon.

use std::{
    io,
    os::fd::{AsFd, FromRawFd, OwnedFd},
    path::Path,
};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::protocol::{Request, SOCKET};

#[expect(clippy::cast_possible_truncation, reason = "opcodes and system call numbers are small")]
pub(crate) fn attach(uvm_requests: [u32; 4]) -> io::Result<()> {
    let step =
        |code: u32, k: u32, skip_if_false: u8| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let notify_if = |request: u32, skip: u8| sock_filter { jt: skip, ..step(BPF_JMP | BPF_JEQ, request, 0) };
    let (number_at, request_at) = (0, 24);
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, number_at, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_ioctl as u32, 8),
        step(BPF_LD | BPF_W | BPF_ABS, request_at, 0),
        notify_if(uvm_requests[0], 5),
        notify_if(uvm_requests[1], 4),
        notify_if(uvm_requests[2], 3),
        notify_if(uvm_requests[3], 2),
        step(BPF_ALU | BPF_AND, 0xC000_FF00, 0),
        step(BPF_JMP | BPF_JEQ, 0xC000_4600, 1),
        step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // The last flag keeps a signal from restarting a call that the daemon has already carried out.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_TSYNC
        | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: `program` points to `steps`, which the kernel copies.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    if listener < 0 {
        let error = io::Error::last_os_error();
        // A filter is inherited, and a process can have only one that notifies.
        return if error.raw_os_error() == Some(libc::EBUSY) { Ok(()) } else { Err(error) };
    }
    // SAFETY: the kernel has just made this descriptor.
    let listener = unsafe { OwnedFd::from_raw_fd(listener as i32) };
    Request::Attach.send_to(Path::new(SOCKET), &[listener.as_fd()])
}
