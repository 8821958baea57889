//! The pod annotations that ask for a fraction: `<prefix><container>.<suffix>`, and our own for compute and spilling.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::Bound::{Included, Unbounded},
};

use crate::{
    AssignedGpu, ComputeClass, ComputeMode, Mebibytes, Options, Share, condition::first_few, device::NotAUuid,
};

pub const DEFAULT_PREFIX: &str = "nvidia.com/container.";

pub const REQUEST: &str = "gpu-memory.request";
pub const LIMIT: &str = "gpu-memory.limit";
pub const DEVICES: &str = "gpus.devices";
pub const MODE: &str = "gpu-compute.mode";
const SUFFIXES: [&str; 4] = [REQUEST, LIMIT, DEVICES, MODE];

/// KAI refuses unknown keys under its own prefix, so the compute share has another. The container's name follows.
pub const SHARE_PREFIX: &str = "compute.aliquot.dev/";
pub const COMPUTE_LIMIT_PREFIX: &str = "compute-limit.aliquot.dev/";
pub const COMPUTE_CLASS_PREFIX: &str = "compute-class.aliquot.dev/";
pub const RECLAIM_PREFIX: &str = "reclaim.aliquot.dev/";
/// The prefixes of Aliquot's own keys, which end in the container's name. These keys have no suffix, so the parser
/// identifies each by its prefix instead.
pub const OWN_PREFIXES: [&str; 4] =
    [SHARE_PREFIX, COMPUTE_LIMIT_PREFIX, COMPUTE_CLASS_PREFIX, RECLAIM_PREFIX];
/// The suffixes that KAI has drafted for compute, and our keys for the same things.
const DRAFTED: [(&str, &str); 3] = [
    ("gpu-compute.min-guaranteed", SHARE_PREFIX),
    ("gpu-compute.max-allowed", COMPUTE_LIMIT_PREFIX),
    ("gpu-compute.fixed", COMPUTE_LIMIT_PREFIX),
];

/// Pod-level keys that KAI turns into per-container ones, at the latest when it binds the pod.
pub const KAI_KEYS: [&str; 2] = ["gpu-fraction", "gpu-memory"];

pub const KAI_CONTAINER_KEY: &str = "gpu-fraction-container-name";
/// KAI's key for a part of a GPU. Its binder turns this into a request only once.
pub const PORTION: &str = "gpu-fraction";
/// The limits that go with [`KAI_KEYS`], in the same order.
pub const KAI_LIMIT_KEYS: [&str; 2] = ["gpu-fraction.limit", "gpu-memory.limit"];
/// KAI's key for the number of GPUs on which it books the fraction.
pub const GPU_COUNT: &str = "gpu-fraction-num-devices";
/// The prefix of the labels in which KAI records the GPUs that it has booked a pod on.
pub const GPU_GROUP_LABEL: &str = "runai-gpu-group";

/// KAI's key for one container's limit as a part of a GPU.
pub fn portion_limit_key(container: &str) -> String {
    format!("kai.scheduler/container.{container}.gpu-memory.portion.limit")
}

/// Under this a limit leaves no room for a CUDA context and a first allocation. It is an estimate from an H100.
pub const ROOM_FOR_A_CONTEXT: Mebibytes = Mebibytes(640);

/// An error quotes this many characters of a value, which may be as long as 256 KiB.
const QUOTED_LENGTH: usize = 100;
/// Room for a hundred GPUs.
const LONGEST_VALUE: usize = 8 << 10;
/// The most fraction annotations that one pod may have. The work of checking them grows with the square of their
/// number.
const MOST_KEYS: usize = 1024;

/// What one container asks for. The memory figures apply to each of its GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fraction {
    pub request: Mebibytes,
    pub limit: Mebibytes,
    pub mode: ComputeMode,
    /// Empty until KAI binds the pod, and for a container that gets its GPU some other way.
    pub gpus: Vec<AssignedGpu>,
    pub share: Option<Share>,
    pub options: Options,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("annotation {key}: {value:?}: {advice}")]
pub struct AnnotationError {
    key: String,
    value: String,
    advice: String,
}

/// A pod's annotations, read under one key prefix.
#[derive(Clone, Copy, Debug)]
pub struct Annotations<'a> {
    prefix: &'a str,
    all: &'a BTreeMap<String, String>,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    key: &'a str,
    container: &'a str,
    suffix: &'a str,
    value: &'a str,
}

impl<'a> Annotations<'a> {
    pub fn new(prefix: &'a str, all: &'a BTreeMap<String, String>) -> Self {
        Self { prefix, all }
    }

    /// Whether the pod asks for a fraction in any form, valid or not.
    pub fn asks_for_fraction(&self) -> bool {
        self.has_kai_keys() || !self.fractional_containers().is_empty()
    }

    pub fn has_kai_keys(&self) -> bool {
        KAI_KEYS.iter().any(|&key| self.all.contains_key(key))
    }

