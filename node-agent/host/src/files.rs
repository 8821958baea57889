//! Writing files so that no reader, and no crash, sees half of one.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use rustix::fs::{FallocateFlags, Mode, OFlags, XattrFlags, fallocate, lsetxattr};
use tempfile::NamedTempFile;

const UNFINISHED: &str = ".tmp";

/// A folder that any user can enter, whatever the umask.
pub fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

/// Gives a folder and all in it an SELinux label. What is made there later inherits the label's type.
pub fn relabel(path: &Path, label: &str) -> io::Result<()> {
    let relabel_all = || {
        lsetxattr(path, "security.selinux", label.as_bytes(), XattrFlags::empty())?;
        if path.symlink_metadata()?.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| relabel(&entry?.path(), label))?;
        }
        Ok(())
    };
    // The agent that is still in charge may be removing files.
    ignore_missing(relabel_all())
}

pub fn write(path: &Path, mode: u32, content: &[u8]) -> io::Result<()> {
    replace(path, mode, |mut file| file.write_all(content))
}

/// Allocates the disk blocks now. On a full disk, a write to a hole in a mapped file would kill the tenant with SIGBUS.
pub(crate) fn write_zeros(path: &Path, mode: u32, size: u64) -> io::Result<()> {
    replace(path, mode, |mut file| {
        fallocate(file, FallocateFlags::empty(), 0, size)
            .or_else(|_| io::copy(&mut io::repeat(0).take(size), &mut file).map(drop))
    })
}

/// Copies a program or library. Whatever has the old one open, mapped or linked keeps it.
pub(crate) fn install(source: &Path, destination: &Path) -> io::Result<()> {
    // Skipping an identical file lets an agent start again on a full disk.
    if have_same_content(source, destination).unwrap_or(false) {
        return Ok(());
    }
    replace(destination, 0o755, |mut file| io::copy(&mut File::open(source)?, &mut file).map(drop))
}

/// Opens a file that a tenant can reach. If the tenant holds a lease on it, this fails and does not wait.
pub(crate) fn open_nonblocking(path: &Path, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::open(path, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Removes what a writer that was killed has left in a folder.
pub(crate) fn remove_unfinished(folder: &Path) -> io::Result<()> {
    let mut unfinished = fs::read_dir(folder)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(UNFINISHED));
    unfinished.try_for_each(|entry| fs::remove_file(entry.path()))
}

fn have_same_content(one: &Path, other: &Path) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(File::open(one)?), open_nonblocking(other, OFlags::RDONLY)?);
    let mut copy = vec![];
    loop {
        let chunk = one.fill_buf()?;
        let length = chunk.len();
        copy.clear();
        (&mut other).take(length.max(1) as u64).read_to_end(&mut copy)?;
        if length == 0 || chunk != copy {
            return Ok(chunk == copy);
        }
        one.consume(length);
    }
}

fn replace(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let new = NamedTempFile::with_prefix_in(UNFINISHED, path.parent().unwrap_or(path))?;
    fill(new.as_file())?;
    new.as_file().set_permissions(Permissions::from_mode(mode))?;
    new.persist(path).map(drop).map_err(|failure| failure.error)
}
