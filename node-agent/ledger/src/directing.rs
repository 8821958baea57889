//! How the agent writes its directions into the limits file, and how guard threads read and wait for them.

use core::{sync::atomic::Ordering::SeqCst, time::Duration};

use crate::{
    directions::{Directed, Direction, Lease, MOST_DIRECTIONS},
    gpu::GpuTag,
    limits::Limits,
    system,
};

/// How many times a reader tries while the agent is writing. A write takes microseconds, unless the agent has died
/// halfway.
const READ_ATTEMPTS: usize = 20;

impl Limits {
    /// Replaces the directions. A renewal that changes none of them wakes no thread.
    pub fn direct(&self, lease: Lease, directions: &[(GpuTag, Direction)]) {
        let (layout, had_expired) = (self.directions(), self.lease(system::now()).is_none());
        layout.host_allowance.store(lease.host_allowance, SeqCst);
        layout.keep_waiting.store(lease.keep_waiting.into(), SeqCst);

        let words = directions.iter().take(MOST_DIRECTIONS).map(|(gpu, direction)| [gpu.0, direction.pack()]);
        let has_changed = !self.entries().eq(words.clone()) || self.version() & 1 == 1;
        if has_changed {
            layout.version.fetch_or(1, SeqCst);
            layout.count.store(words.len().try_into().unwrap_or(0), SeqCst);
            for (word, value) in layout.entries.iter().flatten().zip(words.flatten()) {
                word.store(value, SeqCst);
            }
            layout.version.fetch_add(1, SeqCst);
        }
        layout.expires_at_ms.store(lease.expires_at.as_millis().try_into().unwrap_or(0), SeqCst);
        if has_changed || had_expired {
            self.wake_threads();
        }
    }

    /// `None` once it has expired.
    pub fn lease(&self, now: Duration) -> Option<Lease> {
        let layout = self.directions();
        let expires_at = Duration::from_millis(layout.expires_at_ms.load(SeqCst));
        (now < expires_at).then(|| Lease {
            expires_at,
            host_allowance: layout.host_allowance.load(SeqCst),
            keep_waiting: layout.keep_waiting.load(SeqCst) != 0,
        })
    }

    /// Returns nothing if the directions have expired, or are being changed. A change ends by waking the threads.
    pub fn directed(&self, gpu: GpuTag, own_pid: u32, now: Duration) -> Directed {
        let read = |_| {
            let (version, mut directed) = (self.version(), Directed::default());
            for [_, word] in self.entries().filter(|[tag, _]| *tag == gpu.0) {
                match Direction::unpack(word) {
                    Some(Direction::Move(order)) => directed.order = Some(order),
                    Some(Direction::LimitStart(start)) => directed.limit_start = start,
                    Some(Direction::Turn { pid, window }) if pid == own_pid => directed.turn = Some(window),
                    _ => {}
                }
            }
            (version & 1 == 0 && version == self.version()).then_some(directed)
        };
        self.lease(now).and_then(|_| (0..READ_ATTEMPTS).find_map(read)).unwrap_or_default()
    }

    /// Changes whenever the guard threads have something new to do.
    pub fn version(&self) -> u32 {
        self.directions().version.load(SeqCst)
    }

    /// Sleeps until the version differs from `seen`, or until `timeout`. It may also return early.
    pub fn wait_for_change(&self, seen: u32, timeout: Option<Duration>) {
        system::wait_on(&self.directions().version, seen, timeout);
    }

    pub(crate) fn wake_threads(&self) {
        self.directions().version.fetch_add(2, SeqCst);
        system::wake_all(&self.directions().version);
    }

    fn entries(&self) -> impl Iterator<Item = [u64; 2]> {
        let layout = self.directions();
        let used = layout.entries.iter().take(layout.count.load(SeqCst) as usize);
        used.map(|entry| entry.each_ref().map(|word| word.load(SeqCst)))
    }
}
