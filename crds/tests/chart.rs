//! The chart's CRDs are the ones that the code defines.

use std::{fs, path::Path};

use aliquot_crds::yaml::definitions;

#[test]
fn the_chart_holds_the_current_definitions() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../charts/aliquot/crds");
    let definitions = definitions().unwrap();
    for (name, text) in &definitions {
        if std::env::var_os("REWRITE_CRDS").is_some() {
            fs::write(folder.join(name), text).unwrap();
        }
        let stored = fs::read_to_string(folder.join(name)).unwrap_or_default();
        assert!(&stored == text, "{name} differs from the code; run `cargo xtask crds`");
    }
    assert_eq!(
        fs::read_dir(folder).unwrap().count(),
        definitions.len(),
        "the chart has a CRD that the code lacks"
    );
}

/// Helm reads YAML 1.1, in which these words are booleans, but `serde_yaml` leaves them unquoted.
#[test]
fn no_string_reads_as_a_boolean_in_helm() {
    for (name, text) in definitions().unwrap() {
        for line in text.lines() {
            let value =
                line.rsplit_once(": ").map_or(line.trim_start_matches([' ', '-']), |(_, value)| value);
            assert!(
                !["y", "n", "yes", "no", "on", "off"].contains(&&*value.to_lowercase()),
                "{name}: {line}"
            );
        }
    }
}
