//! Aliquot as a user meets it: the shipped image and chart, on a real cluster with simulated GPUs.
#![cfg(test)]

// This replaces `#[test]` in every module, so that the pool learns how each test ended.
#[macro_use]
extern crate scenario_attribute;

mod admission;
mod audit;
mod back_ends;
mod bursting;
mod chart_values;
mod compatibility;
mod container_view;
mod control_plane;
mod drivers;
mod environments;
mod faults;
mod fractions;
mod gpu_health;
mod gpu_operator;
mod grants;
mod graphics;
mod guarantees;
mod history;
mod installation;
mod lifecycle;
mod loading;
mod manual;
mod memory;
mod metrics;
mod monitoring;
mod mps;
mod mps_faults;
mod node_condition;
mod node_setups;
mod other_software;
mod package;
mod partitions;
mod plugin;
mod plugin_diagnosis;
mod policies;
mod pool;
mod privileges;
mod readme;
mod replicas;
mod resizing;
mod restarts;
mod shared;
mod sick_gpus;
mod spilling;
mod stock_scheduler;
mod tenant_isolation;
mod tenants;
mod time_shares;
mod unbooked;
mod watchdog;
mod workloads;
