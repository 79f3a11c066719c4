//! The IPVS mode. Each frontend is a virtual server whose address is bound to a dummy device, and a few iptables rules
//! match ipsets to masquerade and filter.

mod cleanup;
mod desired_state;
pub mod ipsets;
mod kernel;
mod reconciler;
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
use super::backend::{Backend, DriftCheck, FullSyncOutcome, KernelObjects};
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

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<KernelObjects> {
        // The rules are written first. Otherwise, for a moment, traffic that should be dropped would be rejected, and
        // the node would bypass new source ranges.
        let mut written = self.writer.partial_sync(&rules::of_ports(facts, old), &rules::of_ports(facts, new))?;
        let scheduler = &self.config.ipvs.scheduler;
        let [old, new] = [old, new].map(|ports| DesiredState::of(facts, scheduler, ports));
        written.extend(self.reconciler.partial_sync(old, new)?);
        Ok(written)
    }

    /// Always false, because IPVS does not report changes.
    fn is_known_in_sync(&mut self) -> bool {
        false
    }

    fn drift_check(&mut self) -> DriftCheck {
        let config = self.config.clone();
        let machine = self.machine.clone();
        let writer = self.writer;
        Box::new(move |facts, ports| {
            let kernel = LinuxKernel::open(facts.family)?;
            kernel.prepare(&config, &machine)?;
            let wanted = DesiredState::of(facts, &config.ipvs.scheduler, ports);
            let mut differing = reconciler::differences(kernel, config.ipvs.excluded(), wanted)?;
            differing.extend(writer.differences(&rules::complete(facts, ports))?);
            Ok(differing)
        })
    }

    fn delete_drained(&mut self) -> io::Result<()> {
        self.reconciler.delete_drained()
    }
}

#[cfg(test)]
mod tests;
