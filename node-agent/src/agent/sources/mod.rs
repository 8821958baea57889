//! What the agent hears from outside: the container runtime, the containers' hooks and guards, the kubelet and the API
//! server.

pub(super) mod hooks;
pub(super) mod kubelet;
pub(super) mod ledgers;
pub(super) mod nri;
pub(super) mod pods;
