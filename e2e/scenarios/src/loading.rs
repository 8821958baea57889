//! The preloaded libraries in other people's images.

use std::{path::Path, process::Command};

use aliquot_image::Image;
use serde_json::json;
use testbed::{Packages, Run, Source, figure, workspace};

use crate::shared::{Admin, Outcome, cluster, under_mps};

/// A preloaded library's exports, its imports, and the libraries that it needs.
fn linkage(library: &str) -> anyhow::Result<[Vec<String>; 3]> {
    let readelf = |option| {
        Command::new("readelf")
            .args([option, "--wide"])
            .arg(workspace().join("target/tenant").join(library))
            .read()
    };
    let (mut exports, mut imports) = (vec![], vec![]);
    for row in readelf("--dyn-syms")?.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match row[..] {
            [_, _, _, _, "GLOBAL", _, "UND", name, ..] => imports.push(name.into()),
            [_, _, _, _, "GLOBAL" | "WEAK", _, section, name, ..] if section != "UND" => {
                exports.push(name.into());
            }
            _ => {}
        }
    }
    exports.sort();
    let dynamic = readelf("--dynamic")?;
    let needed = dynamic.lines().filter(|line| line.contains("NEEDED"));
    Ok([exports, imports, needed.filter_map(|line| Some(line.split(['[', ']']).nth(1)?.into())).collect()])
}

/// Because the guard exports nothing else, it cannot intercept `dlsym`, `cuGetProcAddress` or any CUDA call.
#[test]
fn the_guard_exports_only_ioctl_and_names_no_library_and_no_version_of_glibc() -> Outcome {
    let [exports, imports, needed] = linkage("libaliquot_guard.so")?;
    assert_eq!((exports, needed), (vec!["ioctl".into()], vec![]));
    assert!(
        imports.contains(&"syscall".into()) && imports.iter().all(|name| !name.contains('@')),
        "{imports:?}"
    );
    Ok(())
}

#[test]
fn the_partition_library_exports_no_launch_call_and_names_no_version_of_glibc() -> Outcome {
    let [exports, imports, needed] = linkage("libaliquot_partition.so")?;
    assert_eq!(
        exports.join(" "),
        "cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4 cuCtxDestroy_v2 cuCtxPushCurrent_v2 cuCtxSetCurrent \
         cuCtxSynchronize_v2 cuDeviceGetAttribute cuDeviceGetDevResource cuDevicePrimaryCtxReset \
         cuDevicePrimaryCtxReset_v2 cuDevicePrimaryCtxRetain cuGetProcAddress cuGetProcAddress_v2 dlsym"
    );
    assert_eq!(needed, ["libdl.so.2"]);
    assert!(
        imports.contains(&"dlvsym".into()) && imports.iter().all(|name| !name.contains('@')),
        "{imports:?}"
    );
    Ok(())
}

#[test]
fn both_libraries_load_under_a_real_glibc_2_17_and_a_wrapper_finds_the_next_symbol() -> Outcome {
    const WRAPPER: &str = r#"
        void *dlsym(void *, const char *);
        int dprintf(int, const char *, ...);
        int getppid(void) { return -((int (*)(void))dlsym((void *)-1, "getppid"))(); }
        __attribute__((constructor)) void start(void) {
            dprintf(1, "wrapped=%d cuda=%d ", getppid() < 0, dlsym(0, "cuCtxSetCurrent") != 0);
        }"#;
    let sysroot = Packages::in_workspace()
        .unpacked(Source::Conda(&["sysroot_linux-64=2.17"]))?
        .join("x86_64-conda-linux-gnu/sysroot");
    let compile = ["-shared", "-fPIC", "-nostdlib", "-o", "wrapper.so", "-xc", "-"];
    Command::new("cc").args(compile).current_dir(&sysroot).feed(WRAPPER)?;
    let cluster = cluster();
    let pod = under_mps(&cluster, "old-glibc").share("10%").mount(sysroot, "/old").start()?;
    let run = "LD_PRELOAD=/old/wrapper.so /old/lib64/ld-2.17.so --library-path /old/lib64 \
               /old/usr/bin/getconf GNU_LIBC_VERSION 2>&1; true";
    assert_eq!(pod.shell(&format!("LD_BIND_NOW=1 {run}"))?, "wrapped=1 cuda=0 glibc 2.17");
    let loaded = pod.shell(&format!("LD_TRACE_LOADED_OBJECTS=1 {run}"))?;
    assert!(
        ["guard", "partition"].iter().all(|name| loaded.contains(&format!("/libaliquot_{name}.so (0x"))),
        "{loaded}"
    );
    Ok(())
}

#[test(each_scheduler)]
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

#[test(each_scheduler)]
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

