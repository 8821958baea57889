use std::{fs, os::unix::fs::FileExt, path::Path};

use aliquot_crds::{ComputeMode, Fraction, Mebibytes, Options};
use aliquot_ledger::{GUARD_FILE, LEDGER_FILE, LIMITS_FILE, PARTITION_FILE};
use aliquot_model::{Damage, GrantId, GrantWrite, Terms};

use super::Store;

fn store_in(root: &Path, guard: &str) -> Store {
    fs::write(root.join("shipped"), guard).unwrap();
    fs::write(root.join(PARTITION_FILE), "partition").unwrap();
    let store = Store::at(root, &root.join("shipped")).unwrap();
    store.open().unwrap();
    store
}

fn id(uid: &str) -> GrantId {
    GrantId { pod_uid: uid.into(), container: "main".into(), ..GrantId::default() }
}

fn write(uid: &str, limit: u64, revision: u64) -> GrantWrite {
    let (request, limit) = (Mebibytes(1), Mebibytes(limit));
    let fraction = Fraction {
        request,
        limit,
        mode: ComputeMode::TimeSlicing,
        gpus: vec![],
        share: None,
        options: Options::default(),
    };
    let terms =
        Terms { container_id: Some("abc".into()), ..Terms::new(id(uid), "sandbox".into(), &fraction) };
    GrantWrite { terms, revision }
}

fn limit_of(store: &Store, uid: &str) -> Option<u64> {
    store.find_files(&id(uid), &[]).sizes.map(|(_, limit)| limit.0)
}

#[test]
fn an_upgrade_keeps_grants_and_leaves_running_containers_the_old_guard() {
    let (root, first) = (tempfile::tempdir().unwrap(), write("pod", 8192, 1));
    let old = store_in(root.path(), "old");
    old.catch_up();
    old.create(&first, true).unwrap();
    let store = store_in(root.path(), "new");
    let guard = || fs::read_to_string(store.folder(&id("pod")).unwrap().shared().join(GUARD_FILE)).unwrap();
    assert_eq!(store.open().unwrap().1[0].0, first.terms);
    assert_eq!((limit_of(&store, "pod"), guard().as_str()), (Some(8192), "old"));
    store.catch_up();
    store.create(&first, true).unwrap();
    assert_eq!(guard(), "new");
}

#[test]
fn a_missing_guard_or_a_uid_that_is_a_path_creates_nothing() {
    let root = tempfile::tempdir().unwrap();
    let store = store_in(root.path(), "guard");
    assert!(store.create(&write("../../etc", 1, 1), true).is_err());
    fs::remove_file(root.path().join(GUARD_FILE)).unwrap();
    assert!(store.create(&write("pod", 1, 1), true).is_err());
    assert!(store.open().unwrap().1.is_empty());
}

#[test]
fn a_write_or_removal_that_was_overtaken_by_a_restart_is_dropped() {
    let root = tempfile::tempdir().unwrap();
    let store = store_in(root.path(), "guard");
    store.create(&write("pod", 300, 3), true).unwrap();
    store.update(&write("pod", 100, 1)).unwrap();
    store.remove(&id("pod"), 2).unwrap();
    assert_eq!(limit_of(&store, "pod"), Some(300));
    store.update(&write("pod", 400, 4)).unwrap();
    assert_eq!(limit_of(&store, "pod"), Some(400));
    store.remove(&id("pod"), 5).unwrap();
    assert_eq!(limit_of(&store, "pod"), None);
}

#[test]
fn a_decline_that_was_overtaken_by_a_restart_is_dropped() {
    let root = tempfile::tempdir().unwrap();
    let store = store_in(root.path(), "guard");
    let folder = store.folder(&id("pod")).unwrap();
    let declined = || {
        store.decline(&id("pod"), 27).unwrap();
        folder.open_limits().unwrap().last_declined()
    };
    store.create(&write("pod", 100, 1), true).unwrap();
    // The fourth word of a ledger counts the reclaim requests that have been posted.
    let ledger = fs::File::options().write(true).open(folder.shared().join(LEDGER_FILE)).unwrap();
    ledger.write_all_at(&27_u64.to_ne_bytes(), 24).unwrap();
    assert_eq!(declined(), 27);
    store.create(&write("pod", 100, 2), true).unwrap();
    assert_eq!(declined(), 0);
}

#[test]
fn a_creation_works_after_the_spares_were_deleted_and_not_after_a_handover() {
    let root = tempfile::tempdir().unwrap();
    let store = store_in(root.path(), "guard");
    store.catch_up();
    fs::remove_dir_all(root.path().join("spare")).unwrap();
    store.create(&write("pod", 100, 1), true).unwrap();
    store.close();
    assert!(store.create(&write("pod", 200, 2), true).is_err());
    assert_eq!(limit_of(&store, "pod"), Some(100));
}

#[test]
fn damage_to_a_running_containers_files_is_found_and_fails_a_resize() {
    let root = tempfile::tempdir().unwrap();
    let store = store_in(root.path(), "guard");
    let shared = store.folder(&id("pod")).unwrap().shared();
    store.create(&write("pod", 100, 1), true).unwrap();
    assert_eq!(store.damage(&id("pod")), None);
    fs::remove_file(shared.join(GUARD_FILE)).unwrap();
    assert_eq!(store.damage(&id("pod")), Some(Damage::Deleted));

    let limits = fs::File::options().write(true).open(shared.join(LIMITS_FILE)).unwrap();
    limits.write_all_at(b"aliquot2", 0).unwrap();
    assert_eq!(store.damage(&id("pod")), Some(Damage::UnknownFormat));
    assert!(store.update(&write("pod", 200, 2)).is_err());
}
