//! Makes the calls of a CUDA program, in the order of the recordings, and shows each to a mover.

use std::{cell::RefCell, rc::Rc};

use aliquot_mover::{Branch, Call, Error, Failure, Kernel, Mover, Place};

use crate::{
    bytes::{long, point_to, put_long, put_word, request, structure, word},
    copy_engine::COPIER_CLASS,
    driver::{CLIENT, CONTROL_FD, COPY_ENGINE, Driver, GPU_FD, UUID, UVM_FD},
    machine::Machine,
};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GPU: u32 = 3;

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) handle: u32,
    pub(crate) address: u64,
    pub(crate) bytes: u64,
}

pub(crate) struct Program {
    pub(crate) machine: Machine,
    pub(crate) mover: Mover,
    pub(crate) device: u32,
    last_handle: u32,
}

impl Program {
    pub(crate) fn start(branch: u32) -> Self {
        let machine = Machine { driver: RefCell::new(Driver::new(branch)), ..Machine::default() };
        let mut program =
            Self { machine, mover: Mover::new(Branch(branch)), device: 0, last_handle: 0x5C00_0000 };
        program.show(UVM_FD, 0x3000_0001, &mut [0; 16]);
        program.device = program.alloc(CLIENT, 0x80, &mut structure(56, &[GPU]));
        let subdevice = program.alloc(program.device, 0x2080, &mut [0; 4]);
        program.alloc(subdevice, 0xC661, &mut [0; 2]);
        let mut pinned = structure(56, &[CLIENT, program.device, 0x5C10_0000, 0x71]);
        program.show(GPU_FD, request(0x27, &pinned), &mut pinned);
        program.make_context();
        program
    }

    /// Returns the context's own block.
    pub(crate) fn make_context(&mut self) -> Block {
        let own = self.malloc(2 * MIB);
        let (group, channel) = self.make_channels(1, 1);
        let mut schedule = structure(32, &[CLIENT, group, 0xA06C_0101]);
        self.show(CONTROL_FD, request(0x2A, &schedule), &mut schedule);
        let compute = self.alloc(channel, 0xCBC0, &mut [0; 16]);
        let (_, channel) = self.make_channels(COPY_ENGINE, 2);
        self.alloc(channel, COPIER_CLASS, &mut [0; 8]);
        self.alloc(compute, 0x79, &mut [0; 24]);
        own
    }

    /// Returns the group and its last channel.
    pub(crate) fn make_channels(&mut self, engine: u32, count: usize) -> (u32, u32) {
        let group = self.alloc(self.device, 0xA06C, &mut structure(20, &[0, 0, 0, engine]));
        let channels: Vec<_> = (0..count).map(|_| self.alloc(group, 0xC86F, &mut [0; 368])).collect();
        (group, channels[count - 1])
    }

    pub(crate) fn malloc(&mut self, bytes: u64) -> Block {
        let block = self.create(bytes, 0x1800_0000);
        self.map_and_fill(block)
    }

    /// As the guard answers when the card is full.
    pub(crate) fn malloc_on_host(&mut self, bytes: u64) -> Result<Block, Failure> {
        let (mut params, handle) = (memory_params(bytes, 0x1800_0000), self.last_handle + 1);
        let mut argument = structure(48, &[CLIENT, self.device, handle, 0x40, 0, 0, 0, 0, 0, 0, 0x51]);
        point_to(&mut argument, 16, &mut params);
        // SAFETY: as in `show`.
        let call =
            unsafe { Call::decode(CONTROL_FD, request(0x2B, &argument), argument.as_mut_ptr()) }.unwrap();
        assert!(self.mover.can_allocate_on_host(&call));
        self.mover.allocate_on_host(&self.machine, &call, bytes)?;
        self.mover.record(&self.machine, &call);
        assert_eq!((word(&argument, 40), long(&params, 64)), (0, bytes));
        self.last_handle = handle;
        let block = self.give_range(handle, bytes);
        Ok(self.map_and_fill(block))
    }

    fn map_and_fill(&mut self, block: Block) -> Block {
        self.map(block);
        let memory = self.machine.driver.borrow().objects[&block.handle].memory.clone().unwrap();
        for (index, offset) in (0..).zip(memory.data_offsets()) {
            let value = (block.handle & 0xFFF) << 20 | index << 14;
            memory.write(offset, value);
            self.machine.data.borrow_mut().insert(block.address + offset, value);
        }
        block
    }

    /// A block with a range of addresses, but not yet mapped.
    pub(crate) fn create(&mut self, bytes: u64, attributes: u32) -> Block {
        let handle = self.alloc(self.device, 0x40, &mut memory_params(bytes, attributes));
        self.give_range(handle, bytes)
    }

    fn give_range(&mut self, handle: u32, bytes: u64) -> Block {
        let block = Block {
            handle,
            address: u64::from(handle & 0xFFF) << 35,
            bytes: bytes.next_multiple_of(2 * MIB),
        };
        self.show_range(73, block.address, block.bytes);
        block
    }

