//! A fake of the kernel driver, written from its headers and source. It panics where the real one would refuse a call.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    os::fd::{AsRawFd, IntoRawFd},
    ptr,
    rc::Rc,
    slice,
};

use aliquot_mover::Place;

use crate::{
    bytes::{long, put_long, put_word, word},
    copy_engine::{COPIER_CLASS, Channel, TOKEN},
    memory::{Memory, PageTable},
};

pub(crate) const CONTROL_FD: i32 = 1010;
pub(crate) const GPU_FD: i32 = 1014;
pub(crate) const UVM_FD: i32 = 1011;
pub(crate) const CLIENT: u32 = 0xC1D0_001B;
pub(crate) const COPY_ENGINE: u32 = 11;
pub(crate) const UUID: u32 = 0x600D;

const NO_MEMORY: u32 = 0x51;

pub(crate) struct Object {
    parent: u32,
    pub(crate) class: u32,
    pub(crate) memory: Option<Rc<Memory>>,
}

#[derive(Default)]
pub(crate) struct Driver {
    pub(crate) branch: u32,
    pub(crate) objects: BTreeMap<u32, Object>,
    /// The mappings of the CUDA context, and of the mover's address space.
    pub(crate) context: PageTable,
    own: PageTable,
    pub(crate) paused: BTreeSet<u32>,
    pub(crate) copy_channel: Option<(u32, Channel)>,
    doorbell: Option<Rc<Memory>>,
    /// For each descriptor that was opened and not yet mapped, the one that it is like.
    reopened: BTreeMap<i32, i32>,
}

impl Driver {
    pub(crate) fn new(branch: u32) -> Self {
        Self { branch, ..Self::default() }
    }

    pub(crate) fn argument_size(&self, request: u32) -> usize {
        match (request, self.branch) {
            (33, ..550) => 1200,
            (33, _) => 9264,
            _ => request as usize >> 16 & 0x3FFF,
        }
    }

    pub(crate) fn reopen(&mut self, like: i32) -> i32 {
        let fd = File::open("/dev/null").unwrap().into_raw_fd();
        self.reopened.insert(fd, like);
        fd
    }

    fn is_copying(&self) -> bool {
        self.copy_channel.is_some() && self.doorbell.as_ref().is_some_and(|bell| bell.read(0x90) == TOKEN)
    }

    pub(crate) fn run_copy_engine(&mut self) {
        let doorbell = self.doorbell.as_ref().unwrap();
        if doorbell.read(0x90) == TOKEN {
            doorbell.write(0x90, 0);
            self.copy_channel.as_mut().unwrap().1.run(&self.own);
        }
    }

    /// With `refuse`, the call fails as it would for lack of memory.
    pub(crate) fn call(&mut self, fd: i32, request: u32, argument: &mut [u8], refuse: bool) {
        if request == 33 {
            assert_eq!(fd, UVM_FD);
            return self.map_into_context(argument, refuse);
        }
        let number = request & 0xFF;
        assert_eq!((request >> 8 & 0xFF, word(argument, 0)), (0x46, CLIENT));
        assert_eq!(fd, if number == 0x27 { GPU_FD } else { CONTROL_FD });
        let (size, status_at, handler): (_, _, fn(&mut Self, &mut [u8])) = match number {
            0x27 => (56, 40, Self::register),
            0x29 => (16, 12, |driver, argument| driver.free(word(argument, 8))),
            0x2A => (32, 28, Self::control),
            0x2B => (48, 40, Self::alloc),
            0x34 => (28, 24, Self::dup),
            0x4E => (56, 40, Self::map_for_cpu),
            0x57 if self.branch < 580 => (56, 48, Self::map_for_gpu),
            0x57 => (64, 56, Self::map_for_gpu),
            _ => panic!("the unknown call {number:#x}"),
        };
        assert_eq!(argument.len(), size, "the size of call {number:#x}");
        put_word(argument, status_at, if refuse { NO_MEMORY } else { 0 });
        if !refuse {
            handler(self, argument);
        }
    }

    fn class_of(&self, handle: u32) -> u32 {
        if handle == CLIENT { 0x41 } else { self.objects[&handle].class }
    }

    fn memory_of(&self, handle: u32) -> Rc<Memory> {
        self.objects[&handle].memory.clone().unwrap()
    }

