//! The guard's thread under a compute limit and with turns. The tests play the agent, the clock and the thread's loop.

use std::{cell::Cell, fs::File, time::Duration};

use aliquot_ledger::{Direction, GpuTag, Lease, PERIOD, Thread, Window};
use aliquot_mover::Kernel;

use super::{
    Container, MIB, argument,
    fake_driver::{FakeDriver, UUIDS},
    follow, put_pointer, with_call, word,
};
use crate::{
    call::Call,
    dispatch,
    driver::{Driver, Watched},
    process::Process,
    spill, work,
};

/// Whether the process's channel is paused.
#[derive(Default)]
struct Channel(Cell<bool>);

impl Kernel for Channel {
    unsafe fn ioctl(&self, _: i32, _: u32, argument: *mut u8) -> Result<(), i32> {
        // SAFETY: a process that only pauses makes no call but this control, with these sizes.
        let (control, params) = unsafe {
            let control = std::slice::from_raw_parts(argument, 32);
            (control, follow(control, 16, 536))
        };
        assert_eq!((word(control, 8), word(params, 4), word(params, 280)), (0x2080_110B, 1, 13));
        self.0.set(params[0] == 1);
        Ok(())
    }
}

struct Program {
    container: Container,
    guard: Process,
    channel: Channel,
}

impl Program {
    fn start() -> Self {
        let (container, driver) = (Container::new(100 * MIB, 100 * MIB), FakeDriver::new(100 * MIB));
        container.limits.set_thread(Some(Thread::Pauses));
        let (device, guard) = (container.open_device(), container.process());
        let mut program = Self { container, guard, channel: Channel::default() };
        for (parent, handle, class) in [(1, 10, 0x80), (10, 11, 0x2080), (10, 12, 0xA06C), (12, 13, 0xC86F)] {
            let (mut call, mut params) =
                (argument(48, &[1, parent, handle, class]), argument(128, &[0, 0, 0, 1]));
            put_pointer(&mut call, 16, &mut params);
            program.call(&device, 0x2B, &mut call, &driver);
        }
        program.call(&device, 0x2A, &mut argument(32, &[1, 12, 0xA06C_0101]), &driver);
        program
    }

    fn call(&mut self, device: &File, number: u8, call: &mut [u8], driver: &FakeDriver) {
        let request = u32::from_le_bytes([number, b'F', call.len().try_into().unwrap(), 0xC0]);
        // SAFETY: the argument has the driver's layout, and outlives the call.
        let decoded = unsafe { aliquot_mover::Call::decode(3, request, call.as_mut_ptr()) }.unwrap();
        let watched = Watched { call: &decoded, kernel: &self.channel };
        // The fake driver knows no channels, and is not asked to schedule any.
        let answer = |number, call: &mut [u8]| {
            if word(call, 4) != 12 || word(call, 8) == 0xA06C_0103 {
                driver.answer(number, call);
            }
        };
        let handle =
            |plain: Driver<'_>| dispatch::handle(&mut self.guard, Driver { watched: Some(watched), ..plain });
        if with_call(device, number, call, &answer, handle).is_none() {
            work::record(&mut self.guard, Self::own_driver(), watched);
        }
    }

    fn own_driver() -> Driver<'static> {
        let (call, argument) = (Call::other(), std::ptr::null_mut());
        Driver {
            call,
            client: 0,
            fd: -1,
            request: 0,
            argument,
            ioctl: &|_, _, _| Err(libc::EBADF),
            watched: None,
        }
    }

    fn give_turn(&self, window: Window, until: Duration) {
        let turn = Direction::Turn { pid: std::process::id(), window };
        self.container
            .limits
            .direct(Lease { expires_at: until, ..Lease::default() }, &[(GpuTag::of(UUIDS[0]), turn)]);
    }

    /// Runs the thread's loop through these periods. Returns the percent of the time for which the process could
    /// compute, and how often the thread woke.
    fn run(&mut self, periods: std::ops::Range<u32>) -> (u128, u32) {
        let (start, end) = (PERIOD * periods.start, PERIOD * periods.end);
        let (mut now, mut running, mut rounds) = (start, Duration::ZERO, 0);
        while now < end {
            let wake = work::round(&mut self.guard, Self::own_driver(), &self.channel, now);
            let next = wake.map_or(end, |wake| wake.min(end));
            running += if self.channel.0.get() { Duration::ZERO } else { next.saturating_sub(now) };
            (now, rounds) = (next, rounds + 1);
        }
        (running.as_micros() * 100 / end.saturating_sub(start).as_micros(), rounds)
    }
}

#[test]
fn a_process_that_nothing_holds_back_is_never_paused_and_its_thread_sleeps() {
    assert_eq!(Program::start().run(0..100), (100, 1));
}

#[test]
fn a_compute_limit_holds_without_an_agent_and_ends_when_it_is_lifted() {
    let mut program = Program::start();
    program.container.limits.set_compute_limit(Some(3000));
    assert_eq!(program.run(0..100), (30, 200));
    program.container.limits.set_compute_limit(None);
    assert_eq!(program.run(100..200), (100, 1));
}

#[test]
fn a_turn_ends_with_its_lease_and_a_compute_limit_does_not() {
    let mut program = Program::start();
    program.container.limits.set_compute_limit(Some(5000));
    program.give_turn(Window { start: 4000, length: 2000 }, PERIOD * 12);
    assert_eq!(program.run(0..12).0, 10, "it runs where its turn and its limit overlap");
    assert_eq!(program.run(12..24).0, 50);
}

#[test]
fn a_process_is_paused_only_for_much_room_and_only_for_five_seconds() {
    let mut since = None;
    for (second, missing_mebibytes, waits) in
        [(0, 1023, false), (10, 8000, true), (14, 1024, true), (15, 8000, false)]
    {
        let now = Duration::from_secs(second);
        assert_eq!(spill::should_wait(&mut since, missing_mebibytes * MIB, now), waits, "at {second}");
    }
}
