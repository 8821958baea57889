//! The annotation contract, value by value.
#![cfg(test)]

use std::collections::BTreeMap;

use aliquot_crds::{
    Annotations, ComputeClass, ComputeMode, Fraction, Mebibytes, Options, Reclaim, Share,
    annotations::{DEFAULT_PREFIX, DEVICES, LIMIT, MODE, REQUEST},
};

const GPU: &str = "GPU-11111111-2222-3333-4444-555555555555";
const OTHER_GPU: &str = "GPU-11111111-2222-3333-4444-666666666666";

fn pod(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries
        .iter()
        .map(|(suffix, value)| (format!("{DEFAULT_PREFIX}main.{suffix}"), (*value).into()))
        .collect()
}

fn read(entries: &[(&str, &str)]) -> Result<Option<Fraction>, String> {
    Annotations::new(DEFAULT_PREFIX, &pod(entries)).fraction("main").map_err(|error| error.to_string())
}

/// Reads one entry beside a valid request.
fn with(suffix: &str, value: &str) -> Result<Fraction, String> {
    read(&[(REQUEST, "1Mi"), (suffix, value)]).map(Option::unwrap)
}

#[test]
fn sizes_round_up_to_mebibytes() {
    for (value, expected) in [
        ("8Gi", 8192),
        ("1000Mi", 1000),
        ("1000M", 954),
        ("1G", 954),
        ("1.5Gi", 1536),
        ("4e9", 3815),
        ("1048577", 2),
        ("2097152Ki", 2048),
        ("1048576", 1),
        ("1048576001m", 2),
        (".5Gi", 512),
        ("+1Gi", 1024),
        (" 8Gi\n", 8192),
        ("1Ei", 1 << 40),
    ] {
        assert_eq!(with(LIMIT, value).map(|fraction| fraction.limit), Ok(Mebibytes(expected)), "{value}");
    }
}

#[test]
fn an_error_names_the_key_the_value_the_cause_and_the_fix() {
    for (suffix, value, cause, fix) in [
        (LIMIT, "2048", "a bare number is bytes", "write 2048Mi"),
        (LIMIT, "8GB", "\"GB\" is not a Kubernetes unit", "write 8G or 8Gi"),
        (LIMIT, "8gi", "\"gi\" is not a Kubernetes unit", "write 8Gi"),
        (LIMIT, "8 GiB", "\"GiB\" is not a Kubernetes unit", "write 8Gi"),
        (LIMIT, "8 Gi", "space", "write 8Gi"),
        (LIMIT, "512m", "thousandths", "write 512Mi"),
        (LIMIT, "1,5Gi", "comma", "write 1.5Gi"),
        (LIMIT, "1,500Mi", "comma", "write 1500Mi"),
        (LIMIT, "0.5", "not a size", "gpu-fraction"),
        (LIMIT, "50%", "not a size", "gpu-fraction"),
        (LIMIT, "-1Gi", "negative", "8Gi"),
        (LIMIT, "", "empty", "8Gi"),
        (LIMIT, "0", "under 1Mi", "8Gi"),
        (LIMIT, "1023Ki", "under 1Mi", "8Gi"),
        (LIMIT, "1e-2147483648", "under 1Mi", "8Gi"),
        (LIMIT, "1.2.3Gi", "not a size", "8Gi"),
        (LIMIT, "Gi", "not a size", "8Gi"),
        (LIMIT, "99999999999999999999Ei", "too large", "8Gi"),
        (LIMIT, "1e2147483647", "too large", "8Gi"),
        (MODE, "SM-Sharing", "spelling", "write sm-sharing"),
        (MODE, "mps", "not a compute mode", "time-slicing or sm-sharing"),
        (MODE, "", "not a compute mode", "time-slicing or sm-sharing"),
        (DEVICES, "all", "only UUIDs", "let KAI"),
        (DEVICES, "0", "only UUIDs", "let KAI"),
        ("gpu-memory.limits", "8Gi", "unknown suffix", "write gpu-memory.limit"),
        ("vram", "8Gi", "unknown suffix", "one of gpu-memory.request, gpu-memory.limit"),
    ] {
        let message = with(suffix, value).unwrap_err();
        let advice = message.strip_prefix(&format!("annotation {DEFAULT_PREFIX}main.{suffix}: {value:?}: "));
        assert!(advice.is_some_and(|advice| advice.contains(cause) && advice.contains(fix)), "{message}");
    }
}

