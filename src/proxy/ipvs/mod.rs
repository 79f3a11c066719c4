//! The IPVS mode. Each frontend is a virtual server whose address is bound to a dummy device, and a few iptables rules
//! match ipsets to masquerade and filter.

mod cleanup;
mod desired_state;
pub mod ipsets;
mod kernel;
mod reconciler;
mod ref_counts;
mod rules;

use std::io;
use std::sync::Arc;

use keelet_config::proxy::ProxyConfig;
use keelet_host::machine::Machine;
use keelet_host::network::ip_family::IpFamily;

pub use self::cleanup::remove_services;
use self::desired_state::DesiredState;
pub use self::kernel::DEVICE;
use self::kernel::LinuxKernel;
use self::reconciler::Reconciler;
use super::backend::{Backend, FullSyncOutcome};
use super::iptables::RuleWriter;
use super::model::{NodeFacts, PortPlan};

/// Routes the Services of one family with IPVS.
pub struct IpvsBackend {
    config: Arc<ProxyConfig>,
    machine: Arc<Machine>,
    reconciler: Reconciler<LinuxKernel>,
    writer: RuleWriter,
}

impl IpvsBackend {
    pub fn new(family: IpFamily, config: Arc<ProxyConfig>, machine: Arc<Machine>) -> io::Result<Self> {
        let reconciler = Reconciler::new(LinuxKernel::open(family)?, config.ipvs.excluded());
        Ok(Self { config, machine, reconciler, writer: RuleWriter::detect(family) })
    }
}

impl Backend for IpvsBackend {
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        self.reconciler.kernel.prepare(&self.config, &self.machine)?;
        let write_rules = || self.writer.full_sync(&rules::complete(facts, ports));
        self.reconciler.full_sync(DesiredState::of(facts, &self.config.ipvs.scheduler, ports), write_rules)
    }

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<()> {
        // The rules are written first. Otherwise, for a moment, traffic that should be dropped would be rejected, and
        // the node would bypass new source ranges.
        self.writer.partial_sync(&rules::of_ports(facts, old), &rules::of_ports(facts, new))?;
        let scheduler = &self.config.ipvs.scheduler;
        self.reconciler.partial_sync(DesiredState::of(facts, scheduler, old), DesiredState::of(facts, scheduler, new))
    }

    /// Always false, because IPVS reports neither changes nor that a destination has drained.
    fn is_known_in_sync(&mut self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests;
