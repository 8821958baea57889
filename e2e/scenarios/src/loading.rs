//! The guard in other people's images.

use std::process::Command;

use serde_json::json;
use testbed::{Packages, Run, Source, figure, workspace};

use crate::shared::{Outcome, cluster};

#[test]
fn the_guard_exports_only_ioctl_and_needs_nothing_newer_than_glibc_2_17() -> Outcome {
    let readelf = |option| {
        Command::new("readelf")
            .args([option, "--wide"])
            .arg(workspace().join("target/tenant/libaliquot_guard.so"))
            .read()
    };
    let (table, mut exports, mut imports) = (readelf("--dyn-syms")?, vec![], 0);
    for row in table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match row[..] {
            [_, _, _, _, "GLOBAL", _, "UND", name, ..] => {
                let version =
                    name.split_once("@GLIBC_2.").unwrap_or_else(|| panic!("{name} is not glibc's")).1;
                assert!(version.split('.').next().unwrap().parse::<u32>()? <= 17, "{name}");
                imports += 1;
            }
            [_, _, _, _, "GLOBAL" | "WEAK", _, section, name, ..] if section != "UND" => exports.push(name),
            _ => {}
        }
    }
    assert_eq!(exports, ["ioctl"]);
    assert!(imports > 0, "{table}");
    let dynamic = readelf("--dynamic")?;
    let needed: Vec<_> = dynamic
        .lines()
        .filter(|line| line.contains("NEEDED"))
        .filter_map(|line| line.split(['[', ']']).nth(1))
        .collect();
    assert_eq!(needed, ["libc.so.6"]);
    Ok(())
}

#[test]
fn the_guard_loads_under_a_real_glibc_2_17() -> Outcome {
    let sysroot = Packages::in_workspace()
        .unpacked(Source::Conda(&["sysroot_linux-64=2.17"]))?
        .join("x86_64-conda-linux-gnu/sysroot");
    let cluster = cluster();
    let pod = cluster.pod("old-glibc").limit("1Gi").mount(sysroot, "/old").start()?;
    let run = "/old/lib64/ld-2.17.so --library-path /old/lib64 /old/usr/bin/getconf GNU_LIBC_VERSION 2>&1";
    assert_eq!(pod.shell(&format!("LD_BIND_NOW=1 {run}"))?, "glibc 2.17");
    assert!(
        pod.shell(&format!("LD_TRACE_LOADED_OBJECTS=1 {run}"))?
            .contains("/run/aliquot/libaliquot_guard.so (0x")
    );
    Ok(())
}

#[test]
fn the_cap_holds_for_any_user_with_a_read_only_root_and_an_empty_environment() -> Outcome {
    let cluster = cluster();
    let restricted = json!({
        "runAsUser": 12345,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    let pod = cluster.pod("restricted").limit("1Gi").container("securityContext", restricted).start()?;
    assert_eq!(figure::<u64>(&pod.shell("env -i /usr/bin/probe fill")?, "held_mib")?, 448);
    Ok(())
}

#[test]
fn root_in_the_container_cannot_rewrite_its_limit() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("rewriter").limit("1Gi").start()?;
    for file in ["/run/aliquot/limits", "/run/aliquot/libaliquot_guard.so", "/etc/ld.so.preload"] {
        assert!(
            pod.shell(&format!("echo >{file}")).unwrap_err().to_string().contains("Read-only file system")
        );
    }
    Ok(())
}
