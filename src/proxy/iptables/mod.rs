//! The iptables mode, and the parts of it that the IPVS mode uses for its own rules.

pub mod base_rules;
pub mod chain_names;
mod incompatible_tables;
pub mod kubelet_chains;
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

pub use self::port_chains::PortChains;
use self::rules::Layout;
pub use self::ruleset::Ruleset;
pub use self::table::Table;
pub use self::writer::RuleWriter;
use super::backend::{Backend, FullSyncOutcome};
use super::model::{NodeFacts, PortPlan};

/// Routes the Services of one family with iptables rules alone.
pub struct IptablesBackend {
    writer: RuleWriter,
    layout: Layout,
    /// The number of ports that have rules, which tells when the layout has to change.
    port_count: usize,
    generation: GenerationTracker,
}

impl IptablesBackend {
    pub fn new(family: IpFamily) -> Self {
        Self {
            writer: RuleWriter::detect(family),
            layout: Layout::default(),
            port_count: 0,
            generation: GenerationTracker::default(),
        }
    }
}

impl Backend for IptablesBackend {
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        self.layout = Layout::for_port_count(ports.len());
        self.port_count = ports.len();
        self.generation.mark();
        let outcome = self.writer.full_sync(&self.layout.complete(facts, ports))?;
        if facts.localhost_node_ports {
            // Without the firewall, `route_localnet` would let other machines reach whatever listens on loopback.
            kubelet_chains::ensure_firewall()?;
            sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
        }
        Ok(outcome)
    }

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<()> {
        self.port_count = (self.port_count + new.len()).saturating_sub(old.len());
        self.writer.partial_sync(&self.layout.of_ports(facts, old), &self.layout.of_ports(facts, new))
    }

    fn is_known_in_sync(&mut self) -> bool {
        self.writer.0.is_nft
            && self.layout == Layout::for_port_count(self.port_count)
            && self.generation.has_only_own_commits_since_mark()
    }
}

#[cfg(test)]
mod tests;
