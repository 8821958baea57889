//! Like the real libcuda, the library binds to its own functions, whatever is preloaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
