//! The promises that must hold at every moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::ensure;
use testbed::Table;

use crate::{
    books::{Books, Holding},
    workload::Kind,
};

/// The piece that nobody may reserve. A process whose pieces lack it runs on reserved groups.
const LEFT_OVER: u64 = 1 << 15;

pub(crate) struct Judge {
    watchdog_delay: Duration,
    pub(crate) pods: BTreeMap<String, Pod>,
    /// The processes that nothing may stop, by PID, with the MPS server that each relies on.
    protected: BTreeMap<u32, (Holding, Option<u32>)>,
    tally: Tally,
}

pub(crate) struct Pod {
    pub(crate) kind: Kind,
    /// The highest that was asked for, since a lower limit takes nothing back.
    pub(crate) limit: u64,
    pub(crate) may_end: bool,
    /// A rebuilt grant is not watched until use has been seen within it.
    grant_was_damaged: bool,
    /// Since when it is above its limit under this agent's eyes.
    over_since: Option<(Instant, u32)>,
    node: Option<u32>,
}

#[derive(Default)]
struct Tally {
    samples: u64,
    excesses: u64,
    longest_excess: Duration,
    lost_with_mps: u64,
}

impl Judge {
    pub(crate) fn new(watchdog_delay: Duration) -> Self {
        Self { watchdog_delay, pods: BTreeMap::new(), protected: BTreeMap::new(), tally: Tally::default() }
    }

    pub(crate) fn expect(&mut self, name: &str, kind: Kind, limit: u64) {
        let pod = Pod { kind, limit, may_end: false, grant_was_damaged: false, over_since: None, node: None };
        self.pods.insert(name.into(), pod);
    }

    pub(crate) fn expect_every_pod_to_end(&mut self) {
        self.pods.values_mut().for_each(|pod| pod.may_end = true);
    }

    pub(crate) fn note_damage(&mut self, node: u32) {
        let affected = self.pods.values_mut().filter(|pod| pod.node.is_none_or(|own| own == node));
        affected.for_each(|pod| pod.grant_was_damaged = true);
    }

    pub(crate) fn has_seen(&self, name: &str) -> bool {
        self.pods.get(name).is_some_and(|pod| pod.node.is_some())
    }

    pub(crate) fn examine(&mut self, books: &Books, now: Instant) -> anyhow::Result<()> {
        self.tally.samples += 1;
        self.check_limits(books, now)?;
        self.check_survival(books)?;
        check_groups(&books.holdings)
    }

    fn check_limits(&mut self, books: &Books, now: Instant) -> anyhow::Result<()> {
        for (name, pod) in &mut self.pods {
            let own: Vec<_> = books.holdings.iter().filter(|holding| &holding.pod == name).collect();
            pod.node = own.first().map(|holding| holding.node).or(pod.node);
            let (used, limit) = (own.iter().map(|holding| holding.mebibytes).sum::<u64>(), pod.limit);
            match pod.kind {
                Kind::Plain => {
                    ensure!(
                        own.iter().all(|holding| !holding.has_our_mounts),
                        "{name} has no fraction, and was adjusted"
                    );
                }
                Kind::Rogue => {
                    let watchdog = pod.node.and_then(|node| books.watchdogs.get(&node));
                    let watchdog = watchdog.filter(|_| used > limit && !pod.grant_was_damaged);
                    let earlier = pod.over_since.filter(|(_, earlier)| Some(earlier) == watchdog);
                    pod.over_since = watchdog.map(|&watchdog| earlier.unwrap_or((now, watchdog)));
                    let Some((since, _)) = pod.over_since else { continue };
                    let time = now - since;
                    self.tally.excesses += u64::from(earlier.is_none());
                    self.tally.longest_excess = self.tally.longest_excess.max(time);
                    ensure!(time <= self.watchdog_delay, "{name} has been above its limit for {time:.1?}");
                }
                _ => ensure!(used <= limit, "{name} holds {used} MiB, above its limit of {limit}"),
            }
        }
        Ok(())
    }

