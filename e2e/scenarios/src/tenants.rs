//! What users can see and do with only a role in their own namespace.

use serde_json::json;
use testbed::{Run, until};

use crate::{
    admission::give_role,
    plugin::{screen, wait_for_text},
    shared::{Outcome, cluster},
};

#[test]
fn a_viewer_sees_live_figures_and_why_a_pod_waits_and_nothing_of_other_namespaces() -> Outcome {
    let cluster = cluster();
    cluster.kubectl("create namespace neighbours")?;
    let mut neighbour = cluster.pod("secret").limit("70Gi").running("probe hold 1530").manifest().clone();
    neighbour["metadata"]["namespace"] = "neighbours".into();
    until("the neighbour is created", || cluster.apply(&neighbour.to_string()))?;
    wait_for_text(&cluster, "top -n neighbours", "secret 2Gi")?;
    let _own = cluster.pod("own").limit("50Gi").running("probe hold 506").start()?;
    let _large = cluster.pod("large").limit("40Gi").create()?;

    give_role(&cluster, "vera", "view")?;
    wait_for_text(&cluster, "top --as=vera", "own 1Gi")?;
    let why = wait_for_text(&cluster, "why large --as=vera", "the largest fraction that fits is 30Gi")?;
    let review = json!({ "apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuUsageReview", "metadata": { "name": "mine" }, "spec": {} });
    let create = |options: &[&str]| {
        let mut kubectl = cluster.command("kubectl");
        kubectl
            .args(["create", "--as=vera", "--filename=-", "--output=json"])
            .args(options)
            .feed(&review.to_string())
    };
    let answer = create(&["--dry-run=server"])?;
    assert!(answer.contains(r#""pod": "own""#), "{answer}");
    assert!(!answer.contains("secret") && !why.contains("secret"));
    assert!(create(&[]).unwrap_err().to_string().contains("is never stored"));
    assert!(
        create(&["--dry-run=server", "--namespace=neighbours"])
            .unwrap_err()
            .to_string()
            .contains("forbidden")
    );
    cluster.kubectl("delete pod secret --namespace=neighbours --grace-period=1").map(drop)
}

#[test]
fn an_editor_is_told_beforehand_that_a_lower_request_cannot_be_undone() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("shrinking").limit("8Gi").start()?;
    pod.fraction("Enforced")?;
    assert!(screen(&cluster, "resize shrinking --request 7Gi")?.starts_with("Granted"));
    give_role(&cluster, "eddy", "edit")?;
    wait_for_text(&cluster, "resize shrinking --limit 7Gi --as=eddy", "Granted")?;
    let lowered = screen(&cluster, "resize shrinking --limit 4Gi --as=eddy")?;
    assert!(
        lowered.starts_with("warning: this lowers the request to 4Gi") && lowered.ends_with("exit 0"),
        "{lowered}"
    );
    let edit = "kubectl annotate --as=eddy pod shrinking --overwrite nvidia.com/container.main.gpu-memory.request=2Gi 2>&1";
    assert!(cluster.command("sh").args(["-c", edit]).read()?.contains("Warning: you cannot undo"));
    Ok(())
}
