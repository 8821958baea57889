//! Pausing for the compute schedule, which uses the same control of the driver as a move.

use aliquot_mover::Place;

use crate::program::{GPU, MIB, Program};

fn set_paused(program: &mut Program, paused: bool) -> bool {
    program.mover.set_paused(&program.machine, GPU, paused).is_ok()
}

fn paused_channels(program: &Program) -> usize {
    program.machine.driver.borrow().paused.len()
}

#[test]
fn only_the_channels_that_compute_are_paused_and_not_one_that_is_still_being_set_up() {
    let mut program = Program::start(580);
    program.make_channels(1, 3);
    assert!(set_paused(&mut program, true));
    assert_eq!(paused_channels(&program), 1);
    let calls = program.machine.calls.get();
    assert!(set_paused(&mut program, true));
    assert_eq!(program.machine.calls.get(), calls, "a channel that is paused already needs no call");
}

#[test]
fn a_move_does_not_resume_what_the_schedule_holds() {
    let mut program = Program::start(580);
    let block = program.malloc(4 * MIB);
    assert!(set_paused(&mut program, true));
    for place in [Place::Host, Place::Card] {
        program.move_all(place).unwrap();
        assert_eq!((program.place_of(block), paused_channels(&program)), (place, 1));
    }
    assert!(set_paused(&mut program, false));
    program.assert_unharmed();
}

#[test]
fn a_pause_or_a_resume_that_the_driver_refused_is_made_again() {
    let mut program = Program::start(580);
    for paused in [true, false] {
        let next = program.machine.calls.get();
        program.machine.failing.replace(next..next + 1);
        assert!(!set_paused(&mut program, paused));
        assert!(set_paused(&mut program, paused));
        assert_eq!(paused_channels(&program), usize::from(paused));
    }
    program.assert_unharmed();
}
