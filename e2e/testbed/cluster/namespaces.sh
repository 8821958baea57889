#!/bin/sh
# namespaces.sh CGROUP: makes the cluster's namespaces, prints the PID of their init, and tidies up when it ends.
#
# Init ends when its standard input does, unless told "stay". The kernel then ends every process of the cluster, and
# the mounts and links go with the namespaces. So the cluster cannot outlive a test that dies, however it dies.
cgroup=$1

# shellcheck disable=SC2016
unshare --pid --fork --net --mount --uts --ipc sh -c '
    read -r pid _ </proc/self/stat
    echo 0 >"$1/control/cgroup.procs" && mount -t proc proc /proc || exit
    echo "$pid"
    if head -n 1 | grep -q stay; then sleep infinity; fi
    exit
' init "$cgroup"

# Commands that entered the cluster from outside take a moment to exit, and keep its cgroups busy until then.
for _ in $(seq 600); do
    find "$cgroup" -depth -type d -delete 2>/dev/null && break
    sleep 0.05
done
