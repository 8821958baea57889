//! The node's processes, found through /proc and signalled through pidfds, so that a reused PID is never hit.

use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    time::Duration,
};

use rustix::{
    process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal},
    time::{ClockId, clock_gettime},
};
use tokio::io::{Interest, unix::AsyncFd};

/// One process, which stays the same one whatever becomes of its PID.
pub(crate) struct Process {
    pub(crate) pid: u32,
    handle: OwnedFd,
}

impl Process {
    /// `None` if the process has gone or is not that container's.
    pub(crate) fn open(pid: u32, container_id: &str) -> Option<Self> {
        // Checked after opening: if the PID was reused in between, the handle is to a process that has ended.
        Self::open_any(pid).filter(|_| containers_of(pid).iter().any(|id| id == container_id))
    }

    /// One of the children of a process.
    pub(crate) fn child_of(parent: u32) -> Option<Self> {
        let is_child = |pid| stat_field(pid, 4) == Some(parent.into());
        let pids =
            fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| is_child(pid)).find_map(|pid| Self::open_any(pid).filter(|_| is_child(pid)))
    }

    fn open_any(pid: u32) -> Option<Self> {
        Some(Self {
            pid,
            handle: pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?,
        })
    }

    pub(crate) fn kill(&self) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.handle, Signal::KILL)?)
    }

    /// Once it has ended, the driver has taken its memory back.
    pub(crate) async fn ended(&self) -> io::Result<()> {
        // SAFETY: the borrow keeps the descriptor open and the same for as long as it is registered.
        #[expect(unsafe_code)]
        let watched = unsafe { AsyncFd::register_with_interest(self.handle.as_fd(), Interest::READABLE) }?;
        watched.readable().await.map(drop)
    }

    /// A copy of one of its descriptors.
    pub(crate) fn descriptor(&self, fd: u32) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(&self.handle, fd.cast_signed(), PidfdGetfdFlags::empty())?)
    }
}

/// A process's PID as it sees it itself.
pub(crate) fn own_pid(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().next_back()?.parse().ok())
}

/// `None` if the process has gone, or will not show its memory.
pub(crate) fn has_loaded(pid: u32, library: &str) -> Option<bool> {
    let maps = fs::read(format!("/proc/{pid}/maps")).ok().filter(|maps| !maps.is_empty())?;
    Some(String::from_utf8_lossy(&maps).contains(library))
}

/// Whether the folder that a process has mounted at this path has been deleted on the node.
pub(crate) fn has_deleted_mount(pid: u32, path: &str) -> bool {
    fs::symlink_metadata(format!("/proc/{pid}/root{path}")).is_ok_and(|folder| folder.nlink() == 0)
}

/// The clock that [`started_at`] goes by.
pub(crate) fn time_since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

pub(crate) fn started_at(pid: u32) -> Option<Duration> {
    Some(Duration::from_millis(stat_field(pid, 22)? * 1000 / rustix::param::clock_ticks_per_second()))
}

/// Fields count from 1, as in proc(5). The second is a name that may hold anything, so counting starts after it.
fn stat_field(pid: u32, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

/// The ids of the containers that a process is in. There are several if a container runs containers of its own.
pub(crate) fn containers_of(pid: u32) -> Vec<String> {
    container_ids(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default()))
}

/// From inside a pod, other cgroups read as `/../..`, and each runtime names them its own way: only the id is sure.
fn container_ids(cgroups: &str) -> Vec<String> {
    let names = cgroups.split(['/', '\n']).filter(|name| !name.starts_with("crio-conmon-"));
    let words = names.flat_map(|name| name.split(|c: char| !c.is_ascii_hexdigit()));
    words.filter(|word| word.len() == 64).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_container_is_found_in_each_runtimes_cgroup_path() {
        let id = "0123456789abcdef".repeat(4);
        let pod = "kubepods-burstable-pod0a1b2c3d_0000_4000_8000_0123456789ab.slice";
        for path in [
            format!("0::/../../{pod}/cri-containerd-{id}.scope\n"),
            format!("0::/kubepods.slice/{pod}/crio-{id}.scope/container\n"),
            format!("4:memory:/kubepods/pod0a1b2c3d-0000-4000-8000-0123456789ab/{id}\n0::/\n"),
            format!("0::/../{id}\n"),
        ] {
            assert_eq!(container_ids(&path), [id.as_str()], "{path}");
        }
        assert!(container_ids(&format!("0::/{pod}/crio-conmon-{id}.scope\n")).is_empty());
        assert!(container_ids("0::/system.slice/sshd.service\n").is_empty());
    }

    proptest::proptest! {
        #[test]
        fn no_name_that_a_tenant_gives_a_cgroup_of_its_own_hides_its_container(name: String) {
            let id = "0123456789abcdef".repeat(4);
            let found = container_ids(&format!("0::/../crio-{id}.scope/{name}\n"));
            proptest::prop_assert_eq!(found.first(), Some(&id));
        }
    }

    #[tokio::test]
    async fn a_child_is_found_dated_and_seen_to_end() {
        let (before, tick) = (time_since_boot(), Duration::from_millis(10));
        let mut shell = tokio::process::Command::new("sh");
        let shell = shell.args(["-c", "sleep 60 & echo $!; wait"]).stdout(std::process::Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let mut lines =
            tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(shell.stdout.take().unwrap()));
        let pid: u32 = lines.next_line().await.unwrap().unwrap().parse().unwrap();

        let child = Process::child_of(shell.id().unwrap()).unwrap();
        assert_eq!(child.pid, pid);
        assert!((before..time_since_boot() + tick).contains(&(started_at(pid).unwrap() + tick)));
        child.kill().unwrap();
        child.ended().await.unwrap();
    }

    #[test]
    fn a_process_of_another_container_cannot_be_opened() {
        assert!(Process::open(std::process::id(), &"f".repeat(64)).is_none());
    }
}
