//! The mover against a fake driver, and against recordings of the real one.
#![cfg(test)]
#![allow(unsafe_code)]

mod bytes;
mod copy_engine;
mod driver;
mod failures;
mod heap;
mod machine;
mod memory;
mod movable;
mod parts;
mod pausing;
mod program;
mod recordings;
mod round_trips;
