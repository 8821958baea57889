//! A channel of the mover's own on a copy engine, which runs while the process's channels are paused.
//!
//! The GPU reads *commands* from a buffer. A *ring* lists where they are, a word in the channel's control block says
//! how far the ring is filled, and a write to the *doorbell* register makes the GPU look. After each copy the GPU
//! writes its number to a *semaphore*.

use core::sync::atomic::{Ordering, fence};

use crate::{
    abi::{ChannelParams, MemoryParams, class, command},
    address_space::AddressSpace,
    block::Place,
    client::{Client, Object},
    error::{Cause, Failure},
    objects::{Context, Engines},
    pages::Pages,
};

// The parts of the channel's one buffer, as byte offsets. The ring is at its start.
const CONTROL_BLOCK: usize = 0x1000;
const RING_PUT: usize = CONTROL_BLOCK + 0x8C;
const SEMAPHORE: usize = 0x2000;
const COMMANDS: usize = 0x3000;
const BUFFER_SIZE: usize = 0x1_0000;

const RING_ENTRIES: u32 = 32;
const DOORBELL_PAGE_SIZE: usize = 0x1_0000;
const DOORBELL: usize = 0x90;

// The copy class's methods.
const SET_OBJECT: u32 = 0;
const SET_SEMAPHORE: u32 = 0x240;
const LAUNCH: u32 = 0x300;
const SET_ADDRESSES: u32 = 0x400;
const SET_LENGTH: u32 = 0x418;
/// Copy linear memory after the copy before it has ended, then flush, then write the semaphore.
const COPY_FLUSH_AND_SIGNAL: u32 = 0x18E;

/// A command's length has 32 bits.
const LONGEST_COPY: u64 = 1 << 30;
/// How often to wait without seeing a copy end. That is 5 s or more, and the longest takes 0.1 s at 10 GiB/s.
const MOST_WAITS: u32 = 50_000;

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) bytes: u64,
}

impl Span {
    fn pieces(self) -> impl Iterator<Item = Self> {
        (0..self.bytes.div_ceil(LONGEST_COPY)).map(move |index| {
            let done = index * LONGEST_COPY;
            Self { from: self.from + done, to: self.to + done, bytes: LONGEST_COPY.min(self.bytes - done) }
        })
    }
}

pub(crate) struct CopyChannel<'a> {
    client: &'a Client<'a>,
    copier_class: u32,
    buffer_address: u64,
    token: u32,
    ring_put: u32,
    copies: u32,
    // Fields are dropped in this order, so the channel stops before its memory goes.
    _copier: Object<'a>,
    _channel: Object<'a>,
    doorbell: Pages,
    _doorbell_object: Object<'a>,
    buffer: Pages,
    _buffer_object: Object<'a>,
}

impl<'a> CopyChannel<'a> {
    pub(crate) fn new(space: &AddressSpace<'a>, engines: Engines) -> Result<Self, Failure> {
        let (client, gpu_fd) = (space.client, space.client.context.gpu_fd()?);
        let Context { device, subdevice, control_fd, .. } = client.context;
        let Engines { copy_engine: engine, channel_class, copier_class, doorbell_class } = engines;

        let buffer_object = make_buffer(client)?;
        let buffer = client.map_for_cpu(&buffer_object, control_fd, BUFFER_SIZE)?;
        let buffer_address = space.map(&buffer_object, BUFFER_SIZE as u64, Place::Host)?;
        // A ring entry has 40 bits for an address.
        if buffer_address.saturating_add(BUFFER_SIZE as u64) > 1 << 40 {
            return Err(Cause::Unsupported.in_step("give the commands a low address"));
        }
        let doorbell_object = client.alloc("make a doorbell", subdevice, doorbell_class, None::<()>)?;
        let doorbell = client.map_for_cpu(&doorbell_object, gpu_fd, DOORBELL_PAGE_SIZE)?;

        let params = ChannelParams {
            ring_address: buffer_address,
            ring_entries: RING_ENTRIES,
            address_space: space.object.handle,
            control_memory: [buffer_object.handle, 0, 0, 0, 0, 0, 0, 0],
            control_offset: [CONTROL_BLOCK as u64, 0, 0, 0, 0, 0, 0, 0],
            engine,
            ..ChannelParams::default()
        };
        let channel = client.alloc("make the copy channel", device, channel_class, Some(params))?;
        client.control("bind the copy channel", channel.handle, command::BIND, &mut engine.to_ne_bytes())?;
        let version_and_engine = [1, engine];
        let copier =
            client.alloc("make a copy object", channel.handle, copier_class, Some(version_and_engine))?;
        let mut enable = [1, 0, 0];
        let enable = enable.get_mut(..client.branch.schedule_params_size()).unwrap_or_default();
        client.control("schedule the copy channel", channel.handle, command::SCHEDULE, enable)?;
        let mut token = [0; 4];
        client.control("get the doorbell's token", channel.handle, command::GET_SUBMIT_TOKEN, &mut token)?;

        Ok(Self {
            client,
            copier_class,
            buffer_address,
            token: u32::from_ne_bytes(token),
            ring_put: 0,
            copies: 0,
            _copier: copier,
            _channel: channel,
            doorbell,
            _doorbell_object: doorbell_object,
            buffer,
            _buffer_object: buffer_object,
        })
    }

