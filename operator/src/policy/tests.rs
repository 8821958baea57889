use aliquot_crds::{
    Mebibytes,
    annotations::DEFAULT_PREFIX,
    config::ConfigSpec,
    dra::Shape,
    policy::{Charge, ChargedKind, GpuFractionPolicyStatus, Reservation},
};
use k8s_openapi::{
    api::resource::v1::ResourceClaim, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};
use kube::runtime::watcher::Event;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, from_value, json};

use super::{
    Accounts, MadeFor,
    accounts::Index,
    demand::Demand,
    quota,
    rules::{self, Rules, Setting},
};
use crate::pod::PodOutline;

const GPU: Mebibytes = Mebibytes(80 << 10);
const SETTING: Setting = Setting { largest_gpu: Some(GPU), share_from_memory: false };

fn parse(spec: &Value) -> Result<Rules, String> {
    Rules::parse(&from_value(json!({ "metadata": { "name": "team" }, "spec": spec })).unwrap())
}

/// A pod for KAI. Its annotations are `key=value` words, in which `main` has short keys.
fn manifest(words: &str) -> Value {
    let annotation = |word: &str| {
        let (key, value) = word.split_once('=').unwrap();
        let key = match key {
            "request" | "limit" => format!("{DEFAULT_PREFIX}main.gpu-memory.{key}"),
            "mode" => format!("{DEFAULT_PREFIX}main.gpu-compute.mode"),
            "share" => "compute.aliquot.dev/main".into(),
            "compute-limit" | "compute-class" | "reclaim" => format!("{key}.aliquot.dev/main"),
            "gpus" => "gpu-fraction-num-devices".into(),
            _ => key.replace('@', DEFAULT_PREFIX),
        };
        (key, json!(value))
    };
    json!({
        "metadata": { "namespace": "n", "annotations": words.split_whitespace().map(annotation).collect::<Value>() },
        "spec": { "schedulerName": "kai-scheduler", "containers": [{ "name": "main" }], "initContainers": [{ "name": "init" }] },
    })
}

fn with_claim(mut pod: Value, name: &str, template: &str) -> Value {
    pod["spec"]["schedulerName"] = "default-scheduler".into();
    pod["spec"]["resourceClaims"] = json!([{ "name": name, "resourceClaimTemplateName": template }]);
    pod["spec"]["containers"][0]["resources"] = json!({ "claims": [{ "name": name }] });
    pod
}

fn demand(pod: Value) -> Demand {
    Demand::of_pod(&from_value(pod).unwrap(), DEFAULT_PREFIX)
}

fn shown(Charge { request, limit }: Charge) -> String {
    format!("{request} {limit}")
}

#[test]
fn every_way_of_asking_is_charged_for_each_gpu() {
    for (words, charge) in [
        ("limit=8Gi", "8Gi 8Gi"),
        ("request=2Gi", "2Gi 2Gi"),
        ("request=2Gi limit=8Gi gpus=3", "6Gi 24Gi"),
        ("gpu-memory=2048 gpu-memory.limit=8Gi", "2Gi 8Gi"),
        ("gpu-fraction=0.25", "20Gi 20Gi"),
        ("gpu-fraction=0.241 gpu-fraction.limit=0.5 gpus=2", "40Gi 80Gi"),
        ("gpu-fraction=2.5e-1 request=1Gi", "20Gi 20Gi"),
        ("gpu-fraction=0x1p-1", "80Gi 80Gi"),
        ("request=1Gi kai.scheduler/container.main.gpu-memory.portion.limit=0.5", "1Gi 40Gi"),
        ("limit=4Gi @init.gpu-memory.limit=6Gi", "6Gi 6Gi"),
        ("mode=sm-sharing", "0 0"),
    ] {
        assert_eq!(shown(demand(manifest(words)).charge(GPU)), charge, "{words}");
    }
    let mut ended = manifest("limit=8Gi");
    ended["status"]["phase"] = "Succeeded".into();
    assert_eq!(shown(demand(ended).charge(GPU)), "0 0");
    let lowered =
        with_claim(manifest("request=1Gi limit=10Gi"), "aliquot-main", "aliquot-8gi-time-slicing-2gpus");
    assert_eq!(shown(demand(lowered).charge(GPU)), "16Gi 20Gi");
    assert_eq!(
        shown(demand(with_claim(manifest("request=8Gi limit=10Gi"), "own", "own")).charge(GPU)),
        "0 2Gi"
    );
}

