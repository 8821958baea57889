//! What a tenant does to its own files and cgroups harms no other container.

use std::process::Command;

use testbed::{Run, workspace};

use crate::shared::{Admin, Outcome, cluster};

/// Holds a lease and a lock on each file that it is given, until its input ends.
const HOLDER: &str = r#"
    #define _GNU_SOURCE
    #include <fcntl.h>
    #include <signal.h>
    #include <stdio.h>
    #include <sys/file.h>
    int main(int count, char **paths) {
        signal(SIGIO, SIG_IGN);
        for (int i = 1; i < count; i++) {
            int file = open(paths[i], O_RDONLY);
            struct flock everything = { .l_type = F_RDLCK };
            if (fcntl(file, F_OFD_SETLK, &everything) || flock(file, LOCK_EX)) return 1;
            /* This fails while the agent has the file open for writing. Then no lease can block the agent. */
            fcntl(file, F_SETLEASE, F_RDLCK);
        }
        puts("held");
        fflush(stdout);
        return getchar() != EOF;
    }"#;

#[test]
fn a_lease_or_a_lock_on_a_tenants_files_holds_up_no_other_container() -> Outcome {
    let folder = tempfile::tempdir_in(workspace().join("target"))?;
    Command::new("cc").args(["-o", "holder", "-xc", "-"]).current_dir(&folder).feed(HOLDER)?;
    let cluster = cluster();
    let pod = cluster.pod("leaseholder").request("1Gi").limit("2Gi").mount(&folder, "/tools").start()?;
    let mut holder =
        pod.session("/tools/holder /run/aliquot/limits /run/aliquot/ledger /etc/ld.so.preload")?;
    assert_eq!(holder.answer()?, "held");

    let agent = cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"].take();
    pod.edit(&[("gpu-memory.limit", "3Gi")])?;
    // With no second attempt, this container starts only if the agent answers the runtime in time.
    let other = cluster.pod("beside-a-lease").limit("1Gi").never_restarted().start()?;
    other.unguarded_probe(&["create 2000"])?.wait_until_killed()?;
    drop(holder);
    pod.event("GpuMemoryResized")?;
    assert_eq!(pod.total_mebibytes()?, 3072);
    assert_eq!(cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"], agent);
    Ok(())
}

#[test]
fn a_child_cgroup_with_another_containers_name_does_not_count_against_that_container() -> Outcome {
    let cluster = cluster();
    let victim = cluster.pod("namesake").limit("1Gi").start()?;
    let nester = cluster.pod("nester").limit("8Gi").start()?;
    let mut own = victim.probe(&["create 500"])?;
    let id = victim.object()?["status"]["containerStatuses"][0]["containerID"].clone();
    let (id, pid) =
        (id.as_str().unwrap().replace("containerd://", ""), cluster.first_process(&nester.object()?)?);
    let mut program = nester.probe(&["create 2"])?;
    // This is what a container with a writable cgroup can do by itself.
    cluster.on_node(&format!(
        "cd /sys/fs/cgroup$(sed -n s/^0:://p /proc/{pid}/cgroup) && mkdir {id} &&
        for process in $(cat cgroup.procs); do echo $process >{id}/cgroup.procs; done"
    ))?;
    program.take(&["create 4000"])?;

    let used = "aliquot_container_memory_used_bytes";
    nester.wait_for_metric(used, Some(4002.0 * 1_048_576.0))?;
    assert_eq!(victim.metric(used)?, Some(500.0 * 1_048_576.0));
    own.take(&["release"])?;
    program.take(&["release"])
}