#[test]
fn a_huge_value_gives_a_short_error() {
    assert!(with(LIMIT, &"9".repeat(200_000)).unwrap_err().len() < 300);
}

#[test]
fn the_mode_is_trimmed_and_defaults_to_time_slicing() {
    assert_eq!(with(MODE, " sm-sharing ").unwrap().mode, ComputeMode::SmSharing);
    assert_eq!(with(LIMIT, "1Gi").unwrap().mode, ComputeMode::TimeSlicing);
}

#[test]
fn devices_keep_the_spelling_that_kai_chose() {
    let names =
        |value: &str| with(DEVICES, value).unwrap().gpus.iter().map(ToString::to_string).collect::<Vec<_>>();
    let cdi_name = format!("k8s.device-plugin.nvidia.com/gpu={GPU}");
    assert_eq!(names(GPU), [GPU]);
    assert_eq!(names(&format!("{cdi_name}, {OTHER_GPU}")), [&cdi_name, OTHER_GPU]);
    assert_eq!(names(&format!("{GPU},{cdi_name}")), [GPU]);
    assert!(names(" ").is_empty());
}

#[test]
fn request_and_limit_stand_in_for_each_other() {
    let sizes = |entries| read(entries).unwrap().map(|fraction| (fraction.request.0, fraction.limit.0));
    assert_eq!(sizes(&[(REQUEST, "1Gi")]), Some((1024, 1024)));
    assert_eq!(sizes(&[(LIMIT, "2Gi")]), Some((2048, 2048)));
    assert_eq!(sizes(&[(REQUEST, "1Gi"), (LIMIT, "2Gi")]), Some((1024, 2048)));
}

#[test]
fn a_request_that_kai_rounded_above_the_limit_runs_at_the_limit() {
    let fraction = read(&[(REQUEST, "4916Mi"), (LIMIT, "4100Mi")]).unwrap().unwrap();
    assert_eq!((fraction.request, fraction.limit), (Mebibytes(4100), Mebibytes(4100)));
}

#[test]
fn a_container_without_memory_keys_is_not_fractional() {
    let reservation = [(MODE, "sm-sharing"), (DEVICES, "all")];
    assert_eq!(read(&reservation), Ok(None));
    assert!(!Annotations::new(DEFAULT_PREFIX, &pod(&reservation)).asks_for_fraction());
    assert_eq!(Annotations::new(DEFAULT_PREFIX, &pod(&[(LIMIT, "bad")])).fraction("sidecar"), Ok(None));
}

#[test]
fn a_misspelt_only_key_is_an_error_rather_than_no_limit() {
    assert!(read(&[("gpu-memory.limits", "8Gi")]).is_err());
}

#[test]
fn a_pod_that_kai_has_yet_to_convert_asks_for_a_fraction() {
    let unbound = BTreeMap::from([("gpu-fraction".into(), "0.5".into())]);
    assert!(Annotations::new(DEFAULT_PREFIX, &unbound).asks_for_fraction());
}

#[test]
fn salvage_drops_only_the_bad_part() {
    let salvage = |entries| Annotations::new(DEFAULT_PREFIX, &pod(entries)).salvage_fraction("main");
    let (fraction, errors) = salvage(&[(LIMIT, "1Gi"), (MODE, "mps"), (DEVICES, "all")]);
    let size = Mebibytes(1024);
    assert_eq!(
        fraction,
        Some(Fraction {
            request: size,
            limit: size,
            mode: ComputeMode::TimeSlicing,
            gpus: vec![],
            share: None,
            options: Options::default(),
        })
    );
    assert_eq!(errors.len(), 2);
    assert_eq!(salvage(&[(REQUEST, "1Gi"), (LIMIT, "2GB")]).0, None);
}

#[test]
fn a_prefix_works_with_or_without_its_last_dot() {
    let all = BTreeMap::from([("example.com/c.main.gpu-memory.limit".into(), "1Gi".into())]);
    for prefix in ["example.com/c.", "example.com/c"] {
        assert!(Annotations::new(prefix, &all).fraction("main").unwrap().is_some());
    }
    assert!(!Annotations::new(DEFAULT_PREFIX, &all).asks_for_fraction());
}

