//! A policy with its figures parsed, and what it says of one pod or claim. The quota is in `quota`.

use std::fmt::Display;

use aliquot_crds::{
    Annotations, ComputeClass, ComputeMode, GpuFractionPolicy, Mebibytes, QuantityError, Reclaim, Share,
    annotations::{COMPUTE_LIMIT_PREFIX, MODE, RECLAIM_PREFIX, SHARE_PREFIX},
    config::ConfigSpec,
    policy::{Bounds, Unparsed},
};
use kube::ResourceExt;

use super::demand::{self, Asked, Demand};
use crate::pod::PodOutline;

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    name: String,
    default_mode: Option<ComputeMode>,
    default_share: Option<Share>,
    default_compute_limit: Option<Share>,
    default_reclaim: Option<Reclaim>,
    max: Bounds,
    max_share: Option<Share>,
    max_compute_limit: Option<Share>,
    modes: Option<Vec<ComputeMode>>,
    classes: Option<Vec<ComputeClass>>,
    pub(crate) quota: Option<Bounds>,
}

/// What decides the figures that a container does not state.
#[derive(Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) largest_gpu: Option<Mebibytes>,
    pub(crate) share_from_memory: bool,
}

impl Rules {
    pub(crate) fn parse(policy: &GpuFractionPolicy) -> Result<Self, String> {
        let spec = policy.spec.clone();
        let (defaults, max) = (spec.defaults.unwrap_or_default(), spec.max.unwrap_or_default());
        let (quota, allowed) = (spec.quota.unwrap_or_default(), spec.allowed.unwrap_or_default());
        let size = |field, value| parse(field, value, parse_size);
        let quota = Bounds {
            request: size("quota.request", quota.request)?,
            limit: size("quota.limit", quota.limit)?,
        };
        let rules = Self {
            name: policy.name_any(),
            default_mode: defaults.mode,
            default_share: parse("defaults.share", defaults.share, Unparsed::parse)?,
            max: Bounds { request: size("max.request", max.request)?, limit: size("max.limit", max.limit)? },
            max_share: parse("max.share", max.share, Unparsed::parse)?,
            default_compute_limit: parse("defaults.computeLimit", defaults.compute_limit, Unparsed::parse)?,
            default_reclaim: parse("defaults.reclaim", defaults.reclaim, Unparsed::parse)?,
            max_compute_limit: parse("max.computeLimit", max.compute_limit, Unparsed::parse)?,
            modes: allowed.modes,
            classes: allowed.compute_classes,
            quota: Some(quota).filter(|quota| *quota != Bounds::default()),
        };
        for (field, value, bound, max) in [
            ("share", rules.default_share, "max.share", rules.max_share),
            ("share", rules.default_share, "defaults.computeLimit", rules.default_compute_limit),
            ("share", rules.default_share, "max.computeLimit", rules.max_compute_limit),
            ("computeLimit", rules.default_compute_limit, "max.computeLimit", rules.max_compute_limit),
        ] {
            if let Some((value, max)) = value.zip(max).filter(|(value, max)| value > max) {
                return Err(format!(
                    "spec.defaults.{field}: {value} is above the {bound} of {max}; lower it"
                ));
            }
        }
        if let Some(mode) = rules.default_mode.filter(|&mode| !rules.allows(mode)) {
            return Err(format!("spec.defaults.mode: {mode} is not in allowed.modes; add it there"));
        }
        Ok(rules)
    }

    /// Refuses a figure that is above its maximum, unless an edit leaves it where it was or lowers it.
    pub(crate) fn check(&self, demand: &Demand, before: &Demand, setting: Setting) -> Result<(), String> {
        let bounds_sizes = self.quota.is_some() || self.max != Bounds::default();
        if bounds_sizes && setting.largest_gpu.is_none() && demand.has_portion() && !before.has_portion() {
            return Err(self.refusal(
                "no GPU's size is known yet, so a part of one cannot be charged; write a size such as 8Gi",
            ));
        }
        demand.fractions.iter().try_for_each(|asked| {
            self.check_one(asked, before.of(&asked.subject), setting)
                .map_err(|why| self.refusal(format_args!("{} {why}", asked.subject)))
        })
    }

    pub(crate) fn refusal(&self, why: impl Display) -> String {
        format!("GpuFractionPolicy {}: {why}", self.name)
    }

