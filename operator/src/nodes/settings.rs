//! One node's settings: the config object's, overridden by the node's labels for a careful rollout.

use std::collections::BTreeMap;

use aliquot_crds::{
    Reason,
    condition::Verdict,
    config::{ComputeConfig, ConfigSpec, DraConfig},
    dra::EXTENDED_RESOURCE,
    gpu_node::{BackendChoice, DraSetting, GpuNodeSpec, HealthResponse, MpsSetting, Response, SpillSetting},
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

const BACKENDS: &[(&str, BackendChoice)] =
    &[("Auto", BackendChoice::Auto), ("Driver", BackendChoice::Driver), ("Guard", BackendChoice::Guard)];
const RESPONSES: &[(&str, Response)] = &[("Enforce", Response::Enforce), ("Report", Response::Report)];
const HEALTH_RESPONSES: &[(&str, HealthResponse)] =
    &[("Report", HealthResponse::Report), ("Cordon", HealthResponse::Cordon)];
const SWITCH: &[(&str, bool)] = &[("true", true), ("false", false)];

/// Returns the settings, and the first label that is invalid. An invalid label gives the most cautious choice, such
/// as `Report`.
pub(super) fn resolve(
    whole: &ConfigSpec,
    labels: &BTreeMap<String, String>,
    mps_is_outdated: bool,
) -> (GpuNodeSpec, Option<Verdict>) {
    let config = &whole.fractioning_agent;
    let backend = choose(labels, "aliquot.dev/backend", BACKENDS, config.backend);
    let watchdog = choose(labels, "aliquot.dev/watchdog", RESPONSES, config.watchdog);
    let eviction = choose(labels, "aliquot.dev/eviction", RESPONSES, config.eviction);
    let health = choose(labels, "aliquot.dev/health", HEALTH_RESPONSES, config.health);
    let spill = choose(labels, "aliquot.dev/spill", SWITCH, true);
    let guarantees = choose(labels, "aliquot.dev/compute-guarantees", SWITCH, whole.compute.guarantees);
    let errors =
        [backend.as_ref().err(), watchdog.as_ref().err(), eviction.as_ref().err(), health.as_ref().err()];
    let problem =
        errors.into_iter().chain([spill.as_ref().err(), guarantees.as_ref().err()]).flatten().next().cloned();
    let spec = GpuNodeSpec {
        backend: backend.unwrap_or(config.backend),
        watchdog: watchdog.unwrap_or(Response::Report),
        eviction: eviction.unwrap_or(Response::Report),
        health: health.unwrap_or(HealthResponse::Report),
        retroactive_enforcement: if config.retroactive_enforcement {
            Response::Enforce
        } else {
            Response::Report
        },
        compute: ComputeConfig { guarantees: guarantees.unwrap_or(false), ..whole.compute },
        reclaim: config.reclaim,
        spill: if spill.unwrap_or(false) { SpillSetting::Enabled } else { SpillSetting::Disabled },
        mps: match (whole.mps_daemon.enabled, mps_is_outdated) {
            (false, _) => MpsSetting::Disabled,
            (true, true) => MpsSetting::Outdated,
            (true, false) => MpsSetting::Enabled,
        },
        dra: DraSetting::Disabled,
    };
    (spec, problem)
}

/// For a cluster that uses DRA. A device plugin that has stopped leaves its resource on the node, with an amount of 0.
pub(super) fn dra(config: &DraConfig, node: &Node) -> DraSetting {
    let whole_gpus =
        node.status.as_ref().and_then(|status| status.allocatable.as_ref()?.get(EXTENDED_RESOURCE));
    match whole_gpus {
        _ if !config.selects(node.labels()) => DraSetting::Disabled,
        None => DraSetting::Enabled,
        Some(amount) if amount.0 == "0" => DraSetting::DevicePluginRemoved,
        Some(_) => DraSetting::DevicePluginPresent,
    }
}

fn choose<T: Copy>(
    labels: &BTreeMap<String, String>,
    key: &str,
    choices: &[(&str, T)],
    default: T,
) -> Result<T, Verdict> {
    let Some(value) = labels.get(key) else { return Ok(default) };
    choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(value)).map(|choice| choice.1).ok_or_else(
        || {
            let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
            Reason::InvalidNodeLabel
                .because(format_args!("the node's label {key} is {value:?}; write {}", names.join(" or ")))
        },
    )
}

#[cfg(test)]
mod tests {
    use aliquot_crds::config::AgentConfig;

    use super::*;

    fn with(labels: &[(&str, &str)]) -> (GpuNodeSpec, Option<Verdict>) {
        let config = AgentConfig {
            eviction: Response::Report,
            retroactive_enforcement: false,
            ..AgentConfig::default()
        };
        resolve(
            &ConfigSpec { fractioning_agent: config, ..ConfigSpec::default() },
            &labels.iter().map(|(key, value)| (format!("aliquot.dev/{key}"), (*value).into())).collect(),
            false,
        )
    }

    #[test]
    fn a_label_in_any_case_overrides_the_config() {
        let (spec, problem) = with(&[("backend", "guard"), ("eviction", "Enforce")]);
        let (enforce, report) = (Response::Enforce, Response::Report);
        let expected = GpuNodeSpec {
            backend: BackendChoice::Guard,
            watchdog: enforce,
            eviction: enforce,
            retroactive_enforcement: report,
            ..GpuNodeSpec::default()
        };
        assert_eq!((spec, problem), (expected, None));
    }

    #[test]
    fn labels_switch_spilling_off_and_guarantees_on() {
        let (spec, problem) = with(&[("spill", "False"), ("compute-guarantees", "true")]);
        assert_eq!((spec.spill, spec.compute.guarantees, problem), (SpillSetting::Disabled, true, None));
        assert!(with(&[("spill", "no")]).1.unwrap().message.ends_with("write true or false"));
    }

    #[test]
    fn a_misspelt_label_only_reports_and_names_the_choices() {
        let (spec, problem) = with(&[("watchdog", "report-only")]);
        assert_eq!(spec.watchdog, Response::Report);
        assert!(problem.unwrap().message.ends_with("write Enforce or Report"));
    }
}
