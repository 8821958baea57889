//! What containerd's log says of a container's start.

use anyhow::Context;
use testbed::Cluster;

use crate::books::Holding;

/// A kubelet that exits while it starts a container cancels the call. containerd then kills that container, although
/// its program may already be on a GPU. It logs this only after the kill, so the answer has to be waited for.
pub(crate) fn was_cancelled(cluster: &Cluster, holding: &Holding) -> bool {
    let daemon = format!("containerd{}", holding.node);
    let read =
        || cancelled_in(&cluster.daemon_log(&daemon)?, &holding.cgroup).context("its log has no result");
    testbed::until("containerd has answered for the container's start", read).unwrap_or(false)
}

/// Returns `None` while the start is under way.
fn cancelled_in(log: &str, cgroup: &str) -> Option<bool> {
    let container = cgroup.trim().rsplit('/').next()?;
    let result = format!(r#"StartContainer for \"{container}\" "#);
    let cancellation = format!(r#"failed to start containerd task \"{container}\": context canceled"#);
    log.lines().find(|line| line.contains(&result)).map(|line| line.contains(&cancellation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cancelled_start_of_that_container_counts() {
        let log = r#"
            level=info msg="StartContainer for \"aa\""
            level=info msg="StartContainer for \"bb\" returns successfully"
            level=error msg="StartContainer for \"cc\" failed" error="NRI container start failed: refused"
            level=error msg="StartContainer for \"dd\" failed" error="failed to start containerd task \"dd\": context canceled"
        "#;
        let results =
            ["aa", "bb", "cc", "dd"].map(|id| cancelled_in(log, &format!("0::/node1/k8s.io/{id}\n")));
        assert_eq!(results, [None, Some(false), Some(false), Some(true)]);
    }
}
