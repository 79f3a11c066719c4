//! Runs `iptables-save` and `iptables-restore` to bring the kernel's rules to a [`Ruleset`].

use std::io;

use keelet_host::network::ip_family::IpFamily;
use keelet_host::network::iptables::Iptables;
use tracing::debug;

use super::restore::RestoreScript;
use super::ruleset::Ruleset;
use super::save::{SaveOutput, parse_incompatible_table};
use super::table::Table;
use super::{listing, packet_counters};
use crate::proxy::backend::{FullSyncOutcome, KernelObjects};
use crate::proxy::metrics::METRICS;

/// Writes the proxier's chains and jumps in the tables of one family, and keeps the iptables metrics.
#[derive(Clone, Copy)]
pub struct RuleWriter(pub Iptables);

impl RuleWriter {
    pub fn detect(family: IpFamily) -> Self {
        Self(Iptables::detect(family))
    }

    /// Compares all of `wanted` with the kernel, and writes what differs.
    pub fn full_sync(&self, wanted: &Ruleset) -> io::Result<FullSyncOutcome> {
        let mut text = self.save(wanted)?;
        packet_counters::normalize(&mut text);
        let saved = SaveOutput::parse(&text);
        let script = wanted.full_sync_script(&saved);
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
        Ok(FullSyncOutcome { has_written: !script.is_empty(), udp_frontends })
    }

    /// Compares all of `wanted` with the kernel, and returns what differs. Rules may be written meanwhile.
    pub fn differences(&self, wanted: &Ruleset) -> io::Result<KernelObjects> {
        let is_large = self.0.is_nft && listing::chain_names(self.0, Table::Nat)?.len() > listing::CHAINS_PER_LISTING;
        let mut text = if is_large { listing::read(self.0, Table::ALL, wanted)? } else { self.save(wanted)? };
        packet_counters::normalize(&mut text);
        Ok(wanted.differences(&SaveOutput::parse(&text)))
    }

    fn save(&self, wanted: &Ruleset) -> io::Result<String> {
        let saved = self.0.save()?;
        let incompatible = listing::read(self.0, saved.lines().filter_map(parse_incompatible_table), wanted)?;
        Ok(saved + &incompatible)
    }

    /// Replaces the rules of `old` by those of `new` without reading the kernel's. Returns what it has written.
    pub fn partial_sync(&self, old: &Ruleset, new: &Ruleset) -> io::Result<KernelObjects> {
        let family = self.0.family.name();
        let script = new.partial_sync_script(old);
        self.write(&script).inspect_err(|_| METRICS.iptables_partial_failures.with_label_values(&[family]).inc())?;
        for table in [Table::Nat, Table::Filter] {
            let growth = new.count(table) as f64 - old.count(table) as f64;
            METRICS.iptables_rules.with_label_values(&[table.name(), family]).add(growth);
        }
        Ok(new.changes_from(old))
    }

    fn write(&self, script: &RestoreScript) -> io::Result<()> {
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
