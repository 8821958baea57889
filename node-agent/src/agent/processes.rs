//! The node's processes, found through /proc and signalled through pidfds, so that a reused PID is never hit.

use std::{fs, io, os::fd::OwnedFd, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

/// One process, known to be in the container that it was opened for.
pub(super) struct Process {
    pub(super) pid: u32,
    handle: OwnedFd,
}

impl Process {
    /// `None` if the process has gone or is not that container's.
    pub(super) fn open(pid: u32, container_id: &str) -> Option<Self> {
        let handle = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        // Checked after opening: if the PID was reused in between, the handle is to a process that has ended.
        containers_of(pid).iter().any(|id| id == container_id).then_some(Self { pid, handle })
    }

    pub(super) fn kill(&self) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.handle, Signal::KILL)?)
    }

    /// Once it has ended, the driver has taken its memory back.
    pub(super) async fn ended(self) {
        let has_ended =
            || poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default())) != Ok(0);
        while !has_ended() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// The ids of the containers that a process is in. There are several if a container runs containers of its own.
pub(super) fn containers_of(pid: u32) -> Vec<String> {
    container_ids(&fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default())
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

    #[test]
    fn a_process_of_another_container_cannot_be_opened() {
        assert!(Process::open(std::process::id(), &"f".repeat(64)).is_none());
    }
}
