//! What an administrator says about single GPUs, in annotations on their `GpuNode`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::GpuUuid;

/// This prefix and a GPU's UUID make the key that cordons the GPU, unless its value is `false`.
pub const CORDON_PREFIX: &str = "cordon.aliquot.dev/";
/// This prefix and a GPU's UUID make the key that declares the GPU healthy again. Its value is the ID of one
/// sickness, so that it cannot hide a later one.
pub const RECOVERED_PREFIX: &str = "recovered.aliquot.dev/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cordons {
    pub cordoned: BTreeSet<GpuUuid>,
    pub recovered: BTreeMap<GpuUuid, String>,
}

impl Cordons {
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let under = |prefix: &'static str| {
            annotations
                .iter()
                .filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?.parse().ok()?, value.trim())))
        };
        Self {
            cordoned: under(CORDON_PREFIX)
                .filter(|(_, value)| !value.eq_ignore_ascii_case("false"))
                .map(|(gpu, _)| gpu)
                .collect(),
            recovered: under(RECOVERED_PREFIX).map(|(gpu, id)| (gpu, id.into())).collect(),
        }
    }
}
