//! The webhooks, and the requests for which the API server calls each.
//!
//! Those that guard pods fail closed, so their conditions match only requests that concern a fraction.

use std::collections::BTreeSet;

use aliquot_crds::{
    ComputeMode, GpuFractioningConfig, GpuNode,
    annotations::{
        GPU_COUNT, GPU_GROUP_LABEL, KAI_CONTAINER_KEY, KAI_KEYS, KAI_LIMIT_KEYS, MODE, OWN_PREFIXES,
    },
    config::{self, DraConfig},
    dra::{EXTENDED_RESOURCE, class_of},
};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{NAME, certificates::Certificates, gate};
use crate::{cluster::MANAGER, daemons::Daemon};

/// CEL: the key `k` could be a near miss of ours. The operator looks more closely.
const RESEMBLES_OURS: &str = "k.matches('(?i)gpu|gup|aliq|^compute|^reclaim|fraction|^g?p?u?.?memory')";
const NEW_ANNOTATIONS: &str = "object.metadata.?annotations.orValue({})";
const OLD_ANNOTATIONS: &str = "oldObject.metadata.?annotations.orValue({})";

pub(super) struct Webhooks<'a> {
    pub(super) prefix: &'a str,
    pub(super) dra: &'a DraConfig,
    pub(super) namespace: &'a str,
    pub(super) certificates: &'a Certificates,
    /// Any pod can reach our port, so the paths for removal and usage end in the UID of our Secret. Learning it takes
    /// the right to read that Secret or the webhook configuration. Those two webhooks must fail open, because the
    /// error of a webhook that fails closed shows its path to the user.
    pub(super) secret_uid: &'a str,
    /// The namespaces that have a `GpuFractionPolicy`.
    pub(super) with_policy: BTreeSet<String>,
}

