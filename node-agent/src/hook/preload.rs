//! Carries the container's own preload list over into ours, which hides it.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Context, ensure};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

const LONGEST_PRELOAD_LIST: u64 = 64 << 10;

/// The container's own list is at `own` under `root`.
pub(super) fn merge(ours: &Path, root: &Path, own: &Path) -> anyhow::Result<()> {
    let own = read_list(root, own).context("cannot read the container's own /etc/ld.so.preload")?;
    // It is changed in place, because the file is already mounted.
    Ok(fs::write(ours, preload_list(&own, &fs::read(ours)?))?)
}

/// Our libraries come last. The guard passes calls straight to the kernel, so a library after it would never see them.
fn preload_list(own: &[u8], ours: &[u8]) -> Vec<u8> {
    [own, if own.is_empty() { b"" } else { b"\n" }, ours].concat()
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
