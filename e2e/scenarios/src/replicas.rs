//! Two operator replicas: one leads, and both serve admission.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use testbed::{Cluster, until};

use crate::shared::{Admin, Outcome, cluster};

fn leader(cluster: &Cluster) -> anyhow::Result<String> {
    let lease = cluster.read("/apis/coordination.k8s.io/v1/namespaces/aliquot/leases/aliquot-operator")?;
    Ok(lease["spec"]["holderIdentity"].as_str().context("nobody leads")?.into())
}

#[test]
fn a_frozen_leader_is_replaced_and_stops_when_it_wakes() -> Outcome {
    let cluster = cluster();
    let first = until("one leads", || leader(&cluster))?;
    let log = || cluster.kubectl(&format!("logs --namespace=aliquot {first}"));
    let before = log()?.len();
    let second = cluster.while_frozen(&cluster.get(&format!("pod/{first} --namespace=aliquot"))?, || {
        let second = until("the other leads", || {
            Some(leader(&cluster)?).filter(|now| *now != first).context("the first still does")
        })?;
        // A change that the frozen one would act on too, if it still led.
        cluster.kubectl("label node node1 aliquot.dev/watchdog=wrong")?;
        cluster.node_condition(Some("InvalidNodeLabel"))?;
        Ok(second)
    })?;
    cluster.set_on_node("watchdog", None)?;
    cluster.wait_until_ready()?;
    let since = log()?.split_off(before);
    assert!(since.contains("no longer leading") && !since.contains("node condition changed"), "{since}");
    assert_eq!(leader(&cluster)?, second);
    Ok(())
}

#[test]
fn certificates_rotate_without_a_failed_review() -> Outcome {
    let cluster = cluster();
    cluster.install(&["--set=certificateLifetime=16s"])?;
    let replicas = || {
        cluster.kubectl(
            "get pods --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-operator --output=name",
        )
    };
    until("the old replicas have gone", || {
        Some(replicas()?).filter(|names| names.lines().count() == 2).context("some are ending")
    })?;

    let (mut bundles, mut failures) = (BTreeSet::new(), vec![]);
    until("the bundle has changed four times", || {
        let query = "get mutatingwebhookconfiguration/aliquot-admission --output=jsonpath={.webhooks[0].clientConfig.caBundle}";
        bundles.insert(cluster.kubectl(query)?);
        failures.extend(cluster.pod("reviewed").limit("1Gi").submit("--dry-run=server").err());
        ensure!(bundles.len() > 4, "it has been seen in {} forms", bundles.len());
        Ok(())
    })?;
    assert!(failures.is_empty(), "{failures:?}");
    cluster.install(&["--reset-values"])
}