    fn check_one(&self, asked: &Asked, before: Option<&Asked>, setting: Setting) -> Result<(), String> {
        let gpu = setting.largest_gpu.unwrap_or_default();
        for (figure, max, size, earlier) in [
            ("request", self.max.request, asked.request, before.map(|before| before.request)),
            ("limit", self.max.limit, asked.limit, before.map(|before| before.limit)),
        ] {
            let rises = earlier.is_none_or(|earlier| size.on(gpu) > earlier.on(gpu));
            if let Some(max) = max.filter(|&max| rises && size.on(gpu) > max) {
                let origin = if size.is_portion() {
                    format!(", as its part of a GPU of {gpu}")
                } else {
                    String::new()
                };
                return Err(format!(
                    "has a {figure} of {}{origin}, and max.{figure} is {max}; give it a {figure} of at most {max}",
                    size.on(gpu)
                ));
            }
        }
        let share = setting.share_of(asked);
        let rises = before.is_none_or(|before| share > setting.share_of(before));
        if let Some((share, max)) = share.zip(self.max_share).filter(|(share, max)| rises && share > max) {
            let has = if asked.share.is_some() { "has a share of" } else { "has no share, which amounts to" };
            return Err(format!("{has} {share}, and max.share is {max}; give it a share of at most {max}"));
        }
        let most = asked.most_compute();
        let rises = before.is_none_or(|before| most > before.most_compute());
        if let Some(max) = self.max_compute_limit.filter(|&max| rises && most > max) {
            return Err(format!(
                "can use {most} of a GPU's compute, and max.computeLimit is {max}; ask with annotations, and give it a \
                 compute limit of at most {max}"
            ));
        }
        let is_allowed = self.classes.as_ref().is_none_or(|classes| classes.contains(&asked.class));
        if !is_allowed && before.is_none_or(|before| before.class != asked.class) {
            return Err(format!(
                "is in the {} class, which is not in allowed.computeClasses; use one that is",
                asked.class
            ));
        }
        if !self.allows(asked.mode) && before.is_none_or(|before| before.mode != asked.mode) {
            return Err(match self.modes.iter().flatten().next() {
                Some(allowed) => format!("uses {}, which is not in allowed.modes; use {allowed}", asked.mode),
                None => "asks for a fraction, and allowed.modes is empty; use another namespace".into(),
            });
        }
        Ok(())
    }

    fn allows(&self, mode: ComputeMode) -> bool {
        self.modes.as_ref().is_none_or(|modes| modes.contains(&mode))
    }
}

impl Setting {
    fn share_of(self, asked: &Asked) -> Option<Share> {
        let from_memory = self.largest_gpu.filter(|_| self.share_from_memory);
        let from_memory = from_memory.map(|gpu| Share::of(asked.request.on(gpu).0, gpu.0));
        asked.share.or(from_memory).or((asked.mode == ComputeMode::TimeSlicing).then(default_time_slice))
    }
}

/// The share that a time-sliced container has in effect if it asks for none.
fn default_time_slice() -> Share {
    Share::of(1, 2)
}

/// The annotations to add to a new pod. Where several policies have a default, the first one's is taken.
pub(crate) fn defaults(policies: &[Rules], pod: &PodOutline, config: &ConfigSpec) -> Vec<(String, String)> {
    let prefix = config.fractioning_agent.prefix();
    let (annotations, mut added) = (Annotations::new(prefix, pod.annotations()), vec![]);
    // A claim that a user wrote has its own mode and share.
    for container in
        pod.fractional_containers(prefix).filter(|container| !demand::has_own_claim(pod, container))
    {
        let (name, mode_key) = (&container.name, annotations.key(&container.name, MODE));
        let default_mode = policies.iter().find_map(|policy| policy.default_mode);
        let mode = pod.annotations().get(&mode_key).and_then(|mode| mode.parse().ok()).or(default_mode);
        // A time-sliced container with no share gets the default time slice. If that is above the maximum, the
        // maximum becomes its share, as in a LimitRange.
        let has_default_slice =
            mode.unwrap_or_default() == ComputeMode::TimeSlicing && !config.compute.share_from_memory;
        let max = policies.iter().filter_map(|policy| policy.max_share).min();
        let share = policies.iter().find_map(|policy| policy.default_share);
        let share = share.map(|share| max.map_or(share, |max| share.min(max)));
        let share = share.or(max.filter(|&max| has_default_slice && max < default_time_slice()));
        // A share may not be above the compute limit, so a default for one is adjusted to fit the container's own
        // value for the other.
        let [own_share, own_limit] =
            [SHARE_PREFIX, COMPUTE_LIMIT_PREFIX].map(|key| demand::own_value(pod, key, name));
        let max_limit = policies.iter().filter_map(|policy| policy.max_compute_limit).min();
        let limit = policies
            .iter()
            .find_map(|policy| policy.default_compute_limit)
            .map(|limit| own_share.map_or(limit, |own| limit.max(own)));
        let limit = own_limit.or(limit.into_iter().chain(max_limit).min());
        let share = share.map(|share| limit.map_or(share, |limit| share.min(limit)));
        let reclaim = policies.iter().find_map(|policy| policy.default_reclaim);
        added.extend(default_mode.map(|mode| (mode_key, mode.to_string())));
        added.extend(share.map(|share| (format!("{SHARE_PREFIX}{name}"), share.to_string())));
        added.extend(limit.map(|limit| (format!("{COMPUTE_LIMIT_PREFIX}{name}"), limit.to_string())));
        added.extend(reclaim.map(|reclaim| (format!("{RECLAIM_PREFIX}{name}"), reclaim.to_string())));
    }
    added.retain(|(key, _)| !pod.annotations().contains_key(key));
    added
}

fn parse<T, E: Display>(
    field: &str,
    value: Option<Unparsed>,
    parser: fn(&Unparsed) -> Result<T, E>,
) -> Result<Option<T>, String> {
    let parse =
        |value| parser(&value).map_err(|advice| format!("spec.{field}: {:.100?}: {advice}", value.text()));
    value.map(parse).transpose()
}

/// Unlike a container's size, a bound may be zero.
fn parse_size(value: &Unparsed) -> Result<Mebibytes, QuantityError> {
    if ["0", "0Mi", "0Gi"].contains(&&*value.text()) { Ok(Mebibytes(0)) } else { value.parse() }
}
