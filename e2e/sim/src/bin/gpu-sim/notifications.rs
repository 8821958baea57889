//! System calls that a seccomp filter has handed over, and access to the process that made them.
#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    mem,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
};

use gpu_sim::rm::{INVALID, Status};

const LARGEST_BUFFER: usize = 4096;

/// A thread that is waiting in `ioctl`.
pub(crate) struct Caller {
    thread: u32,
    pub(crate) memory: File,
    /// The listener, and the number of this call on it.
    notification: (i32, u64),
    pub(crate) fd: u32,
    pub(crate) request: u32,
    pub(crate) argument: u64,
}

impl Caller {
    pub(crate) fn read(&self, address: u64, words: usize) -> Result<Vec<u32>, Status> {
        let mut bytes = vec![0; words.min(LARGEST_BUFFER) * 4];
        self.memory.read_exact_at(&mut bytes, address).or(Err(INVALID))?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect())
    }

    pub(crate) fn write(&self, address: u64, words: &[u32]) -> Result<(), Status> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.memory.write_all_at(&bytes, address).or(Err(INVALID))
    }

    pub(crate) fn pid(&self) -> Result<u32, Status> {
        self.field("status", "Tgid:")
    }

    /// The inode of the caller's cgroup.
    pub(crate) fn cgroup(&self) -> Result<u64, Status> {
        let path: String = self.field("cgroup", "0::")?;
        Ok(fs::metadata(format!("/sys/fs/cgroup{path}")).or(Err(INVALID))?.ino())
    }

    /// Identifies the open file behind a descriptor of the control device, by the position that its opener chose.
    pub(crate) fn description(&self, fd: u32) -> Result<u64, Status> {
        self.field(&format!("fdinfo/{fd}"), "pos:")
    }

    /// Fails unless `fd` is this GPU's device file, or the control device if no GPU is given.
    pub(crate) fn check_device(&self, fd: u32, gpu: Option<u32>) -> Result<(), Status> {
        let name = gpu.map_or_else(|| "nvidiactl".into(), |gpu| format!("nvidia{gpu}"));
        let path = fs::read_link(format!("/proc/{}/fd/{fd}", self.thread));
        path.is_ok_and(|path| path.ends_with(name)).then_some(()).ok_or(INVALID)
    }

    pub(crate) fn replace_descriptor(&self, fd: u32, file: &File) -> Result<(), Status> {
        let ((listener, id), srcfd) = (self.notification, file.as_raw_fd().cast_unsigned());
        let (flags, newfd_flags) = (narrow(libc::SECCOMP_ADDFD_FLAG_SETFD), libc::O_CLOEXEC.cast_unsigned());
        let request = libc::seccomp_notif_addfd { id, flags, srcfd, newfd: fd, newfd_flags };
        // SAFETY: this request takes that structure.
        let result = unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) };
        (result >= 0).then_some(()).ok_or(INVALID)
    }

    fn field<T: std::str::FromStr>(&self, file: &str, label: &str) -> Result<T, Status> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.thread)).or(Err(INVALID))?;
        text.lines().find_map(|line| line.strip_prefix(label)?.trim().parse().ok()).ok_or(INVALID)
    }
}

pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[expect(clippy::cast_possible_truncation, reason = "callers want the low half")]
pub(crate) fn narrow(value: u64) -> u32 {
    value as u32
}

/// Answers calls until the last process under the filter has ended.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the kernel reads only the low halves of these arguments"
)]
pub(crate) fn serve(listener: &OwnedFd, answer: impl Fn(&Caller) -> Result<(), Status>) {
    let fd = listener.as_raw_fd();
    loop {
        let mut waiting = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: one `pollfd`, as stated.
        unsafe { libc::poll(&raw mut waiting, 1, -1) };
        if waiting.revents & libc::POLLHUP != 0 {
            return;
        }
        // SAFETY: the structure is all integers, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
        // SAFETY: this request takes that structure. It fails if the caller has died meanwhile.
        if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } != 0 {
            continue;
        }
        let [descriptor, request, argument, ..] = call.data.args;
        let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", call.pid));
        let answered = memory.is_ok_and(|memory| {
            answer(&Caller {
                thread: call.pid,
                memory,
                notification: (fd, call.id),
                fd: descriptor as u32,
                request: request as u32,
                argument,
            })
            .is_ok()
        });
        let error = if answered { 0 } else { -libc::EINVAL };
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags: 0 };
        // SAFETY: as above.
        unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response) };
    }
}
