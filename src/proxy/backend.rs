//! What the three modes have in common, and how each one's state is removed.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use keelet_config::proxy::{Mode, ProxyConfig};
use keelet_host::if_present;
use keelet_host::machine::Machine;
use keelet_host::network::ip_family::IpFamily;
use keelet_host::network::iptables::Iptables;

use super::iptables::{IptablesBackend, Ruleset, Tables};
use super::ipvs::IpvsBackend;
use super::model::{Port, Site};
use super::nftables::NftablesBackend;
use super::{ipvs, nftables};

/// What a comparison with the kernel has shown.
#[derive(Debug, Default)]
pub struct Comparison {
    pub has_written: bool,
    /// Those that the kernel had rules for. Some may be of Services that went while no proxier ran.
    pub udp_frontends: Vec<SocketAddr>,
}

/// Writes the ports of one family to the kernel. Every call blocks.
pub trait Backend: Send {
    /// Compares everything with the kernel and writes what differs.
    fn reconcile(&mut self, site: &Site, ports: &[&Port]) -> io::Result<Comparison>;

    /// Puts `new` in the place of `old`, trusting the kernel to hold what was written. After an error, only
    /// [`Self::reconcile`] can go on.
    fn update(&mut self, site: &Site, old: &[&Port], new: &[&Port]) -> io::Result<()>;

    /// Whether it is certain, without reading the rules, that [`Self::reconcile`] would find nothing to do.
    fn is_known_intact(&mut self) -> bool;
}

pub fn open(family: IpFamily, config: &Arc<ProxyConfig>, machine: &Arc<Machine>) -> io::Result<Box<dyn Backend>> {
    Ok(match config.mode {
        Mode::Iptables => Box::new(IptablesBackend::new(family)),
        Mode::Ipvs => Box::new(IpvsBackend::new(family, config.clone(), machine.clone())?),
        Mode::Nftables => Box::new(NftablesBackend::new(family)?),
    })
}

/// Removes what any mode but `kept` has left, be it ours or kube-proxy's. One failure does not stop the rest.
pub fn remove_modes(kept: Option<Mode>, config: &ProxyConfig) -> io::Result<()> {
    let mut outcomes = Vec::new();
    if kept != Some(Mode::Ipvs) {
        outcomes.push(ipvs::remove_services(&config.ipvs.excluded()));
    }
    for family in IpFamily::of_this_kernel() {
        if kept != Some(Mode::Nftables) {
            outcomes.push(nftables::remove(family));
        }
        // The two modes that use iptables remove each other's chains as they write their own.
        if matches!(kept, None | Some(Mode::Nftables)) {
            let variants = Iptables::in_use(family).chain([Iptables::usual(family)]);
            outcomes.extend(variants.map(|one| if_present(Tables(one).reconcile(&Ruleset::default())).map(drop)));
        }
        if kept != Some(Mode::Ipvs) {
            outcomes.push(ipvs::sets::destroy(family));
        }
    }
    outcomes.into_iter().collect()
}
