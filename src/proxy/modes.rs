//! Opens the back end of the configured proxy mode, and removes what the other modes have left in the kernel.

use std::io;
use std::sync::Arc;

use keelet_config::proxy::{Mode, ProxyConfig};
use keelet_host::if_present;
use keelet_host::machine::Machine;
use keelet_host::network::ip_family::IpFamily;
use keelet_host::network::iptables::Iptables;

use super::backend::Backend;
use super::iptables::{IptablesBackend, RuleWriter, Ruleset};
use super::ipvs::IpvsBackend;
use super::nftables::NftablesBackend;
use super::{ipvs, nftables};

/// Opens the back end of the configured mode.
pub fn open(family: IpFamily, config: &Arc<ProxyConfig>, machine: &Arc<Machine>) -> io::Result<Box<dyn Backend>> {
    Ok(match config.mode {
        Mode::Iptables => Box::new(IptablesBackend::new(family)),
        Mode::Ipvs => Box::new(IpvsBackend::new(family, config.clone(), machine.clone())?),
        Mode::Nftables => Box::new(NftablesBackend::new(family)?),
    })
}

/// Removes what every mode except `kept` has left, whether keelet or kube-proxy wrote it. One failure does not stop the
/// other removals.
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
            let variants = Iptables::in_use(family).chain([Iptables::system_default(family)]);
            outcomes.extend(variants.map(|one| if_present(RuleWriter(one).full_sync(&Ruleset::default())).map(drop)));
        }
        if kept != Some(Mode::Ipvs) {
            outcomes.push(ipvs::ipsets::destroy(family));
        }
    }
    outcomes.into_iter().collect()
}
