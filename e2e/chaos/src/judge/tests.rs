use super::*;

/// The cgroup of a container whose start the kubelet cancelled.
const CANCELLED: &str = "cancelled";

/// A judge that expects a pod `one` of this kind, and an sm-sharing pod `other`.
fn judge(kind: Kind) -> Judge {
    let mut judge = Judge::new(Duration::from_secs(1));
    judge.expect("one", kind, Oddities::default(), 100);
    judge.expect("other", Kind::Sharing, Oddities::default(), 100);
    judge
}

/// Shows the judge one reading each second, with the MPS server's PID. NVML answers only for GPU 0.
fn verdict(judge: &mut Judge, readings: &[(&[Holding], u32)]) -> String {
    let start = Instant::now();
    let result = (0..).zip(readings).try_for_each(|(second, &(holdings, server))| {
        let books = Books {
            holdings: holdings.into(),
            mps_servers: [(0, server)].into(),
            watchdogs: [((0, 0), 9)].into(),
            runtimes: [0].into(),
        };
        judge.examine(&books, start + Duration::from_secs(second), |holding| holding.cgroup == CANCELLED)
    });
    result.map_or_else(|error| error.to_string(), |()| "fine".into())
}

fn within_its_limit() -> Holding {
    Holding {
        pod: "one".into(),
        pid: 1,
        mebibytes: 100,
        pieces: 0b11,
        has_our_mounts: true,
        ..Holding::default()
    }
}

#[test]
fn each_broken_promise_is_caught_and_each_excuse_allowed() {
    let within = [within_its_limit()];
    let [just_over, at_the_margin, over] =
        [101, 164, 165].map(|mebibytes| [Holding { mebibytes, ..within_its_limit() }]);
    let over_on_failed_gpu = [Holding { gpu: 1, ..over[0].clone() }];
    let unadjusted = [Holding { has_our_mounts: false, ..over[0].clone() }];
    let cancelled = [Holding { cgroup: CANCELLED.into(), pid: 2, ..within_its_limit() }];
    let beside =
        |pieces| [within_its_limit(), Holding { pod: "other".into(), pid: 2, pieces, ..within_its_limit() }];
    for (kind, readings, expected) in [
        (Kind::Steady, &[(&within[..], 1)][..], "fine"),
        (Kind::Steady, &[(&just_over, 1)], "above its limit of 100"),
        (Kind::Steady, &[(&unadjusted, 1)], "was not adjusted"),
        (Kind::Rogue, &[(&over, 1), (&over, 1), (&[], 1), (&over, 1)], "fine"),
        (Kind::Rogue, &[(&over, 1), (&over, 1), (&over, 1)], "above its limit for 2.0s"),
        (Kind::Rogue, &[(&at_the_margin[..], 1); 3], "fine"),
        (Kind::Rogue, &[(&over_on_failed_gpu[..], 1); 3], "fine"),
        (Kind::Steady, &[(&within, 1), (&[], 2)], "was stopped"),
        (Kind::Steady, &[(&cancelled, 1), (&[], 1)], "fine"),
        (Kind::Steady, &[(&cancelled, 1), (&within, 1), (&[], 1)], "was stopped"),
        (Kind::Sharing, &[(&within, 1), (&[], 1)], "was stopped"),
        (Kind::Sharing, &[(&within, 1), (&[], 2)], "fine"),
        (Kind::Plain, &[(&unadjusted, 1), (&[], 1)], "was stopped"),
        (Kind::Plain, &[(&within, 1)], "was adjusted"),
        (Kind::Sharing, &[(&beside(0b100), 1)], "fine"),
        (Kind::Sharing, &[(&beside(0b110), 1)], "too"),
    ] {
        let verdict = verdict(&mut judge(kind), readings);
        assert!(verdict.ends_with(expected), "{kind:?}: {verdict}");
    }
}

#[test]
fn a_damaged_grant_is_no_excuse_while_the_runtime_is_awake() {
    let (mut judge, over) = (judge(Kind::Rogue), [Holding { mebibytes: 165, ..within_its_limit() }]);
    judge.note_damage(0);
    assert!(verdict(&mut judge, &[(&over[..], 1); 3]).ends_with("above its limit for 2.0s"));
}

#[test]
fn a_killed_sandbox_excuses_the_end_of_one_container_and_not_of_the_next() {
    let (mut judge, next) =
        (judge(Kind::Steady), Holding { pid: 2, cgroup: "next".into(), ..within_its_limit() });
    assert!(!judge.expect_container_to_end("one"), "it has none yet");
    assert_eq!(verdict(&mut judge, &[(&[within_its_limit()], 1)]), "fine");
    assert!(judge.expect_container_to_end("one"));
    assert_eq!(verdict(&mut judge, &[(&[], 1), (&[next], 1)]), "fine");
    assert!(verdict(&mut judge, &[(&[], 1)]).ends_with("was stopped"));
}
