//! Compares the mover with e2e/recordings.

use std::{collections::BTreeSet, fs, path::Path};

use aliquot_mover::{Branch, Call, Mover, Place};

use crate::{
    bytes::{long, point_to, put_long, put_word, request, word},
    driver::UVM_FD,
    machine::{Machine, form_of},
    program::{MIB, Program},
};

fn read(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../e2e/recordings/{name}.txt"));
    fs::read_to_string(path).unwrap()
}

/// The movable MiB of the first process after each step. These recordings lack the calls to `/dev/nvidia-uvm`, so each
/// block is mapped here as it is made.
fn replay(name: &str) -> Vec<(String, u64)> {
    let text = read(name);
    let (mut mover, mut process, mut steps) = (Mover::new(Branch(580)), None, Vec::new());
    show_uvm(&mut mover, 0x3000_0001, &mut [0; 16]);
    for (index, line) in (1..).zip(text.lines()) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["mark", step, ..] => {
                let bytes: u64 = (0..8).map(|gpu| mover.movable_bytes(gpu, Place::Card)).sum();
                steps.push((step.to_owned(), bytes >> 20));
            }
            ["call", pid, fd, number, a, b, c, d] if pid == *process.get_or_insert(pid) => {
                let (fd, number) = (fd.parse().unwrap(), u8::from_str_radix(number, 16).unwrap());
                let [_, after, _, params_after] =
                    replay_call(&mut mover, fd, number, [a, b, c, d].map(buffer));
                if number == 0x2B && word(&after, 12) == 0x40 {
                    map(&mut mover, index << 34, long(&params_after, 64), &after);
                }
            }
            _ => {}
        }
    }
    assert_eq!(mover.missed_call(), None, "the mover lost track of a channel");
    steps
}

fn buffer(field: &str) -> Vec<u8> {
    let (length, digits) = field.split_once(':').unwrap();
    let (length, (start, end)) = (length.parse().unwrap(), digits.split_once("..").unwrap_or((digits, "")));
    let mut bytes = hex::decode(start).unwrap();
    if !end.is_empty() {
        bytes.resize(length - 24, 0);
        bytes.extend(hex::decode(end).unwrap());
    }
    bytes.resize(length, 0);
    bytes
}

fn replay_call(mover: &mut Mover, fd: i32, number: u8, mut buffers: [Vec<u8>; 4]) -> [Vec<u8>; 4] {
    let [argument, after, params, params_after] = &mut buffers;
    if matches!(number, 0x2A | 0x2B) {
        // Parameters that were not recorded become a null pointer.
        put_long(argument, 16, 0);
        if !params.is_empty() {
            point_to(argument, 16, params);
        }
        put_long(after, 16, long(argument, 16));
    }
    // SAFETY: the argument and its parameters are a real call's, and outlive it.
    if let Some(call) = unsafe { Call::decode(fd, request(number, argument), argument.as_mut_ptr()) } {
        argument.copy_from_slice(after);
        params.copy_from_slice(params_after);
        mover.record(&Machine::default(), &call);
    }
    buffers
}

fn map(mover: &mut Mover, address: u64, bytes: u64, allocation: &[u8]) {
    let mut argument = [0; 9264];
    for (at, value) in [(0, address), (8, bytes), (9240, 1)] {
        put_long(&mut argument, at, value);
    }
    put_word(&mut argument, 9252, word(allocation, 0));
    put_word(&mut argument, 9256, word(allocation, 8));
    show_uvm(mover, 33, &mut argument);
}

fn show_uvm(mover: &mut Mover, request: u32, argument: &mut [u8]) {
    // SAFETY: the argument has the driver's size.
    mover.record(
        &Machine::default(),
        &unsafe { Call::decode(UVM_FD, request, argument.as_mut_ptr()) }.unwrap(),
    );
}

/// How much more is movable after the first `step` than before it.
fn change(steps: &[(String, u64)], step: &str) -> i64 {
    let [before, after] = steps.array_windows().find(|[_, after]| after.0 == step).unwrap();
    after.1.cast_signed() - before.1.cast_signed()
}

#[test]
fn a_programs_allocations_can_move_but_not_its_arrays_or_its_context() {
    for name in ["paths", "paths-under-mps"] {
        let steps = replay(name);
        // The context takes 518 MiB. Only its threads' stacks, made last, are ordinary memory.
        for (step, mebibytes) in [
            ("start", 414),
            ("malloc", 256),
            ("free", -256),
            ("malloc_async", 256),
            ("create_array", 0),
            ("vmm_create", 256),
        ] {
            assert_eq!(change(&steps, step), mebibytes, "{step} in {name}");
        }
    }
}

#[test]
fn a_block_stays_once_it_is_exported() {
    assert_eq!(change(&replay("exported"), "vmm_export"), -256);
    assert_eq!(change(&replay("ipc-shared"), "ipc_export"), -256);
}

#[test]
fn nothing_of_a_graphics_program_can_move() {
    for name in ["vulkan", "egl"] {
        let steps = replay(name);
        assert!(steps.len() > 3 && steps.iter().all(|step| step.1 == 0), "{name}: {steps:?}");
    }
}

/// The fake and the simulated driver both answer the mover's calls, so this ties them to the real one.
#[test]
fn a_round_trip_makes_the_same_kinds_of_call_as_on_a_real_gpu() {
    let (mut real, mut address_space) = (BTreeSet::new(), None);
    for line in read("move").lines() {
        let ["call", _, _, number, argument, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let (number, argument) = (u32::from_str_radix(number, 16).unwrap(), buffer(argument));
        // A move lasts as long as its own address space. The mover's handles start with 0xA1.
        let handle = word(&argument, 8);
        if number == 0x2B && word(&argument, 12) == 0x90F1 && handle >> 24 == 0xA1 {
            address_space = Some(handle);
        }
        real.extend(address_space.map(|_| form_of(number, &argument)));
        address_space.take_if(|own| number == 0x29 && *own == handle);
    }

    let mut program = Program::start(580);
    program.malloc(8 * MIB);
    program.machine.forms.take();
    [Place::Host, Place::Card].into_iter().try_for_each(|place| program.move_all(place)).unwrap();
    assert_eq!(program.machine.forms.take(), real);
}
