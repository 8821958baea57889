//! Moves in which the driver fails, or the heap runs out.

use aliquot_mover::{Cause, Error, Failure, Place};

use crate::{
    heap::with_allocations,
    machine::Fault,
    program::{Block, MIB, Program},
};

/// A busy program whose blocks are ready to move to `place`.
fn ready_for(place: Place) -> (Program, [Block; 3]) {
    let mut program = Program::start(580);
    let blocks = [2 * MIB, 4 * MIB, 8 * MIB].map(|bytes| program.malloc(bytes));
    if place == Place::Card {
        program.move_all(Place::Host).unwrap();
    }
    program.machine.calls.set(0);
    (program, blocks)
}

fn calls_of_a_move(place: Place) -> usize {
    let (mut program, _) = ready_for(place);
    program.move_all(place).unwrap();
    program.machine.calls.get()
}

fn assert_the_mover_knows_each_place(program: &Program, blocks: &[Block]) {
    let mebibytes_in = |place| {
        blocks
            .iter()
            .filter(|&&block| program.place_of(block) == place)
            .map(|block| block.bytes / MIB)
            .sum::<u64>()
    };
    assert_eq!(program.movable(), [Place::Card, Place::Host].map(mebibytes_in));
}

#[test]
fn whichever_call_fails_the_program_is_unharmed_and_the_next_move_succeeds() {
    for (place, fault) in [Place::Host, Place::Card]
        .into_iter()
        .flat_map(|place| [(place, Fault::Status), (place, Fault::Errno)])
    {
        let mut abandoned = 0;
        for call in 0..calls_of_a_move(place) {
            let (mut program, blocks) = ready_for(place);
            program.machine.fault.set(fault);
            program.machine.failing.replace(call..call + 1);
            let result = program.move_all(place);

            let all_moved = blocks.iter().all(|&block| program.place_of(block) == place);
            match result {
                Ok(()) => assert!(all_moved, "call {call}"),
                Err(Error::Abandoned(_)) => abandoned += 1,
                Err(stuck) => panic!("{fault:?} in call {call} to {place:?}: {stuck}"),
            }
            program.assert_unharmed();
            assert_the_mover_knows_each_place(&program, &blocks);

            program.move_all(place).unwrap();
            assert_eq!(blocks.map(|block| program.place_of(block)), [place; 3]);
            program.assert_unharmed();
        }
        assert!(abandoned > 30, "only {abandoned} moves failed");
    }
}

#[test]
fn wherever_the_heap_runs_out_the_program_runs_on_unharmed() {
    for place in [Place::Host, Place::Card] {
        let moves_with = |&allocations: &usize| {
            let (mut program, blocks) = ready_for(place);
            let result = with_allocations(Some(allocations), || program.move_all(place));
            assert!(!matches!(result, Err(Error::Stuck(_))), "after {allocations} allocations: {result:?}");
            program.assert_unharmed();
            assert_the_mover_knows_each_place(&program, &blocks);
            blocks.iter().all(|&block| program.place_of(block) == place)
        };
        let needed = (0..100).find(moves_with);
        assert!(needed > Some(3), "a move needed {needed:?} allocations");
    }
}

/// The machine itself checks, at every call, that a program that runs has all of its memory.
#[test]
fn when_the_driver_fails_for_good_the_program_is_either_unharmed_or_reported_stuck() {
    for place in [Place::Host, Place::Card] {
        let mut stuck_steps = Vec::new();
        for call in 0..calls_of_a_move(place) {
            let (mut program, blocks) = ready_for(place);
            program.machine.failing.replace(call..usize::MAX);
            if let Err(Error::Stuck(failure)) = program.move_all(place) {
                stuck_steps.push(failure.step);
            } else {
                assert!(program.machine.driver.borrow().paused.is_empty(), "call {call}");
                assert_the_mover_knows_each_place(&program, &blocks);
            }
            if program.machine.is_running() {
                program.machine.compute();
            }
        }
        assert!(stuck_steps.contains(&"resume the channels"), "{stuck_steps:?}");
    }
}

#[test]
fn a_program_whose_block_cannot_be_mapped_again_stays_paused() {
    let stays_paused = |call| {
        let (mut program, _) = ready_for(Place::Host);
        program.machine.failing.replace(call..call + 4);
        let step = "map a block into the CUDA context";
        let lost =
            program.move_all(Place::Host) == Err(Error::Stuck(Failure { step, cause: Cause::Status(0x51) }));
        lost.then(|| !program.machine.is_running())
    };
    assert_eq!((0..calls_of_a_move(Place::Host)).filter_map(stays_paused).collect::<Vec<_>>(), [true; 3]);
}

#[test]
fn a_copy_that_never_ends_is_given_up() {
    let (mut program, blocks) = ready_for(Place::Host);
    program.machine.copy_engine_hangs.set(true);
    assert_eq!(
        program.move_all(Place::Host).unwrap_err().to_string(),
        "the move was abandoned: could not copy the blocks: the GPU did not answer in time"
    );
    assert_eq!(blocks.map(|block| program.place_of(block)), [Place::Card; 3]);
    program.assert_unharmed();
}
