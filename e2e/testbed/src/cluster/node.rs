//! One node: containerd with NRI, the kubelet, kube-proxy, and its GPUs.

use std::fs;

use anyhow::ensure;
use serde_json::json;

use super::{Cluster, Plan};
use crate::{Run, Variant, assets::PAUSE_IMAGE, gpus::SIMULATED_DEVICES, until};

pub(super) fn start(cluster: &Cluster, plan: &Plan, number: u32) -> anyhow::Result<()> {
    let (name, address) = (format!("node{number}"), format!("10.200.0.{}", 10 + number));
    write_runtime_config(cluster, plan, number)?;
    write_kubernetes_config(cluster, plan, &name, &address)?;
    make_namespaces(cluster, plan, number)?;

    let path = |asset: &str| cluster.assets.path(asset).display().to_string();
    if let Some(machine) = plan.gpus.simulated_machine(number) {
        let words = [&path("sim/gpu-sim"), "serve", SIMULATED_DEVICES, &machine.to_string()];
        cluster.daemon(&format!("gpu-sim{number}"), Some(number), &words)?;
    }
    start_containerd(cluster, number)?;
    for image in fs::read_dir(cluster.assets.path("images"))? {
        cluster
            .node_command(number, "ctr")
            .args(["--namespace=k8s.io", "images", "import"])
            .arg(image?.path())
            .read()?;
    }

    // The kubelet and kube-proxy call iptables. A fetched iptables needs this variable to find its extensions.
    let mut env = vec!["env".into()];
    env.extend(
        cluster
            .assets
            .path("lib/xtables")
            .exists()
            .then(|| format!("XTABLES_LIBDIR={}", path("lib/xtables"))),
    );
    let env: Vec<_> = env.iter().map(String::as_str).collect();
    let kubelet = [
        "kubelet",
        "--config=/etc/kubelet.json",
        &format!("--kubeconfig={name}.kubeconfig"),
        &format!("--node-ip={address}"),
    ];
    cluster.daemon(&format!("kubelet{number}"), Some(number), &[&env, &kubelet[..]].concat())?;
    wait_for_registration(cluster, number, 0)?;
    cluster.daemon(
        &format!("proxy{number}"),
        Some(number),
        &[&env, &["kube-proxy", "--config=/etc/kube-proxy.json"][..]].concat(),
    )
}

pub(super) fn restart_kubelet(cluster: &Cluster, number: u32) -> anyhow::Result<()> {
    let daemon = format!("kubelet{number}");
    cluster.stop_daemon(&daemon, "TERM")?;
    let earlier = registrations(cluster, &daemon)?;
    cluster.start_again(&daemon)?;
    wait_for_registration(cluster, number, earlier)
}

fn wait_for_registration(cluster: &Cluster, number: u32, earlier: usize) -> anyhow::Result<()> {
    let daemon = format!("kubelet{number}");
    until("the kubelet has registered", || {
        ensure!(registrations(cluster, &daemon)? > earlier, "its log does not say so");
        Ok(())
    })
}

/// The Node object outlives a kubelet, so only the log shows that a new one has registered.
fn registrations(cluster: &Cluster, kubelet: &str) -> anyhow::Result<usize> {
    Ok(cluster.daemon_log(kubelet)?.matches("Successfully registered node").count())
}

pub(super) fn start_containerd(cluster: &Cluster, number: u32) -> anyhow::Result<()> {
    cluster.daemon(&format!("containerd{number}"), Some(number), &["containerd"])?;
    until("containerd answers", || cluster.node_command(number, "ctr").arg("version").read()).map(drop)
}

