//! The custom resource definitions, as the chart's files.

use kube::CustomResourceExt;

use crate::{GpuFraction, GpuFractioningConfig, GpuNode};

const HEADER: &str = "# Generated from the aliquot-crds crate by `cargo xtask crds`. Do not edit.\n";

/// Each definition's file name and text.
pub fn definitions() -> Result<Vec<(String, String)>, serde_yaml::Error> {
    [GpuFractioningConfig::crd(), GpuNode::crd(), GpuFraction::crd()]
        .iter()
        .map(|crd| {
            Ok((format!("{}.yaml", crd.spec.names.plural), HEADER.to_owned() + &serde_yaml::to_string(crd)?))
        })
        .collect()
}
