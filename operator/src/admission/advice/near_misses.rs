//! Recognizes keys that were meant to ask for a fraction, but are misspelt or in the wrong place.

use aliquot_crds::{
    Annotations,
    annotations::{
        GPU_COUNT, KAI_CONTAINER_KEY, KAI_KEYS, KAI_LIMIT_KEYS, LIMIT, MODE, OWN_PREFIXES, REQUEST,
        SHARE_PREFIX, portion_limit_key,
    },
};
use kube::{ResourceExt, api::ObjectMeta};

use crate::{dra::RETRIED_AT, pod::PodOutline};

/// Each key is compared with several for each container, so these bound the work that one object can cause.
const MOST_KEYS: usize = 200;
const MOST_CONTAINERS: usize = 16;

/// The keys that mean something on one pod.
pub(super) struct Keys<'a> {
    pod: &'a PodOutline,
    prefix: &'a str,
    /// Pairs of a key's letters and digits, which are what is compared, and the key itself.
    known: Vec<(String, String)>,
}

impl<'a> Keys<'a> {
    pub(super) fn of(pod: &'a PodOutline, prefix: &'a str) -> Self {
        let annotations = Annotations::new(prefix, pod.annotations());
        let of_container = |name| {
            let own = [LIMIT, REQUEST, MODE].map(|suffix| annotations.key(name, suffix));
            own.into_iter()
                .chain(OWN_PREFIXES.map(|start| format!("{start}{name}")))
                .chain([portion_limit_key(name)])
        };
        let of_pod = KAI_KEYS
            .into_iter()
            .chain(KAI_LIMIT_KEYS)
            .chain([GPU_COUNT, KAI_CONTAINER_KEY])
            .map(String::from);
        let known =
            pod.container_names().into_iter().take(MOST_CONTAINERS).flat_map(of_container).chain(of_pod);
        Self { pod, prefix, known: known.map(|key| (letters(&key), key)).collect() }
    }

    /// Warns of the pod's keys that `old` did not have. Validation judges those under our own prefixes.
    pub(super) fn misspelt(&self, old: Option<&ObjectMeta>) -> Vec<String> {
        let annotations = Annotations::new(self.prefix, self.pod.annotations());
        let had = |key: &&String| {
            let maps = old.into_iter().flat_map(|old| [&old.annotations, &old.labels]);
            maps.flatten().any(|map| map.contains_key(*key))
        };
        let mut warnings = vec![];
        for key in self.pod.annotations().keys().filter(|key| !had(key)).take(MOST_KEYS) {
            if KAI_LIMIT_KEYS.contains(&key.as_str()) && !annotations.asks_for_fraction() {
                warnings.push(format!(
                    "annotation {key} has no effect alone; write {}",
                    self.own_key(key, LIMIT)
                ));
            } else if let Some(meant) = self.meant_by(key).filter(|meant| meant != key) {
                warnings.push(format!("annotation {key} has no effect; write {meant}"));
            } else if self.is_unknown_under_our_domain(key) {
                warnings.push(format!(
                    "annotation {key} has no effect, because this release of Aliquot reads no such key"
                ));
            }
        }
        // A label may describe a fraction that the annotations do ask for.
        let labels = self.pod.labels().keys().filter(|key| !had(key) && !annotations.asks_for_fraction());
        warnings.extend(labels.take(MOST_KEYS).filter_map(|key| {
            Some(format!("label {key} has no effect; write it as the annotation {}", self.meant_by(key)?))
        }));
        warnings
    }

    /// Warns of a workload's own keys, which never reach its pods. Some charts put the same keys in both places.
    pub(super) fn misplaced<'k>(
        &self,
        keys: impl Iterator<Item = &'k String>,
        template: &str,
    ) -> Vec<String> {
        let warn = |key: &String| {
            let meant = self.meant_by(key).filter(|meant| !self.pod.annotations().contains_key(meant))?;
            let spelling = if meant == *key { String::new() } else { format!(", as {meant}") };
            Some(format!(
                "annotation {key} does not reach the pods; move it to {template}.metadata.annotations{spelling}"
            ))
        };
        keys.take(MOST_KEYS).filter_map(warn).collect()
    }

    /// The key itself if it is one of ours, or the one that it resembles.
    fn meant_by(&self, key: &str) -> Option<String> {
        if key.starts_with(self.prefix)
            || OWN_PREFIXES.iter().any(|start| key.starts_with(start))
            || self.known.iter().any(|(_, own)| own == key)
        {
            return Some(key.into());
        }
        let written = letters(key);
        let most_typos = if written.len() < 12 { 1 } else { 2 };
        let comparable = self.known.iter().filter(|(own, _)| own.len().abs_diff(written.len()) <= most_typos);
        let nearest = comparable.map(|(own, key)| (strsim::osa_distance(own, &written), key)).min();
        if let Some((_, meant)) = nearest.filter(|(distance, _)| *distance <= most_typos) {
            return Some(meant.clone());
        }
        // Other vendors have keys with these words too, but under domains of their own.
        let is_for_us =
            !key.contains('/') || ["nvidia", "aliquot"].iter().any(|domain| written.contains(domain));
        let name = key.rsplit('/').next().map(letters).unwrap_or_default();
        let of_kai = KAI_KEYS.into_iter().chain([GPU_COUNT]).find(|own| letters(own) == name);
        if let Some(meant) = of_kai.filter(|_| is_for_us || key.starts_with("kai.")) {
            return Some(meant.into());
        }
        let suffix = [LIMIT, REQUEST, MODE].into_iter().find(|suffix| written.contains(&letters(suffix)));
        let has_word = |word: &str| key.split(['.', '/']).any(|part| letters(part) == word);
        let is_named = |start: &&str| start.split('.').next().is_some_and(|word| has_word(&letters(word)));
        let as_share = ["share", "computeshare"].into_iter().any(has_word).then_some(SHARE_PREFIX);
        let own =
            OWN_PREFIXES.into_iter().rfind(is_named).or(as_share).filter(|_| written.contains("aliquot"));
        match suffix.filter(|_| is_for_us) {
            Some(suffix) => Some(self.own_key(key, suffix)),
            None => own.map(|start| format!("{start}{}", self.container_in(key))),
        }
    }

    fn is_unknown_under_our_domain(&self, key: &str) -> bool {
        let is_under_it = key.split_once('/').is_some_and(|(domain, _)| domain.contains("aliquot."));
        is_under_it && key != RETRIED_AT && self.meant_by(key).is_none()
    }

    fn own_key(&self, written: &str, suffix: &str) -> String {
        Annotations::new(self.prefix, self.pod.annotations()).key(self.container_in(written), suffix)
    }

    /// The container that the key names, or else the first.
    fn container_in(&self, key: &str) -> &str {
        let named =
            self.pod.containers().find(|container| key.split(['.', '/']).any(|part| part == container.name));
        named.or(self.pod.spec.containers.first()).map_or("main", |container| &container.name)
    }
}

fn letters(key: &str) -> String {
    key.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}
