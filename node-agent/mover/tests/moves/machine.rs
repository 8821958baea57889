//! The fake driver, with failures on demand and a GPU that keeps writing to every block while any channel runs.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    slice,
};

use aliquot_mover::Kernel;

use crate::{bytes::word, driver::Driver, heap::with_allocations};

/// A call's number and size, with the class that it makes, or its command and the size of that.
pub(crate) type Form = (u32, usize, [u32; 2]);

pub(crate) fn form_of(number: u32, argument: &[u8]) -> Form {
    let detail = match number {
        0x2B => [word(argument, 12), 0],
        0x27 => [word(argument, 12), word(argument, 16)],
        0x2A => [word(argument, 8), word(argument, 24)],
        0x57 => [word(argument, 32), 0],
        _ => [0, 0],
    };
    (number, argument.len(), detail)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Fault {
    #[default]
    Status,
    Errno,
}

#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) driver: RefCell<Driver>,
    pub(crate) calls: Cell<usize>,
    pub(crate) forms: RefCell<BTreeSet<Form>>,
    /// The numbers of the calls that fail.
    pub(crate) failing: RefCell<Range<usize>>,
    pub(crate) fault: Cell<Fault>,
    pub(crate) copy_engine_hangs: Cell<bool>,
    pub(crate) pauses: Cell<usize>,
    /// What the word at each of these addresses of the context should hold.
    pub(crate) data: RefCell<BTreeMap<u64, u32>>,
    pub(crate) idle: Cell<bool>,
}

impl Machine {
    pub(crate) fn is_running(&self) -> bool {
        let driver = self.driver.borrow();
        let copy_channel = driver.copy_channel.as_ref().map(|channel| channel.0);
        let mut channels = driver.objects.iter().filter(|(_, object)| object.class == 0xC86F);
        channels.any(|(&handle, _)| Some(handle) != copy_channel && !driver.paused.contains(&handle))
    }

    /// Checks every word and adds one to it, so that a lost or stale write shows at once.
    pub(crate) fn compute(&self) {
        let driver = self.driver.borrow();
        for (&address, expected) in self.data.borrow_mut().iter_mut() {
            let (memory, offset) = driver.context.resolve(address, 4);
            assert_eq!(memory.read(offset), *expected, "a wrong result at {address:#x}");
            *expected += 1;
            memory.write(offset, *expected);
        }
    }

    fn let_time_pass(&self) {
        if !self.idle.get() && self.is_running() {
            self.compute();
        }
    }

    fn next_call_fails(&self) -> bool {
        self.let_time_pass();
        self.failing.borrow().contains(&self.calls.replace(self.calls.get() + 1))
    }
}

/// The real kernel does not use the process's heap, so these calls have one that never runs out.
impl Kernel for Machine {
    unsafe fn ioctl(&self, fd: i32, request: u32, argument: *mut u8) -> Result<(), i32> {
        let fails = self.next_call_fails();
        if fails && self.fault.get() == Fault::Errno {
            return Err(libc::ENOMEM);
        }
        let mut driver = self.driver.borrow_mut();
        let was_paused = !driver.paused.is_empty();
        // SAFETY: the real driver reads and writes as much.
        let argument = unsafe { slice::from_raw_parts_mut(argument, driver.argument_size(request)) };
        with_allocations(None, || {
            self.forms.borrow_mut().insert(form_of(request & 0xFF, argument));
            driver.call(fd, request, argument, fails);
        });
        self.pauses.set(self.pauses.get() + usize::from(!was_paused && !driver.paused.is_empty()));
        Ok(())
    }

    fn reopen(&self, fd: i32) -> Result<i32, i32> {
        if self.next_call_fails() {
            return Err(libc::EMFILE);
        }
        Ok(with_allocations(None, || self.driver.borrow_mut().reopen(fd)))
    }

    fn wait_for_gpu(&self) {
        if !self.copy_engine_hangs.get() {
            with_allocations(None, || {
                self.driver.borrow_mut().run_copy_engine();
                self.let_time_pass();
            });
        }
    }
}