fn make_namespaces(cluster: &Cluster, plan: &Plan, number: u32) -> anyhow::Result<()> {
    let name = format!("node{number}");
    fs::create_dir_all(cluster.cgroup.join(&name).join("system"))?;
    // The process starts in the node's cgroup, so that this cgroup becomes the root of the new cgroup namespace.
    let mut setsid = cluster.enter(&name, &cluster.folder);
    setsid.arg("setsid");
    Cluster::detach(
        setsid,
        &name,
        &["unshare", "--net", "--mount", "--uts", "--ipc", "--cgroup", "sleep", "infinity"],
    )?;
    let holder = fs::read_to_string(cluster.folder.join(format!("{name}.pid")))?.trim().to_owned();
    // The process stays in the control plane's namespaces until `unshare` has started `sleep`.
    until("the node has its namespaces", || {
        let program = fs::read_to_string(format!("/proc/{}/root/proc/{holder}/comm", cluster.init))?;
        ensure!(program.trim() == "sleep", "their holder is still {program}");
        Ok(())
    })?;

    let number_text = number.to_string();
    cluster
        .command("sh")
        .args(["-c", include_str!("../../cluster/plug-in-node.sh"), "plug-in-node.sh", &number_text, &holder])
        .read()?;
    let script =
        ["-c", include_str!("../../cluster/node.sh"), "node.sh", &number_text, &plan.nodes.to_string()];
    cluster.node_command(number, "sh").args(script).read().map(drop)
}

fn write_runtime_config(cluster: &Cluster, plan: &Plan, number: u32) -> anyhow::Result<()> {
    let etc = |file: &str| format!("node{number}/etc/{file}");
    let bin = cluster.assets.path("bin").display().to_string();
    let containerd = if plan.variant == Some(Variant::Containerd1_7) {
        include_str!("../../cluster/containerd-1.7.toml")
    } else {
        include_str!("../../cluster/containerd.toml")
    };
    cluster.write(
        &etc("containerd/config.toml"),
        &containerd.replace("@BIN@", &bin).replace("@PAUSE@", PAUSE_IMAGE),
    )?;
    cluster.write(&etc("nvidia-toolkit.json"), &"{}")?;
    if plan.variant == Some(Variant::Crun) {
        cluster.write(&etc("no-device-rules"), &"")?;
    }
    cluster.write(&etc("ld.so.conf.d/testbed.conf"), &cluster.assets.path("lib").display())?;
    // A DRA node has no device plugin, so its CDI spec is the one that NVIDIA's toolkit writes.
    let kind = if plan.scheduler.uses_dra_on(number) {
        "nvidia.com/gpu"
    } else {
        "k8s.device-plugin.nvidia.com/gpu"
    };
    cluster.write(&etc("cdi/nvidia.json"), &plan.gpus.cdi_spec(number, kind, &cluster.assets)?)?;

    let routes = ["10.244.0.0/16", "10.200.0.0/24", "10.96.0.0/16"].map(|network| json!({ "dst": network }));
    let addresses =
        json!({ "type": "host-local", "subnet": format!("10.244.{number}.0/24"), "routes": routes });
    let bridge = json!({ "type": "bridge", "isGateway": true, "hairpinMode": true, "ipam": addresses });
    cluster.write(
        &etc("cni/net.d/pods.conflist"),
        &json!({ "cniVersion": "1.0.0", "name": "pods", "plugins": [bridge] }),
    )
}

fn write_kubernetes_config(cluster: &Cluster, plan: &Plan, name: &str, address: &str) -> anyhow::Result<()> {
    let mut kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "authentication": { "x509": { "clientCAFile": cluster.folder.join("authority.crt") } },
        "volumePluginDir": "/var/lib/kubelet/flex",
        "failSwapOn": false,
        "maxPods": 300,
        // There is no DNS; an address keeps the kubelet from warning of that on every pod.
        "clusterDNS": ["10.96.0.10"],
        // The cluster has no cgroup controllers, and may not lower OOM scores.
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "oomScoreAdj": 0,
        // An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": { "nodefs.available": "0%" },
    });
    // Tests that restart a container should not wait minutes for it.
    if plan.variant != Some(Variant::Kubernetes1_30) {
        kubelet["featureGates"] = json!({ "KubeletCrashLoopBackOffMax": true });
        kubelet["crashLoopBackOff"] = json!({ "maxContainerRestartPeriod": "2s" });
    }
    for gate in plan.scheduler.feature_gates() {
        kubelet["featureGates"][gate] = true.into();
    }
    cluster.write(&format!("{name}/etc/kubelet.json"), &kubelet)?;
    cluster.write(
        &format!("{name}/etc/kube-proxy.json"),
        &json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": { "kubeconfig": cluster.folder.join("proxy.kubeconfig") },
            "clusterCIDR": "10.244.0.0/16",
            "oomScoreAdj": 0,
            // The limits of connection tracking are machine-wide.
            "conntrack": { "maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s" },
        }),
    )
}