    fn insert(&mut self, argument: &[u8], class: u32, memory: Option<Rc<Memory>>) {
        let (parent, handle) = (word(argument, 4), word(argument, 8));
        let parents: &[u32] = match class {
            0x80 => &[0x41],
            0xC661 => &[0x2080],
            0xC86F => &[0x80, 0xA06C],
            0xCBC0 | COPIER_CLASS => &[0xC86F],
            0x79 => &[0x2080, 0xCBC0],
            _ => &[0x80],
        };
        assert!(parents.contains(&self.class_of(parent)), "the parent of class {class:#x}");
        assert!(self.objects.insert(handle, Object { parent, class, memory }).is_none(), "a handle in use");
    }

    fn alloc(&mut self, argument: &mut [u8]) {
        let (parent, handle, class) = (word(argument, 4), word(argument, 8), word(argument, 12));
        assert_eq!(word(argument, 32), 0, "a stated size must be that of the branch");
        let is_copy_channel = |handle| self.copy_channel.as_ref().is_some_and(|channel| channel.0 == handle);
        let memory = match class {
            0x3E | 0x40 => {
                let params = params(argument, 128);
                assert_eq!(word(params, 24) >> 25 & 3, u32::from(class == 0x3E), "the location");
                assert_eq!(long(params, 80), 0, "these parameters are the driver's answer, not a request");
                let bytes = long(params, 64).next_multiple_of(long(params, 72).max(4096));
                put_long(params, 64, bytes);
                put_long(params, 80, 0x1234_0000);
                Some(Memory::new(bytes, if class == 0x40 { Place::Card } else { Place::Host }))
            }
            0xC661 => Some(Memory::new(0x1_0000, Place::Card)),
            0x70 => {
                assert_eq!(self.class_of(word(params(argument, 24), 16)), 0x90F1);
                None
            }
            0xC86F if self.class_of(parent) == 0x80 => {
                self.copy_channel = Some((handle, self.new_channel(params(argument, 368))));
                None
            }
            COPIER_CLASS if is_copy_channel(parent) => {
                let params = params(argument, 8);
                assert_eq!([word(params, 0), word(params, 4)], [1, COPY_ENGINE]);
                self.copy_channel.as_mut().unwrap().1.has_copier = true;
                None
            }
            _ => None,
        };
        self.insert(argument, class, memory);
    }

    fn new_channel(&self, params: &[u8]) -> Channel {
        assert_eq!((self.class_of(word(params, 28)), word(params, 128)), (0x90F1, COPY_ENGINE));
        assert!(word(params, 16).is_power_of_two() && long(params, 64).is_multiple_of(512));
        assert!(params[132..].iter().all(|&byte| byte == 0), "the rest is for the kernel's own clients");
        Channel {
            ring: long(params, 8),
            entries: word(params, 16),
            control_block: (self.memory_of(word(params, 32)), long(params, 64)),
            bound: false,
            has_copier: false,
            scheduled: false,
            next_entry: 0,
        }
    }

    fn register(&mut self, argument: &mut [u8]) {
        assert_eq!([word(argument, 12), word(argument, 16)], [0x71, 0x4000_1010]);
        let (address, bytes) = (long(argument, 24), long(argument, 32) + 1);
        let start = ptr::with_exposed_provenance_mut(address.try_into().unwrap());
        // SAFETY: this changes nothing. It fails unless the range is whole pages that are mapped.
        assert_eq!(unsafe { libc::msync(start, bytes.try_into().unwrap(), libc::MS_ASYNC) }, 0);
        self.insert(argument, 0x71, Some(Memory::new(bytes, Place::Host)));
    }

    fn dup(&mut self, argument: &mut [u8]) {
        assert_eq!(word(argument, 12), CLIENT);
        let source = word(argument, 16);
        self.insert(argument, self.class_of(source), Some(self.memory_of(source)));
    }

    fn free(&mut self, handle: u32) {
        let class = self.objects.remove(&handle).expect("a handle that does not exist").class;
        self.copy_channel.take_if(|channel| channel.0 == handle);
        let mapped = self.own.0.len();
        self.own.0.retain(|_, mapping| mapping.handle != handle && class != 0x70);
        assert!(self.own.0.len() == mapped || !self.is_copying(), "unmapped during a copy");
        while let Some((&child, _)) = self.objects.iter().find(|(_, object)| object.parent == handle) {
            self.free(child);
        }
    }

