//! Which container a process is in, and where its cgroup is.

use std::{collections::VecDeque, fs, path::Path, sync::LazyLock};

use anyhow::Context;

/// The id of the container that a process is in.
pub(crate) fn container_of(pid: u32) -> Option<String> {
    // When the node is itself a container, its id comes first in every cgroup path. It is in the agent's own path too,
    // so ids from there are skipped.
    static OUTER: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    outermost_id(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup")).ok()?), &OUTER)
        .map(Into::into)
}

/// Each runtime names cgroups its own way, but all include the container's id. A tenant can name the cgroups below its
/// own as it likes, even after a neighbour, so only the outermost id counts.
fn outermost_id<'a>(cgroups: &'a str, own_cgroups: &str) -> Option<&'a str> {
    let names = cgroups.split(['/', '\n']).filter(|name| !name.starts_with("crio-conmon-"));
    let mut words = names.flat_map(|name| name.split(|c: char| !c.is_ascii_hexdigit()));
    words.find(|word| word.len() == 64 && !own_cgroups.contains(word))
}

/// The cgroup v2 path of a process, which is a PID or `self`, as the caller's cgroup namespace shows it.
pub fn path_of(process: &str) -> anyhow::Result<String> {
    let cgroups = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    Ok(cgroups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .context("the node has no cgroup v2")?
        .into())
}

/// The path of a process's cgroup from `root`. The agent's cgroup namespace shows the path as `../../rest`, so the
/// folders under `root` are searched for the one that contains `rest`.
pub fn find(root: &Path, pid: u32) -> Option<String> {
    let relative = path_of(&pid.to_string()).ok()?;
    let rest = relative.trim_start_matches("../");
    let mut folders = VecDeque::from([root.to_owned()]);
    while let Some(folder) = folders.pop_front() {
        if folder.join(rest).is_dir() {
            return Some(folder.join(rest).strip_prefix(root).ok()?.to_str()?.into());
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_container_is_found_in_each_runtimes_cgroup_path() {
        let (id, node) = ("0123456789abcdef".repeat(4), "e".repeat(64));
        let pod = "kubepods-burstable-pod0a1b2c3d_0000_4000_8000_0123456789ab.slice";
        let own = format!("0::/docker/{node}/kubepods/{}\n", "a".repeat(64));
        for path in [
            format!("0::/../../{pod}/cri-containerd-{id}.scope\n"),
            format!("0::/kubepods.slice/{pod}/crio-{id}.scope/container\n"),
            format!("4:memory:/kubepods/pod0a1b2c3d-0000-4000-8000-0123456789ab/{id}\n0::/\n"),
            format!("0::/../{id}\n"),
            format!("0::/docker/{node}/kubepods/{id}\n"),
        ] {
            assert_eq!(outermost_id(&path, &own), Some(id.as_str()), "{path}");
        }
        assert_eq!(outermost_id(&format!("0::/{pod}/crio-conmon-{id}.scope\n"), &own), None);
        assert_eq!(outermost_id("0::/system.slice/sshd.service\n", &own), None);
    }

    proptest::proptest! {
        #[test]
        fn no_name_that_a_tenant_gives_a_cgroup_of_its_own_changes_its_container(name in "[0-9a-f]{64}|.*") {
            let id = "0123456789abcdef".repeat(4);
            let cgroups = format!("0::/../crio-{id}.scope/{name}\n");
            proptest::prop_assert_eq!(outermost_id(&cgroups, "0::/\n"), Some(id.as_str()));
        }
    }
}
