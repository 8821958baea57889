//! The GPU as the container sees it: as large as its limit, with as much free as it can really get.

use crate::{
    buffer::Buffer,
    driver::{Driver, Reply},
    process::Process,
};

/// RAM, total RAM, heap, mappable heap and usable RAM.
const SIZES: [u32; 5] = [0x07, 0x08, 0x09, 0x0A, 0x20];
/// Free heap, and its largest free region.
const FREE: [u32; 2] = [0x16, 0x12];

impl Process {
    pub(crate) fn show_memory_figures(&self, driver: Driver<'_>, list: Buffer, count: u32) -> Reply {
        let reply = driver.forward();
        if !driver.succeeded(reply) {
            return reply;
        }
        for pair in (0..).step_by(8).take(count as usize).map_while(|offset| list.after(offset)) {
            let (Some(index), Some(kibibytes)) = (pair.u32(0), pair.u32(4)) else { break };
            let on_card = u64::from(kibibytes) << 10;
            let shown = match index {
                _ if SIZES.contains(&index) => self.size(on_card),
                _ if FREE.contains(&index) => self.free_room(driver, on_card),
                _ => continue,
            };
            pair.write(4, u32::try_from(shown >> 10).unwrap_or(u32::MAX).to_ne_bytes());
        }
        reply
    }

    pub(crate) fn show_heap_figures(&self, driver: Driver<'_>) -> Reply {
        let (argument, reply) = (driver.call.argument(), driver.forward());
        if let (true, Some(size), Some(free)) = (driver.succeeded(reply), argument.u64(24), argument.u64(32))
        {
            argument.write(24, self.size(size).to_ne_bytes());
            argument.write(32, self.free_room(driver, free).to_ne_bytes());
        }
        reply
    }

    fn size(&self, card_size: u64) -> u64 {
        self.ledger.limits().limit().min(card_size)
    }

    /// The rest of the request is free whatever the neighbours hold, since the agent takes it back from them.
    /// Beyond the request, only what the card has free is.
    fn free_room(&self, driver: Driver<'_>, free_on_card: u64) -> u64 {
        let limits = self.ledger.limits();
        let used = self.target_gpu(driver).map_or(0, |gpu| self.ledger.used(gpu));
        limits.limit().saturating_sub(used).min(free_on_card.max(limits.request().saturating_sub(used)))
    }
}