    fn check_survival(&mut self, books: &Books) -> anyhow::Result<()> {
        let server_on = |node| books.mps_servers.get(&node).copied();
        let gone =
            self.protected.extract_if(.., |pid, _| books.holdings.iter().all(|holding| holding.pid != *pid));
        for (pid, (Holding { pod: name, node, .. }, server)) in gone {
            let Some(pod) = self.pods.get(&name).filter(|pod| !pod.may_end) else { continue };
            let lost_its_server =
                pod.kind == Kind::Sharing && (server.is_none() || server != server_on(node));
            ensure!(lost_its_server, "{name} kept to its share, and its process {pid} was stopped");
            self.tally.lost_with_mps += 1;
        }
        for holding in &books.holdings {
            if self.pods.get(&holding.pod).is_some_and(|pod| pod.kind.keeps_to_its_share()) {
                self.protected
                    .entry(holding.pid)
                    .or_insert_with(|| (holding.clone(), server_on(holding.node)));
            }
        }
        Ok(())
    }

    pub(crate) fn report(&self, table: &mut Table) {
        let Tally { samples, excesses, longest_excess, lost_with_mps } = self.tally;
        let on_gpus = self.pods.values().filter(|pod| pod.node.is_some()).count();
        table.note("pods that reached a GPU; readings of the books", format_args!("{on_gpus}; {samples}"));
        table.note(
            "times that a program went round the guard; the longest until it was ended",
            format_args!("{excesses}; {longest_excess:.1?}"),
        );
        table.note("sm-sharing processes that went with their MPS server", lost_with_mps);
    }
}

fn check_groups(holdings: &[Holding]) -> anyhow::Result<()> {
    let is_partition = |holding: &&Holding| holding.pieces & LEFT_OVER == 0 && !holding.pod.is_empty();
    for one in holdings.iter().filter(is_partition) {
        let others = holdings.iter().filter(is_partition).filter(|other| other.pod != one.pod);
        let sharing: BTreeSet<_> = others
            .filter(|other| (other.node, other.gpu) == (one.node, one.gpu) && other.pieces & one.pieces != 0)
            .map(|other| &other.pod)
            .collect();
        ensure!(sharing.is_empty(), "SM groups of {} were given to {sharing:?} too", one.pod);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shows a judge one reading each second, of a pod `one` of this kind and an sm-sharing pod `other`.
    fn verdict(kind: Kind, readings: &[(&[Holding], u32)]) -> String {
        let (mut judge, start) = (Judge::new(Duration::from_secs(1)), Instant::now());
        judge.expect("one", kind, 100);
        judge.expect("other", Kind::Sharing, 100);
        let result = (0..).zip(readings).try_for_each(|(second, &(holdings, server))| {
            let books = Books {
                holdings: holdings.into(),
                mps_servers: [(0, server)].into(),
                watchdogs: [(0, 9)].into(),
            };
            judge.examine(&books, start + Duration::from_secs(second))
        });
        result.map_or_else(|error| error.to_string(), |()| "fine".into())
    }

    #[test]
    fn each_broken_promise_is_caught_and_each_excuse_allowed() {
        let within =
            [Holding { pod: "one".into(), pid: 1, mebibytes: 100, pieces: 0b11, ..Holding::default() }];
        let over = [Holding { mebibytes: 101, ..within[0].clone() }];
        let adjusted = [Holding { has_our_mounts: true, ..within[0].clone() }];
        let beside = |pieces| {
            [within[0].clone(), Holding { pod: "other".into(), pid: 2, pieces, ..Holding::default() }]
        };
        for (kind, readings, expected) in [
            (Kind::Steady, &[(&within[..], 1)][..], "fine"),
            (Kind::Steady, &[(&over, 1)], "above its limit of 100"),
            (Kind::Rogue, &[(&over, 1), (&over, 1), (&[], 1), (&over, 1)], "fine"),
            (Kind::Rogue, &[(&over, 1), (&over, 1), (&over, 1)], "above its limit for 2.0s"),
            (Kind::Steady, &[(&within, 1), (&[], 2)], "was stopped"),
            (Kind::Sharing, &[(&within, 1), (&[], 1)], "was stopped"),
            (Kind::Sharing, &[(&within, 1), (&[], 2)], "fine"),
            (Kind::Plain, &[(&over, 1), (&[], 1)], "was stopped"),
            (Kind::Plain, &[(&adjusted, 1)], "was adjusted"),
            (Kind::Sharing, &[(&beside(0b100), 1)], "fine"),
            (Kind::Sharing, &[(&beside(0b110), 1)], "too"),
        ] {
            let verdict = verdict(kind, readings);
            assert!(verdict.ends_with(expected), "{kind:?}: {verdict}");
        }
    }
}
