//! MPS before r615: a control daemon that starts one server for its first client.

use std::{
    fs::{self, Permissions},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow};
use gpu_sim::{
    protocol::MIB,
    rm::{Client, VIDEO_MEMORY_CLASS},
};

const SERVER_MEMORY: u64 = 66 * MIB;

#[derive(Default)]
struct State {
    server: Option<Child>,
    clients: usize,
}

fn socket() -> PathBuf {
    PathBuf::from(std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into()))
        .join("control")
}

pub(crate) fn send_commands() -> anyhow::Result<()> {
    for line in io::stdin().lines() {
        let mut daemon = UnixStream::connect(socket()).context("Cannot find MPS control daemon process")?;
        daemon.write_all(format!("{}\n", line?).as_bytes())?;
        io::copy(&mut daemon, &mut io::stdout())?;
    }
    Ok(())
}

pub(crate) fn run_control_daemon() -> anyhow::Result<()> {
    // The real daemon leaves its socket behind too.
    _ = fs::remove_file(socket());
    let listener = UnixListener::bind(socket())?;
    fs::set_permissions(socket(), Permissions::from_mode(0o666))?;
    let shared = (Mutex::new(State::default()), Condvar::new());
    thread::scope(|scope| {
        loop {
            let (stream, shared) = (listener.accept()?.0, &shared);
            scope.spawn(move || converse(&stream, shared).inspect_err(|error| eprintln!("{error:#}")));
        }
    })
}

fn converse(mut stream: &UnixStream, (state, client_left): &(Mutex<State>, Condvar)) -> anyhow::Result<()> {
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["attach"] => {
            let mut state = lock();
            if state.server.is_none() {
                state.server = Some(start_server()?);
            }
            state.clients += 1;
            drop(state);
            _ = stream.write_all(b"\n").and_then(|()| stream.read(&mut [0]));
            lock().clients -= 1;
            client_left.notify_all();
        }
        ["get_server_list"] => {
            lock().server.iter().try_for_each(|server| writeln!(stream, "{}", server.id()))?;
        }
        ["terminate_client", _, client] => {
            println!("Terminated client {client}");
            writeln!(stream, "0")?;
        }
        ["quit", "-t", seconds] => {
            drop(client_left.wait_timeout_while(lock(), Duration::from_secs(seconds.parse()?), |state| {
                state.clients > 0
            }));
            println!("Exit with status 0");
            std::process::exit(0);
        }
        _ => writeln!(stream, "Unknown command {:?}", line.trim())?,
    }
    Ok(())
}

fn start_server() -> io::Result<Child> {
    let mut server =
        Command::new("nvidia-cuda-mps-server").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    server.stdout.take().map_or(Ok(()), |mut ready| ready.read_exact(&mut [0]))?;
    Ok(server)
}

/// Holds the server's memory on each GPU until the daemon is gone.
pub(crate) fn run_server() -> anyhow::Result<()> {
    let mut client = Client::connect()?;
    for device in client.devices.clone() {
        client
            .alloc_memory(device, VIDEO_MEMORY_CLASS, SERVER_MEMORY)
            .map_err(|status| anyhow!("driver status {status:#x}"))?;
    }
    println!();
    Ok(io::copy(&mut io::stdin(), &mut io::sink()).map(drop)?)
}
