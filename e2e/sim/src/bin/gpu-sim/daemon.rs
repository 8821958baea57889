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
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Context;
use gpu_sim::protocol::{Machine, Request};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::json;

use crate::{calls, limits, mappings, memory::AddressSpace, notifications, state::State};

struct Driver {
    state: Mutex<State>,
    has_copy_channel: Condvar,
}

pub(crate) fn serve(folder: &Path, machine: Machine) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let make_public = |name: &str| fs::set_permissions(folder.join(name), Permissions::from_mode(0o666));
    for name in (0..machine.uuids.len()).map(|gpu| format!("nvidia{gpu}")).chain(["nvidiactl".into()]) {
        File::create(folder.join(&name))?;
        make_public(&name)?;
    }
    let state = Mutex::new(State::new(machine, File::open(folder.join("nvidiactl"))?));
    let driver = Driver { state, has_copy_channel: Condvar::new() };
    let listener = UnixListener::bind(folder.join("nvidia-sim"))?;
    make_public("nvidia-sim")?;
    thread::scope(|scope| {
        scope.spawn(|| driver.run_copy_engine());
        loop {
            let (stream, driver) = (listener.accept()?.0, &driver);
            scope.spawn(move || driver.handle_connection(stream).inspect_err(|error| eprintln!("{error:#}")));
        }
    })
}

impl Driver {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A doorbell is a word of memory, so it has to be polled.
    fn run_copy_engine(&self) {
        while let Ok(mut state) =
            self.has_copy_channel.wait_while(self.state(), |state| !state.has_copy_channel())
        {
            state.run_copies();
            drop(state);
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn handle_connection(&self, mut stream: UnixStream) -> anyhow::Result<()> {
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
                notifications::serve(&listener, |caller| {
                    let mut state = self.state();
                    let result = calls::answer(&mut state, caller);
                    if state.has_copy_channel() {
                        self.has_copy_channel.notify_one();
                    }
                    result
                });
                return Ok(());
            }
            Request::Limits { gpu, cgroup, set } => {
                json!(limits::answer(
                    &mut self.state(),
                    &rustix::net::sockopt::socket_peercred(&stream)?,
                    gpu,
                    &cgroup,
                    set
                ))
            }
            Request::Reserved => json!(self.state().limits.values().map(|limit| limit.0).sum::<u64>()),
            Request::Change(fields) => {
                let machine = &mut self.state().machine;
                let mut changed = json!(machine);
                for (name, value) in fields {
                    changed[name] = value;
                }
                *machine = serde_json::from_value(changed)?;
                json!(())
            }
            Request::Spilled => json!(self.state().spilled()),
            Request::Slices => json!(self.state().slices()),
            Request::Launches => json!(self.state().launches()),
            Request::Busy { gpu } => json!(self.state().busy(gpu)),
            Request::Launch { gpu, sm_groups, endless } => {
                let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_pid().cast_unsigned();
                json!(self.state().record_launch(pid, gpu, sm_groups, endless))
            }
            Request::Copy { client, space, address, buffer, bytes, to_gpu } => {
                let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_pid();
                let process = AddressSpace::of_process(
                    File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?,
                );
                json!(mappings::copy(
                    &mut self.state(),
                    &process,
                    client,
                    space,
                    [address, buffer, bytes],
                    to_gpu
                ))
            }
            Request::Drawing => json!(self.state().drawing()),
            Request::Describe => json!(self.state().machine),
            Request::Processes { gpu } => json!(self.state().processes(gpu)),
        };
        Ok(stream.write_all(format!("{answer}\n").as_bytes())?)
    }
}
