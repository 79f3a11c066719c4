//! The nftables mode. It finds a Service through verdict maps, and writes each change as one transaction.

mod desired_table;
mod difference;
mod hairpin;
mod names;
mod port_chains;
mod rules;

use std::io;

use keelet_host::netlink::nftables::{GenerationTracker, Table};
use keelet_host::network::ip_family::IpFamily;
use tracing::debug;

use self::desired_table::DesiredTable;
use self::difference::{ActualTable, Difference};
use self::hairpin::HairpinSet;
use super::backend::{Backend, DriftCheck, FullSyncOutcome, KernelObjects};
use super::metrics::METRICS;
use super::model::{NodeFacts, PortPlan};

const TABLE: &str = "kube-proxy";

/// Owns the table `kube-proxy` of one family.
pub struct NftablesBackend {
    table: Table,
    family: IpFamily,
    generation: GenerationTracker,
    hairpins: HairpinSet,
}

impl NftablesBackend {
    pub fn new(family: IpFamily) -> io::Result<Self> {
        Ok(Self {
            table: Table::named(family, TABLE)?,
            family,
            generation: GenerationTracker::default(),
            hairpins: HairpinSet::of(&[]),
        })
    }

    /// Returns `None` if the table is missing or its base chains are wrong, so that it has to be replaced.
    fn read(&self, desired: &DesiredTable) -> io::Result<Option<ActualTable>> {
        let objects = self.table.read()?;
        if !objects.is_active || objects.hooks != desired.hooks {
            return Ok(None);
        }
        let elements = desired.elements.keys().map(|set| Ok((*set, self.table.elements(set)?)));
        Ok(Some(ActualTable { objects, elements: elements.collect::<io::Result<_>>()? }))
    }

    /// Writes the difference, and returns whether there was any.
    fn apply(&mut self, difference: &Difference, desired: &DesiredTable) -> io::Result<bool> {
        if difference.is_empty() {
            return Ok(false);
        }
        debug!(family = self.family.name(), "nftables: {:.4000}", format!("{difference:?}"));
        let commit = |stale_chains: &[&str]| {
            let mut transaction = self.table.begin();
            difference.write(desired, &mut transaction);
            stale_chains.iter().for_each(|name| transaction.delete_chain(name));
            self.table.commit(transaction)
        };
        match commit(&difference.stale_chains) {
            // Older kernels notice only after the commit that a map no longer refers to a chain. The next drift check
            // deletes the chain.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                METRICS.nftables_cleanup_failures.with_label_values(&[self.family.name()]).inc();
                self.generation.clear_mark();
                commit(&[])
            }
            other => other,
        }
        .inspect_err(|_| self.count_failure())?;
        Ok(true)
    }

    /// Deletes and recreates the table. That is atomic too, but clients lose their session affinity.
    fn replace(&self, desired: &DesiredTable) -> io::Result<bool> {
        let mut transaction = self.table.begin();
        transaction.delete_table();
        transaction.add_table();
        Difference::between(&ActualTable::default(), desired).write(desired, &mut transaction);
        self.table.commit(transaction).inspect_err(|_| self.count_failure()).map(|()| true)
    }

    fn count_failure(&self) {
        METRICS.nftables_failures.with_label_values(&[self.family.name()]).inc();
    }
}

impl Backend for NftablesBackend {
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        self.generation.mark();
        self.hairpins = HairpinSet::of(ports);
        let desired = DesiredTable::complete(facts, ports);
        let actual = self.read(&desired)?;
        let has_written = match &actual {
            Some(actual) => {
                self.apply(&Difference::between(actual, &desired), &desired).or_else(|_| self.replace(&desired))?
            }
            None => self.replace(&desired)?,
        };
        let udp_frontends =
            actual.map(|actual| rules::udp_frontends(self.family, &actual.elements)).unwrap_or_default();
        Ok(FullSyncOutcome { has_written, udp_frontends })
    }

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<KernelObjects> {
        let mut actual = DesiredTable::of_ports(facts, old).into();
        let mut desired = DesiredTable::of_ports(facts, new);
        self.hairpins.exchange(old, new, &mut actual, &mut desired);
        let difference = Difference::between(&actual, &desired);
        self.apply(&difference, &desired)?;
        Ok(difference.objects())
    }

    fn is_known_in_sync(&mut self) -> bool {
        self.generation.has_only_own_commits_since_mark()
    }

    fn drift_check(&mut self) -> DriftCheck {
        self.generation.mark();
        Box::new(|facts, ports| {
            let desired = DesiredTable::complete(facts, ports);
            Ok(match Self::new(facts.family)?.read(&desired)? {
                Some(actual) => Difference::between(&actual, &desired).objects(),
                None => [format!("table {TABLE}")].into(),
            })
        })
    }
}

/// Deletes the table, if it exists.
pub fn remove(family: IpFamily) -> io::Result<()> {
    // A kernel without nfnetlink has no table either.
    let Some(table) = Table::named(family, TABLE).ok().filter(Table::exists) else { return Ok(()) };
    let mut transaction = table.begin();
    transaction.delete_table();
    table.commit(transaction)
}

#[cfg(test)]
mod tests;
