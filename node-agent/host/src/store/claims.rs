//! The files of prepared claims.
//!
//! Each claim is one CDI spec, which tells the container runtime what to add to the claim's containers, and carries
//! the claim itself for the next agent. A copy lies in the state folder, since a container cannot restart without it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use aliquot_crds::{dra::DRIVER, gate};
use aliquot_model::{Claim, RequestId};
use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{
    grants::{NOT_IN_CHARGE, OPEN_GATE},
    json,
};
use crate::{
    files::{self, ignore_missing},
    lock,
};

/// A container gets one empty mount under this folder for each claim request that it uses. The agent finds the claim
/// from these markers when NRI describes the container.
const MARKERS: &str = "/run/aliquot-claims";
const RECORD_KEY: &str = "aliquot.dev/claim";

pub struct ClaimFiles {
    folders: [PathBuf; 2],
    /// The empty folder that the marker mounts come from. A pod cannot mount it without a `hostPath`, so it cannot
    /// forge a marker.
    marker_source: PathBuf,
    /// What the folders should hold, by UID. `None` unless this agent is in charge of the node.
    claims: Mutex<Option<BTreeMap<String, Claim>>>,
}

impl ClaimFiles {
    pub fn new(state_folder: &Path, cdi_folder: &Path) -> Self {
        Self {
            folders: [state_folder.join("claims"), cdi_folder.into()],
            marker_source: state_folder.join(OPEN_GATE).join(gate::INNER_NAME),
            claims: Mutex::default(),
        }
    }

    /// The name by which the kubelet asks the runtime for a request's mounts.
    pub fn cdi_name(id: &RequestId) -> String {
        format!("{DRIVER}/claim={}", marker_name(id))
    }

    /// The request that a container's mount stands for, if it is one of ours. Only the end of the source counts,
    /// because a runtime may have resolved links in the rest.
    pub fn request_marked_by(source: &str, destination: &str) -> Option<RequestId> {
        let (claim_uid, request) = destination.strip_prefix(MARKERS)?.strip_prefix('/')?.split_once('_')?;
        let is_ours = Path::new(source).ends_with(Path::new(OPEN_GATE).join(gate::INNER_NAME));
        is_ours.then(|| RequestId { claim_uid: claim_uid.into(), request: request.into() })
    }

    /// Reads what the last agent left, from whichever copy is whole.
    pub fn load(&self) -> Vec<Claim> {
        let read = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(DRIVER)?;
            let spec: Value = serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?;
            json::decode::<Claim>(spec["annotations"][RECORD_KEY].as_str()?.as_bytes()).ok()
        };
        let entries = self.folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let mut claims = lock(&self.claims);
        let found = entries.filter_map(read).map(|claim| (claim.uid.clone(), claim));
        claims.insert(found.collect()).values().cloned().collect()
    }

    /// The next agent reads the files only once, so it would miss any change after this. A call of the kubelet that is
    /// still under way then fails, and the kubelet repeats it with that agent.
    pub fn close(&self) {
        *lock(&self.claims) = None;
    }

    pub fn save(&self, claim: Claim) -> anyhow::Result<()> {
        self.change(|claims| self.write(&claim).map(|()| _ = claims.insert(claim.uid.clone(), claim)))
    }

    pub fn remove(&self, uid: &str) -> anyhow::Result<()> {
        self.change(|claims| {
            claims.remove(uid);
            self.paths(uid)?.iter().try_for_each(|path| {
                ignore_missing(fs::remove_file(path))
                    .with_context(|| format!("cannot remove {}", path.display()))
            })
        })
    }

    /// Writes again each file that does not say what it should.
    pub fn repair(&self) -> anyhow::Result<()> {
        self.change(|claims| {
            claims.values().try_for_each(|claim| self.write(claim))?;
            Ok(ignore_missing(files::remove_unfinished(&self.folders[0]))?)
        })
    }

    fn change(
        &self,
        change: impl FnOnce(&mut BTreeMap<String, Claim>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        change(lock(&self.claims).as_mut().context(NOT_IN_CHARGE)?)
    }

    fn write(&self, claim: &Claim) -> anyhow::Result<()> {
        let text = serde_json::to_vec(&self.spec(claim)?)?;
        self.paths(&claim.uid)?.iter().try_for_each(|path| json::write_text_if_different(path, &text))
    }

    fn paths(&self, uid: &str) -> anyhow::Result<[PathBuf; 2]> {
        ensure!(!uid.contains(['/', '_']), "{uid:?} is not a UID");
        Ok(self.folders.each_ref().map(|folder| folder.join(format!("{DRIVER}-{uid}.json"))))
    }

    fn spec(&self, claim: &Claim) -> anyhow::Result<Value> {
        let mount = |source: &Path, path: &str| json!({ "hostPath": source, "containerPath": path, "options": ["bind", "ro"] });
        let names: BTreeSet<_> = claim.bookings.iter().map(|booking| marker_name(&booking.id)).collect();
        let devices = names.iter().map(|name| {
            json!({ "name": name, "containerEdits": { "mounts": [mount(&self.marker_source, &format!("{MARKERS}/{name}"))] } })
        });
        // The gate is here too, because admission gives none to a pod whose claim a user wrote.
        let gate = [
            mount(Path::new("/dev/null"), gate::OUTER_PATH),
            mount(&self.marker_source, &format!("{}/{}", gate::OUTER_PATH, gate::INNER_NAME)),
        ];
        Ok(json!({
            "cdiVersion": "0.6.0",
            "kind": format!("{DRIVER}/claim"),
            "annotations": { RECORD_KEY: String::from_utf8(json::encode(claim)?)? },
            "devices": devices.collect::<Value>(),
            // This overrides the image and the pod. The agent names the GPUs when it has granted them.
            "containerEdits": { "env": ["NVIDIA_VISIBLE_DEVICES=void"], "mounts": gate },
        }))
    }
}

