//! A context's turn on the GPU. libcuda sets its length once, and the guard changes that figure on its way.

use aliquot_ledger::{Context, time_slice};

use crate::{
    buffer::Buffer,
    driver::{Driver, Reply},
    handles::{Holds, Object},
    process::Process,
};

impl Process {
    /// Also with no share the context is put in the ledger: the container may be given one later.
    pub(crate) fn size_time_slice(&mut self, driver: Driver<'_>, microseconds: Buffer) -> Reply {
        let (client, channel_group) = (driver.call.client(), driver.call.target());
        let Some(group @ Object { gpu, holds: Holds::Channels(line), .. }) =
            self.handles.get(client, channel_group)
        else {
            return driver.forward();
        };
        // SAFETY: `getpid` has no preconditions.
        let (pid, fd) = (unsafe { libc::getpid() }.cast_unsigned(), driver.fd.cast_unsigned());
        let line = line.or_else(|| self.ledger.add_context(Context { pid, fd, client, channel_group, gpu }));
        self.handles.insert(client, channel_group, Object { holds: Holds::Channels(line), ..group });
        if let Some(share) = self.ledger.limits().time_share() {
            microseconds.write(0, time_slice(share, self.ledger.contexts_on(gpu).max(1)).to_ne_bytes());
        }
        driver.forward()
    }
}
