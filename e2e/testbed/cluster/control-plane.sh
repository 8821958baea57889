#!/bin/sh
# control-plane.sh ADDRESS: the control plane's certificates, and its network: a bridge with no route out.
set -eu

busybox hostname control
mount -t tmpfs tmpfs /run
busybox ip link set lo up
busybox ip link add nodes type bridge
busybox ip address add "$1/24" dev nodes
busybox ip link set nodes up

certify() {
    name=$1
    shift
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
        -keyout "$name.key" -out "$name.crt" "$@"
}
certify authority -subj /CN=testbed
# The API server serves with this one, signs tokens with it, and shows it to the kubelets.
certify cluster -subj /O=system:masters/CN=api-server -CA authority.crt -CAkey authority.key \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$1,IP:10.96.0.1"
