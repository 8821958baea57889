//! What the test cluster needs of the machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

const PROGRAMS: [(&str, &str); 6] = [
    ("unshare", "util-linux"),
    ("nsenter", "util-linux"),
    ("setsid", "util-linux"),
    ("mount", "mount"),
    ("find", "findutils"),
    ("openssl", "openssl"),
];

/// Fails, saying what to do, if the cluster cannot run here.
pub fn check() -> anyhow::Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the test cluster runs a kubelet and containerd, so it needs root; run this as root, in a VM if you prefer"
    );
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    ensure!(
        version_in(&release) >= Some((5, 19)),
        "the test cluster needs Linux 5.19 or later, not {release}; use a VM"
    );
    for (program, package) in PROGRAMS {
        ensure!(find_program(program).is_some(), "{program} is not on PATH; install the package {package}");
    }
    own_cgroup().map(drop)
}

/// Each node mounts its own files over these folders.
pub(crate) fn check_visible_from_nodes(path: &Path) -> anyhow::Result<()> {
    if let Some(hidden) =
        ["/run", "/var/cache", "/var/lib", "/var/log"].iter().find(|folder| path.starts_with(folder))
    {
        bail!("the cluster's nodes cannot see {}; move it out of {hidden}", path.display());
    }
    Ok(())
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// The first `major.minor` in a text.
pub(crate) fn version_in(text: &str) -> Option<(u32, u32)> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let mut numbers = word.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

/// This process's folder in the cgroup v2 hierarchy. The cluster lives beneath it, and changes nothing above.
pub(crate) fn own_cgroup() -> anyhow::Result<PathBuf> {
    let advice =
        "the test cluster needs cgroup v2; boot with systemd.unified_cgroup_hierarchy=1, or use a VM";
    let (mounts, cgroups) =
        (fs::read_to_string("/proc/self/mounts")?, fs::read_to_string("/proc/self/cgroup")?);
    let root =
        mounts.lines().find_map(|line| line.split_once(" cgroup2 ")?.0.split(' ').nth(1)).context(advice)?;
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).context(advice)?;
    Ok(Path::new(root).join(own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_found_in_what_each_program_prints() {
        for (text, version) in [
            ("Kubernetes v1.34.3", Some((1, 34))),
            ("containerd github.com/containerd/containerd/v2 2.1.9~ds1", Some((2, 1))),
            ("6.18.44-fc", Some((6, 18))),
            ("no such flag", None),
        ] {
            assert_eq!(version_in(text), version);
        }
    }
}
