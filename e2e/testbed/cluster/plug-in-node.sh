#!/bin/sh
# plug-in-node.sh NUMBER PID: from the control plane, connects the node whose namespaces PID holds.
set -eu

busybox ip link add "node$1" type veth
busybox ip link set veth0 netns "$2"
busybox ip link set "node$1" master nodes
busybox ip link set "node$1" up
busybox ip route add "10.244.$1.0/24" via "10.200.0.$((10 + $1))"
# The API server reaches Services through the first node's kube-proxy.
[ "$1" != 1 ] || busybox ip route add 10.96.0.0/16 via 10.200.0.11
