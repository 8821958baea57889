//! Allocations that wait for the agent to free memory on a full GPU. The tests play the agent, one retry at a time.

use std::{fs::File, time::Duration};

use aliquot_ledger::{Lease, ReclaimRequest, now};

use super::{
    Container, MIB, argument,
    fake_driver::{FakeDriver, UUIDS},
    memory_params, put, put_pointer, with_call, word,
};
use crate::{
    allocation::CONTEXT_START_BYTES,
    dispatch,
    driver::{Driver, OK, OUT_OF_MEMORY},
    process::Process,
    reclaim::Outcome,
    retry::{MAX_RETRIES, Retries},
};

const BYTES: u64 = 10 * MIB;
const DEVICES: [u32; 2] = [10, 11];
const SUBDEVICES: [u32; 2] = [20, 21];

/// A process that is about to allocate `BYTES` on one of its two GPUs.
struct Program<'a> {
    driver: &'a FakeDriver,
    guard: Process,
    device: File,
    call: Vec<u8>,
    _params: Vec<u8>,
}

impl<'a> Program<'a> {
    fn new(
        container: &Container,
        driver: &'a FakeDriver,
        client: u32,
        gpu: usize,
        subdevices: &[u32],
    ) -> Self {
        let (mut guard, device) = (container.process(), container.open_device());
        for (instance, handle) in (0..).zip(DEVICES) {
            driver.create(
                &mut guard,
                &device,
                [client, client, handle, 0x80],
                &mut argument(128, &[instance]),
            );
        }
        for (parent, &handle) in DEVICES.into_iter().zip(subdevices) {
            driver.create(&mut guard, &device, [client, parent, handle, 0x2080], &mut [0; 128]);
        }
        let (mut call, mut params) = (argument(48, &[client, DEVICES[gpu], 100, 0x40]), memory_params(BYTES));
        put_pointer(&mut call, 16, &mut params);
        Self { driver, guard, device, call, _params: params }
    }

