//! What a container may ask for besides its memory, its mode and its share.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Mebibytes, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    /// The most of a GPU's compute that the container gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit: Option<Share>,
    /// The compute class. Absent means normal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_class: Option<ComputeClass>,
    /// What happens to the container's burst when the room is needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reclaim: Option<Reclaim>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ComputeClass {
    #[default]
    Normal,
    Latency,
}

/// Evict ends a burster's processes. Spill moves its burst to host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Reclaim {
    #[default]
    Evict,
    Spill,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no such choice; write {0} or {1}")]
pub struct UnknownChoice(String, String);

impl Options {
    pub fn class(self) -> ComputeClass {
        self.compute_class.unwrap_or_default()
    }

    /// Whether `given` has all that these options ask for.
    pub fn are_met_by(self, given: Self) -> bool {
        (self.compute_limit, self.class()) == (given.compute_limit, given.class())
            && self.reclaim.is_none_or(|asked| asked == given.reclaim.unwrap_or_default())
    }
}

impl Reclaim {
    /// How much of a container's memory limit, or of a node's memory, may be in use once memory has spilled. A tenth
    /// is kept free, and at least 256 MiB.
    pub fn host_room_under(limit: Mebibytes) -> Mebibytes {
        limit.saturating_sub(Mebibytes((limit.0 / 10).max(256)))
    }
}

fn one_of<T: Copy + fmt::Display>(choices: [T; 2], text: &str) -> Result<T, UnknownChoice> {
    let found = choices.into_iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| UnknownChoice(choices[0].to_string(), choices[1].to_string()))
}

impl FromStr for ComputeClass {
    type Err = UnknownChoice;

    fn from_str(text: &str) -> Result<Self, UnknownChoice> {
        one_of([Self::Normal, Self::Latency], text)
    }
}

impl FromStr for Reclaim {
    type Err = UnknownChoice;

    fn from_str(text: &str) -> Result<Self, UnknownChoice> {
        one_of([Self::Evict, Self::Spill], text)
    }
}

impl fmt::Display for ComputeClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Reclaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