#[test]
fn a_musl_program_and_a_static_one_run_as_without_us() -> Outcome {
    let musl = Packages::in_workspace().unpacked(Source::Debian("bookworm", &["musl", "musl-dev"]))?;
    let (start, libc) = ("usr/lib/x86_64-linux-musl/crt1.o", "lib/x86_64-linux-musl/libc.so");
    let mut compile = Command::new("cc");
    compile.args([
        "-nostdlib",
        &format!("-Wl,--dynamic-linker=/musl/{libc}"),
        "-o",
        "hello",
        "-xc",
        "-",
        "-xnone",
        start,
        libc,
    ]);
    compile
        .current_dir(&musl)
        .feed(r#"int puts(const char *); int main(void) { return puts("musl") < 0; }"#)?;
    let cluster = cluster();
    let pod = cluster.pod("musl").limit("1Gi").mount(musl, "/musl").start()?;
    assert_eq!(pod.shell("cd /musl; ./hello 2>&1; busybox echo static 2>&1")?, "musl\nstatic");
    Ok(())
}

#[test]
fn a_program_finds_its_process_as_it_would_without_us() -> Outcome {
    let cluster = cluster();
    let state = |plan: testbed::PodPlan<'_>| plan.start()?.probe(&["context", "alloc 64"])?.ask("state");
    let guarded = state(cluster.pod("guarded-state").limit("1Gi"))?;
    assert!(guarded.contains("SigCgt") && !guarded.contains("Some(false)"), "{guarded}");
    assert_eq!(guarded, state(cluster.pod("plain-state"))?);
    Ok(())
}

#[test]
fn an_images_own_preloaded_libraries_still_load_and_it_needs_no_driver() -> Outcome {
    const IMAGE: &str = "aliquot.local/own-preload:dev";
    let cluster = cluster();
    let (mut image, archive) = (Image::new(IMAGE), workspace().join("target/clusters/own-preload.tar"));
    let probe = workspace().join("target/release/probe");
    for (source, name) in
        [(&*probe, "probe"), (Path::new("/bin/cat"), "cat"), (&cluster.assets().path("bin/busybox"), "sleep")]
    {
        image.copy(source, &format!("usr/bin/{name}"))?;
    }
    image.add_glibc(&probe)?;
    image.text("etc/preload-list", "libm.so.6");
    image.link("etc/ld.so.preload", "/etc/preload-list");
    image.env("PATH=/usr/bin");
    image.env("LD_PRELOAD=librt.so.1");
    image.write(&archive)?;
    cluster.node_command(1, "ctr").args(["--namespace=k8s.io", "images", "import"]).arg(archive).read()?;

    let own =
        |name| cluster.pod(name).limit("1Gi").container("image", IMAGE.into()).running("sleep infinity");
    let without_driver =
        own("own-preload-no-gpu").bound().spec("schedulerName", "default-scheduler".into()).start()?;
    let maps = without_driver.exec().args(["cat", "/proc/self/maps"]).read()?;
    assert!(
        ["libm.so.6", "librt.so.1", "libaliquot_guard.so"].iter().all(|library| maps.contains(library)),
        "{maps}"
    );
    assert!(
        without_driver
            .exec()
            .args(["probe", "info"])
            .read()
            .unwrap_err()
            .to_string()
            .contains("no GPU driver")
    );
    assert_eq!(own("own-preload").start()?.exec().args(["probe", "fill"]).read()?, "held_mib=448");
    Ok(())
}

#[test]
fn without_the_guard_on_the_node_creation_is_refused_and_running_containers_keep_theirs() -> Outcome {
    let cluster = cluster();
    let running = cluster.pod("has-guard").limit("1Gi").start()?;
    // A folder with the guard's name keeps the agent from restoring it. The spare folders go too, as they link to it.
    cluster.on_node(
        "cd /var/lib/aliquot; until mkdir libaliquot_guard.so; do rm libaliquot_guard.so; done; rm -rf spare",
    )?;
    let waiting = cluster.pod("lacks-guard").limit("1Gi").create()?;
    let refusal = waiting.refusal();
    assert_eq!(figure::<u64>(&running.shell("probe fill")?, "held_mib")?, 448);
    cluster.on_node("rmdir /var/lib/aliquot/libaliquot_guard.so")?;
    assert!(refusal?.contains("the guard is missing from the node"));
    waiting.wait_until_running()?;
    assert_eq!(waiting.total_mebibytes()?, 1024);
    Ok(())
}

#[test]
fn a_container_whose_files_were_deleted_says_so_and_is_left_to_the_watchdog() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("bereft").limit("1Gi").start()?;
    cluster.on_node("rm -r /var/lib/aliquot/grants/*")?;
    assert!(pod.fraction("NotEnforced")?.to_string().contains("only the watchdog holds its new processes"));
    pod.probe(&["create 2000"])?.wait_until_killed()
}
