//! Programs that the project does not build: taken from PATH when new enough, otherwise unpacked under target/.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};

use crate::{
    host::{find_program, version_in},
    process::Run,
};

const DEBIAN_KEYS: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(Clone, Copy)]
pub enum Source {
    /// Package specs on conda-forge.
    Conda(&'static [&'static str]),
    /// A Debian release, and packages in it. Their dependencies are not followed.
    Debian(&'static str, &'static [&'static str]),
}

/// Programs that come together.
pub(crate) struct Tool {
    pub(crate) programs: &'static [&'static str],
    /// The arguments that make the first program print its version, and the oldest version that will do.
    version: (&'static [&'static str], (u32, u32)),
    source: Source,
}

const KUBERNETES: (&[&str], (u32, u32)) = (&["--version"], (1, 34));

pub(crate) const CLUSTER_TOOLS: [Tool; 10] = [
    Tool {
        programs: &["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
        version: KUBERNETES,
        source: Source::Conda(&["kubernetes-server=1.34.3"]),
    },
    Tool {
        programs: &["kubelet", "kube-proxy"],
        version: KUBERNETES,
        source: Source::Conda(&["kubernetes-node=1.34.3"]),
    },
    Tool {
        programs: &["kubectl"],
        version: (&["version", "--client"], (1, 33)),
        source: Source::Conda(&["kubernetes-client=1.34.3"]),
    },
    Tool {
        programs: &["helm"],
        version: (&["version", "--short"], (4, 0)),
        source: Source::Conda(&["kubernetes-helm=4.2"]),
    },
    Tool { programs: &["runc"], version: (&["--version"], (1, 2)), source: Source::Conda(&["runc=1.4"]) },
    Tool {
        programs: &["etcd"],
        version: (&["--version"], (3, 5)),
        source: Source::Debian("trixie", &["etcd-server"]),
    },
    Tool {
        programs: &["containerd", "containerd-shim-runc-v2", "ctr"],
        version: (&["--version"], (2, 1)),
        source: Source::Debian("forky", &["containerd"]),
    },
    Tool {
        programs: &["host-local", "bridge", "loopback"],
        version: (&[], (1, 1)),
        source: Source::Debian("forky", &["containernetworking-plugins"]),
    },
    // The images need a static busybox, and one on PATH may not be static. So no version on PATH is accepted.
    Tool {
        programs: &["busybox"],
        version: (&[], (u32::MAX, 0)),
        source: Source::Debian("bookworm", &["busybox-static"]),
    },
    Tool {
        programs: &["xtables-nft-multi"],
        version: (&["iptables", "--version"], (1, 8)),
        source: Source::Debian(
            "bookworm",
            &[
                "iptables",
                "libxtables12",
                "libnftnl11",
                "libmnl0",
                "libnetfilter-conntrack3",
                "libnfnetlink0",
            ],
        ),
    },
];

impl Tool {
    pub(crate) fn on_path(&self) -> Option<Vec<PathBuf>> {
        let paths: Vec<_> =
            self.programs.iter().map(|program| find_program(program)).collect::<Option<_>>()?;
        let (arguments, oldest) = self.version;
        (version_in(&Command::new(&paths[0]).args(arguments).read().ok()?)? >= oldest).then_some(paths)
    }

    pub(crate) fn fetch(&self, packages: &Packages) -> anyhow::Result<(PathBuf, Vec<PathBuf>)> {
        let root = packages.unpacked(self.source)?;
        let programs = self.programs.iter().map(|name| locate(&root, name)).collect::<anyhow::Result<_>>()?;
        Ok((root, programs))
    }
}

pub(crate) fn locate(root: &Path, program: &str) -> anyhow::Result<PathBuf> {
    let folders = ["bin", "usr/bin", "usr/sbin", "usr/lib/cni"];
    let mut places = folders.iter().map(|folder| root.join(folder).join(program));
    places.find(|path| path.exists()).with_context(|| format!("{} has no {program}", root.display()))
}

/// The folder of fetched packages. Nothing is installed on the machine.
pub struct Packages(pub(crate) PathBuf);

impl Packages {
    pub fn in_workspace() -> Self {
        Self(crate::workspace().join("target/packages"))
    }

    /// Finds a program on PATH, whatever its version, or else fetches it.
    pub fn program(&self, name: &str, source: Source) -> anyhow::Result<PathBuf> {
        find_program(name).map_or_else(|| locate(&self.unpacked(source)?, name), Ok)
    }

    /// The root of the source's files, fetched on first use.
    pub fn unpacked(&self, source: Source) -> anyhow::Result<PathBuf> {
        let (names, root) = match source {
            Source::Conda(specs) => (specs, self.0.join(specs[0].replace('=', "-"))),
            Source::Debian(release, names) => (names, self.0.join(format!("{}-{release}", names[0]))),
        };
        fs::create_dir_all(&self.0)?;
        let lock = fs::File::create(self.0.join("lock"))?;
        lock.lock()?;
        if !root.join(".complete").exists() {
            eprintln!("Fetching {}", names.join(" "));
            _ = fs::remove_dir_all(&root);
            let fetched = match source {
                Source::Conda(specs) => self.conda(specs, &root),
                Source::Debian(release, names) => self.debian(release, names, &root),
            };
            fetched.with_context(|| format!("cannot fetch {}", names[0]))?;
            fs::write(root.join(".complete"), "")?;
        }
        Ok(root)
    }

    fn conda(&self, specs: &[&str], root: &Path) -> anyhow::Result<()> {
        let micromamba = find_program("micromamba").context(
            "micromamba is not on PATH; install it (see mamba.readthedocs.io), or put that program \
                      on PATH yourself",
        )?;
        let mut command = Command::new(micromamba);
        // With its own home, it leaves nothing in the user's.
        command.env("HOME", &self.0).env("MAMBA_ROOT_PREFIX", self.0.join("micromamba"));
        command
            .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(root);
        command.args(specs).read().map(drop)
    }

    fn debian(&self, release: &str, names: &[&str], root: &Path) -> anyhow::Result<()> {
        let apt = self.0.join("apt").join(release);
        let apt_get = || {
            let mut command = Command::new("apt-get");
            for (option, file) in [
                ("Etc::SourceList", "sources.list"),
                ("Etc::SourceParts", "none"),
                ("State::Lists", "lists"),
                ("State::Status", "status"),
                ("Cache", "cache"),
            ] {
                command.arg(format!("-oDir::{option}={}", apt.join(file).display()));
            }
            command.args([
                "-oAPT::Sandbox::User=root",
                "-oAcquire::Languages=none",
                "-oAcquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
            ]);
            command
        };
        ensure!(
            find_program("apt-get").is_some() && Path::new(DEBIAN_KEYS).exists(),
            "that takes apt-get and the package debian-archive-keyring; install them, or use a Debian VM"
        );
        for folder in ["lists/partial", "cache", "none"] {
            fs::create_dir_all(apt.join(folder))?;
        }
        fs::write(apt.join("status"), "")?;
        fs::write(
            apt.join("sources.list"),
            format!("deb [signed-by={DEBIAN_KEYS}] {} {release} main\n", debian_mirror()?),
        )?;
        apt_get().args(["update", "--error-on=any"]).read()?;

        let downloads = root.join("downloads");
        fs::create_dir_all(&downloads)?;
        apt_get().arg("download").args(names).current_dir(&downloads).read()?;
        for archive in fs::read_dir(&downloads)? {
            Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(root).read()?;
        }
        Ok(fs::remove_dir_all(downloads)?)
    }
}

fn debian_mirror() -> anyhow::Result<String> {
    if let Ok(mirror) = env::var("DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let sources = Command::new("apt-get").args(["update", "--print-uris"]).read()?;
    let mirror =
        sources.split('\'').find_map(|uri| Some(format!("{}/debian", uri.split_once("/debian/dists/")?.0)));
    mirror
        .context("this machine's apt sources name no Debian mirror; set DEBIAN_MIRROR to the address of one")
}
