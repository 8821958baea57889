//! Moves that succeed.

use aliquot_mover::{Place, Shortfall};

use crate::program::{GPU, MIB, Program};

#[test]
fn a_busy_program_loses_no_write_in_a_round_trip_on_any_branch() {
    for branch in [535, 545, 550, 570, 575, 580, 595] {
        let mut program = Program::start(branch);
        let blocks = [2 * MIB, 3 * MIB + 1, 64 * MIB].map(|bytes| program.malloc(bytes));
        for (place, movable) in [(Place::Host, [0, 70]), (Place::Card, [70, 0]), (Place::Host, [0, 70])] {
            program.move_all(place).unwrap();
            assert_eq!(blocks.map(|block| program.place_of(block)), [place; 3], "r{branch}");
            assert_eq!(program.movable(), movable);
            program.assert_unharmed();
        }
    }
}

#[test]
fn a_spill_takes_the_largest_blocks_that_fit_and_then_the_smallest_that_is_enough() {
    let (host, card) = (Place::Host, Place::Card);
    for (asked, places) in [(8, [card, host, card]), (10, [host, host, card]), (3, [host, card, host])] {
        let mut program = Program::start(580);
        let blocks = [2 * MIB, 8 * MIB, 4 * MIB].map(|bytes| program.malloc(bytes));
        program.spill(asked * MIB).unwrap();
        assert_eq!(blocks.map(|block| program.place_of(block)), places, "{asked} MiB");
        program.assert_unharmed();
    }
}

#[test]
fn a_spill_that_falls_short_says_why_and_takes_no_more_host_memory_than_it_may() {
    let mut program = Program::start(580);
    for bytes in [4 * MIB, 8 * MIB] {
        program.malloc(bytes);
    }
    assert_eq!(program.mover.select_to_spill(GPU, 12 * MIB, 6 * MIB), Err(Shortfall::NoHostRoom));
    assert_eq!(program.spilled(), [4, 4]);
    assert_eq!(program.mover.select_to_spill(GPU, 12 * MIB, u64::MAX), Err(Shortfall::Immovable));
}

#[test]
fn a_block_that_starts_in_host_memory_moves_to_the_card_like_any_other() {
    let mut program = Program::start(580);
    let block = program.malloc_on_host(8 * MIB).unwrap();
    assert_eq!((program.place_of(block), program.spilled()), (Place::Host, [8, 8]));
    program.move_all(Place::Card).unwrap();
    assert_eq!((program.place_of(block), program.spilled()), (Place::Card, [0, 0]));
    program.assert_unharmed();

    program.machine.failing.replace(0..usize::MAX);
    assert!(program.malloc_on_host(8 * MIB).is_err());
    assert_eq!(program.spilled(), [0, 0]);
}

#[test]
fn with_nothing_to_move_the_driver_is_not_called() {
    let mut program = Program::start(580);
    program.malloc(2 * MIB);
    let calls = program.machine.calls.get();
    program.move_all(Place::Card).unwrap();
    assert_eq!(program.mover.select_to_spill(GPU + 1, MIB, u64::MAX), Err(Shortfall::Immovable));
    program.spill(0).unwrap();
    assert_eq!(program.machine.calls.get(), calls);
}

#[test]
fn a_block_longer_than_one_command_can_state_moves_whole() {
    let mut program = Program::start(580);
    let block = program.malloc(4098 * MIB);
    program.move_all(Place::Host).unwrap();
    assert_eq!(program.place_of(block), Place::Host);
    program.assert_unharmed();
}

#[test]
fn more_copies_than_the_command_buffer_holds_take_one_pause() {
    let mut program = Program::start(580);
    program.machine.idle.set(true);
    // Each is four copies, and the buffer holds about a thousand.
    for _ in 0..300 {
        program.malloc(3074 * MIB);
    }
    program.move_all(Place::Host).unwrap();
    assert_eq!((program.movable(), program.machine.pauses.get()), ([0, 300 * 3074], 1));
    program.assert_unharmed();
}

#[test]
fn every_channel_that_exists_is_paused_however_many_there_are() {
    let mut program = Program::start(580);
    let (ended, _) = program.make_channels(1, 5);
    program.make_channels(1, 130);
    program.free_handle(ended);
    program.malloc(2 * MIB);
    program.move_all(Place::Host).unwrap();
    assert_eq!(program.movable(), [0, 2]);
    program.assert_unharmed();
}

#[test]
fn a_block_on_the_host_is_freed_under_its_old_handle() {
    let mut program = Program::start(580);
    let [freed, _] = [2 * MIB, 4 * MIB].map(|bytes| program.malloc(bytes));
    program.move_all(Place::Host).unwrap();
    program.free_handle(freed.handle);
    assert_eq!(program.movable(), [0, 4]);
    program.free_handle(program.device);
    assert_eq!(program.movable(), [0, 0]);
}
