//! The hooks of a fractional container. They run on the node, outside any container, and if the one before the start
//! fails, so does the container.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{leftovers, mps};

/// What the runtime allows the hook.
pub(crate) const DEADLINE: Duration = Duration::from_mins(1);
const MPS_DEADLINE: Duration = Duration::from_secs(50);
/// Long enough for one agent to hand over to the next.
const AGENT_DEADLINE: Duration = Duration::from_secs(5);
const LONGEST_PRELOAD_LIST: u64 = 64 << 10;
/// The agent's answer when the limit is in force. Any other is the reason why not.
pub(crate) const LIMIT_SET: &str = "ok";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The container's preload list, which hides the image's. The image's entries are put into it.
    #[arg(long)]
    preload: Option<PathBuf>,
    /// A list that the pod mounts, to take instead of the image's.
    #[arg(long)]
    pods_preload: Option<PathBuf>,
    /// The socket at which to ask the agent for the driver's limit.
    #[arg(long)]
    agent: Option<PathBuf>,
    /// The folder of the MPS supervisor, which must have MPS working first.
    #[arg(long)]
    mps: Option<mps::Folder>,
    /// The grant's folder, when the container has stopped.
    #[arg(long)]
    stopped: Option<PathBuf>,
}

#[derive(Deserialize)]
struct State {
    id: String,
    pid: u32,
    bundle: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LimitRequest {
    pub(crate) container_id: String,
    /// From the root of the node's cgroup v2 hierarchy, which only a process outside all pods can see.
    pub(crate) cgroup: String,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    if let Some(grant_folder) = &options.stopped {
        return Ok(leftovers::after_stop(grant_folder)?);
    }
    let state: State = serde_json::from_reader(io::stdin()).context("cannot read the container's state")?;
    if let Some(preload) = &options.preload {
        let own = match &options.pods_preload {
            Some(path) => read_list(Path::new("/"), path),
            None => read_list(&root_of(&state.bundle)?, Path::new("etc/ld.so.preload")),
        };
        let own = own.context("cannot read the container's own /etc/ld.so.preload")?;
        // In place, because the file is already mounted.
        fs::write(preload, preload_list(&own, &fs::read(preload)?))?;
    }
    if let Some(folder) = &options.mps {
        let advice =
            "sm-sharing needs MPS, which does not work on this node; see the log of its aliquot-mps pod";
        folder.wait_until_working(MPS_DEADLINE).context(advice)?;
    }
    options.agent.as_ref().map_or(Ok(()), |socket| ask_for_limit(socket, state))
}

/// Ours come last: the guard passes calls straight to the kernel, past any library after it.
fn preload_list(own: &[u8], ours: &[u8]) -> Vec<u8> {
    [own, if own.is_empty() { b"" } else { b"\n" }, ours].concat()
}

pub(crate) fn cgroup_of(process: &str) -> anyhow::Result<String> {
    let cgroups = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    Ok(cgroups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .context("the node has no cgroup v2")?
        .into())
}

fn root_of(bundle: &Path) -> anyhow::Result<PathBuf> {
    let spec: serde_json::Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    Ok(bundle.join(spec["root"]["path"].as_str().context("the container's spec has no root")?))
}

/// The image decides what is at this path. A link must not lead out of it, and a device must not be opened.
fn read_list(root: &Path, path: &Path) -> anyhow::Result<Vec<u8>> {
    let root = File::open(root)?;
    let open = |flags| {
        openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS)
            .map(File::from)
    };
    let found = match open(OFlags::PATH) {
        Err(Errno::NOENT) => return Ok(vec![]),
        found => found?.metadata()?,
    };
    ensure!(
        found.is_file() && found.len() <= LONGEST_PRELOAD_LIST,
        "it must be a plain file of at most 64 KiB; remove it from the image"
    );
    let mut list = vec![];
    open(OFlags::RDONLY | OFlags::NONBLOCK)?.take(LONGEST_PRELOAD_LIST).read_to_end(&mut list)?;
    Ok(list)
}

fn ask_for_limit(socket: &Path, state: State) -> anyhow::Result<()> {
    let request = LimitRequest { cgroup: cgroup_of(&state.pid.to_string())?, container_id: state.id };
    let ask = || {
        let mut agent = UnixStream::connect(socket)?;
        agent.write_all(&serde_json::to_vec(&request)?)?;
        agent.shutdown(Shutdown::Write)?;
        Some(io::read_to_string(agent)?).filter(|answer| !answer.is_empty()).context("it hung up")
    };
    let deadline = Instant::now() + AGENT_DEADLINE;
    let answer = loop {
        match ask() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            answer => break answer,
        }
    };
    let answer = answer.context("the aliquot-agent pod, which sets the GPU memory limit, is not running")?;
    ensure!(answer == LIMIT_SET, "the driver's GPU memory limit could not be set: {answer}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_is_followed_inside_the_image_and_never_out_of_it() {
        let image = tempfile::tempdir().unwrap();
        let read = |name: &str| read_list(image.path(), Path::new(name));
        fs::write(image.path().join("list"), "/lib/own.so").unwrap();
        symlink("/list", image.path().join("inside")).unwrap();
        symlink("../../../../../etc/passwd", image.path().join("outside")).unwrap();
        assert_eq!(preload_list(&read("inside").unwrap(), b"/ours.so\n"), b"/lib/own.so\n/ours.so\n");
        assert_eq!(read("outside").unwrap(), b"");
    }

    #[test]
    fn a_pipe_or_a_huge_file_is_refused_at_once() {
        let image = tempfile::tempdir().unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, image.path().join("pipe"), Mode::RWXU).unwrap();
        File::create(image.path().join("huge")).unwrap().set_len(1 << 40).unwrap();
        for name in ["pipe", "huge"] {
            assert!(read_list(image.path(), Path::new(name)).unwrap_err().to_string().contains("plain file"));
        }
    }
}
