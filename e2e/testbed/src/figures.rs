//! Reads numbers out of what programs and the kernel print.

use std::str::FromStr;

use anyhow::Context;

/// The last value of `name=value` in a program's output.
pub fn figure<T: FromStr>(output: &str, name: &str) -> anyhow::Result<T> {
    let value = output
        .split_whitespace()
        .rev()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
    value.with_context(|| format!("no {name} in {output:?}"))
}

/// A figure of a process's status file, such as `VmRSS`, in KiB.
pub fn kibibytes(status: &str, field: &str) -> anyhow::Result<u64> {
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(line.with_context(|| format!("the status has no {field}"))?.trim_end_matches("kB").trim().parse()?)
}
