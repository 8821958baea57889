//! A real CUDA program, which the agent runs under a small cap to prove that the cap holds.
//!
//! It makes no context, so it needs little room on a busy card and works in any compute mode.
#![allow(unsafe_code)]

use std::ffi::c_int;

use anyhow::{Context, bail, ensure};
use libloading::Library;

pub(crate) const CAP: u64 = 64 << 20;
/// What it prints about an allocation of twice the cap, after one of half the cap has been granted.
pub(crate) const GRANTED: &str = "granted";
pub(crate) const REFUSED: &str = "refused";

const OUT_OF_MEMORY: c_int = 2;

/// `CUmemAllocationProp`, for pinned memory on a device.
#[repr(C, align(8))]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location_kind: c_int,
    device: c_int,
    rest: [u64; 2],
}

type Init = unsafe extern "C" fn(u32) -> c_int;
type MemCreate = unsafe extern "C" fn(&mut u64, u64, &Properties, u64) -> c_int;

pub(crate) fn run(device: c_int) -> anyhow::Result<()> {
    // SAFETY: libcuda's initializers have no preconditions.
    let cuda = unsafe { Library::new("libcuda.so.1") }.context("cannot load libcuda")?;
    // SAFETY: the types are those of cuda.h.
    let (init, mem_create) =
        unsafe { (cuda.get::<Init>(b"cuInit")?, cuda.get::<MemCreate>(b"cuMemCreate")?) };
    let properties = Properties { kind: 1, handle_types: 0, location_kind: 1, device, rest: [0; 2] };
    // SAFETY: both pointers are to live values of the right types.
    let allocate = |bytes| unsafe { mem_create(&mut 0, bytes, &properties, 0) };

    // SAFETY: the flags must be 0.
    let code = unsafe { init(0) };
    ensure!(code == 0, "cuInit returned {code}");
    let code = allocate(CAP / 2);
    ensure!(code == 0, "cuMemCreate returned {code} for an allocation within the cap");
    match allocate(CAP * 2) {
        0 => println!("{GRANTED}"),
        OUT_OF_MEMORY => println!("{REFUSED}"),
        code => bail!("cuMemCreate returned {code}"),
    }
    // Unloading libcuda under its own threads can crash.
    std::mem::forget(cuda);
    Ok(())
}
