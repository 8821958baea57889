//! The `CUresult` codes that several modules return.

use std::ffi::c_int;

use crate::rm::{OUT_OF_MEMORY, Status};

pub(super) const INVALID_VALUE: c_int = 1;
const CUDA_OUT_OF_MEMORY: c_int = 2;
pub(super) const NOT_INITIALIZED: c_int = 3;
pub(super) const NO_DEVICE: c_int = 100;
pub(super) const INVALID_DEVICE: c_int = 101;
pub(super) const INVALID_CONTEXT: c_int = 201;
pub(super) const ILLEGAL_ADDRESS: c_int = 700;

/// Converts a status of the kernel driver to the code that CUDA returns for it.
pub(super) fn cuda_error(status: Status) -> c_int {
    if status == OUT_OF_MEMORY { CUDA_OUT_OF_MEMORY } else { INVALID_VALUE }
}
