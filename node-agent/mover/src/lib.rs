//! Moves a running process's GPU memory to host memory and back, at the same addresses, and pauses its channels.
//!
//! This crate is internal. Its public items may change in any release.
//!
//! It works beneath libcuda, on the process's own descriptors. The caller shows it the process's driver calls with
//! [`Mover::record`]. For a move it first says how much is to move, for example with [`Mover::select_to_spill`], and
//! then calls [`Mover::move_selected`]. A *block* is one video memory object of the driver, and a GPU is named by the
//! driver's instance number.
//!
//! `call` decodes the process's calls, and `inventory` keeps what they made. `selection` chooses blocks, `migration`
//! has the steps of a move, and `pausing` stops and starts channels.
#![no_std]
#![allow(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod abi;
mod address_space;
mod block;
mod call;
mod client;
mod copy_channel;
mod error;
mod host_allocation;
mod inventory;
mod kernel;
mod migration;
mod objects;
mod pages;
mod pausing;
mod selection;

use alloc::vec::Vec;
use core::cell::Cell;

pub use abi::Branch;
use block::Block;
pub use block::Place;
pub use call::Call;
use client::Client;
use error::try_push;
pub use error::{Cause, Error, Failure};
use inventory::{Inventory, Sequel};
pub use kernel::Kernel;
use pausing::Held;
pub use selection::{Growth, Shortfall, Spilled};

/// One for each process. A forked child needs a new one.
pub struct Mover {
    branch: Branch,
    inventory: Inventory,
    held: Held,
    handles_made: Cell<u32>,
}

impl Mover {
    pub const fn new(branch: Branch) -> Self {
        Self { branch, inventory: Inventory::new(true), held: Held::new(), handles_made: Cell::new(0) }
    }

    /// One that follows channels and no memory. Pausing is the same on every branch.
    pub const fn for_pausing() -> Self {
        Self {
            branch: Branch(0),
            inventory: Inventory::new(false),
            held: Held::new(),
            handles_made: Cell::new(0),
        }
    }

    /// Takes note of a call that the kernel has just accepted. No move may run between the call and this function.
    /// Returns the GPU on which the call has made a channel, if it did.
    pub fn record(&mut self, kernel: &dyn Kernel, call: &Call) -> Option<u32> {
        let sequel = self.inventory.record(call, self.branch);
        let objects = &self.inventory.objects;
        self.held.forget_unless(|channel| objects.gpu_of_channel(channel).is_some());
        match sequel? {
            Sequel::NewChannel(gpu) => Some(gpu),
            Sequel::FreePart { device, handle } => {
                let context =
                    objects.context(objects.devices().iter().find(|known| known.id == device)?).ok()?;
                drop(Client::new(kernel, self.branch, context, &self.handles_made).adopt(handle));
                None
            }
        }
    }

    /// Pauses or resumes the channels that compute and draw on a GPU. They stay paused through any move.
    pub fn set_paused(&mut self, kernel: &dyn Kernel, gpu: u32, paused: bool) -> Result<(), Failure> {
        let objects = &self.inventory.objects;
        let mut result = Ok(());
        for device in objects.devices_on(gpu) {
            let channels = objects.compute_channels(device)?;
            if !channels.is_empty() {
                let client = Client::new(kernel, self.branch, objects.context(device)?, &self.handles_made);
                let set = if paused { Held::pause } else { Held::resume };
                result = set(&mut self.held, &client, &channels).and(result);
            }
        }
        result
    }

    /// Why a call could not be noted. After that nothing moves.
    pub fn missed_call(&self) -> Option<Failure> {
        self.inventory.missed_call
    }

    /// The size of the movable blocks in `place`.
    pub fn movable_bytes(&self, gpu: u32, place: Place) -> u64 {
        self.blocks_on(gpu).filter(|block| block.can_leave(place)).map(|block| block.bytes).sum()
    }

    /// What is spilled, or will be once the selected blocks have moved.
    pub fn spilled(&self, gpu: u32) -> Spilled {
        selection::spilled(self.blocks_on(gpu))
    }

    /// Selects at least `bytes` to leave the card, or as much as can. They take at most `host_room` of host memory.
    pub fn select_to_spill(&mut self, gpu: u32, bytes: u64, host_room: u64) -> Result<(), Shortfall> {
        selection::to_spill(&mut self.blocks_mut(gpu).or(Err(Shortfall::NoHostRoom))?, bytes, host_room)
    }

    /// Selects at most `allowed` bytes to return to a card that has `free` bytes free.
    pub fn select_to_restore(&mut self, gpu: u32, allowed: u64, free: u64, growth: Growth) {
        selection::to_restore(&mut self.blocks_mut(gpu).unwrap_or_default(), allowed, free, growth);
    }

    /// Selects the spilled blocks that must be on the card before this call is made. Returns their GPU and their size.
    /// One that has a part on the card takes two moves, so the caller asks until this returns `None`.
    pub fn select_needed_by(&mut self, call: &Call) -> Option<(u32, u64)> {
        let (branch, on_uvm) = (self.branch, self.inventory.is_on_uvm(call));
        let is_needed = |block: &Block| block.host.is_some() && call.needs_on_card(block, branch, on_uvm);
        let device = self.inventory.blocks.iter().find(|block| is_needed(block))?.device;
        let gpu = self.inventory.objects.device(device)?.instance;
        let mut bytes = 0;
        for block in
            self.inventory.blocks.iter_mut().filter(|block| block.device == device && is_needed(block))
        {
            block.step = Some(block.step_from(Place::Host));
            bytes += block.bytes;
        }
        Some((gpu, bytes))
    }

    pub fn has_selected(&self) -> bool {
        self.inventory.blocks.iter().any(|block| block.step.is_some())
    }

    /// Moves the selected blocks, with one pause for each of the process's devices.
    ///
    /// After an error some of them may have moved, and [`Mover::spilled`] tells how much. None stays selected.
    pub fn move_selected(&mut self, kernel: &dyn Kernel) -> Result<(), Error> {
        let Inventory { objects, blocks, missed_call, .. } = &mut self.inventory;
        let result = objects.devices().iter().try_for_each(|device| {
            let own = blocks.iter_mut().filter(|block| block.device == device.id);
            let mut chosen = own.filter_map(|block| block.step.take().map(|step| (block, step))).peekable();
            if chosen.peek().is_none() {
                return Ok(());
            }
            missed_call.map_or(Ok(()), Err)?;
            let client = Client::new(kernel, self.branch, objects.context(device)?, &self.handles_made);
            let channels = (&mut self.held, objects.channels_on(device.instance)?);
            migration::run(&client, objects.engines(device)?, channels, chosen)
        });
        for block in blocks {
            block.step = None;
        }
        result
    }

    fn blocks_on(&self, gpu: u32) -> impl Iterator<Item = &Block> {
        let Inventory { objects, blocks, .. } = &self.inventory;
        blocks.iter().filter(move |block| objects.devices_on(gpu).any(|device| device.id == block.device))
    }

    fn blocks_mut(&mut self, gpu: u32) -> Result<Vec<&mut Block>, Failure> {
        let (Inventory { objects, blocks, .. }, mut on_gpu) = (&mut self.inventory, Vec::new());
        for block in
            blocks.iter_mut().filter(|block| objects.devices_on(gpu).any(|device| device.id == block.device))
        {
            try_push(&mut on_gpu, block)?;
        }
        Ok(on_gpu)
    }
}
