//! The iptables mode, and the parts of it that the IPVS mode uses for its own rules.

pub mod base_rules;
pub mod chain_names;
pub mod kubelet_chains;
mod listing;
pub mod packet_counters;
mod port_chains;
mod restore;
mod rules;
mod ruleset;
mod save;
mod table;
mod writer;

use std::io;

use keelet_host::kernel::sysctl;
use keelet_host::netlink::nftables::GenerationTracker;
use keelet_host::network::ip_family::IpFamily;
use tracing::warn;

pub use self::port_chains::PortChains;
use self::rules::Layout;
pub use self::ruleset::Ruleset;
pub use self::table::Table;
pub use self::writer::RuleWriter;
use super::backend::{Backend, DriftCheck, FullSyncOutcome, KernelObjects};
use super::model::{NodeFacts, PortPlan};

/// Routes the Services of one family with iptables rules alone.
pub struct IptablesBackend {
    writer: RuleWriter,
    layout: Layout,
    /// The number of ports that have rules, which tells when the layout has to change.
    port_count: usize,
    generation: GenerationTracker,
    counts_packets: bool,
    has_synced: bool,
}

impl IptablesBackend {
    pub fn new(family: IpFamily) -> Self {
        Self {
            writer: RuleWriter::detect(family),
            layout: Layout::default(),
            port_count: 0,
            generation: GenerationTracker::default(),
            counts_packets: true,
            has_synced: false,
        }
    }

    /// A kernel may have the packet counters and lack their match. Services matter more than two metrics.
    fn write_all(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        let write = |counts_packets| self.writer.full_sync(&self.layout.complete(facts, ports, counts_packets));
        let counts_packets = self.counts_packets && packet_counters::ensure_all();
        match write(counts_packets) {
            Err(error) if counts_packets && !self.has_synced => {
                let outcome = write(false)?;
                warn!(%error, "iptables does not take the match nfacct, so two metrics count no packets");
                self.counts_packets = false;
                Ok(outcome)
            }
            other => other,
        }
    }
}

impl Backend for IptablesBackend {
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        self.layout = Layout::for_port_count(ports.len());
        self.port_count = ports.len();
        self.generation.mark();
        let outcome = self.write_all(facts, ports)?;
        self.has_synced = true;
        allow_localhost_node_ports(facts)?;
        Ok(outcome)
    }

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<KernelObjects> {
        self.port_count = (self.port_count + new.len()).saturating_sub(old.len());
        self.writer.partial_sync(&self.layout.of_ports(facts, old), &self.layout.of_ports(facts, new))
    }

    fn is_known_in_sync(&mut self) -> bool {
        self.writer.0.is_nft
            && self.layout == Layout::for_port_count(self.port_count)
            && self.generation.has_only_own_commits_since_mark()
    }

    fn drift_check(&mut self) -> DriftCheck {
        self.generation.mark();
        let writer = self.writer;
        let counts_packets = self.counts_packets;
        Box::new(move |facts, ports| {
            allow_localhost_node_ports(facts)?;
            let counts_packets = counts_packets && packet_counters::ensure_all();
            writer.differences(&Layout::for_port_count(ports.len()).complete(facts, ports, counts_packets))
        })
    }
}

fn allow_localhost_node_ports(facts: &NodeFacts) -> io::Result<()> {
    if facts.localhost_node_ports {
        // Without the firewall, `route_localnet` would let other machines reach whatever listens on loopback.
        kubelet_chains::ensure_firewall()?;
        sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
