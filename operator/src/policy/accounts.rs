//! What each namespace's pods and claims ask for, as the leader's watches have shown it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    time::{Duration, Instant},
};

use aliquot_crds::policy::{ChargedKind, Reservation};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{ResourceExt, runtime::watcher::Event};

use super::demand::Demand;

/// How long a deleted object's UID is remembered. It must be longer than a reservation lasts.
const DELETION_RETENTION: Duration = Duration::from_mins(2);
const POD_CLAIM_NAME: &str = "resource.kubernetes.io/pod-claim-name";

#[derive(Default)]
pub(crate) struct Accounts {
    pub(crate) pods: Index,
    pub(super) claims: Index,
}

/// One namespace's entries, by UID.
#[derive(Clone, Copy)]
pub(super) struct Account<'a> {
    pub(super) pods: &'a Entries,
    pub(super) claims: &'a Entries,
}

type Entries = BTreeMap<String, Entry>;

#[derive(Default)]
pub(crate) struct Index {
    /// By namespace. `None` until the first list is complete.
    current: Option<HashMap<String, Entries>>,
    listing: HashMap<String, Entries>,
    /// The UIDs of recently deleted objects. An object can be created and deleted between two counts, and its
    /// reservation must still end.
    deleted: HashMap<String, Instant>,
    changed: BTreeSet<String>,
}

pub(super) struct Entry {
    version: u64,
    pub(super) demand: Demand,
    pub(super) made_for: Option<MadeFor>,
}

/// The pod for which Kubernetes made a claim from a template, and the claim's name in that pod.
pub(crate) struct MadeFor {
    pub(crate) pod_name: String,
    pub(crate) pod_uid: String,
    pub(crate) name: String,
}

impl MadeFor {
    pub(crate) fn of(claim: &ResourceClaim) -> Option<Self> {
        let pod = claim.owner_references().iter().find(|owner| owner.kind == "Pod")?;
        let name = claim.annotations().get(POD_CLAIM_NAME)?.clone();
        Some(Self { pod_name: pod.name.clone(), pod_uid: pod.uid.clone(), name })
    }
}

impl Accounts {
    pub(super) fn are_complete(&self) -> bool {
        self.pods.current.is_some() && self.claims.current.is_some()
    }

    pub(super) fn of(&self, namespace: &str) -> Account<'_> {
        Account { pods: self.pods.of(namespace), claims: self.claims.of(namespace) }
    }

    /// Whether the watches have shown what became of the write that was admitted.
    pub(super) fn have_seen(&self, namespace: &str, reservation: &Reservation) -> bool {
        let index = if reservation.kind == ChargedKind::Pod { &self.pods } else { &self.claims };
        let entry = index.of(namespace).get(&reservation.uid);
        index.deleted.contains_key(&reservation.uid)
            || entry.is_some_and(|entry| is_after(entry.version, reservation))
    }

    /// The namespaces that have changed since the last call.
    pub(super) fn take_changed(&mut self) -> BTreeSet<String> {
        let mut changed = BTreeSet::new();
        for index in [&mut self.pods, &mut self.claims] {
            index.deleted.retain(|_, at| at.elapsed() < DELETION_RETENTION);
            changed.append(&mut index.changed);
        }
        changed
    }
}

impl Index {
    /// For a cluster that has no such objects.
    pub(super) fn empty() -> Self {
        Self { current: Some(HashMap::new()), ..Self::default() }
    }

    pub(crate) fn apply<K: ResourceExt>(
        &mut self,
        event: &Event<K>,
        read: impl Fn(&K) -> (Demand, Option<MadeFor>),
    ) {
        let put = |all: &mut HashMap<String, Entries>, object: &K| {
            let (demand, made_for) = read(object);
            let entry = Entry { version: version(object.resource_version().as_deref()), demand, made_for };
            all.entry(object.namespace().unwrap_or_default())
                .or_default()
                .insert(object.uid().unwrap_or_default(), entry);
        };
        match (event, &mut self.current) {
            (Event::Init, _) => self.listing.clear(),
            (Event::InitApply(object), _) => put(&mut self.listing, object),
            (Event::InitDone, current) => {
                self.changed
                    .extend(current.iter().flatten().chain(&self.listing).map(|(name, _)| name.clone()));
                *current = Some(mem::take(&mut self.listing));
            }
            (Event::Apply(object), Some(current)) => {
                put(current, object);
                self.changed.extend(object.namespace());
            }
            (Event::Delete(object), Some(current)) => {
                let (namespace, uid) =
                    (object.namespace().unwrap_or_default(), object.uid().unwrap_or_default());
                let mut entries = current.remove(&namespace).unwrap_or_default();
                entries.remove(&uid);
                current.extend((!entries.is_empty()).then(|| (namespace.clone(), entries)));
                self.deleted.insert(uid, Instant::now());
                self.changed.insert(namespace);
            }
            (Event::Apply(_) | Event::Delete(_), None) => {}
        }
    }

    fn of(&self, namespace: &str) -> &Entries {
        static NONE: Entries = BTreeMap::new();
        self.current.as_ref().and_then(|all| all.get(namespace)).unwrap_or(&NONE)
    }
}

/// Whether the stored version already shows the outcome of the reserved write. An edit either is the next write of
/// its object or fails, so any later version does.
pub(super) fn is_after(stored: u64, reservation: &Reservation) -> bool {
    stored > version(reservation.replaces.as_deref())
}

/// The API server's versions of one kind of object are increasing numbers.
pub(super) fn version(text: Option<&str>) -> u64 {
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}