#[test]
fn a_claim_is_charged_the_most_that_it_could_book() {
    let ours = |memory: &str| json!({ "name": "a", "deviceClassName": "gpu.aliquot.dev", "capacity": { "requests": { "memory": memory } } });
    for (request, charge) in [
        (json!({ "exactly": ours("8Gi") }), "8Gi 8Gi"),
        (json!({ "exactly": { "deviceClassName": "gpu.aliquot.dev", "count": 2 } }), "160Gi 160Gi"),
        (json!({ "firstAvailable": [ours("1Gi"), ours("4Gi")] }), "4Gi 4Gi"),
        (json!({ "exactly": { "deviceClassName": "nic.example.com" } }), "0 0"),
    ] {
        let spec = from_value(json!({ "devices": { "requests": [request] } })).unwrap();
        assert_eq!(shown(Demand::of_claim(&spec).charge(GPU)), charge);
    }
}

#[test]
fn a_refusal_names_the_policy_and_the_figure_and_an_edit_that_asks_for_less_passes() {
    let max = json!({ "request": "16Gi", "limit": "40Gi", "share": 0.3 });
    let policy = parse(&json!({ "max": max, "allowed": { "modes": ["time-slicing"] } })).unwrap();
    for (before, after, refusal) in [
        ("", "request=16Gi limit=40Gi share=30% gpus=8", ""),
        (
            "",
            "limit=17Gi share=1%",
            "GpuFractionPolicy team: container main has a request of 17Gi, and max.request is 16Gi",
        ),
        ("", "gpu-fraction=0.25 share=1%", "20Gi, as its part of a GPU of 80Gi"),
        ("", "request=1Gi limit=41Gi share=1%", "max.limit is 40Gi"),
        ("", "limit=1Gi share=31%", "max.share is 30%"),
        ("limit=1Gi share=10%", "limit=1Gi", "has no share, which amounts to 50%"),
        ("", "limit=1Gi mode=sm-sharing", "use time-slicing"),
        ("limit=60Gi share=90% mode=sm-sharing", "limit=50Gi share=80% mode=sm-sharing", ""),
        ("request=1Gi limit=60Gi", "request=2Gi limit=60Gi", ""),
        ("request=1Gi limit=60Gi", "request=1Gi limit=61Gi", "max.limit"),
    ] {
        let said = policy
            .check(&demand(manifest(after)), &demand(manifest(before)), SETTING)
            .err()
            .unwrap_or_default();
        assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{after}: {said}");
    }
    let unknown = Setting { largest_gpu: None, ..SETTING };
    assert!(
        policy.check(&demand(manifest("gpu-fraction=0.9 share=1%")), &Demand::default(), unknown).is_err()
    );
}

#[test]
fn a_policy_bounds_the_compute_limit_and_the_class() {
    let spec = json!({ "max": { "computeLimit": "50%" }, "allowed": { "computeClasses": ["normal"] } });
    for (words, refusal) in [
        ("limit=1Gi compute-limit=50%", ""),
        ("limit=1Gi mode=sm-sharing share=40%", ""),
        ("limit=1Gi share=40%", "can use 100% of a GPU's compute, and max.computeLimit is 50%"),
        ("limit=1Gi compute-limit=51%", "max.computeLimit is 50%"),
        ("limit=1Gi compute-limit=10% compute-class=latency", "not in allowed.computeClasses"),
    ] {
        let checked = parse(&spec).unwrap().check(&demand(manifest(words)), &Demand::default(), SETTING);
        let said = checked.err().unwrap_or_default();
        assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{words}: {said}");
    }
}

