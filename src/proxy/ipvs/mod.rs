//! The IPVS mode: a virtual service for each frontend, its address on a dummy device, and a few rules over ipsets.

mod balancer;
mod kernel;
mod layout;
mod rules;
pub mod sets;

use std::io;
use std::sync::Arc;

use keelet_config::proxy::ProxyConfig;
use keelet_host::machine::Machine;
use keelet_host::network::ip_family::IpFamily;

use self::balancer::Balancer;
use self::kernel::Linux;
pub use self::kernel::{DEVICE, remove_services};
use self::layout::Needs;
use super::backend::{Backend, Comparison};
use super::iptables::Tables;
use super::model::{Port, Site};

pub struct IpvsBackend {
    config: Arc<ProxyConfig>,
    machine: Arc<Machine>,
    balancer: Balancer<Linux>,
    tables: Tables,
}

impl IpvsBackend {
    pub fn new(family: IpFamily, config: Arc<ProxyConfig>, machine: Arc<Machine>) -> io::Result<Self> {
        let balancer = Balancer::new(Linux::open(family)?, config.ipvs.excluded());
        Ok(Self { config, machine, balancer, tables: Tables::of_this_host(family) })
    }
}

impl Backend for IpvsBackend {
    fn reconcile(&mut self, site: &Site, ports: &[&Port]) -> io::Result<Comparison> {
        self.balancer.kernel.prepare(&self.config, &self.machine)?;
        let write_rules = || self.tables.reconcile(&rules::whole(site, ports));
        self.balancer.reconcile(Needs::of(site, &self.config.ipvs.scheduler, ports), write_rules)
    }

    fn update(&mut self, site: &Site, old: &[&Port], new: &[&Port]) -> io::Result<()> {
        // The rules go first, so that a drop is never a refusal and the node never passes a new firewall.
        self.tables.update(&rules::of_ports(site, old), &rules::of_ports(site, new))?;
        let scheduler = &self.config.ipvs.scheduler;
        self.balancer.update(Needs::of(site, scheduler, old), Needs::of(site, scheduler, new))
    }

    /// IPVS tells nobody of changes, or that a destination has drained.
    fn is_known_intact(&mut self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests;