    fn run<T>(&mut self, handle: impl FnOnce(&mut Process, Driver<'_>) -> T) -> T {
        let answer = |number, argument: &mut [u8]| self.driver.answer(number, argument);
        with_call(&self.device, 0x2B, &mut self.call, &answer, |driver| handle(&mut self.guard, driver))
            .unwrap()
    }

    fn start_waiting(&mut self) -> Retries {
        let Outcome::NeedsMemory(_, request) = self.run(dispatch::handle) else { panic!("it did not wait") };
        Retries::new(request)
    }

    /// Returns the call's status once the wait is over.
    fn retry(&mut self, retries: &mut Retries) -> Option<u32> {
        self.run(|process, driver| retries.try_again(process, driver)).map(|_| word(&self.call, 40))
    }
}

fn container_and_full_gpus() -> (Container, FakeDriver) {
    (Container::new(100 * MIB, 100 * MIB), FakeDriver::new(0))
}

#[test]
fn a_request_names_its_gpu_and_is_withdrawn_when_it_is_met() {
    for (gpu, uuid) in UUIDS.into_iter().enumerate() {
        let (container, driver) = container_and_full_gpus();
        let mut program = Program::new(&container, &driver, 1, gpu, &SUBDEVICES);
        let mut retries = program.start_waiting();
        assert_eq!(container.reclaim_requests(), [ReclaimRequest { gpu: uuid, bytes: BYTES, number: 1 }]);
        assert_eq!(program.retry(&mut retries), None);
        assert_eq!(container.reclaim_requests(), [ReclaimRequest { gpu: uuid, bytes: BYTES, number: 2 }]);

        driver.capacity.set(BYTES);
        assert_eq!(program.retry(&mut retries), Some(OK));
        assert_eq!(driver.handed_out(gpu.try_into().unwrap()), BYTES);
        assert_eq!(container.reclaim_requests(), []);
    }
}

#[test]
fn an_allocation_that_succeeds_does_not_look_up_the_uuid() {
    let (container, driver) = (Container::new(100 * MIB, 100 * MIB), FakeDriver::new(BYTES));
    Program::new(&container, &driver, 1, 0, &SUBDEVICES).run(dispatch::handle);
    assert_eq!((driver.handed_out(0), driver.uuid_lookups.get()), (BYTES, 0));
}

#[test]
fn a_request_without_a_uuid_is_still_posted_and_met() {
    let (container, driver) = container_and_full_gpus();
    let mut program = Program::new(&container, &driver, 1, 1, &SUBDEVICES[..1]);
    let mut retries = program.start_waiting();
    assert_eq!(container.reclaim_requests(), [ReclaimRequest { gpu: 0, bytes: BYTES, number: 1 }]);
    driver.capacity.set(BYTES);
    assert_eq!(program.retry(&mut retries), Some(OK));
}

#[test]
fn declining_one_process_leaves_another_waiting() {
    for other_gpu in [0, 1] {
        let (container, driver) = container_and_full_gpus();
        let mut other = Program::new(&container, &driver, 1, other_gpu, &SUBDEVICES);
        let mut declined = Program::new(&container, &driver, 2, 0, &SUBDEVICES);
        let (mut other_retries, mut declined_retries) = (other.start_waiting(), declined.start_waiting());
        assert_eq!(declined.retry(&mut declined_retries), None);
        let seen_by_agent = container.reclaim_requests()[0].number;
        assert_eq!(declined.retry(&mut declined_retries), None);
        container.limits.decline(seen_by_agent);

        assert_eq!(declined.retry(&mut declined_retries), Some(OUT_OF_MEMORY));
        assert_eq!(other.retry(&mut other_retries), None);
        let gpus: Vec<_> = container.reclaim_requests().iter().map(|request| request.gpu).collect();
        assert_eq!(gpus, [UUIDS[other_gpu]]);
        driver.capacity.set(BYTES);
        assert_eq!(other.retry(&mut other_retries), Some(OK));
    }
}

#[test]
fn a_process_whose_request_is_met_leaves_another_waiting() {
    let (container, driver) = container_and_full_gpus();
    let mut first = Program::new(&container, &driver, 1, 0, &SUBDEVICES);
    let mut second = Program::new(&container, &driver, 2, 0, &SUBDEVICES);
    let (mut first_retries, mut second_retries) = (first.start_waiting(), second.start_waiting());
    driver.capacity.set(BYTES);
    assert_eq!(first.retry(&mut first_retries), Some(OK));
    assert_eq!(container.reclaim_requests(), [ReclaimRequest { gpu: UUIDS[0], bytes: BYTES, number: 2 }]);
    assert_eq!(second.retry(&mut second_retries), None);
    driver.capacity.set(2 * BYTES);
    assert_eq!(second.retry(&mut second_retries), Some(OK));
    assert_eq!(container.reclaim_requests(), []);
}

#[test]
fn a_declined_allocation_gets_one_more_attempt() {
    for (number, capacity, status) in [(1, BYTES, OK), (1, 0, OUT_OF_MEMORY), (u64::MAX, 0, OUT_OF_MEMORY)] {
        let (container, driver) = container_and_full_gpus();
        let mut program = Program::new(&container, &driver, 1, 0, &SUBDEVICES);
        let mut retries = program.start_waiting();
        container.limits.decline(number);
        driver.capacity.set(capacity);
        assert_eq!(program.retry(&mut retries), Some(status));
        assert_eq!(container.reclaim_requests(), []);
    }
}

#[test]
fn a_request_that_nobody_answers_times_out_and_is_withdrawn() {
    let (container, driver) = container_and_full_gpus();
    let mut program = Program::new(&container, &driver, 1, 0, &SUBDEVICES);
    let mut retries = program.start_waiting();
    for _ in 1..MAX_RETRIES {
        assert_eq!(program.retry(&mut retries), None);
    }
    assert_eq!(program.retry(&mut retries), Some(OUT_OF_MEMORY));
    assert_eq!((container.reclaim_requests(), container.used(0)), (vec![], 0));
}

#[test]
fn a_request_goes_on_waiting_while_the_agent_moves_memory_for_it() {
    let (container, driver) = container_and_full_gpus();
    let mut program = Program::new(&container, &driver, 1, 0, &SUBDEVICES);
    let mut retries = program.start_waiting();
    let lease = Lease { expires_at: now() + Duration::from_hours(1), host_allowance: 0, keep_waiting: true };
    container.limits.direct(lease, &[]);
    assert_eq!((0..3 * MAX_RETRIES).find_map(|_| program.retry(&mut retries)), None);
    container.limits.direct(Lease { expires_at: now(), ..lease }, &[]);
    assert_eq!(program.retry(&mut retries), Some(OUT_OF_MEMORY));
}

fn starting_a_context<'a>(container: &Container, driver: &'a FakeDriver) -> Program<'a> {
    let mut program = Program::new(container, driver, 1, 0, &SUBDEVICES);
    put(&mut program.call, 12, &0x90F1_u32.to_le_bytes());
    program
}

#[test]
fn a_context_waits_for_room_before_its_first_step() {
    let (container, driver) = (Container::new(100 * MIB, 100 * MIB), FakeDriver::new(60 * MIB));
    let mut program = starting_a_context(&container, &driver);
    let mut retries = program.start_waiting();
    let request = ReclaimRequest { gpu: UUIDS[0], bytes: CONTEXT_START_BYTES, number: 1 };
    assert_eq!((container.reclaim_requests(), driver.has_object(1, 100)), (vec![request], false));
    driver.capacity.set(CONTEXT_START_BYTES);
    assert_eq!(program.retry(&mut retries), Some(OK));
    assert_eq!((container.reclaim_requests(), driver.has_object(1, 100)), (vec![], true));
}

#[test]
fn a_context_that_gets_no_room_or_has_no_right_to_it_is_left_to_the_driver() {
    let (container, driver) = (Container::new(100 * MIB, 100 * MIB), FakeDriver::new(60 * MIB));
    let mut program = starting_a_context(&container, &driver);
    let mut retries = program.start_waiting();
    assert_eq!((0..MAX_RETRIES).find_map(|_| program.retry(&mut retries)), Some(OK));
    assert!(driver.has_object(1, 100));

    let (burster, driver) = (Container::new(10 * MIB, 100 * MIB), FakeDriver::new(60 * MIB));
    assert!(matches!(starting_a_context(&burster, &driver).run(dispatch::handle), Outcome::Done(Ok(_))));
    assert!(driver.has_object(1, 100) && burster.reclaim_requests().is_empty());
}
