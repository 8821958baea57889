//! Makes containerd look like CRI-O before 1.36 to a plugin: it passes NRI on, with each container's PID set to 0.
//!
//! It listens at the path that it is given.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    thread,
};

use anyhow::Context;

const TTRPC_HEADER: usize = 10;
/// The multiplexer's channel on which the runtime calls the plugin.
const CALLS: u32 = 1;
const LARGEST_FRAME: usize = 4096;

fn main() -> anyhow::Result<()> {
    for plugin in UnixListener::bind(std::env::args().nth(1).context("no socket is named")?)?.incoming() {
        let (plugin, runtime) = (plugin?, UnixStream::connect("/run/nri/nri.sock")?);
        let (from_plugin, to_runtime) = (plugin.try_clone()?, runtime.try_clone()?);
        thread::spawn(move || {
            _ = io::copy(&mut &from_plugin, &mut &to_runtime);
            to_runtime.shutdown(Shutdown::Both)
        });
        thread::spawn(move || pass_calls(&runtime, &plugin).or_else(|_| plugin.shutdown(Shutdown::Both)));
    }
    Ok(())
}

fn pass_calls(mut runtime: &UnixStream, mut plugin: &UnixStream) -> io::Result<()> {
    let mut pending = vec![];
    let mut send = |channel: u32, bytes: &[u8]| {
        bytes.chunks(LARGEST_FRAME).try_for_each(|part| {
            let length = u32::try_from(part.len()).unwrap_or_default();
            plugin.write_all(&[&channel.to_be_bytes(), &length.to_be_bytes(), part].concat())
        })
    };
    loop {
        let mut header = [[0; 4]; 2];
        runtime.read_exact(header.as_flattened_mut())?;
        let [channel, length] = header.map(u32::from_be_bytes);
        let mut frame = vec![0; length as usize];
        runtime.read_exact(&mut frame)?;
        if channel != CALLS {
            send(channel, &frame)?;
            continue;
        }
        pending.extend(frame);
        while let Some(length) = pending.first_chunk().map(|&start| u32::from_be_bytes(start) as usize)
            && pending.len() >= TTRPC_HEADER + length
        {
            let mut message: Vec<_> = pending.drain(..TTRPC_HEADER + length).collect();
            let has = |method: &str| message.windows(method.len()).any(|part| part == method.as_bytes());
            // The path of field numbers is the request's payload, its container, and the PID.
            let container = if has("StateChange") { 3 } else { 2 };
            zero(&mut message[TTRPC_HEADER..], &[3, container, 12]);
            send(channel, &message)?;
        }
    }
}

/// Zeroes a number in a protobuf message. The varint keeps its length, so the enclosing lengths stay right.
fn zero(mut message: &mut [u8], path: &[usize]) -> Option<()> {
    loop {
        let (key, rest) = split_varint(message)?;
        let (number, rest) = split_varint(rest)?;
        let (key, value) = (value_of(key), value_of(number));
        let (inner, rest) = rest.split_at_mut_checked(if key & 7 == 2 { value } else { 0 })?;
        match path {
            [last] if *last == key >> 3 => {
                println!("hid PID {value}");
                for byte in number {
                    *byte &= 0x80;
                }
            }
            [first, deeper @ ..] if *first == key >> 3 => _ = zero(inner, deeper),
            _ => {}
        }
        message = rest;
    }
}

fn split_varint(message: &mut [u8]) -> Option<(&mut [u8], &mut [u8])> {
    let last = message.iter().position(|byte| byte & 0x80 == 0)?;
    Some(message.split_at_mut(last + 1))
}

fn value_of(varint: &[u8]) -> usize {
    varint.iter().rev().fold(0, |value, byte| value << 7 | usize::from(byte & 0x7f))
}
