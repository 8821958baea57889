//! What holds of the parsers for any input, well formed or not.
#![cfg(test)]

use std::collections::BTreeMap;

use aliquot_crds::{
    Annotations, AssignedGpu, ComputeMode, GpuUuid, Mebibytes, Share,
    annotations::{DEFAULT_PREFIX, DEVICES, LIMIT},
};
use proptest::{collection::btree_map, prelude::*, sample::select};

const UNITS: [(&str, u128); 7] = [
    ("", 1),
    ("k", 1000),
    ("Ki", 1 << 10),
    ("M", 1_000_000),
    ("Mi", 1 << 20),
    ("e9", 1_000_000_000),
    ("Gi", 1 << 30),
];

/// Noise, and near misses of every kind of value.
fn any_value() -> impl Strategy<Value = String> {
    prop_oneof![
        any::<String>(),
        "[-+ ]?[0-9]{0,45}[., ]?[0-9]{0,45} ?([kKmMGTPEnuß]i?B?|%|[eE][-+]?[0-9]{1,11})?",
        "[0-9]{1,2}(Gi|%)",
        " ?(time|sm|SM)[-_]?(slicing|sharing)",
        "((k8s.device-plugin.nvidia.com/gpu=)?GPU-[0-9a-gA]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{11,12}, ?){1,3}",
    ]
}

fn any_key() -> impl Strategy<Value = String> {
    prop_oneof![
        r"nvidia\.com/container\.(main|side|é)?\.?(gpu-memory\.(limit|request|limits)|gpus\.devices|gpu-compute\.mode)?",
        r"compute\.aliquot\.dev/(main|side)?",
        "gpu-(fraction|memory|fraction-container-name)",
        any::<String>(),
    ]
}

proptest! {
    #[test]
    fn a_size_is_its_bytes_rounded_up(thousandths in 0..1_u128 << 40, (unit, scale) in select(&UNITS[..])) {
        let size = format!("{}.{:03}{unit}", thousandths / 1000, thousandths % 1000).parse::<Mebibytes>();
        let exact = thousandths * scale;
        let expected = (exact >= 1000 << 20).then(|| exact.div_ceil(1000 << 20));
        prop_assert_eq!(size.ok().map(|size| u128::from(size.0)), expected);
    }

    #[test]
    fn a_gpus_number_and_its_name_give_each_other(number: u128) {
        let uuid = GpuUuid::from_number(number);
        prop_assert_eq!(uuid.cdi_name().parse::<AssignedGpu>()?.uuid.number(), number);
    }

    #[test]
    fn whatever_is_accepted_is_written_so_that_it_reads_the_same(text in any_value()) {
        fn reads_the_same<T: std::str::FromStr + ToString + PartialEq>(text: &str) -> bool {
            text.parse::<T>().ok().is_none_or(|value| value.to_string().parse().ok() == Some(value))
        }
        prop_assert!(reads_the_same::<Mebibytes>(&text) && reads_the_same::<Share>(&text));
        prop_assert!(reads_the_same::<ComputeMode>(&text) && reads_the_same::<AssignedGpu>(&text));
    }

    #[test]
    fn a_container_with_a_size_has_a_sound_fraction_or_a_short_error(all in btree_map(any_key(), any_value(), 0..6)) {
        let annotations = Annotations::new(DEFAULT_PREFIX, &all);
        let errors = annotations.errors(&["main", "side"]);
        match annotations.fraction("main") {
            Ok(Some(fraction)) => prop_assert!(Mebibytes(0) < fraction.request && fraction.request <= fraction.limit),
            Ok(None) => prop_assert!(all.keys().all(|key| !key.contains("main.gpu-memory"))),
            Err(error) => prop_assert!(errors.contains(&error), "admission would let in what the node refuses"),
        }
        prop_assert!(errors.iter().all(|error| error.to_string().len() < 2000));
    }
}

#[test]
fn too_long_a_value_and_too_many_keys_are_refused_with_one_error() {
    let key = |container: &str, suffix: &str| format!("{DEFAULT_PREFIX}{container}.{suffix}");
    let gpus = format!("{},", GpuUuid::from_number(1)).repeat(250);
    let long: BTreeMap<_, _> = [(key("c0", LIMIT), "1Gi".into()), (key("c0", DEVICES), gpus)].into();
    let names: Vec<_> = (0..5000).map(|number| format!("c{number}")).collect();
    let many = names.iter().map(|name| (key(name, LIMIT), "1Gi".into())).collect();
    for (all, advice) in [(long, "at most 8 KiB"), (many, "at most 1024")] {
        let annotations = Annotations::new(DEFAULT_PREFIX, &all);
        let errors = annotations.errors(&names.iter().map(String::as_str).collect::<Vec<_>>());
        assert_eq!(errors, [annotations.fraction("c0").unwrap_err()]);
        assert!(errors[0].to_string().contains(advice), "{errors:?}");
    }
}
