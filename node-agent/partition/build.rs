//! glibc 2.34 moved `dlopen` and its kin from libdl into libc, under a new symbol version. Linked against libdl and
//! an empty libc, the library names no version, and finds them wherever the image's glibc has them.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    fs::write(folder.join("libc.so"), "/* An empty linker script. */")?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-as-needed");
    println!("cargo::rustc-cdylib-link-arg=-l:libdl.so.2");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
