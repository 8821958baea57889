//! The simulated kernel module of one node: its device files, and the socket that the libraries connect to.

use std::{
    fs::{self, File, Permissions},
    io::{IoSliceMut, Write},
    mem::MaybeUninit,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use anyhow::Context;
use gpu_sim::protocol::{Machine, Request};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::json;

use crate::{books::Books, calls, limits, notifications};

struct Driver {
    books: Mutex<Books>,
}

pub(crate) fn serve(folder: &Path, machine: Machine) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let for_anyone = |name: &str| fs::set_permissions(folder.join(name), Permissions::from_mode(0o666));
    for name in (0..machine.uuids.len()).map(|gpu| format!("nvidia{gpu}")).chain(["nvidiactl".into()]) {
        File::create(folder.join(&name))?;
        for_anyone(&name)?;
    }
    let driver = Driver { books: Mutex::new(Books::new(machine, File::open(folder.join("nvidiactl"))?)) };
    let listener = UnixListener::bind(folder.join("nvidia-sim"))?;
    for_anyone("nvidia-sim")?;
    thread::scope(|scope| {
        loop {
            let (stream, driver) = (listener.accept()?.0, &driver);
            scope.spawn(move || driver.converse(stream).inspect_err(|error| eprintln!("{error:#}")));
        }
    })
}

impl Driver {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn converse(&self, mut stream: UnixStream) -> anyhow::Result<()> {
        let (mut text, mut space) = ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let length =
            recvmsg(&stream, &mut [IoSliceMut::new(&mut text)], &mut ancillary, RecvFlags::empty())?.bytes;
        let answer = match serde_json::from_slice(&text[..length])? {
            Request::Attach => {
                let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = ancillary.drain().next() else {
                    anyhow::bail!("Attach came without descriptors")
                };
                let listener = descriptors.next().context("Attach came without a listener")?;
                stream.write_all(b"null\n")?;
                drop(stream);
                notifications::serve(&listener, |caller| calls::answer(&mut self.books(), caller));
                return Ok(());
            }
            Request::Limits { gpu, cgroup, set } => {
                json!(limits::answer(
                    &mut self.books(),
                    &rustix::net::sockopt::socket_peercred(&stream)?,
                    gpu,
                    &cgroup,
                    set
                ))
            }
            Request::Reserved => json!(self.books().limits.values().map(|limit| limit.0).sum::<u64>()),
            Request::Change(fields) => {
                let machine = &mut self.books().machine;
                let mut changed = json!(machine);
                for (name, value) in fields {
                    changed[name] = value;
                }
                *machine = serde_json::from_value(changed)?;
                json!(())
            }
            Request::Slices => json!(self.books().slices()),
            Request::Launches => json!(self.books().launches()),
            Request::Busy { gpu } => json!(self.books().busy(gpu)),
            Request::Launch { gpu, pieces, endless } => {
                let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_pid().cast_unsigned();
                json!(self.books().note_launch(pid, gpu, pieces, endless))
            }
            Request::Describe => json!(self.books().machine),
            Request::Processes { gpu } => json!(self.books().processes(gpu)),
        };
        Ok(stream.write_all(format!("{answer}\n").as_bytes())?)
    }
}