#[test]
fn figures_are_read_as_users_write_them_and_a_bad_one_gets_the_fix() {
    let quota = parse(&json!({ "quota": { "request": 0, "limit": " 1.5Ti " } })).unwrap().quota.unwrap();
    assert_eq!((quota.request, quota.limit), (Some(Mebibytes(0)), Some(Mebibytes(1536 << 10))));
    for (spec, fix) in [
        (json!({ "max": { "limit": "16GB" } }), "write 16G or 16Gi"),
        (json!({ "quota": { "request": 64 } }), "spec.quota.request"),
        (json!({ "max": { "share": 50 } }), "write 50%"),
        (json!({ "max": { "share": "10%" }, "defaults": { "share": "20%" } }), "above the max.share"),
        (json!({ "allowed": { "modes": [] }, "defaults": { "mode": "sm-sharing" } }), "not in allowed.modes"),
    ] {
        assert!(parse(&spec).unwrap_err().contains(fix), "{fix}");
    }
}

#[test]
fn defaults_fill_only_what_is_missing_and_pass_every_maximum() {
    let (mode, low) = (json!({ "defaults": { "mode": "sm-sharing" } }), json!({ "max": { "share": "20%" } }));
    let share = json!({ "defaults": { "share": "30%" } });
    let options = json!({ "defaults": { "computeLimit": "40%", "reclaim": "Spill" } });
    for (specs, words, added) in [
        (&[&options][..], "limit=1Gi", "40% spill"),
        (&[&options], "limit=1Gi share=60% reclaim=evict", "60%"),
        (&[&share], "limit=1Gi compute-limit=10%", "10%"),
        (&[&mode, &share], "limit=1Gi", "sm-sharing 30%"),
        (&[&mode, &share], "limit=1Gi mode=time-slicing share=5%", ""),
        (&[&mode, &share], "", ""),
        (&[&share, &low], "gpu-fraction=0.5", "20%"),
        (&[&low], "limit=1Gi", "20%"),
        (&[&low, &mode], "limit=1Gi", "sm-sharing"),
    ] {
        let policies: Vec<_> = specs.iter().map(|spec| parse(spec).unwrap()).collect();
        let defaults =
            rules::defaults(&policies, &from_value(manifest(words)).unwrap(), &ConfigSpec::default());
        assert_eq!(
            defaults.into_iter().map(|(_, value)| value).collect::<Vec<_>>().join(" "),
            added,
            "{words}"
        );
    }
}

fn empty_accounts() -> Accounts {
    Accounts { pods: Index::empty(), claims: Index::empty() }
}

fn show_pod(accounts: &mut Accounts, event: &Event<PodOutline>) {
    accounts.pods.apply(event, |pod| (Demand::of_pod(pod, DEFAULT_PREFIX), None));
}

