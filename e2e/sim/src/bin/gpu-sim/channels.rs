//! A client's channels: which of them are paused, and the copy channel that a process can make and feed by itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use gpu_sim::rm::{INVALID, Status};

use crate::{
    memory::{AddressSpace, Content},
    notifications::join,
};

/// What a process writes to the doorbell to have its copy channel run.
pub(crate) const TOKEN: u32 = 0x0003_002A;
/// How far back utilization is counted.
pub(crate) const HISTORY: Duration = Duration::from_secs(1);

const DOORBELL: u64 = 0x90;
const RING_PUT: u64 = 0x8C;
// The methods of clc8b5.h.
const SEMAPHORE: u32 = 0x240;
const PAYLOAD: u32 = 0x248;
const LAUNCH: u32 = 0x300;
const SOURCE: u32 = 0x400;
const DESTINATION: u32 = 0x408;
const LENGTH: u32 = 0x418;

#[derive(Default)]
pub(crate) struct Channels {
    paused: BTreeSet<u32>,
    /// The recent pauses and resumptions: when each happened, and whether the client was paused after it.
    changes: Vec<(Instant, bool)>,
    pub(crate) doorbell: Option<Arc<Content>>,
    pub(crate) copy_channel: Option<CopyChannel>,
}

pub(crate) struct CopyChannel {
    pub(crate) handle: u32,
    pub(crate) ring: u64,
    pub(crate) entries: u32,
    pub(crate) control_block: (Arc<Content>, u64),
    pub(crate) next_entry: u32,
    pub(crate) is_bound: bool,
    pub(crate) is_scheduled: bool,
}

impl Channels {
    pub(crate) fn set_paused(&mut self, channel: u32, paused: bool) {
        _ = if paused { self.paused.insert(channel) } else { self.paused.remove(&channel) };
        let now = Instant::now();
        let outdated = self.changes.iter().filter(|(time, _)| now - *time > HISTORY).count();
        self.changes.drain(..outdated.saturating_sub(1));
        self.changes.push((now, self.is_paused()));
    }

    pub(crate) fn is_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    pub(crate) fn was_paused_at(&self, time: Instant) -> bool {
        self.changes.iter().rfind(|change| change.0 <= time).is_some_and(|change| change.1)
    }

    pub(crate) fn forget(&mut self, handle: u32) {
        self.copy_channel.take_if(|channel| channel.handle == handle);
        if self.paused.contains(&handle) {
            self.set_paused(handle, false);
        }
    }

    /// Runs what has been submitted, if the doorbell has rung. Each copy leaves out its last `lost` bytes.
    pub(crate) fn run_copies(&mut self, space: &AddressSpace, lost: u64) -> Result<(), Status> {
        let (Some(doorbell), Some(channel)) = (&self.doorbell, &mut self.copy_channel) else { return Ok(()) };
        let word = |content: &Content, at| {
            let mut word = [0; 4];
            content.read(at, &mut word).map(|()| u32::from_ne_bytes(word))
        };
        if !channel.is_scheduled
            || self.paused.contains(&channel.handle)
            || word(doorbell, DOORBELL)? != TOKEN
        {
            return Ok(());
        }
        doorbell.write(DOORBELL, &[0; 4])?;
        let put = word(&channel.control_block.0, channel.control_block.1 + RING_PUT)? % channel.entries;
        while channel.next_entry != put {
            let entry = channel.ring + 8 * u64::from(channel.next_entry);
            let (low, high) = (space.word(entry)?, space.word(entry + 4)?);
            let words =
                (0..u64::from(high >> 10)).map(|index| space.word(join(low, high & 0xFF) + 4 * index));
            run_commands(words.collect::<Result<_, _>>()?, space, lost)?;
            channel.next_entry = (channel.next_entry + 1) % channel.entries;
        }
        Ok(())
    }
}

fn run_commands(words: Vec<u32>, space: &AddressSpace, lost: u64) -> Result<(), Status> {
    let (mut words, mut methods) = (words.into_iter(), BTreeMap::new());
    while let Some(header) = words.next() {
        for method in (header & 0xFFF..).take((header >> 16 & 0x1FFF) as usize).map(|number| number * 4) {
            methods.insert(method, words.next().ok_or(INVALID)?);
            let value = |method| methods.get(&method).copied().ok_or(INVALID);
            let address = |method| Ok::<_, Status>(join(value(method + 4)?, value(method)?));
            if method == LAUNCH {
                space.copy(
                    address(SOURCE)?,
                    space,
                    address(DESTINATION)?,
                    u64::from(value(LENGTH)?) - lost,
                )?;
                space.set_word(address(SEMAPHORE)?, value(PAYLOAD)?)?;
            }
        }
    }
    Ok(())
}