impl Webhooks<'_> {
    pub(super) fn mutating(&self) -> Vec<Value> {
        let mut gate = self.webhook("gate", "/mutate", "CREATE", &["pods"], &self.asks(NEW_ANNOTATIONS));
        gate["reinvocationPolicy"] = "IfNeeded".into();
        let changes_spec = format!("{} && object.spec != oldObject.spec", self.asks(OLD_ANNOTATIONS));
        let mut reapply = self.webhook("reapply", "/mutate", "UPDATE", &["pods"], &changes_spec);
        // It only spares the user a refusal by the API server, so an outage need not hold up any edit.
        reapply["failurePolicy"] = "Ignore".into();
        let mut usage = self.optional("usage", &format!("/usage/{}", self.secret_uid), "true");
        usage["rules"] = json!([rule("aliquot.dev", &["CREATE"], &["gpuusagereviews"])]);
        [gate, reapply, usage].into_iter().chain(self.runtime_class()).collect()
    }

    /// Gives NVIDIA's runtime class to pods that use our GPUs without annotations. It also matches unrelated pods, so
    /// it fails open. During an outage, a pod that needs the class finds no GPU and does not start.
    fn runtime_class(&self) -> Option<Value> {
        let mut wants_device = "has(object.spec.resourceClaims)".to_owned();
        if self.dra.extended_resource {
            let containers = "(object.spec.containers + object.spec.?initContainers.orValue([]))";
            wants_device = format!(
                "{wants_device} || {containers}.exists(c, '{EXTENDED_RESOURCE}' in c.?resources.?limits.orValue({{}}))"
            );
        }
        let condition = format!("!has(object.spec.runtimeClassName) && ({wants_device})");
        let mut webhook = self.webhook("runtime-class", "/mutate", "CREATE", &["pods"], &condition);
        webhook["failurePolicy"] = "Ignore".into();
        (self.dra.enabled && self.dra.needs_nvidia_runtime()).then_some(webhook)
    }

    pub(super) fn validating(&self) -> Vec<Value> {
        let names_gate =
            |list: &str| format!("{list}.orValue([]).exists(v, v.name in {})", json!(gate::VOLUMES));
        let created = format!("{} || {}", self.asks(NEW_ANNOTATIONS), names_gate("object.?spec.?volumes"));
        let debugged = format!(
            "object.spec.?ephemeralContainers.orValue([]).exists(c, {})",
            names_gate("c.?volumeMounts")
        );
        let mut for_pods = [
            // A binding's annotations are copied to its pod, and a status update can change them too.
            self.webhook("creation", "/validate", "CREATE", &["pods", "pods/binding", "bindings"], &created),
            self.webhook("edit", "/validate", "UPDATE", &["pods", "pods/status"], &self.edits_fraction()),
            self.webhook("debug", "/validate", "UPDATE", &["pods/ephemeralcontainers"], &debugged),
        ];
        // They reserve quota.
        for webhook in &mut for_pods {
            webhook["sideEffects"] = "NoneOnDryRun".into();
        }
        // A bad policy that gets past this refuses pods, and its status says why.
        let mut policy =
            self.optional("policy", "/policy", "oldObject == null || object.?spec != oldObject.?spec");
        policy["rules"] = json!([rule("aliquot.dev", &["CREATE", "UPDATE"], &["gpufractionpolicies"])]);
        let others = [self.removal(), policy, self.spelling(), self.workloads()];
        for_pods.into_iter().chain(others).chain(self.claims()).collect()
    }

    /// Only namespaces with a policy are matched, so that an outage stops no claim elsewhere.
    fn claims(&self) -> Option<Value> {
        let classes = json!([ComputeMode::TimeSlicing, ComputeMode::SmSharing].map(class_of));
        let is_ours = format!(
            "object.spec.?devices.?requests.orValue([]).exists(r, r.?exactly.?deviceClassName.orValue('') in {classes} \
             || r.?firstAvailable.orValue([]).exists(one, one.deviceClassName in {classes}))"
        );
        let mut webhook = self.webhook("claim", "/claim", "CREATE", &["resourceclaims"], &is_ours);
        webhook["rules"][0]["apiGroups"] = json!(["resource.k8s.io"]);
        webhook["sideEffects"] = "NoneOnDryRun".into();
        let in_namespaces =
            json!({ "key": "kubernetes.io/metadata.name", "operator": "In", "values": self.with_policy });
        webhook["namespaceSelector"] = json!({ "matchExpressions": [in_namespaces] });
        (self.dra.enabled && !self.with_policy.is_empty()).then_some(webhook)
    }

    /// Called for a pod's new keys that resemble ours. Controllers are left out, since nobody reads their warnings.
    fn spelling(&self) -> Value {
        let has_new = |map: &str, more: &str| {
            format!(
                "object.metadata.?{map}.orValue({{}}).exists(k, {RESEMBLES_OURS} && {more} \
                 && (oldObject == null || !(k in oldObject.metadata.?{map}.orValue({{}}))))"
            )
        };
        let condition = format!(
            "!request.userInfo.username.startsWith('system:serviceaccount:kube-system:') && ({} || {})",
            has_new("annotations", &format!("!{}", self.is_our_key())),
            has_new("labels", &format!("!k.startsWith('{GPU_GROUP_LABEL}')")),
        );
        let mut webhook = self.optional("spelling", "/advise", &condition);
        webhook["rules"] = json!([rule("", &["CREATE", "UPDATE"], &["pods"])]);
        webhook["timeoutSeconds"] = 2.into();
        webhook
    }

    fn workloads(&self) -> Value {
        let maps = [
            "metadata",
            "spec.?jobTemplate.?metadata",
            "spec.?template.?metadata",
            "spec.?jobTemplate.?spec.?template.?metadata",
        ]
        .map(|metadata| {
            format!("object.{metadata}.?annotations.orValue({{}}), object.{metadata}.?labels.orValue({{}})")
        });
        let condition = format!(
            "!request.userInfo.username.startsWith('system:serviceaccount:kube-system:') && [{}].exists(m, m.exists(k, {RESEMBLES_OURS} || {}))",
            maps.join(", "),
            self.is_our_key()
        );
        let mut webhook = self.optional("workloads", "/advise", &condition);
        webhook["rules"] = json!([
            rule(
                "apps",
                &["CREATE", "UPDATE"],
                &["daemonsets", "deployments", "replicasets", "statefulsets"]
            ),
            rule("batch", &["CREATE", "UPDATE"], &["cronjobs", "jobs"]),
        ]);
        webhook["timeoutSeconds"] = 2.into();
        webhook
    }

    /// A webhook that fails open. The caller must set its rules.
    fn optional(&self, name: &str, path: &str, condition: &str) -> Value {
        let mut webhook = self.webhook(name, path, "", &[], condition);
        webhook["failurePolicy"] = "Ignore".into();
        webhook
    }

    /// Called before the deletion of any object that the operator needs in order to clear the node conditions.
    fn removal(&self) -> Value {
        let namespace = self.namespace;
        let rbac = "rbac.authorization.k8s.io";
        let mut parts = vec![
            ("", "namespaces", "", namespace),
            ("", "serviceaccounts", namespace, MANAGER),
            ("", "services", namespace, NAME),
            ("apps", "deployments", namespace, MANAGER),
            (rbac, "clusterroles", "", MANAGER),
            (rbac, "clusterrolebindings", "", MANAGER),
            (rbac, "roles", namespace, MANAGER),
            (rbac, "rolebindings", namespace, MANAGER),
            ("gpu-fractioning.kai.scheduler", "gpufractioningconfigs", "", config::NAME),
            ("apiextensions.k8s.io", "customresourcedefinitions", "", GpuFractioningConfig::crd_name()),
            ("apiextensions.k8s.io", "customresourcedefinitions", "", GpuNode::crd_name()),
        ];
        // A deletion that is refused because pods hold claims must leave the agents able to work.
        if self.dra.enabled {
            let [agent, mps] = [Daemon::Agent, Daemon::Mps].map(Daemon::name);
            parts.extend([
                ("", "serviceaccounts", namespace, agent),
                ("", "serviceaccounts", namespace, mps),
                (rbac, "clusterroles", "", agent),
                (rbac, "clusterrolebindings", "", agent),
            ]);
        }
        parts.sort_unstable();
        let paths: Vec<_> = parts
            .iter()
            .map(|(_, resource, namespace, name)| format!("{resource}/{namespace}/{name}"))
            .collect();
        let condition = format!(
            "request.resource.resource + '/' + oldObject.metadata.?namespace.orValue('') + '/' + oldObject.metadata.name in {}",
            json!(paths)
        );
        let mut webhook = self.optional("removal", &format!("/removal/{}", self.secret_uid), &condition);
        let mut rules: Vec<_> =
            parts.iter().map(|&(group, resource, ..)| rule(group, &["DELETE"], &[resource])).collect();
        rules.dedup();
        webhook["rules"] = rules.into();
        webhook["sideEffects"] = "NoneOnDryRun".into();
        // Long enough for another replica to take over from a leader that has died.
        webhook["timeoutSeconds"] = 25.into();
        webhook
    }

    fn webhook(&self, name: &str, path: &str, operation: &str, resources: &[&str], condition: &str) -> Value {
        json!({
            "name": format!("{name}.aliquot.dev"),
            "clientConfig": {
                "service": { "namespace": self.namespace, "name": NAME, "path": path, "port": 443 },
                "caBundle": self.certificates.bundle(),
            },
            "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources }],
            "matchConditions": [{ "name": "fraction", "expression": condition }],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 5,
        })
    }

    /// CEL: the annotation key `k` is one that Aliquot reads.
    fn is_our_key(&self) -> String {
        let starts = [self.prefix]
            .into_iter()
            .chain(OWN_PREFIXES)
            .map(|start| format!("k.startsWith({})", json!(start)));
        format!("({} || k in {})", starts.collect::<Vec<_>>().join(" || "), json!(KAI_KEYS))
    }

    /// CEL: these annotations ask for a fraction or a device. KAI's reservation pods carry a mode alone.
    fn asks(&self, annotations: &str) -> String {
        format!("{annotations}.exists(k, {} && !k.endsWith('.{MODE}'))", self.is_our_key())
    }

    /// CEL: the update changes one of our annotations, or something else from which KAI works out a booking.
    fn edits_fraction(&self) -> String {
        let (new, old) = (NEW_ANNOTATIONS, OLD_ANNOTATIONS);
        let [new_labels, old_labels] =
            ["object", "oldObject"].map(|pod| format!("{pod}.metadata.?labels.orValue({{}})"));
        let differs = |one: &str, other: &str, keys: &str| {
            format!("{one}.exists(k, {keys} && {one}[?k] != {other}[?k])")
        };
        let ours = self.is_our_key();
        let group = differs(&old_labels, &new_labels, &format!("k.startsWith('{GPU_GROUP_LABEL}')"));
        let others = json!([GPU_COUNT, KAI_CONTAINER_KEY, KAI_LIMIT_KEYS[0], KAI_LIMIT_KEYS[1]]);
        let of_kai = format!("(k in {others} || k.endsWith('.gpu-memory.portion.limit'))");
        format!(
            "{} || {} || (({group} || {} || {}) && {})",
            differs(new, old, &ours),
            differs(old, new, &ours),
            differs(new, old, &of_kai),
            differs(old, new, &of_kai),
            self.asks(old)
        )
    }
}

fn rule(group: &str, operations: &[&str], resources: &[&str]) -> Value {
    json!({ "apiGroups": [group], "apiVersions": ["*"], "operations": operations, "resources": resources })
}
