//! Requests that read or change a node's simulated driver.

use std::{
    io::{BufReader, Write},
    os::unix::net::UnixStream,
};

use serde_json::{Value, json};

use super::Cluster;
use crate::gpus::SIMULATED_DEVICES;

impl Cluster {
    /// Sends a request of e2e/sim/src/protocol.rs to the first node's simulated driver.
    pub fn ask_driver(&self, request: &Value) -> anyhow::Result<String> {
        Ok(self.ask_driver_on(1, request)?.to_string())
    }

    pub fn ask_driver_on(&self, node: u32, request: &Value) -> anyhow::Result<Value> {
        let mut driver = UnixStream::connect(self.on_node_path(node, SIMULATED_DEVICES)?.join("nvidia-sim"))?;
        driver.write_all(request.to_string().as_bytes())?;
        Ok(serde_json::from_reader(BufReader::new(driver))?)
    }

    /// The PID of each process on a GPU, and the MiB that it holds.
    pub fn gpu_processes(&self, node: u32, gpu: u32) -> anyhow::Result<Vec<(u32, u64)>> {
        let answer = self.ask_driver_on(node, &json!({ "Processes": { "gpu": gpu } }))?;
        let processes: Vec<(u32, u64)> = serde_json::from_value(answer)?;
        Ok(processes.into_iter().map(|(pid, bytes)| (pid, bytes >> 20)).collect())
    }

    /// Runs `work` while NVML's calls on one GPU fail. The fault is `Lost`, `Errs` or `Hangs`.
    pub fn with_gpu_fault<T>(
        &self,
        node: u32,
        gpu: u32,
        fault: &str,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let set = |faults| self.ask_driver_on(node, &json!({ "Change": { "gpu_faults": faults } }));
        set(json!({ gpu.to_string(): fault }))?;
        let result = work();
        set(json!({})).and(result)
    }
}
