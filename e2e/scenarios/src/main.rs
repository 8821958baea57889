//! Aliquot as a user meets it: the shipped image and chart, on a real cluster with simulated GPUs.
#![cfg(test)]

mod audit;
mod back_ends;
mod bursting;
mod control_plane;
mod drivers;
mod fractions;
mod loading;
mod memory;
mod mps;
mod mps_faults;
mod partitions;
mod resizing;
mod restarts;
mod shared;
mod time_shares;
mod watchdog;
