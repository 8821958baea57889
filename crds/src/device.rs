//! The names of GPUs.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const CDI_PREFIX: &str = "k8s.device-plugin.nvidia.com/gpu=";

/// A GPU's UUID, as NVML spells it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct GpuUuid(String);

/// One entry of the devices annotation: a UUID or a CDI name. The NVIDIA runtime accepts only one of the two,
/// depending on its mode, so the form that KAI wrote is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignedGpu {
    pub uuid: GpuUuid,
    written_as_cdi_name: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "only UUIDs such as GPU-11111111-2222-3333-4444-555555555555 name a GPU here; \
     remove the annotation and let KAI Scheduler write it"
)]
pub struct NotAUuid;

impl GpuUuid {
    pub fn from_number(number: u128) -> Self {
        let digits = format!("{number:032x}");
        Self(format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")))
    }

    pub fn cdi_name(&self) -> String {
        format!("{CDI_PREFIX}{self}")
    }

    /// Its name as a DRA device. An index would not do, because it can come to mean another GPU.
    pub fn device_name(&self) -> String {
        self.0.to_lowercase()
    }

    pub fn of_device(name: &str) -> Option<Self> {
        name.replacen("gpu-", "GPU-", 1).parse().ok()
    }

    /// The UUID as one number, whose big-endian bytes are those that CUDA gives.
    pub fn number(&self) -> u128 {
        u128::from_str_radix(&self.0.trim_start_matches("GPU-").replace('-', ""), 16).unwrap_or(0)
    }
}

impl FromStr for GpuUuid {
    type Err = NotAUuid;

    fn from_str(text: &str) -> Result<Self, NotAUuid> {
        let digits = text.strip_prefix("GPU-").ok_or(NotAUuid)?;
        let well_formed = digits.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && digits.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
        well_formed.then(|| Self(format!("GPU-{}", digits.to_ascii_lowercase()))).ok_or(NotAUuid)
    }
}

impl FromStr for AssignedGpu {
    type Err = NotAUuid;

    fn from_str(text: &str) -> Result<Self, NotAUuid> {
        let after_prefix = text.strip_prefix(CDI_PREFIX);
        Ok(Self { uuid: after_prefix.unwrap_or(text).parse()?, written_as_cdi_name: after_prefix.is_some() })
    }
}

impl fmt::Display for GpuUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for AssignedGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.written_as_cdi_name { CDI_PREFIX } else { "" }, self.uuid)
    }
}
