//! A spilled block whose start is on the card.

use aliquot_mover::{Call, Error, Growth, Place};

use crate::{
    bytes::{request, structure},
    driver::{CLIENT, CONTROL_FD},
    program::{Block, GPU, MIB, Program},
};

fn spilled_block() -> (Program, Block) {
    let mut program = Program::start(580);
    let block = program.malloc(512 * MIB);
    program.move_all(Place::Host).unwrap();
    (program, block)
}

/// Returns once nothing more is selected, as the guard's thread would.
fn restore_until_on_card(program: &mut Program, mebibytes: u64) -> Result<(), Error> {
    (0..3).try_for_each(|_| program.restore((mebibytes + program.spilled()[0] - 512) * MIB))
}

#[test]
fn a_part_returns_if_the_whole_block_may_not_and_grows_until_it_is_whole() {
    let (mut program, block) = spilled_block();
    for (allowed, spilled) in [(100, [412, 512]), (110, [412, 512]), (300, [212, 512]), (512, [0, 0])] {
        restore_until_on_card(&mut program, allowed).unwrap();
        assert_eq!(program.spilled(), spilled, "with {allowed} MiB allowed");
        program.machine.compute();
    }
    assert_eq!(program.place_of(block), Place::Card);
    program.assert_unharmed();
}

#[test]
fn a_part_grows_by_a_little_when_the_caller_insists() {
    let (mut program, _) = spilled_block();
    program.restore(100 * MIB).unwrap();
    for allowed in [10, 110] {
        program.mover.select_to_restore(GPU, allowed * MIB, u64::MAX, Growth::ByAnyAmount);
        program.mover.move_selected(&program.machine).unwrap();
    }
    assert_eq!(program.spilled(), [402, 512]);
    program.machine.compute();
}

#[test]
fn whichever_call_fails_while_a_part_moves_no_write_is_lost() {
    let moves = |program: &mut Program| [program.restore(100 * MIB), program.spill(u64::MAX)];
    let (mut program, _) = spilled_block();
    let first = program.machine.calls.get();
    assert_eq!(moves(&mut program), [Ok(()), Ok(())]);
    for call in first..program.machine.calls.get() {
        let (mut program, block) = spilled_block();
        program.machine.failing.replace(call..call + 1);
        assert!(
            !moves(&mut program).iter().any(|result| matches!(result, Err(Error::Stuck(_)))),
            "call {call}"
        );
        program.machine.compute();
        restore_until_on_card(&mut program, 512).unwrap();
        assert_eq!(program.place_of(block), Place::Card);
        program.assert_unharmed();
    }
}

#[test]
fn a_part_is_freed_with_its_block() {
    let (mut program, block) = spilled_block();
    program.restore(100 * MIB).unwrap();
    program.free_handle(block.handle);
    assert_eq!(program.spilled(), [0, 0]);
    program.assert_unharmed();
}

#[test]
fn a_block_returns_whole_before_the_program_shares_it() {
    let (mut program, block) = spilled_block();
    program.restore(100 * MIB).unwrap();
    let mut share = structure(24, &[CLIENT, block.handle]);
    // SAFETY: the argument has the driver's size.
    let call = unsafe { Call::decode(CONTROL_FD, request(0x35, &share), share.as_mut_ptr()) }.unwrap();
    while let Some(needed) = program.mover.select_needed_by(&call) {
        assert_eq!(needed, (GPU, block.bytes));
        program.mover.move_selected(&program.machine).unwrap();
    }
    assert_eq!(program.place_of(block), Place::Card);
    program.assert_unharmed();
}