fn marker_name(id: &RequestId) -> String {
    format!("{}_{}", id.claim_uid, id.request)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    // Never edit this: nodes hold records like it, and every later release must read them.
    const CLAIM_IN_FORMAT_1: &str = r#"{
        "format": 1, "uid": "0a1b", "namespace": "team", "name": "own", "mode": "sm-sharing", "deviceKind": "nvidia.com/gpu",
        "bookings": [{ "claimUid": "0a1b", "request": "gpu-0", "claimName": "own", "gpu": "GPU-1", "memory": "8Gi", "computePercent": 25 }]
    }"#;

    fn claim() -> Claim {
        json::decode(CLAIM_IN_FORMAT_1.as_bytes()).unwrap()
    }

    /// The files as an agent has them that has just taken charge, and the claims that it found.
    fn next_agent(node: &TempDir) -> (ClaimFiles, Vec<Claim>) {
        let files = ClaimFiles::new(node.path(), &node.path().join("cdi"));
        let claims = files.load();
        (files, claims)
    }

    #[test]
    fn either_copy_brings_a_claim_back_and_a_removal_leaves_none() {
        let node = TempDir::new().unwrap();
        let (first, _) = next_agent(&node);
        first.save(claim()).unwrap();
        for damaged in first.paths("0a1b").unwrap() {
            fs::write(damaged, "{").unwrap();
            let (files, claims) = next_agent(&node);
            assert_eq!(claims, [claim()]);
            files.repair().unwrap();
        }
        next_agent(&node).0.remove("0a1b").unwrap();
        assert_eq!(next_agent(&node).1, []);
    }

    #[test]
    fn an_agent_that_has_handed_over_neither_prepares_nor_releases_nor_restores_a_claim() {
        let node = TempDir::new().unwrap();
        let (old, _) = next_agent(&node);
        old.save(claim()).unwrap();
        old.close();
        old.save(Claim { uid: "late".into(), ..claim() }).unwrap_err();
        old.remove("0a1b").unwrap_err();
        let (new, claims) = next_agent(&node);
        assert_eq!(claims, [claim()]);

        new.remove("0a1b").unwrap();
        old.repair().unwrap_err();
        assert_eq!(next_agent(&node).1, []);
    }

    #[test]
    fn a_pods_own_volume_cannot_pass_for_a_claim() {
        let marked = |source| {
            ClaimFiles::request_marked_by(source, "/run/aliquot-claims/0a1b_gpu-0").map(|id| id.request)
        };
        assert_eq!(marked("/var/lib/aliquot/open-gate/agent-did-not-answer").as_deref(), Some("gpu-0"));
        assert_eq!(
            marked("/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/agent-did-not-answer"),
            None
        );
    }
}
