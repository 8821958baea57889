//! The promises that must hold at every moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::ensure;
use testbed::Table;

use crate::{
    books::{Books, Holding},
    kind::Kind,
    oddities::Oddities,
};

/// The piece that nobody may reserve. A process whose pieces lack it runs on reserved groups.
const LEFT_OVER: u64 = 1 << 15;
/// The watchdog leaves a container alone up to this many MiB above its limit. On a full card, a program that goes
/// round the guard can stay there for long.
const WATCHDOG_MARGIN: u64 = 64;

pub(crate) struct Judge {
    watchdog_delay: Duration,
    pub(crate) pods: BTreeMap<String, Pod>,
    /// The processes that nothing may stop, by PID, with the MPS server that each relies on.
    protected: BTreeMap<u32, (Holding, Option<u32>)>,
    /// The cgroups of the containers whose sandbox was killed, or whose node was restarted.
    doomed: BTreeSet<String>,
    tally: Tally,
    pub(crate) refused_by_quota: u32,
}

#[derive(Clone)]
pub(crate) struct Pod {
    pub(crate) kind: Kind,
    pub(crate) oddities: Oddities,
    /// The highest that was asked for, since a lower limit takes nothing back.
    pub(crate) limit: u64,
    pub(crate) may_end: bool,
    /// Whether an edit has removed or spoilt the annotations from which its grant could be rebuilt.
    pub(crate) has_lost_its_sizes: bool,
    pub(crate) grant_was_damaged: bool,
    /// Since when it is above its limit under this agent's eyes.
    over_since: Option<(Instant, u32)>,
    /// Known once it has reached a GPU.
    pub(crate) node: Option<u32>,
    /// That of its container, while the container holds GPU memory.
    cgroup: Option<String>,
}

#[derive(Default)]
struct Tally {
    samples: u64,
    excesses: u64,
    longest_excess: Duration,
    lost_with_mps: u64,
    spilled: BTreeSet<u32>,
}

impl Judge {
    pub(crate) fn new(watchdog_delay: Duration) -> Self {
        Self {
            watchdog_delay,
            pods: BTreeMap::new(),
            protected: BTreeMap::new(),
            doomed: BTreeSet::new(),
            tally: Tally::default(),
            refused_by_quota: 0,
        }
    }

    pub(crate) fn expect(&mut self, name: &str, kind: Kind, oddities: Oddities, limit: u64) {
        let pod = Pod {
            kind,
            oddities,
            limit,
            may_end: oddities.ends_by_itself(),
            has_lost_its_sizes: false,
            grant_was_damaged: false,
            over_since: None,
            node: None,
            cgroup: None,
        };
        self.pods.insert(name.into(), pod);
    }

    pub(crate) fn expect_every_pod_to_end(&mut self) {
        self.pods.values_mut().for_each(|pod| pod.may_end = true);
    }

    /// Excuses the end of the pod's present container, but not of its next one. Returns false if it has none on a GPU.
    pub(crate) fn expect_container_to_end(&mut self, name: &str) -> bool {
        let cgroup = self.pods.get(name).and_then(|pod| pod.cgroup.clone());
        cgroup.is_some_and(|cgroup| self.doomed.insert(cgroup))
    }

    pub(crate) fn expect_cgroup_to_end(&mut self, cgroup: String) {
        self.doomed.insert(cgroup);
    }

    pub(crate) fn note_damage(&mut self, node: u32) {
        let affected = self.pods.values_mut().filter(|pod| pod.node.is_none_or(|own| own == node));
        affected.for_each(|pod| pod.grant_was_damaged = true);
    }

    pub(crate) fn has_seen(&self, name: &str) -> bool {
        self.pods.get(name).is_some_and(|pod| pod.node.is_some())
    }

    pub(crate) fn examine(
        &mut self,
        books: &Books,
        now: Instant,
        start_was_cancelled: impl Fn(&Holding) -> bool,
    ) -> anyhow::Result<()> {
        self.tally.samples += 1;
        for holding in books.holdings.iter().filter(|holding| !holding.pod.is_empty()) {
            ensure!(!holding.reports_wrong_result, "{} found its data changed", holding.pod);
            self.tally.spilled.extend(holding.has_spilled.then_some(holding.pid));
        }
        self.check_limits(books, now)?;
        self.check_survival(books, start_was_cancelled)?;
        check_groups(&books.holdings)
    }