    fn control(&mut self, argument: &mut [u8]) {
        let (object, command) = (word(argument, 4), word(argument, 8));
        let params = params(argument, word(argument, 24) as usize);
        if command == 0x2080_110B {
            assert_eq!((self.class_of(object), params.len()), (0x2080, 536));
            assert!(word(params, 4) <= 64 && params[8..24] == [0; 16]);
            for index in 0..word(params, 4) as usize {
                let channel = word(params, 280 + 4 * index);
                assert_eq!((word(params, 24 + 4 * index), self.class_of(channel)), (CLIENT, 0xC86F));
                if params[0] == 1 {
                    assert!(self.paused.insert(channel), "a channel that is paused twice never runs again");
                } else {
                    self.paused.remove(&channel);
                }
            }
            return;
        }
        let (_, channel) = self.copy_channel.as_mut().filter(|channel| channel.0 == object).unwrap();
        match (command, params.len(), self.branch) {
            (0xA06F_0104, 4, _) => channel.bound = word(params, 0) == COPY_ENGINE,
            (0xA06F_0103, 2, ..575) | (0xA06F_0103, 3, 575..) => {
                channel.scheduled = channel.bound && params[0] == 1;
            }
            (0xC36F_0108, 4, _) if channel.bound => put_word(params, 0, TOKEN),
            other => panic!("the command {other:x?}"),
        }
    }

    fn map_for_cpu(&mut self, argument: &mut [u8]) {
        let (handle, fd) = (word(argument, 8), word(argument, 48).cast_signed());
        let (memory, is_doorbell) = (self.memory_of(handle), self.class_of(handle) == 0xC661);
        assert_eq!(self.reopened.remove(&fd), Some(if is_doorbell { GPU_FD } else { CONTROL_FD }));
        assert_eq!((word(argument, 4), long(argument, 24)), (self.objects[&handle].parent, memory.bytes));
        // SAFETY: the mover owns `fd`, and it stays open.
        assert_eq!(unsafe { libc::dup2(memory.file.as_raw_fd(), fd) }, fd);
        if is_doorbell {
            self.doorbell = Some(memory);
        }
    }

    fn map_for_gpu(&mut self, argument: &mut [u8]) {
        assert_eq!([4, 8].map(|at| self.class_of(word(argument, at))), [0x80, 0x70]);
        let (handle, memory) = (word(argument, 12), self.memory_of(word(argument, 12)));
        assert_eq!(long(argument, 16), 0);
        assert_eq!(
            word(argument, 32) == 0x10,
            memory.place == Place::Host,
            "cached host memory must be snooped"
        );
        let end = self.own.0.last_key_value().map_or(5 << 32, |(_, last)| last.end);
        let address = end + (2 << 20);
        self.own.map(address, long(argument, 24), handle, memory);
        put_long(argument, argument.len() - 16, address);
    }

    /// The real driver removes the old mapping before anything else can fail.
    fn map_into_context(&mut self, argument: &mut [u8], refuse: bool) {
        let (tail, base) = (argument.len() - 24, long(argument, 0));
        assert_eq!([word(argument, 24), word(argument, 40)], [UUID, 1], "the first GPU's attributes");
        assert_eq!([0, 8, 12].map(|at| word(argument, tail + at)), [1, CONTROL_FD.cast_unsigned(), CLIENT]);
        self.context.unmap(base, long(argument, 8));
        put_word(argument, tail + 20, if refuse { NO_MEMORY } else { 0 });
        if !refuse {
            let (handle, memory) = (word(argument, tail + 16), self.memory_of(word(argument, tail + 16)));
            assert_eq!(long(argument, 16), 0);
            self.context.map(base, long(argument, 8), handle, memory);
        }
    }
}

fn params<'a>(argument: &[u8], length: usize) -> &'a mut [u8] {
    let start = ptr::with_exposed_provenance_mut(long(argument, 16).try_into().unwrap());
    // SAFETY: the real driver reads and writes as much, and the caller waits for the call to end.
    unsafe { slice::from_raw_parts_mut(start, length) }
}
