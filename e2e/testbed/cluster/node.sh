#!/bin/sh
# node.sh NUMBER COUNT: inside a node's namespaces, makes them look like a machine of their own.
set -eu

busybox hostname "node$1"
busybox ip link set lo up
busybox ip link set veth0 name eth0
busybox ip address add "10.200.0.$((10 + $1))/24" dev eth0
busybox ip link set eth0 up
busybox ip route add 10.96.0.0/16 dev eth0
for other in $(seq "$2"); do
    [ "$other" = "$1" ] || busybox ip route add "10.244.$other.0/24" via "10.200.0.$((10 + other))"
done
echo 1 >/proc/sys/net/ipv4/ip_forward

# Every standard path is the node's own, so the chart works unchanged and the machine's files stay as they are.
for folder in /run /var/cache /var/lib /var/log; do
    mount -t tmpfs -o mode=755 tmpfs "$folder"
done
mkdir -p /run/node/etc /run/node/work /run/node/proc
mount -t overlay -o lowerdir=/etc,upperdir=/run/node/etc,workdir=/run/node/work overlay /etc
rm -rf /etc/resolv.conf /etc/machine-id /etc/cdi /etc/cni /etc/containerd /etc/nri
echo "nameserver 127.0.0.1" >/etc/resolv.conf
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
cp -r "node$1/etc/." /etc
# The copy added the fetched programs' libraries to ld.so.conf.d, so the cache must be rebuilt.
/sbin/ldconfig -X

umount --recursive /sys/fs/cgroup
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup

# These settings are machine-wide, and the kubelet changes any that differs. Show it files that already agree.
while read -r setting value; do
    echo "$value" >"/run/node/${setting##*/}"
    [ ! -e "/proc/sys/$setting" ] || mount --bind "/run/node/${setting##*/}" "/proc/sys/$setting"
done <<SETTINGS
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
SETTINGS
# The kernel lets a pod in a user namespace mount procfs only if some procfs mount has no file covered.
mount -t proc proc /run/node/proc

# The mounts became private with the namespace, so sharing them now reaches nothing outside it.
mount --make-rshared /
