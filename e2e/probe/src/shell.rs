//! `probe shell`: a CUDA process that a test controls through standard input, one step on each line.

use std::{io, os::fd::OwnedFd};

use anyhow::{Context, bail, ensure};

use crate::{
    cuda::{self, Cuda, IpcHandle, MIB, Place},
    hazards,
};

/// What the process holds, newest last.
#[derive(Default)]
struct Held {
    pointers: Vec<u64>,
    /// The blocks that hold data, as their addresses and sizes, and how often they have been written.
    data: Vec<(u64, u64)>,
    writes: u64,
    handles: Vec<u64>,
    descriptors: Vec<OwnedFd>,
}

/// Each answer is `ok`, `refused` for lack of memory, numbers, or `error:` and why.
pub(crate) fn run(cuda: &Cuda) -> anyhow::Result<()> {
    let mut held = Held::default();
    for line in io::stdin().lines() {
        match step(cuda, &mut held, &line?.split_whitespace().collect::<Vec<_>>()) {
            Ok(answer) => println!("{}", answer.as_deref().unwrap_or("ok")),
            Err(error) if error.downcast_ref().is_some_and(cuda::Error::is_out_of_memory) => {
                println!("refused");
            }
            Err(error) => println!("error: {error:#}"),
        }
    }
    Ok(())
}

fn step(cuda: &Cuda, held: &mut Held, words: &[&str]) -> anyhow::Result<Option<String>> {
    let bytes = |mebibytes: &str| mebibytes.parse::<u64>().map(|mebibytes| mebibytes * MIB);
    let nothing = "there is nothing to do that to";
    match *words {
        ["context"] => cuda.use_device(0)?,
        ["context", ordinal] => cuda.use_device(ordinal.parse()?)?,
        ["runtime-context"] => cuda.use_device_like_the_runtime()?,
        ["runtime-synchronize"] => cuda.synchronize_like_the_runtime()?,
        ["own-context"] => cuda.create_context()?,
        ["own-green-context"] => cuda.create_green_context()?,
        ["destroy-context"] => cuda.destroy_context()?,
        ["reset"] => cuda.reset()?,
        ["launch", kernel @ ("spin" | "crash")] => cuda.launch(kernel, 0)?,
        ["sms"] => return Ok(Some(cuda.sms()?)),
        ["in-thread", ref steps @ ..] => {
            let take_all = || steps.iter().try_fold(None, |_, word| step(cuda, held, &[word]));
            return std::thread::scope(|scope| scope.spawn(take_all).join())
                .ok()
                .context("the thread panicked")?;
        }
        ["lookups"] => return Ok(Some(cuda.lookups()?)),
        ["info"] => return Ok(Some(cuda.info()?)),
        ["alloc", size] => held.pointers.push(cuda.alloc(bytes(size)?)?),
        ["data", size] => {
            let block = (cuda.alloc(bytes(size)?)?, bytes(size)?);
            cuda.write(block, block.0 ^ held.writes)?;
            held.data.push(block);
        }
        // It then writes new data, so that a stale copy cannot pass the next check.
        ["check"] => {
            for &block in &held.data {
                ensure!(cuda.holds(block, block.0 ^ held.writes)?, "the data has changed");
                cuda.write(block, block.0 ^ (held.writes + 1))?;
            }
            held.writes += 1;
        }
        ["free-data"] => cuda.free(held.data.pop().context(nothing)?.0)?,
        ["fill"] => {
            let filled = crate::fill(|| {
                cuda.alloc(crate::FILL_STEP * MIB).map(|pointer| held.pointers.push(pointer))
            })?;
            return Ok(Some(format!("held_mib={filled}")));
        }
        ["free"] => cuda.free(held.pointers.pop().context(nothing)?)?,
        ["pin", size] => cuda.pin_host_memory(bytes(size)?)?,
        ["create", size] => held.handles.push(cuda.create(bytes(size)?, Place::FirstGpu)?),
        ["create-on-host", size] => held.handles.push(cuda.create(bytes(size)?, Place::Host)?),
        ["release"] => cuda.release(held.handles.pop().context(nothing)?)?,
        ["export"] => held.descriptors.push(cuda.export(*held.handles.last().context(nothing)?)?),
        ["import"] => held.handles.push(cuda.import(held.descriptors.last().context(nothing)?)?),
        ["close"] => drop(held.descriptors.pop().context(nothing)?),
        ["ipc-export"] => {
            return Ok(Some(hex::encode(cuda.ipc_export(*held.pointers.last().context(nothing)?)?.0)));
        }
        ["ipc-open", handle] => cuda.ipc_open(IpcHandle(hex::FromHex::from_hex(handle)?))?,
        ["state"] => return hazards::process_state(cuda).map(Some),
        ["kill-workers", count] => hazards::kill_workers(cuda, count.parse()?)?,
        ["fork-while-allocating", count] => hazards::fork_while_allocating(cuda, count.parse()?)?,
        ["close-other-descriptors"] => hazards::close_other_descriptors()?,
        ["exec"] => return Err(hazards::exec_again().into()),
        _ => bail!("unknown step"),
    }
    Ok(None)
}
