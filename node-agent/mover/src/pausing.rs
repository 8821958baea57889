//! The one place that pauses and resumes a process's channels. A move and the compute schedule use the same control of
//! the driver, which does not count its callers. So a channel runs only while neither of them holds it.

use alloc::vec::Vec;

use crate::{
    block::Id,
    client::{Client, with_retries},
    error::{Error, Failure, try_push},
};

/// The channels that the schedule holds.
pub(crate) struct Held(Vec<Id>);

impl Held {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Pauses or resumes these channels for the schedule, unless they are in that state already.
    pub(crate) fn set(
        &mut self,
        client: &Client<'_>,
        mut channels: Vec<Id>,
        paused: bool,
    ) -> Result<(), Failure> {
        channels.retain(|channel| self.0.contains(channel) != paused);
        if paused {
            // A call that fails may have paused some of them, so they are noted first.
            channels.iter().try_for_each(|&channel| try_push(&mut self.0, channel))?;
            client.set_paused(&channels, true)
        } else {
            client.set_paused(&channels, false).map(|()| self.0.retain(|held| !channels.contains(held)))
        }
    }

    pub(crate) fn forget_unless(&mut self, exists: impl Fn(Id) -> bool) {
        self.0.retain(|&channel| exists(channel));
    }

    /// Does a move's `work` with all these channels paused, and then resumes those that the schedule does not hold.
    pub(crate) fn during_move(
        &self,
        client: &Client<'_>,
        mut channels: Vec<Id>,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let result = client.set_paused(&channels, true).map_err(Error::from).and_then(|()| work());
        // A process with a hole in its address space would fault, which under MPS ends its neighbours too.
        if !matches!(result, Err(Error::Stuck(_))) {
            channels.retain(|channel| !self.0.contains(channel));
            with_retries(|| client.set_paused(&channels, false)).map_err(Error::Stuck)?;
        }
        result
    }
}
