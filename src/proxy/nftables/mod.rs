//! The nftables mode: verdict maps, and one transaction for each change.

mod difference;
mod layout;

use std::io;

use keelet_host::netlink::nftables::{Commits, Table};
use keelet_host::network::ip_family::IpFamily;
use tracing::debug;

use self::difference::{Difference, Found};
use self::layout::Contents;
use super::backend::{Backend, Comparison};
use super::metrics::METRICS;
use super::model::{Port, Site};

const TABLE: &str = "kube-proxy";

pub struct NftablesBackend {
    table: Table,
    family: IpFamily,
    commits: Commits,
}

impl NftablesBackend {
    pub fn new(family: IpFamily) -> io::Result<Self> {
        Ok(Self { table: Table::named(family, TABLE)?, family, commits: Commits::default() })
    }

    /// `None` if the table cannot be mended piece by piece.
    fn read(&self, wanted: &Contents) -> io::Result<Option<Found>> {
        let objects = self.table.read()?;
        if !objects.is_sound || objects.hooks != wanted.hooks {
            return Ok(None);
        }
        let elements = wanted.elements.keys().map(|set| Ok((*set, self.table.elements(set)?)));
        Ok(Some(Found { objects, elements: elements.collect::<io::Result<_>>()? }))
    }

    /// Returns whether anything differed.
    fn mend(&mut self, found: &Found, wanted: &Contents) -> io::Result<bool> {
        let difference = Difference::between(found, wanted);
        if difference.is_empty() {
            return Ok(false);
        }
        debug!(family = self.family.name(), "nftables: {:.4000}", format!("{difference:?}"));
        let commit = |stale_chains: &[&str]| {
            let mut transaction = self.table.begin();
            difference.write(wanted, &mut transaction);
            stale_chains.iter().for_each(|name| transaction.delete_chain(name));
            self.table.commit(transaction)
        };
        match commit(&difference.stale_chains) {
            // Older kernels notice only after the commit that a map has let go of a chain. The next check deletes it.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                METRICS.nftables_cleanup_failures.with_label_values(&[self.family.name()]).inc();
                self.commits.forget_mark();
                commit(&[])
            }
            other => other,
        }
        .inspect_err(|_| self.count_failure())?;
        Ok(true)
    }

    /// Also at one stroke, but clients lose their session affinity.
    fn replace(&self, wanted: &Contents) -> io::Result<bool> {
        let mut transaction = self.table.begin();
        transaction.delete_table();
        transaction.add_table();
        Difference::between(&Found::default(), wanted).write(wanted, &mut transaction);
        self.table.commit(transaction).inspect_err(|_| self.count_failure()).map(|()| true)
    }

    fn count_failure(&self) {
        METRICS.nftables_failures.with_label_values(&[self.family.name()]).inc();
    }
}

impl Backend for NftablesBackend {
    fn reconcile(&mut self, site: &Site, ports: &[&Port]) -> io::Result<Comparison> {
        self.commits.mark();
        let wanted = Contents::whole(site, ports);
        let found = self.read(&wanted)?;
        let has_written = match &found {
            Some(found) => self.mend(found, &wanted).or_else(|_| self.replace(&wanted))?,
            None => self.replace(&wanted)?,
        };
        let udp_frontends = found.map(|found| layout::udp_frontends(self.family, &found.elements)).unwrap_or_default();
        Ok(Comparison { has_written, udp_frontends })
    }

    fn update(&mut self, site: &Site, old: &[&Port], new: &[&Port]) -> io::Result<()> {
        self.mend(&Contents::of_ports(site, old).into(), &Contents::of_ports(site, new)).map(drop)
    }

    fn is_known_intact(&mut self) -> bool {
        self.commits.all_ours_since_mark()
    }
}

pub fn remove(family: IpFamily) -> io::Result<()> {
    // A kernel without nfnetlink has no table either.
    let Some(table) = Table::named(family, TABLE).ok().filter(Table::exists) else { return Ok(()) };
    let mut transaction = table.begin();
    transaction.delete_table();
    table.commit(transaction)
}

#[cfg(test)]
mod tests;