#[test]
fn a_key_for_a_missing_container_lists_the_real_ones() {
    let all = pod(&[(LIMIT, "1Gi")]);
    let annotations = Annotations::new(DEFAULT_PREFIX, &all);
    assert_eq!(annotations.unknown_container(&["main"]), None);
    assert!(
        annotations.unknown_container(&["app", "proxy"]).unwrap().to_string().ends_with("one of: app, proxy")
    );
}

#[test]
fn stored_sizes_read_back_unchanged() {
    for size in [0, 1, 954, 1024, 81920].map(Mebibytes) {
        assert_eq!(serde_json::from_value::<Mebibytes>(serde_json::to_value(size).unwrap()).unwrap(), size);
    }
}

#[test]
fn a_compute_share_belongs_to_a_container_with_a_memory_limit() {
    let read = |pairs: &[(&str, &str)]| {
        let all = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let fraction = Annotations::new(DEFAULT_PREFIX, &all).fraction("main");
        fraction.map(|fraction| fraction?.share.map(String::from)).map_err(|error| error.to_string())
    };
    let (limit, share) = (("nvidia.com/container.main.gpu-memory.limit", "1Gi"), "compute.aliquot.dev/main");
    assert_eq!(read(&[limit, (share, "0.25")]), Ok(Some("25%".into())));
    assert_eq!(read(&[limit, ("compute.aliquot.dev/other", "0.25")]), Ok(None));
    assert_eq!(
        read(&[("gpu-fraction", "0.5"), (share, "0.25")]),
        Ok(None),
        "KAI has yet to write the request"
    );
    assert!(read(&[limit, (share, "25")]).unwrap_err().ends_with("write 25%"));
    assert!(read(&[(share, "0.25")]).unwrap_err().ends_with(&format!("add {}", limit.0)));
}

/// Reads these of Aliquot's own keys, each named by its first word, beside the other entries.
fn options(own: &[(&str, &str)], others: &[(&str, &str)]) -> Result<Options, String> {
    let mut all = pod(others);
    all.extend(own.iter().map(|(word, value)| (format!("{word}.aliquot.dev/main"), (*value).into())));
    let fraction = Annotations::new(DEFAULT_PREFIX, &all).fraction("main");
    fraction.map(|fraction| fraction.unwrap().options).map_err(|error| error.to_string())
}

#[test]
fn the_compute_limit_the_class_and_reclaim_are_read_as_users_type_them() {
    let own = [("compute-limit", " 0.5\n"), ("compute-class", "Latency "), ("reclaim", "SPILL")];
    let (compute_class, reclaim) = (Some(ComputeClass::Latency), Some(Reclaim::Spill));
    let expected = Options { compute_limit: Some(Share::of(1, 2)), compute_class, reclaim };
    assert_eq!(options(&own, &[(LIMIT, "1Gi")]), Ok(expected));
}

#[test]
fn an_option_that_cannot_apply_is_refused_with_the_fix() {
    let (sized, under_mps) = (&[(LIMIT, "1Gi")][..], &[(LIMIT, "1Gi"), (MODE, "sm-sharing")][..]);
    for (own, others, fix) in [
        (&[("reclaim", "swap")][..], sized, "write evict or spill"),
        (&[("compute-class", "high")], sized, "write normal or latency"),
        (&[("compute-class", "latency")], under_mps, "reserve SMs with compute.aliquot.dev/main"),
        (&[("compute", "60%"), ("compute-limit", "50%")], sized, "above the compute limit of 50%"),
        (&[("reclaim", "spill")], &[], "needs a memory limit too"),
    ] {
        let error = options(own, others).unwrap_err();
        assert!(error.contains(fix), "{error}");
    }
}

#[test]
fn a_key_that_kai_has_only_drafted_is_refused_with_ours_for_the_same_thing() {
    for (drafted, ours) in
        [("min-guaranteed", "compute"), ("max-allowed", "compute-limit"), ("fixed", "compute-limit")]
    {
        let all = pod(&[(LIMIT, "1Gi"), (&format!("gpu-compute.{drafted}"), "0.5")]);
        let error = Annotations::new(DEFAULT_PREFIX, &all).errors(&["main"])[0].to_string();
        assert!(error.ends_with(&format!("write {ours}.aliquot.dev/main")), "{error}");
    }
}