    /// The containers named by a memory key or one of our own, or by an unknown key that may be a misspelt one.
    pub fn fractional_containers(&self) -> BTreeSet<&'a str> {
        self.entries().filter(|entry| ![DEVICES, MODE].contains(&entry.suffix)).map(|e| e.container).collect()
    }

    /// The container's fraction, or `None` if it asks for no memory.
    pub fn fraction(&self, container: &str) -> Result<Option<Fraction>, AnnotationError> {
        let (fraction, errors) = self.salvage_fraction(container);
        errors.into_iter().next().map_or(Ok(fraction), Err)
    }

    /// Reads the fraction as `failOpen` requires, and also returns the errors. A bad memory value gives no fraction,
    /// and a bad mode gives the default mode. Any other bad value is ignored.
    pub fn salvage_fraction(&self, container: &str) -> (Option<Fraction>, Vec<AnnotationError>) {
        if let Some(error) = self.excess() {
            return (None, vec![error]);
        }
        let own = || self.entries().filter(|entry| entry.container == container);
        let entry = |suffix: &str| own().find(|entry| entry.suffix == suffix);
        let mut errors: Vec<_> = own()
            .filter(|e| !OWN_PREFIXES.contains(&e.suffix) && !SUFFIXES.contains(&e.suffix))
            .map(unknown_suffix)
            .collect();

        let size = |suffix| entry(suffix).map(|entry| entry.parse(str::parse::<Mebibytes>)).transpose();
        let (request, limit) = match (size(REQUEST), size(LIMIT)) {
            (Ok(request), Ok(limit)) => (request, limit),
            (Err(error), _) | (_, Err(error)) => {
                errors.push(error);
                return (None, errors);
            }
        };
        let share = valid(entry(SHARE_PREFIX), str::parse, &mut errors);
        let mut options = Options {
            compute_limit: valid(entry(COMPUTE_LIMIT_PREFIX), str::parse, &mut errors),
            compute_class: valid(entry(COMPUTE_CLASS_PREFIX), str::parse, &mut errors),
            reclaim: valid(entry(RECLAIM_PREFIX), str::parse, &mut errors),
        };
        if let Some((share, most)) = share.zip(options.compute_limit).filter(|(share, most)| share > most) {
            let advice =
                format!("the share of {share} is above the compute limit of {most}; lower it, or raise that");
            errors.extend(entry(SHARE_PREFIX).map(|entry| entry.error(advice)));
        }
        let Some(limit) = limit.or(request) else {
            let needs_size = OWN_PREFIXES.into_iter().find_map(entry).filter(|_| !self.has_kai_keys());
            errors.extend(needs_size.map(|entry| {
                let what = if entry.suffix == SHARE_PREFIX { "a compute share" } else { "this" };
                entry.error(format_args!(
                    "{what} needs a memory limit too; add {}",
                    self.key(container, LIMIT)
                ))
            }));
            let mode = entry(MODE).filter(|_| self.has_kai_keys());
            errors.extend(mode.and_then(|entry| entry.parse(str::parse::<ComputeMode>).err()));
            return (None, errors);
        };
        // KAI rounds a portion up, so its binder can write a request just above the user's limit.
        let request = request.unwrap_or(limit).min(limit);

        let mode = valid(entry(MODE), str::parse, &mut errors).unwrap_or_default();
        let gpus = valid(entry(DEVICES), parse_devices, &mut errors).unwrap_or_default();
        if options
            .compute_class
            .take_if(|&mut class| (mode, class) == (ComputeMode::SmSharing, ComputeClass::Latency))
            .is_some()
        {
            let advice = format_args!(
                "the latency class is for time-slicing; in sm-sharing mode, reserve SMs with {SHARE_PREFIX}{container}"
            );
            errors.extend(entry(COMPUTE_CLASS_PREFIX).map(|entry| entry.error(advice)));
        }
        (Some(Fraction { request, limit, mode, gpus, share, options }), errors)
    }

    /// Whether the pod has KAI's pod-level keys, and no container has a size yet.
    pub fn awaits_kai(&self) -> bool {
        self.has_kai_keys() && !self.entries().any(|entry| [REQUEST, LIMIT].contains(&entry.suffix))
    }

    /// The container that KAI's pod-level keys apply to. Unless the pod names one, that is `first`, its first
    /// container.
    pub fn kai_container(&self, first: &'a str) -> Option<&'a str> {
        self.has_kai_keys().then(|| self.all.get(KAI_CONTAINER_KEY).map_or(first, String::as_str))
    }

    /// The container's request or limit, if it is valid. Unlike in a [`Fraction`], a request that is above the limit
    /// is not lowered to it.
    pub fn size(&self, container: &str, suffix: &str) -> Option<Mebibytes> {
        self.all.get(&self.key(container, suffix))?.parse().ok()
    }

    /// The devices annotations that are not blank, with their values.
    pub fn devices(&self) -> BTreeMap<&'a str, &'a str> {
        let entries = self.entries().filter(|entry| entry.suffix == DEVICES);
        entries.map(|entry| (entry.key, entry.value.trim())).filter(|(_, value)| !value.is_empty()).collect()
    }

    /// Everything that is wrong, for a pod with these containers.
    pub fn errors(&self, containers: &[&str]) -> Vec<AnnotationError> {
        if let Some(error) = self.excess() {
            return vec![error];
        }
        let named: BTreeSet<_> = self.entries().map(|entry| entry.container).collect();
        let mut errors: Vec<_> = self.unknown_containers(containers).collect();
        errors.extend(
            containers
                .iter()
                .filter(|container| named.contains(*container))
                .flat_map(|container| self.salvage_fraction(container).1),
        );
        errors
    }

    /// The key of one of a container's annotations.
    pub fn key(&self, container: &str, suffix: &str) -> String {
        let dot = if self.prefix.ends_with(['.', '/']) { "" } else { "." };
        format!("{}{dot}{container}.{suffix}", self.prefix)
    }

    /// The error for the first key that names none of the pod's containers.
    pub fn unknown_container(&self, containers: &[&str]) -> Option<AnnotationError> {
        self.unknown_containers(containers).next()
    }

    fn unknown_containers(&self, containers: &[&str]) -> impl Iterator<Item = AnnotationError> {
        let named = self.all.get(KAI_CONTAINER_KEY).filter(|_| self.has_kai_keys());
        let named = named.map(|value| Entry { key: KAI_CONTAINER_KEY, container: value, suffix: "", value });
        let strays = self.entries().chain(named).filter(|entry| !containers.contains(&entry.container));
        strays.map(|stray| {
            stray.error(format_args!(
                "the pod has no such container; name one of: {}",
                first_few(containers.iter())
            ))
        })
    }

    fn excess(&self) -> Option<AnnotationError> {
        let advice = format_args!("a pod can have at most {MOST_KEYS} fraction annotations; remove some");
        self.entries().nth(MOST_KEYS).map(|entry| entry.error(advice))
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let (prefix, all) = (self.prefix, self.all);
        let starting_with = move |start: &'a str| {
            all.range::<str, _>((Included(start), Unbounded))
                .take_while(move |(key, _)| key.starts_with(start))
        };
        OWN_PREFIXES.into_iter().chain([prefix]).flat_map(starting_with).filter_map(move |(key, value)| {
            if let Some((suffix, container)) =
                OWN_PREFIXES.into_iter().find_map(|own| Some((own, key.strip_prefix(own)?)))
            {
                return Some(Entry { key, container, suffix, value });
            }
            let rest = key.strip_prefix(prefix)?;
            // A container's name has no dot, and a configured prefix may lack its last one.
            let rest = if prefix.ends_with(['.', '/']) { rest } else { rest.strip_prefix('.')? };
            let (container, suffix) = rest.split_once('.').unwrap_or((rest, ""));
            Some(Entry { key, container, suffix, value })
        })
    }
}