    fn check_limits(&mut self, books: &Books, now: Instant) -> anyhow::Result<()> {
        for (name, pod) in &mut self.pods {
            let own: Vec<_> = books.holdings.iter().filter(|holding| &holding.pod == name).collect();
            pod.node = own.first().map(|holding| holding.node).or(pod.node);
            pod.cgroup = own.first().map(|holding| holding.cgroup.clone());
            let is_fractional = pod.kind != Kind::Plain;
            ensure!(
                own.iter().all(|holding| holding.has_our_mounts == is_fractional),
                "{name} {}",
                if is_fractional {
                    "has a fraction, and was not adjusted"
                } else {
                    "has no fraction, and was adjusted"
                }
            );
            let (used, limit) = (own.iter().map(|holding| holding.mebibytes).sum::<u64>(), pod.limit);
            match pod.kind {
                Kind::Plain => {}
                Kind::Rogue => {
                    // Only the runtime can tell an agent about a container that its own files do not show.
                    let is_known = |holding: &&&Holding| {
                        !pod.grant_was_damaged || books.runtimes.contains(&holding.node)
                    };
                    let holding = own.first().filter(is_known).filter(|_| used > limit + WATCHDOG_MARGIN);
                    let watchdog =
                        holding.and_then(|holding| books.watchdogs.get(&(holding.node, holding.gpu)));
                    let earlier = pod.over_since.filter(|(_, earlier)| Some(earlier) == watchdog);
                    pod.over_since = watchdog.map(|&watchdog| earlier.unwrap_or((now, watchdog)));
                    let Some((since, _)) = pod.over_since else { continue };
                    let time = now - since;
                    self.tally.excesses += u64::from(earlier.is_none());
                    self.tally.longest_excess = self.tally.longest_excess.max(time);
                    ensure!(
                        time <= self.watchdog_delay,
                        "{name} holds {used} MiB, and has been above its limit for {time:.1?}"
                    );
                }
                _ => ensure!(used <= limit, "{name} holds {used} MiB, above its limit of {limit}"),
            }
        }
        Ok(())
    }

    fn check_survival(
        &mut self,
        books: &Books,
        start_was_cancelled: impl Fn(&Holding) -> bool,
    ) -> anyhow::Result<()> {
        let server_on = |node| books.mps_servers.get(&node).copied();
        let gone =
            self.protected.extract_if(.., |pid, _| books.holdings.iter().all(|holding| holding.pid != *pid));
        for (pid, (holding, server)) in gone {
            let Holding { pod: name, node, cgroup, .. } = &holding;
            let Some(pod) = self.pods.get(name).filter(|pod| !pod.may_end && !self.doomed.contains(cgroup))
            else {
                continue;
            };
            let lost_its_server =
                pod.kind == Kind::Sharing && (server.is_none() || server != server_on(*node));
            ensure!(
                lost_its_server || start_was_cancelled(&holding),
                "{name} kept to its share, and its process {pid} was stopped"
            );
            self.tally.lost_with_mps += u64::from(lost_its_server);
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

    /// A long run in which nothing spilled has not tried what it should.
    pub(crate) fn report(&self, table: &mut Table, is_long: bool) {
        let Tally { samples, excesses, longest_excess, lost_with_mps, ref spilled } = self.tally;
        let on_gpus = self.pods.values().filter(|pod| pod.node.is_some()).count();
        table.note("pods that reached a GPU; readings of the books", format_args!("{on_gpus}; {samples}"));
        table.note(
            "times that a program went round the guard; the longest until it was ended",
            format_args!("{excesses}; {longest_excess:.1?}"),
        );
        table.note("pods that the quota refused", self.refused_by_quota);
        let least = usize::from(is_long);
        let goal = format_args!("at least {least}");
        table.row("processes that had memory spilled", spilled.len(), goal, spilled.len() >= least);
        table.note("containers that went with their sandbox or their node", self.doomed.len());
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
mod tests;
