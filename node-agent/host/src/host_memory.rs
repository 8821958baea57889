//! Reads how much ordinary memory a container and its node have in use.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use aliquot_crds::Mebibytes;
use aliquot_model::HostMemory;

use crate::{cgroups, lock};

/// The devices of RDMA network cards, `GDRCopy`, `GPUDirect` Storage and Slingshot.
const RDMA_DEVICES: [&str; 4] = ["infiniband", "gdrdrv", "nvidia-fs0", "cxi0"];

/// Keeps each container's cgroup folder, because the search for one is slow.
#[derive(Default)]
pub struct Reader(Mutex<BTreeMap<String, PathBuf>>);

impl Reader {
    /// `root` is where the node's cgroups are mounted, and `pid` is one of the container's processes.
    pub fn read(&self, root: &Path, container_id: &str, pid: u32) -> Option<HostMemory> {
        let known = lock(&self.0).get(container_id).cloned();
        let cgroup = known.or_else(|| self.find(root, container_id, pid))?;
        let devices = PathBuf::from(format!("/proc/{pid}/root/dev"));
        let has_rdma =
            devices.try_exists().ok()? && RDMA_DEVICES.iter().any(|name| devices.join(name).exists());
        let (limit, used) = limit_and_use(&cgroup)?;
        let node = fs::read_to_string("/proc/meminfo").ok()?;
        let of_node = |name| Some(Mebibytes(figure(&node, name)? >> 10));
        let (node_total, node_available) = (of_node("MemTotal:")?, of_node("MemAvailable:")?);
        Some(HostMemory { limit, used, node_total, node_available, has_rdma })
    }

    fn find(&self, root: &Path, container_id: &str, pid: u32) -> Option<PathBuf> {
        // The limit is on the container's own cgroup, and the process may be in one below it.
        let of_process = root.join(cgroups::find(root, pid)?);
        let is_own =
            |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(container_id));
        let cgroup = of_process.ancestors().filter(is_own).last()?.to_owned();
        let mut known = lock(&self.0);
        known.retain(|_, path| path.exists());
        known.insert(container_id.into(), cgroup.clone());
        Some(cgroup)
    }
}

fn limit_and_use(cgroup: &Path) -> Option<(Option<Mebibytes>, Mebibytes)> {
    let read = |name| fs::read_to_string(cgroup.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let used = match number("memory.current") {
        Some(current) => current.saturating_sub(figure(&read("memory.stat")?, "inactive_file ")?),
        // The kernel keeps no count for a cgroup that lacks the memory controller.
        None => read("cgroup.procs")?.lines().filter_map(resident_bytes).sum(),
    };
    Some((
        number("memory.max").map(Mebibytes::from_bytes_rounding_down),
        Mebibytes::from_bytes_rounding_up(used),
    ))
}

fn resident_bytes(pid: &str) -> Option<u64> {
    Some(figure(&fs::read_to_string(format!("/proc/{pid}/status")).ok()?, "VmRSS:")? << 10)
}

fn figure(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_the_kernel_can_drop_are_not_counted_and_max_is_no_limit() {
        let cgroup = tempfile::tempdir().unwrap();
        let write = |name, text: String| fs::write(cgroup.path().join(name), text).unwrap();
        assert_eq!(limit_and_use(cgroup.path()), None);
        write("memory.current", format!("{}\n", 900 << 20));
        write("memory.stat", format!("anon 1\ninactive_file {}\nactive_file 2\n", 200 << 20));
        write("memory.max", "max\n".into());
        assert_eq!(limit_and_use(cgroup.path()), Some((None, Mebibytes(700))));
        write("memory.max", format!("{}\n", 1 << 30));
        assert_eq!(limit_and_use(cgroup.path()), Some((Some(Mebibytes(1024)), Mebibytes(700))));
    }
}
