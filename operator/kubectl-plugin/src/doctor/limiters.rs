//! Looks for other software that limits GPU memory. Two limiters must not act on one container.

use std::collections::BTreeSet;

use aliquot_crds::condition::first_few;
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, apps::v1::DaemonSet};
use kube::{ResourceExt, api::ListParams};

use super::{Finding, fail, ok, warn};
use crate::cluster::{self, Cluster};

/// Helm releases can have any name, but these words stay in the names of their webhooks and DaemonSets.
const KEYWORDS: [&str; 3] = ["hami", "resource-isolator", "volcano-vgpu"];
/// Where they all put `libvgpu.so` on a node.
const LIBRARY_FOLDER: &str = "/usr/local/vgpu";

pub(super) async fn nvidias_operator(cluster: &Cluster) -> anyhow::Result<Finding> {
    let find = async |name: &str| {
        let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = cluster::list::<DaemonSet>(&cluster.everywhere(), by_name).await?;
        anyhow::Ok(found.first().map(|daemons| {
            format!("kubectl delete -n {} daemonset {name}", daemons.namespace().unwrap_or_default())
        }))
    };
    Ok(match (find("gpu-fractioning-fractiond").await?, find("gpu-fractioning-mpsd").await?) {
        (Some(delete), _) => {
            fail("its NRI plugin is running", format_args!("uninstall it, and then run `{delete}`"))
        }
        (None, Some(delete)) => warn(
            "its MPS daemon is left",
            format_args!("once the pods from before the switch have ended, run `{delete}`"),
        ),
        (None, None) => ok("not running"),
    })
}

/// HAMi, and the projects that preload its library: KAI's resource isolator and Volcano's vGPU plugin.
pub(super) async fn others(cluster: &Cluster) -> anyhow::Result<Finding> {
    let mut found = BTreeSet::new();
    for daemons in cluster::list::<DaemonSet>(&cluster.everywhere(), ListParams::default()).await? {
        let runs = daemons.status.as_ref().is_some_and(|status| status.desired_number_scheduled > 0);
        let pod = daemons.spec.iter().flat_map(|spec| &spec.template.spec);
        let mut paths = pod.flat_map(|pod| pod.volumes.iter().flatten()).flat_map(|volume| &volume.host_path);
        if runs
            && (has_keyword(&daemons.name_any()) || paths.any(|host| host.path.starts_with(LIBRARY_FOLDER)))
        {
            found.insert(format!(
                "DaemonSet {}/{}",
                daemons.namespace().unwrap_or_default(),
                daemons.name_any()
            ));
        }
    }
    for configuration in
        cluster::list::<MutatingWebhookConfiguration>(&cluster.everywhere(), ListParams::default()).await?
    {
        let webhooks = configuration.webhooks.iter().flatten().filter(|webhook| has_keyword(&webhook.name));
        found.extend(webhooks.map(|webhook| format!("webhook {}", webhook.name)));
    }
    Ok(if found.is_empty() {
        ok("none is installed")
    } else {
        warn(
            format_args!(
                "a container that gets HAMi's library is refused, and these add it: {}",
                first_few(found.iter())
            ),
            "uninstall them, or keep them away from Aliquot's nodes and pods",
        )
    })
}

fn has_keyword(name: &str) -> bool {
    let words = format!("-{}-", name.replace('.', "-"));
    KEYWORDS.iter().any(|keyword| words.contains(&format!("-{keyword}-")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limiter_is_known_by_whole_words_of_its_name() {
        for name in ["vgpu.hami.io", "team-hami-device-plugin", "vgpu.lib.kai-resource-isolator.io"] {
            assert!(has_keyword(name), "{name}");
        }
        for name in ["hamilton-agent", "nvidia-vgpu-manager-daemonset"] {
            assert!(!has_keyword(name), "{name}");
        }
    }
}
