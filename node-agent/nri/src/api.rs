//! The fields of `nri.pkg.api.v1alpha1` that this library uses. Decoding skips the rest.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

#[derive(Clone, PartialEq, Message)]
pub struct Pod {
    /// The sandbox's id. A pod gets a new sandbox, under the same UID, if its first one dies.
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    /// The annotations when the sandbox was created. Later edits do not appear here.
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(enumeration = "ContainerState", tag = "4")]
    pub state: i32,
    /// `NAME=value` entries. A name that both the image and the pod set is here twice.
    #[prost(string, repeated, tag = "8")]
    pub env: Vec<String>,
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
    #[prost(message, optional, tag = "11")]
    pub linux: Option<Linux>,
    #[prost(uint32, tag = "12")]
    pub pid: u32,
}

impl Container {
    /// In bytes.
    pub fn memory_limit(&self) -> Option<u64> {
        self.linux?.resources?.memory?.limit?.try_into().ok().filter(|&limit| limit > 0)
    }
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Linux {
    #[prost(message, optional, tag = "3")]
    resources: Option<Resources>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Resources {
    #[prost(message, optional, tag = "1")]
    memory: Option<Memory>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Memory {
    #[prost(message, optional, tag = "1")]
    limit: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum ContainerState {
    Unknown = 0,
    Created = 1,
    Paused = 2,
    Running = 3,
    Stopped = 4,
}

/// The lifecycle events that a plugin receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Event {
    PodStopped = 2,
    PodRemoved = 3,
    ContainerStarted = 7,
    /// The container's processes have already exited.
    ContainerStopped = 10,
    ContainerRemoved = 11,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    /// A path on the node.
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

/// A program on the node that the OCI runtime runs, with the container's state on its standard input.
#[derive(Clone, PartialEq, Message)]
pub struct Hook {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(string, repeated, tag = "2")]
    pub args: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub env: Vec<String>,
    /// In seconds.
    #[prost(message, optional, tag = "4")]
    pub timeout: Option<i64>,
}

/// Changes to a container that is being created.
#[derive(Clone, PartialEq, Message)]
pub struct Adjustment {
    #[prost(btree_map = "string, string", tag = "2")]
    annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "3")]
    mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    env: Vec<Variable>,
    #[prost(message, optional, tag = "5")]
    hooks: Option<Hooks>,
    #[prost(message, repeated, tag = "8")]
    cdi_devices: Vec<CdiDevice>,
}

impl Adjustment {
    pub fn bind(&mut self, source: String, destination: String, writable: bool) {
        let options = ["bind", "nosuid", "nodev", if writable { "rw" } else { "ro" }].map(Into::into).into();
        self.mounts.push(Mount { destination, kind: "bind".into(), source, options });
    }

    /// There is no way to unset a variable: containerd 2.1 drops a removal that no new value follows.
    pub fn set_env(&mut self, name: &str, value: String) {
        let removal = Variable { name: format!("-{name}"), value: String::new() };
        self.env.extend([removal, Variable { name: name.into(), value }]);
    }

    /// Adds a whole `NAME=value` entry after all others, even if the container sets that name twice already. The
    /// runtime joins a variable's two halves with `=`, so this takes an entry whose value has one too.
    pub fn append_env(&mut self, entry: &str) {
        let (name, value) = entry.rsplit_once('=').unwrap_or((entry, ""));
        self.env.push(Variable { name: name.into(), value: value.into() });
    }

    /// Adds an annotation to the container's OCI spec.
    pub fn annotate(&mut self, key: &str, value: String) {
        self.annotations.insert(key.into(), value);
    }

    /// The hook runs before the container's program, and its failure fails the container.
    pub fn before_start(&mut self, hook: Hook) {
        self.hooks.get_or_insert_default().create_runtime.push(hook);
    }

    /// The hook runs once the container's processes have ended.
    pub fn after_stop(&mut self, hook: Hook) {
        self.hooks.get_or_insert_default().poststop.push(hook);
    }

    /// containerd 1.7 ignores this.
    pub fn add_cdi_device(&mut self, name: String) {
        self.cdi_devices.push(CdiDevice { name });
    }

    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// The variables that are set.
    pub fn env(&self) -> impl Iterator<Item = (&str, &str)> {
        let set = self.env.iter().filter(|variable| !variable.name.starts_with('-'));
        set.map(|variable| (variable.name.as_str(), variable.value.as_str()))
    }
}

#[derive(Clone, PartialEq, Message)]
struct Variable {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Clone, PartialEq, Message)]
struct CdiDevice {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Clone, PartialEq, Message)]
struct Hooks {
    #[prost(message, repeated, tag = "2")]
    create_runtime: Vec<Hook>,
    #[prost(message, repeated, tag = "6")]
    poststop: Vec<Hook>,
}

#[derive(Message)]
pub(crate) struct RegisterRequest {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) index: String,
}

#[derive(Message)]
pub(crate) struct ConfigureResponse {
    #[prost(int32, tag = "2")]
    pub(crate) event_mask: i32,
}

#[derive(Message)]
pub(crate) struct SynchronizeRequest {
    #[prost(message, repeated, tag = "1")]
    pub(crate) pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub(crate) containers: Vec<Container>,
    #[prost(bool, tag = "3")]
    pub(crate) more: bool,
}

#[derive(Message)]
pub(crate) struct SynchronizeResponse {
    #[prost(bool, tag = "2")]
    pub(crate) more: bool,
}

/// The request of both `CreateContainer` and `StopContainer`.
#[derive(Message)]
pub(crate) struct ContainerRequest {
    #[prost(message, required, tag = "1")]
    pub(crate) pod: Pod,
    #[prost(message, required, tag = "2")]
    pub(crate) container: Container,
}

#[derive(Message)]
pub(crate) struct CreateResponse {
    #[prost(message, optional, tag = "1")]
    pub(crate) adjustment: Option<Adjustment>,
}

#[derive(Message)]
pub(crate) struct StateChange {
    #[prost(int32, tag = "1")]
    pub(crate) event: i32,
    #[prost(message, required, tag = "2")]
    pub(crate) pod: Pod,
    #[prost(message, optional, tag = "3")]
    pub(crate) container: Option<Container>,
}
