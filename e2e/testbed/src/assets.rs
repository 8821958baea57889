//! Everything that a cluster is made from, gathered in one folder. The GPU kit is a copy of that folder.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use aliquot_image::{Image, library_folder};
use anyhow::Context;

use crate::{
    builds::{build_product, workspace},
    packages::{CLUSTER_TOOLS, Packages},
    process::Run,
};

pub const PROBE_IMAGE: &str = "aliquot.local/probe:dev";
/// An image that holds only links into /usr. It is for pods that mount the machine's own /usr.
pub const HOST_IMAGE: &str = "aliquot.local/host:dev";
/// A library in the probe's image. It makes the `ioctl` system call itself, so a program that preloads it goes round
/// the guard.
pub const UNGUARDING_LIBRARY: &str = "/usr/lib/unguarded.so";
pub(crate) const PAUSE_IMAGE: &str = "aliquot.local/pause:dev";

#[derive(Clone)]
pub struct Assets(PathBuf);

impl Assets {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The folder under target/ that the test commands build into.
    pub fn in_workspace() -> Self {
        Self(workspace().join("target/testbed"))
    }

    /// Builds and fetches what is missing. A `portable` folder takes no program from this machine's PATH.
    pub fn build(self, portable: bool) -> anyhow::Result<Self> {
        for folder in ["bin", "lib", "sim", "images"] {
            fs::create_dir_all(self.path(folder))?;
        }
        let product = self.path("images/aliquot.tar");
        std::thread::scope(|scope| {
            let tools = scope.spawn(|| self.link_tools(portable));
            build_product(&product).and(tools.join().ok().context("fetching panicked")?)
        })?;

        let built = workspace().join("target/release");
        for (name, source) in [
            ("bin/kai", "kai"),
            ("bin/oci-runtime", "oci-runtime"),
            ("bin/nvidia-runtime", "oci-runtime"),
            ("bin/nri-without-pids", "nri-without-pids"),
            ("bin/xtask", "xtask"),
            ("bin/kubectl-aliquot", "kubectl-aliquot"),
            ("sim/gpu-sim", "gpu-sim"),
            ("sim/libgpu_sim.so", "libgpu_sim.so"),
            ("lib/libioctl_recorder.so", "libioctl_recorder.so"),
            ("lib/libround_trip.so", "libround_trip.so"),
        ] {
            self.link(name, &built.join(source))?;
        }
        self.link("bin/kubectl_complete-aliquot", Path::new("kubectl-aliquot"))?;
        self.link("bin/real-runtime", Path::new("runc"))?;
        self.link("chart", &workspace().join("charts/aliquot"))?;
        self.link("examples", &workspace().join("deploy/examples"))?;
        self.link("gpu", &workspace().join("e2e/gpu"))?;
        self.write_images(&built.join("probe"))?;
        Ok(self)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// A PATH that has the folder `first`, then the programs that every cluster has, and then the caller's own PATH.
    pub(crate) fn search_path(&self, first: PathBuf) -> OsString {
        let mut path = first.into_os_string();
        path.extend([
            ":".into(),
            self.path("bin").into_os_string(),
            ":".into(),
            env::var_os("PATH").unwrap_or_default(),
        ]);
        path
    }

    fn link_tools(&self, portable: bool) -> anyhow::Result<()> {
        for tool in &CLUSTER_TOOLS {
            let programs = if let Some(programs) = tool.on_path().filter(|_| !portable) {
                programs
            } else {
                let (root, programs) = tool.fetch(&Packages::in_workspace())?;
                for library in fs::read_dir(root.join(library_folder())).into_iter().flatten().flatten() {
                    self.link(&format!("lib/{}", library.file_name().display()), &library.path())?;
                }
                programs
            };
            for (name, program) in tool.programs.iter().zip(programs) {
                self.link(&format!("bin/{name}"), &program)?;
            }
        }
        for name in [
            "iptables",
            "iptables-save",
            "iptables-restore",
            "ip6tables",
            "ip6tables-save",
            "ip6tables-restore",
        ] {
            self.link(&format!("bin/{name}"), Path::new("xtables-nft-multi"))?;
        }
        Ok(())
    }

    /// Leaves a link alone if it is right: a running cluster may be using it.
    fn link(&self, name: &str, target: &Path) -> anyhow::Result<()> {
        let link = self.path(name);
        if fs::read_link(&link).ok().as_deref() != Some(target) {
            _ = fs::remove_file(&link);
            symlink(target, &link).with_context(|| format!("cannot make {}", link.display()))?;
        }
        Ok(())
    }

    fn write_images(&self, probe_program: &Path) -> anyhow::Result<()> {
        let busybox = self.path("bin/busybox");
        let mut pause = Image::new(PAUSE_IMAGE);
        pause.copy(&busybox, "usr/bin/sleep")?;
        pause.command(&["/bin/sleep", "infinity"]);
        pause.write(&self.path("images/pause.tar"))?;

        let mut probe = Image::new(PROBE_IMAGE);
        for applet in Command::new(&busybox).arg("--list").read()?.lines() {
            probe.link(&format!("usr/bin/{applet}"), "busybox");
        }
        probe.copy(&busybox, "usr/bin/busybox")?;
        probe.copy(probe_program, "usr/bin/probe")?;
        probe.copy(&self.path("lib/libioctl_recorder.so"), &UNGUARDING_LIBRARY[1..])?;
        probe.add_glibc(probe_program)?;
        // Debian and Ubuntu have this link. It lets a volume at /var/run hide what is mounted under /run.
        probe.link("var/run", "/run");
        probe.command(&["sh"]);
        for (mut image, file) in [(probe, "images/probe.tar"), (Image::new(HOST_IMAGE), "images/host.tar")] {
            image.env("PATH=/usr/bin");
            image.env("NVIDIA_VISIBLE_DEVICES=all");
            image.write(&self.path(file))?;
        }
        Ok(())
    }
}
