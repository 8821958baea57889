//! The one place that pauses and resumes a process's channels, for a move and for the compute schedule. A channel runs
//! only while neither of them holds it.
//!
//! A channel that is paused already is never paused again: after two pauses, one resume leaves it stopped for good.

use alloc::vec::Vec;

use crate::{
    abi::CHANNELS_PER_CALL,
    block::Id,
    client::{Client, with_retries},
    error::{Error, Failure, try_push},
};

/// The channels that are paused. Between moves, these are the ones that the schedule holds.
pub(crate) struct Held(Vec<(Id, Pause)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pause {
    Done,
    /// The call failed, and may still have paused the channel.
    Tried,
}

impl Held {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Pauses those of the channels that may be running.
    pub(crate) fn pause(&mut self, client: &Client<'_>, channels: &[Id]) -> Result<(), Failure> {
        let running = self.running(channels)?;
        for some in running.chunks(CHANNELS_PER_CALL) {
            self.0.retain(|(channel, _)| !some.contains(channel));
            let first = self.0.len();
            some.iter().try_for_each(|&channel| try_push(&mut self.0, (channel, Pause::Tried)))?;
            client.set_paused(some.iter(), true)?;
            self.0.iter_mut().skip(first).for_each(|(_, pause)| *pause = Pause::Done);
        }
        Ok(())
    }

    /// Resumes those of the channels that may be paused. It needs no heap, so a process that has none left still runs on.
    pub(crate) fn resume(&mut self, client: &Client<'_>, channels: &[Id]) -> Result<(), Failure> {
        for some in channels.chunks(CHANNELS_PER_CALL) {
            client.set_paused(some.iter().filter(|&&channel| self.pause_of(channel).is_some()), false)?;
            self.0.retain(|(channel, _)| !some.contains(channel));
        }
        Ok(())
    }

    pub(crate) fn forget_unless(&mut self, exists: impl Fn(Id) -> bool) {
        self.0.retain(|&(channel, _)| exists(channel));
    }

    /// Does a move's `work`, which is given a function that pauses all these channels. Afterwards it resumes those that
    /// the schedule does not hold.
    pub(crate) fn during_move<T>(
        &mut self,
        client: &Client<'_>,
        channels: &[Id],
        work: impl FnOnce(&mut dyn FnMut() -> Result<(), Failure>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let running = self.running(channels)?;
        let result = work(&mut || self.pause(client, &running));
        // A process with a hole in its address space would fault, which under MPS ends its neighbours too.
        if !matches!(result, Err(Error::Stuck(_))) {
            with_retries(|| self.resume(client, &running)).map_err(Error::Stuck)?;
        }
        result
    }

    fn pause_of(&self, channel: Id) -> Option<Pause> {
        self.0.iter().find(|&&(held, _)| held == channel).map(|&(_, pause)| pause)
    }

    /// Those of the channels that may be running.
    fn running(&self, channels: &[Id]) -> Result<Vec<Id>, Failure> {
        let mut running = Vec::new();
        for &channel in channels.iter().filter(|&&channel| self.pause_of(channel) != Some(Pause::Done)) {
            try_push(&mut running, channel)?;
        }
        Ok(running)
    }
}
