//! The README's commands as they are written, with a real registry, under the admission rules of a managed cluster.

use anyhow::Context;
use testbed::{Cluster, PROBE_IMAGE, Packages, Source, Variant, until};

use crate::{
    manual::{blocks, check_console, follow_walkthrough},
    plugin::wait_for_text,
    shared::{Admin, Outcome, own_cluster},
};

/// Makes the README's registry a name for the node's own loopback, with a certificate that the node trusts. It also
/// takes Aliquot's image off the node, so that the pods have to pull it.
const PREPARE_NODE: &str = r#"set -e
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry \
    -addext subjectAltName=DNS:registry.example.com -keyout registry.key -out registry.crt
mkdir -p /etc/ssl/certs /etc/containers
cp registry.crt /etc/ssl/certs/registry.pem
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
rm -f /etc/hosts && echo '127.0.0.1 localhost registry.example.com' >/etc/hosts
echo '{version: 0.1, storage: {filesystem: {rootdirectory: /var/lib/registry}},
    http: {addr: "127.0.0.1:443", tls: {certificate: registry.crt, key: registry.key}}}' >registry.yaml
export CONTAINERD_NAMESPACE=k8s.io
ctr images remove --sync $(ctr images list --quiet | grep /aliquot:)"#;

/// The README's fenced block that has this text.
fn block_with(text: &str) -> anyhow::Result<String> {
    let block = blocks("README.md")?.into_iter().find(|(_, body)| body.contains(text));
    Ok(block.context("the README has no such block")?.1)
}

fn start_registry(cluster: &Cluster) -> Outcome {
    let packages = Packages::in_workspace();
    let skopeo = packages.program("skopeo", Source::Conda(&["skopeo=1"]))?;
    std::os::unix::fs::symlink(skopeo, cluster.folder().join("bin/skopeo"))?;
    let registry = packages.program("docker-registry", Source::Debian("bookworm", &["docker-registry"]))?;
    cluster.on_node(PREPARE_NODE)?;
    cluster.daemon("registry", Some(1), &[&registry.display().to_string(), "serve", "registry.yaml"])?;
    until("the registry listens", || cluster.on_node("busybox nc 127.0.0.1 443")).map(drop)
}

#[test]
fn the_install_commands_the_walkthrough_and_the_first_pod_work_to_the_letter() -> Outcome {
    let cluster = own_cluster("readme", Some(Variant::StrictAdmission))?;
    start_registry(&cluster)?;
    cluster.kubectl("create namespace aliquot")?;
    wait_for_text(
        &cluster,
        "doctor",
        "FAIL Daemon pods: Pod Security refuses them in aliquot Fix: run `kubectl label",
    )?;
    cluster.kubectl("delete namespace aliquot")?;

    // The node has no compiler, so this test makes the package, with the code behind `cargo xtask package`.
    cluster.assets().package(&cluster.folder().join("target/dist"))?;
    let cargo = r#"cargo() { test "$*" = "xtask package"; }"#;
    cluster.on_node(&format!("set -e; {cargo}\n{}", block_with("helm install")?))?;
    assert!(cluster.kubectl("events --namespace=aliquot")?.contains("Successfully pulled image"));
    assert!(cluster.on_node("~/.local/bin/kubectl-aliquot status")?.contains("node1"));
    follow_walkthrough(&cluster)?;

    cluster.apply(&block_with("kind: Pod")?.replace("pytorch/pytorch", PROBE_IMAGE))?;
    check_console(&cluster, "", &block_with("exec trainer")?)?;
    // The README shows only what NVML says, so this checks what CUDA says too.
    let info = cluster.kubectl("exec trainer -- probe info")?;
    assert!(info.starts_with("total_mib=8192 "), "{info}");
    Ok(())
}
