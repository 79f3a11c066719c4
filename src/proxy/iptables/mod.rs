//! The iptables mode, and the writing of rules that the IPVS mode shares with it.

pub mod common;
mod hidden;
pub mod kubelet_chains;
mod layout;
mod ruleset;

use std::io;

use keelet_host::kernel::sysctl;
use keelet_host::netlink::nftables::Commits;
use keelet_host::network::ip_family::IpFamily;
use keelet_host::network::iptables::Iptables;
use tracing::debug;

use self::layout::Layout;
pub use self::ruleset::{Ruleset, Table};
use self::ruleset::{Saved, Script};
use super::backend::{Backend, Comparison};
use super::metrics::METRICS;
use super::model::{Port, Site};

pub struct IptablesBackend {
    tables: Tables,
    layout: Layout,
    ports: usize,
    commits: Commits,
}

impl IptablesBackend {
    pub fn new(family: IpFamily) -> Self {
        Self { tables: Tables::of_this_host(family), layout: Layout::default(), ports: 0, commits: Commits::default() }
    }
}

impl Backend for IptablesBackend {
    fn reconcile(&mut self, site: &Site, ports: &[&Port]) -> io::Result<Comparison> {
        self.layout = Layout::for_ports(ports.len());
        self.ports = ports.len();
        self.commits.mark();
        let comparison = self.tables.reconcile(&self.layout.whole(site, ports))?;
        if site.localhost_node_ports {
            // This setting alone would let neighbours reach whatever listens on loopback.
            kubelet_chains::ensure_firewall()?;
            sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
        }
        Ok(comparison)
    }

    fn update(&mut self, site: &Site, old: &[&Port], new: &[&Port]) -> io::Result<()> {
        self.ports = (self.ports + new.len()).saturating_sub(old.len());
        self.tables.update(&self.layout.of_ports(site, old), &self.layout.of_ports(site, new))
    }

    fn is_known_intact(&mut self) -> bool {
        self.tables.0.is_nft && self.layout == Layout::for_ports(self.ports) && self.commits.all_ours_since_mark()
    }
}

/// The proxier's share of the iptables of one family.
pub struct Tables(pub Iptables);

impl Tables {
    pub fn of_this_host(family: IpFamily) -> Self {
        Self(Iptables::of_this_host(family))
    }

    pub fn reconcile(&self, wanted: &Ruleset) -> io::Result<Comparison> {
        let mut text = self.0.save()?;
        text += &hidden::read(self.0, &text, wanted)?;
        let saved = Saved::parse(&text);
        let script = wanted.script_over(&saved);
        let udp_frontends = saved.udp_frontends(self.0.family);
        drop(saved);
        drop(text);
        self.write(&script)?;
        for table in [Table::Nat, Table::Filter] {
            METRICS
                .iptables_rules
                .with_label_values(&[table.name(), self.0.family.name()])
                .set(wanted.count(table) as f64);
        }
        Ok(Comparison { has_written: !script.is_empty(), udp_frontends })
    }

    pub fn update(&self, old: &Ruleset, new: &Ruleset) -> io::Result<()> {
        let family = self.0.family.name();
        let written = self.write(&new.script_after(old));
        written.inspect_err(|_| METRICS.iptables_partial_failures.with_label_values(&[family]).inc())?;
        for table in [Table::Nat, Table::Filter] {
            let growth = new.count(table) as f64 - old.count(table) as f64;
            METRICS.iptables_rules.with_label_values(&[table.name(), family]).add(growth);
        }
        Ok(())
    }

    fn write(&self, script: &Script) -> io::Result<()> {
        if script.is_empty() {
            return Ok(());
        }
        let text = script.text(self.0.is_nft);
        let family = self.0.family.name();
        debug!(family, "iptables-restore:\n{text:.4000}");
        self.0.restore(&text).inspect_err(|_| METRICS.iptables_failures.with_label_values(&[family]).inc())?;
        for table in [Table::Nat, Table::Filter] {
            METRICS.iptables_written.with_label_values(&[table.name(), family]).set(script.rules(table) as f64);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
