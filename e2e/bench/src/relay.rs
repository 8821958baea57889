//! Sits between containerd and the agent, and times the agent's answers as containerd would see them.

use std::{
    fs,
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

pub(crate) const SOCKET: &str = "/run/relay/nri.sock";
/// An answer with an adjustment is longer than this.
const LONGEST_EMPTY_ANSWER: usize = 100;

/// Prints a line for each `Synchronize` that is answered, and the kind and microseconds of each creation and echo.
pub(crate) fn run() -> anyhow::Result<()> {
    fs::create_dir_all("/run/relay")?;
    for agent in UnixListener::bind(SOCKET)?.incoming() {
        let (agent, runtime) = (agent?, UnixStream::connect("/run/nri/nri.sock")?);
        // The runtime makes one call at a time, so the agent's next bytes answer it.
        let (calls, waiting) = mpsc::sync_channel(16);
        let (echo, mirror) = UnixStream::pair()?;
        pump(mirror.try_clone()?, mirror, |_| {});
        pump(runtime.try_clone()?, agent.try_clone()?, move |bytes| {
            let has = |method: &&str| bytes.windows(method.len()).any(|part| part == method.as_bytes());
            let Some(method) = ["CreateContainer", "Synchronize"].into_iter().find(has) else { return };
            if let Ok(time) = round_trip(&echo) {
                println!("echo {}", time.as_micros());
            }
            _ = calls.send((method, Instant::now()));
        });
        pump(agent, runtime, move |bytes| match waiting.try_recv() {
            Ok(("CreateContainer", since)) => {
                let kind = if bytes.len() > LONGEST_EMPTY_ANSWER { "fractional" } else { "plain" };
                println!("{kind} {}", since.elapsed().as_micros());
            }
            Ok(_) => println!("synchronized"),
            Err(_) => {}
        });
    }
    Ok(())
}

/// Times an echo between two threads. That is the part of an answer's delay that the kernel's scheduler causes.
fn round_trip(mut echo: &UnixStream) -> io::Result<Duration> {
    let started = Instant::now();
    echo.write_all(&[0]).and_then(|()| echo.read_exact(&mut [0])).map(|()| started.elapsed())
}

fn pump(mut from: UnixStream, mut to: UnixStream, see: impl Fn(&[u8]) + Send + 'static) {
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            see(&buffer[..length]);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both)
    });
}