impl Entry<'_> {
    fn parse<T, E: fmt::Display>(self, parser: fn(&str) -> Result<T, E>) -> Result<T, AnnotationError> {
        if self.value.len() > LONGEST_VALUE {
            return Err(self.error("a value can have at most 8 KiB; shorten it"));
        }
        parser(self.value).map_err(|advice| self.error(advice))
    }

    fn error(self, advice: impl fmt::Display) -> AnnotationError {
        let value = self.value.chars().take(QUOTED_LENGTH).collect();
        AnnotationError { key: self.key.into(), value, advice: advice.to_string() }
    }
}

/// The entry's value, if there is one and it is valid. Otherwise its error is added to `errors`.
fn valid<T, E: fmt::Display>(
    entry: Option<Entry<'_>>,
    parser: fn(&str) -> Result<T, E>,
    errors: &mut Vec<AnnotationError>,
) -> Option<T> {
    entry?.parse(parser).map_err(|error| errors.push(error)).ok()
}

fn unknown_suffix(entry: Entry<'_>) -> AnnotationError {
    if let Some((_, ours)) = DRAFTED.into_iter().find(|(drafted, _)| entry.suffix.starts_with(drafted)) {
        return entry.error(format_args!(
            "KAI's compute keys are still a draft, and Aliquot does not read them; write {ours}{}",
            entry.container
        ));
    }
    let advice = match SUFFIXES.into_iter().find(|known| strsim::levenshtein(known, entry.suffix) <= 2) {
        Some(near) => format!("write {near}"),
        None => format!("write one of {}", SUFFIXES.join(", ")),
    };
    entry.error(format_args!("unknown suffix {:?}; {advice}", entry.suffix))
}

fn parse_devices(list: &str) -> Result<Vec<AssignedGpu>, NotAUuid> {
    let mut seen = BTreeSet::new();
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let mut gpus = names.map(str::parse).collect::<Result<Vec<AssignedGpu>, _>>()?;
    gpus.retain(|gpu| seen.insert(gpu.uuid.clone()));
    Ok(gpus)
}
