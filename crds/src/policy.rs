//! `GpuFractionPolicy`: what the pods of one namespace may ask for.

use std::{iter::Sum, ops::Add, str::FromStr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{ComputeClass, ComputeMode, Mebibytes};

/// The rules. Every field is optional, and all policies of a namespace apply.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuFractionPolicy",
    plural = "gpufractionpolicies",
    doc = "Defaults, maximums and a quota for the GPU fractions of one namespace.",
    namespaced,
    status = "GpuFractionPolicyStatus",
    shortname = "gpufp",
    category = "aliquot",
    printcolumn(name = "Requests", type_ = "string", json_path = ".status.used.request"),
    printcolumn(name = "Request-Quota", type_ = "string", json_path = ".status.quota.request"),
    printcolumn(name = "Limits", type_ = "string", json_path = ".status.used.limit"),
    printcolumn(name = "Limit-Quota", type_ = "string", json_path = ".status.quota.limit"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].message",
        priority = "1"
    )
)]
pub struct GpuFractionPolicySpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Defaults>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Maximums>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed: Option<Allowed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<Quota>,
}

/// What a new fractional container gets if its pod does not say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Defaults {
    /// The compute mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<ComputeMode>,
    /// The compute share, such as 10% or 0.1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "share")]
    pub share: Option<Unparsed>,
    /// The compute limit, such as 50% or 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "share")]
    pub compute_limit: Option<Unparsed>,
    /// What happens to a burst when the room is needed: evict or spill.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub reclaim: Option<Unparsed>,
}

/// The most that one container may ask for, on each of its GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Maximums {
    /// The largest request, such as 16Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "size")]
    pub request: Option<Unparsed>,
    /// The largest limit, such as 40Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "size")]
    pub limit: Option<Unparsed>,
    /// The largest compute share, such as 50% or 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "share")]
    pub share: Option<Unparsed>,
    /// The largest compute limit, such as 50% or 0.5. A container with none gets this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "share")]
    pub compute_limit: Option<Unparsed>,
}

/// The choices that a container may make.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Allowed {
    /// The compute modes. Without the list, all are allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modes: Option<Vec<ComputeMode>>,
    /// The compute classes. Without the list, all are allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_classes: Option<Vec<ComputeClass>>,
}

/// The most that the namespace's pods and claims may ask for together, over all their GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Quota {
    /// The sum of the requests, such as 64Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "size")]
    pub request: Option<Unparsed>,
    /// The sum of the limits, such as 160Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "size")]
    pub limit: Option<Unparsed>,
}

/// A figure as its author wrote it, quoted or not. It is parsed later, so that a bad one gets the advice that a bad
/// annotation gets, and never makes the policy unreadable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unparsed(Value);

impl Unparsed {
    pub fn text(&self) -> String {
        self.0.as_str().map_or_else(|| self.0.to_string(), |text| text.trim().into())
    }

    pub fn parse<T: FromStr>(&self) -> Result<T, T::Err> {
        self.text().parse()
    }
}

fn size(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-int-or-string": true })
}

/// A CRD has no other way to take both `0.25` and `25%`.
fn share(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
}

/// Whether the policy is in force, and how much of its quota is used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuFractionPolicyStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The quota in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<Bounds>,
    /// What the namespace is charged, reservations included. Only a policy with a quota has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used: Option<Charge>,
    /// The size of the cluster's largest GPU. A portion is charged as that part of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest_gpu: Option<Mebibytes>,
    /// The pods and claims that were admitted, and that the operator has yet to see stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reservations: Vec<Reservation>,
    /// `Ready`: the policy is valid, and admission applies it.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Bounds {
    /// The bound on requests, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Mebibytes>,
    /// The bound on limits, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Mebibytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Charge {
    /// The sum of the requests.
    pub request: Mebibytes,
    /// The sum of the limits.
    pub limit: Mebibytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
    /// The kind of the object.
    pub kind: ChargedKind,
    /// The object's name.
    pub name: String,
    /// The object's UID.
    pub uid: String,
    /// For an edit, the resource version that it replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// All that the object is charged once it is stored.
    pub charge: Charge,
    /// When it was admitted.
    pub time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ChargedKind {
    Pod,
    ResourceClaim,
}

impl Charge {
    /// The larger of each figure.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self { request: self.request.max(other.request), limit: self.limit.max(other.limit) }
    }

    /// By how much each figure is above the other's.
    #[must_use]
    pub fn above(self, other: Self) -> Self {
        Self {
            request: self.request.saturating_sub(other.request),
            limit: self.limit.saturating_sub(other.limit),
        }
    }
}

impl Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let sum = |sizes: [Mebibytes; 2]| sizes.into_iter().sum();
        Self { request: sum([self.request, other.request]), limit: sum([self.limit, other.limit]) }
    }
}

impl Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), Add::add)
    }
}