    pub(crate) fn map(&mut self, block: Block) {
        let mut argument = self.map_argument(block);
        self.call(UVM_FD, 33, &mut argument);
    }

    pub(crate) fn map_argument(&self, block: Block) -> Vec<u8> {
        let mut argument = structure(self.machine.driver.borrow().argument_size(33), &[]);
        let tail = argument.len() - 24;
        put_long(&mut argument, 0, block.address);
        put_long(&mut argument, 8, block.bytes);
        for (at, value) in [(24, UUID), (40, 1), (tail, 1), (tail + 8, CONTROL_FD.cast_unsigned())] {
            put_word(&mut argument, at, value);
        }
        put_word(&mut argument, tail + 12, CLIENT);
        put_word(&mut argument, tail + 16, block.handle);
        argument
    }

    pub(crate) fn free_handle(&mut self, handle: u32) {
        let mut argument = structure(16, &[CLIENT, self.device, handle]);
        self.call(CONTROL_FD, request(0x29, &argument), &mut argument);
    }

    pub(crate) fn move_all(&mut self, place: Place) -> Result<(), Error> {
        if place == Place::Host { self.spill(u64::MAX) } else { self.restore(u64::MAX) }
    }

    pub(crate) fn spill(&mut self, bytes: u64) -> Result<(), Error> {
        _ = self.mover.select_to_spill(GPU, bytes, u64::MAX);
        self.mover.move_selected(&self.machine)
    }

    pub(crate) fn restore(&mut self, bytes: u64) -> Result<(), Error> {
        self.mover.select_to_restore(GPU, bytes, u64::MAX, aliquot_mover::Growth::IfWorthwhile);
        self.mover.move_selected(&self.machine)
    }

    /// The MiB that are off the card, and those that take host memory.
    pub(crate) fn spilled(&self) -> [u64; 2] {
        let spilled = self.mover.spilled(GPU);
        [spilled.off_card / MIB, spilled.pinned / MIB]
    }

    /// The movable MiB on the card and on the host.
    pub(crate) fn movable(&self) -> [u64; 2] {
        [Place::Card, Place::Host].map(|place| self.mover.movable_bytes(GPU, place) / MIB)
    }

    /// Where the driver has the block. Its handle and its addresses must lead to the same memory.
    pub(crate) fn place_of(&self, block: Block) -> Place {
        let driver = self.machine.driver.borrow();
        let (by_handle, by_address) =
            (&driver.objects[&block.handle].memory, &driver.context.0[&block.address].memory);
        assert!(Rc::ptr_eq(by_handle.as_ref().unwrap(), by_address), "the handle names other memory");
        by_address.place
    }

    /// Nothing is paused, all data is right, and the mover has left no object behind.
    pub(crate) fn assert_unharmed(&self) {
        self.machine.compute();
        let driver = self.machine.driver.borrow();
        assert!(driver.paused.is_empty());
        assert!(driver.objects.keys().all(|handle| handle >> 24 == 0x5C), "{:x?}", driver.objects.keys());
    }

    pub(crate) fn show_range(&mut self, request: u32, base: u64, length: u64) {
        let mut argument = [0; 40];
        put_long(&mut argument, 0, base);
        put_long(&mut argument, 8, length);
        self.show(UVM_FD, request, &mut argument);
    }

    /// Tells the mover of a successful call that the fake driver has no need to see.
    pub(crate) fn show(&mut self, fd: i32, request: u32, argument: &mut [u8]) {
        // SAFETY: the tests pass arguments of the driver's sizes.
        let call = unsafe { Call::decode(fd, request, argument.as_mut_ptr()) };
        if let Some(call) = call {
            self.mover.record(&self.machine, &call);
        }
    }

    fn alloc(&mut self, parent: u32, class: u32, params: &mut [u8]) -> u32 {
        self.last_handle += 1;
        let mut argument = structure(48, &[CLIENT, parent, self.last_handle, class]);
        point_to(&mut argument, 16, params);
        self.call(CONTROL_FD, request(0x2B, &argument), &mut argument);
        self.last_handle
    }

    fn call(&mut self, fd: i32, request: u32, argument: &mut [u8]) {
        let argument = argument.as_mut_ptr();
        // SAFETY: as in `show`.
        let call = unsafe { Call::decode(fd, request, argument) }.unwrap();
        // SAFETY: the same.
        unsafe { self.machine.ioctl(fd, request, argument) }.unwrap();
        self.mover.record(&self.machine, &call);
    }
}

fn memory_params(bytes: u64, attributes: u32) -> Vec<u8> {
    let mut params = structure(128, &[CLIENT, 0, 0x1_C101, 0, 0, 0, attributes]);
    put_long(&mut params, 64, bytes);
    put_long(&mut params, 72, 2 * MIB);
    params
}
