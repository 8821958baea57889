//! The `Driver` back end: the limit that r615 and later keep on a cgroup, from a container's start to its end.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use aliquot_crds::Mebibytes;
use aliquot_nri::Container;
use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::{
    Agent, adjustment,
    grant::Grant,
    node::log_failure,
    nvml::{CgroupLimit, Sizes},
};
use crate::{
    files,
    hook::{self, LIMIT_SET, LimitRequest},
};

const LONGEST_REQUEST: u64 = 8192;
const SOCKET_CHECK: Duration = Duration::from_secs(2);
const CONCURRENT_HOOKS: usize = 16;
/// The runtime is waiting for us meanwhile, and removes the cgroup next.
const RELEASE_DEADLINE: Duration = Duration::from_millis(100);

/// The hook asks the agent rather than load NVML itself, because a containerized driver's library is not on the node.
pub(super) async fn answer_hooks(agent: &Agent) -> anyhow::Result<()> {
    let socket = agent.node.lock().store.agent_socket();
    let until_deleted = async || {
        // Its folder is put back by the upkeep.
        while socket.exists() || !socket.with_file_name("").exists() {
            tokio::time::sleep(SOCKET_CHECK).await;
        }
    };
    loop {
        tokio::select! {
            biased;
            result = listen(agent, &socket) => return result,
            () = until_deleted() => {}
        }
    }
}

async fn listen(agent: &Agent, socket: &Path) -> anyhow::Result<()> {
    files::ignore_missing(fs::remove_file(socket))?;
    let listener =
        UnixListener::bind(socket).with_context(|| format!("cannot listen at {}", socket.display()))?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    let hooks = stream::repeat(()).then(|()| listener.accept());
    let answer = |(mut hook, _): (UnixStream, _)| async move {
        let result = set_first_limit(agent, &mut hook).await;
        // A hook that has gone has failed its container already.
        _ = hook
            .write_all(result.map_or_else(|error| format!("{error:#}"), |()| LIMIT_SET.into()).as_bytes())
            .await;
        Ok(())
    };
    Ok(hooks.try_for_each_concurrent(CONCURRENT_HOOKS, answer).await?)
}

async fn set_first_limit(agent: &Agent, hook: &mut UnixStream) -> anyhow::Result<()> {
    let mut text = vec![];
    hook.take(LONGEST_REQUEST).read_to_end(&mut text).await?;
    let LimitRequest { container_id, cgroup } = serde_json::from_slice(&text)?;
    let grant = agent.node.lock().held().find(|held| held.0 == container_id).map(|held| held.1.clone());
    let grant = grant.context("the agent has no grant for this container")?;

    let limit = limit_on(agent, &cgroup, &grant);
    let wanted = sizes(&grant);
    ensure!(
        agent.nvml.call(move |nvml| limit.set(nvml, wanted)).await?,
        "the driver accepted the limit, but does not show it"
    );
    agent.node.update(|node| node.amend(&grant.key, |grant| grant.cgroup = Some(cgroup)));
    Ok(())
}

/// Carries resizes to the driver.
#[derive(Default)]
pub(super) struct Keeper {
    /// By cgroup.
    in_force: BTreeMap<String, (Mebibytes, Mebibytes)>,
}

impl Keeper {
    pub(super) async fn catch_up(&mut self, agent: &Agent) {
        let with_cgroup = |(_, grant): (_, &Grant)| Some((grant.cgroup.clone()?, grant.clone()));
        let grants: BTreeMap<_, _> = agent.node.lock().held().filter_map(with_cgroup).collect();
        self.in_force.retain(|cgroup, sizes| {
            grants.get(cgroup).is_some_and(|grant| (grant.request, grant.limit) == *sizes)
        });
        for (cgroup, grant) in grants {
            if self.in_force.contains_key(&cgroup) {
                continue;
            }
            let (limit, wanted) = (limit_on(agent, &cgroup, &grant), sizes(&grant));
            match agent.nvml.call(move |nvml| limit.set(nvml, wanted)).await {
                Ok(true) => _ = self.in_force.insert(cgroup, (grant.request, grant.limit)),
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(pod = grant.key.pod, "cannot change the driver's limit: {error:#}");
                }
            }
        }
    }
}

/// Gives back a stopped container's reservation, which its cgroup's ancestors would otherwise keep.
pub(super) fn release(agent: &Agent, grant: &Grant) {
    if let Some(cgroup) = &grant.cgroup {
        let (limit, unreserved) = (limit_on(agent, cgroup, grant), Sizes { soft: 0, ..sizes(grant) });
        let released = agent.nvml.call_briefly(RELEASE_DEADLINE, move |nvml| limit.set(nvml, unreserved));
        log_failure(released.map(drop).context("cannot release a reservation in the driver"));
    }
}

/// The cgroup of a running container whose grant was lost, if the driver holds its limit.
pub(super) fn recover_cgroup(agent: &Agent, container: &Container) -> Option<String> {
    if !adjustment::has_driver_limit(container) {
        return None;
    }
    // From inside our pod its path reads `../../rest`: the start is missing.
    let relative = hook::cgroup_of(&container.pid.to_string()).ok()?;
    let (root, rest) = (&agent.options.cgroup_folder, relative.trim_start_matches("../"));
    let mut folders = VecDeque::from([root.clone()]);
    while let Some(folder) = folders.pop_front() {
        if folder.join(rest).is_dir() {
            return Some(folder.join(rest).strip_prefix(root).ok()?.to_str()?.into());
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    None
}

fn limit_on(agent: &Agent, cgroup: &str, grant: &Grant) -> CgroupLimit {
    CgroupLimit { folder: agent.options.cgroup_folder.join(cgroup), gpus: grant.gpus.clone() }
}

fn sizes(grant: &Grant) -> Sizes {
    // Nothing is reserved for a container that KAI did not book.
    Sizes { soft: if grant.gpus.is_empty() { 0 } else { grant.request.bytes() }, hard: grant.limit.bytes() }
}