    /// Returns when every span has been copied.
    pub(crate) fn copy(&mut self, spans: impl Iterator<Item = Span>) -> Result<(), Failure> {
        let mut pieces = spans.flat_map(Span::pieces).peekable();
        while pieces.peek().is_some() {
            let select_copier = [header(SET_OBJECT, 1), self.copier_class];
            self.buffer.write(COMMANDS, &select_copier);
            let mut end = COMMANDS + size_of_val(&select_copier);
            while let Some(piece) = pieces.next_if(|_| end + size_of::<Commands>() <= BUFFER_SIZE) {
                self.copies += 1;
                self.buffer.write(end, &self.commands_for(piece));
                end += size_of::<Commands>();
            }
            self.submit(end - COMMANDS);
            self.wait()?;
        }
        Ok(())
    }

    #[rustfmt::skip]
    fn commands_for(&self, piece: Span) -> Commands {
        let semaphore = self.buffer_address + SEMAPHORE as u64;
        [
            header(SET_ADDRESSES, 4), high(piece.from), low(piece.from), high(piece.to), low(piece.to),
            header(SET_LENGTH, 1), low(piece.bytes),
            header(SET_SEMAPHORE, 3), high(semaphore), low(semaphore), self.copies,
            header(LAUNCH, 1), COPY_FLUSH_AND_SIGNAL,
        ]
    }

    fn submit(&mut self, bytes: usize) {
        let (address, words) = (self.buffer_address + COMMANDS as u64, bytes as u64 / 4);
        self.buffer.write(8 * self.ring_put as usize, &[low(address), high(address) | low(words) << 10]);
        self.ring_put = (self.ring_put + 1) % RING_ENTRIES;
        // The GPU may act on each of these three writes at once, so it must see them in order.
        fence(Ordering::SeqCst);
        self.buffer.write(RING_PUT, &[self.ring_put]);
        fence(Ordering::SeqCst);
        self.doorbell.write(DOORBELL, &[self.token]);
    }

    fn wait(&self) -> Result<(), Failure> {
        let (mut last_seen, mut waits) = (None, 0);
        while waits < MOST_WAITS {
            let done = self.buffer.read(SEMAPHORE);
            if done == Some(self.copies) {
                return Ok(());
            }
            waits = if done == last_seen { waits + 1 } else { 0 };
            last_seen = done;
            self.client.kernel.wait_for_gpu();
        }
        Err(Cause::Timeout.in_step("copy the blocks"))
    }
}

/// The commands for one copy.
type Commands = [u32; 13];

/// The flags and attributes are those of libcuda's own small buffers in cached system memory. The driver zeroes it.
fn make_buffer<'a>(client: &'a Client<'a>) -> Result<Object<'a>, Failure> {
    let params = MemoryParams {
        owner: client.context.client,
        flags: 0xC001,
        attributes: 0x3A00_0000,
        size: BUFFER_SIZE as u64,
        ..MemoryParams::default()
    };
    client.alloc("make the command buffer", client.context.device, class::SYSTEM_MEMORY, Some(params))
}

/// Announces `count` values for consecutive methods, on the subchannel that copy engines use.
const fn header(method: u32, count: u32) -> u32 {
    const INCREMENTING: u32 = 1 << 29;
    const SUBCHANNEL: u32 = 4 << 13;
    INCREMENTING | count << 16 | SUBCHANNEL | method >> 2
}

const fn high(value: u64) -> u32 {
    (value >> 32) as u32
}

#[expect(clippy::cast_possible_truncation, reason = "the other half goes in a word of its own")]
const fn low(value: u64) -> u32 {
    value as u32
}
