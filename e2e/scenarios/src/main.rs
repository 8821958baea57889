//! Aliquot as a user meets it: the shipped image and chart, on a real cluster with simulated GPUs.
#![cfg(test)]

mod control_plane;
mod fractions;
mod loading;
mod mps;
mod restarts;
mod shared;