#[test]
fn a_pod_pays_for_one_claim_of_the_shape_that_admission_gave_it() {
    let mut pod = with_claim(manifest("limit=8Gi"), "aliquot-main", "aliquot-8gi-time-slicing");
    pod["metadata"]["uid"] = "pod".into();
    for (templates, used) in
        [(&["8gi"][..], "8Gi 8Gi"), (&["8gi", "8gi"], "16Gi 16Gi"), (&["9gi"], "17Gi 17Gi")]
    {
        let mut accounts = empty_accounts();
        show_pod(&mut accounts, &Event::Apply(from_value(pod.clone()).unwrap()));
        for (uid, size) in templates.iter().enumerate() {
            let metadata = json!({
                "namespace": "n", "uid": uid.to_string(),
                "annotations": { "resource.kubernetes.io/pod-claim-name": "aliquot-main" },
                "ownerReferences": [{ "apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "pod" }],
            });
            let template = Shape::of_template(&format!("aliquot-{size}-time-slicing")).unwrap().template();
            let claim: ResourceClaim =
                from_value(json!({ "metadata": metadata, "spec": template["spec"]["spec"] })).unwrap();
            accounts
                .claims
                .apply(&Event::Apply(claim), |claim| (Demand::of_claim(&claim.spec), MadeFor::of(claim)));
        }
        assert_eq!(shown(quota::count(accounts.of("n"), [].iter(), GPU)), used);
    }
}

/// One namespace with a quota of 10Gi, whose leader hears of each write late.
struct Namespace {
    rules: [Rules; 1],
    status: GpuFractionPolicyStatus,
    accounts: Accounts,
    unheard: std::collections::VecDeque<Event<PodOutline>>,
    /// Each stored pod's UID, version and size in Gi.
    stored: [Option<(u64, u64, u64)>; 4],
    version: u64,
}

impl Namespace {
    fn pod((uid, version, size): (u64, u64, u64)) -> PodOutline {
        let mut pod: PodOutline = from_value(manifest(&format!("limit={size}Gi"))).unwrap();
        (pod.metadata.uid, pod.metadata.resource_version) =
            (Some(uid.to_string()), Some(version.to_string()));
        pod
    }

    /// Creates or edits a pod, if admission lets it.
    fn write(&mut self, slot: usize, size: u64) {
        self.version += 1;
        let old = self.stored[slot];
        let new = (old.map_or(self.version, |old| old.0), self.version, size);
        let charge = |size| Charge { request: Mebibytes(size << 10), limit: Mebibytes(size << 10) };
        let before = old.map_or(0, |old| old.2);
        let wanted = Reservation {
            kind: ChargedKind::Pod,
            name: String::new(),
            uid: new.0.to_string(),
            replaces: old.map(|old| old.1.to_string()),
            charge: charge(size),
            time: Time(Timestamp::UNIX_EPOCH),
        };
        if size <= before || quota::reserve(&self.rules, &mut self.status, wanted, charge(before)).is_ok() {
            self.stored[slot] = Some(new);
            self.unheard.push_back(Event::Apply(Self::pod(new)));
        }
    }

    fn hear_one(&mut self) -> Option<()> {
        self.unheard.pop_front().map(|event| show_pod(&mut self.accounts, &event))
    }

    fn count(&mut self) {
        self.status.reservations.retain(|one| !self.accounts.have_seen("n", one));
        self.status.used = Some(quota::count(self.accounts.of("n"), self.status.reservations.iter(), GPU));
    }

    fn total(&self) -> Mebibytes {
        self.stored.iter().flatten().map(|pod| Mebibytes(pod.2 << 10)).sum()
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn the_quota_holds_however_late_the_leader_hears_and_all_of_it_returns(steps in vec((0..6_u8, 0..4_usize, 1..8_u64), 1..60)) {
        let mut namespace = Namespace {
            rules: [parse(&json!({ "quota": { "request": "10Gi" } })).unwrap()],
            status: GpuFractionPolicyStatus::default(),
            accounts: empty_accounts(),
            unheard: [].into(),
            stored: [None; 4],
            version: 0,
        };
        for (step, slot, size) in steps {
            match step {
                0..3 => namespace.write(slot, size),
                3 => namespace.unheard.extend(namespace.stored[slot].take().map(Namespace::pod).map(Event::Delete)),
                4 => _ = namespace.hear_one(),
                _ => namespace.count(),
            }
            prop_assert!(namespace.total() <= Mebibytes(10 << 10));
        }
        while namespace.hear_one().is_some() {}
        namespace.count();
        prop_assert_eq!((namespace.status.used.unwrap().request, namespace.status.reservations.len()), (namespace.total(), 0));
    }
}
