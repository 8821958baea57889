//! The MPS supervisor's probe. It does what any client does first, which starts the server if need be.

use std::ffi::c_int;

use anyhow::bail;
use serde::{Deserialize, Serialize};

use super::library::{Cuda, call, require};

const MPS_ENABLED: c_int = 133;
const TOO_MANY_CLIENTS: c_int = 808;
const TOO_MANY_CONNECTIONS: c_int = 809;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    Attached,
    /// MPS works, and has no room for another client.
    Full,
    /// CUDA started without MPS, which it does silently when it cannot connect.
    Outside,
}

pub(super) fn attempt(cuda: &Cuda) -> anyhow::Result<Attachment> {
    match call!(cuda, cuInit(0 => u32)) {
        0 => {}
        TOO_MANY_CLIENTS | TOO_MANY_CONNECTIONS => return Ok(Attachment::Full),
        code => bail!("cuInit returned {code}"),
    }
    let mut enabled = 0;
    require!(cuda, cuDeviceGetAttribute(&mut enabled => &mut c_int, MPS_ENABLED => c_int, 0 => c_int));
    Ok(if enabled == 0 { Attachment::Outside } else { Attachment::Attached })
}
