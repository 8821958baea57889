//! glibc 2.34 moved `dlopen` and related functions from libdl into libc, under a new symbol version. This script links
//! the library against libdl and an empty libc. It then requires no symbol version, and loads with any image's glibc.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    fs::write(folder.join("libc.so"), "/* An empty linker script. */")?;
    println!("cargo::rustc-cdylib-link-arg=-L{}", folder.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-as-needed");
    println!("cargo::rustc-cdylib-link-arg=-l:libdl.so.2");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
