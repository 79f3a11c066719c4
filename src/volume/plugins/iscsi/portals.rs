//! The portals and the iface of an iSCSI volume, as its spec gives them.

use std::collections::BTreeSet;

use keelet_model::IscsiVolumeSource;

use super::sessions;
use crate::volume::spec::sha256_hex;

/// Adds the default port to a portal that has none. Like the kubelet, this leaves a bare IPv6 address as it is.
pub fn with_port(portal: &str) -> String {
    if portal.contains(':') { portal.into() } else { format!("{portal}:3260") }
}

pub fn listed_portals(iscsi: &IscsiVolumeSource) -> Vec<String> {
    let mut portals = vec![with_port(&iscsi.target_portal)];
    for portal in iscsi.portals.iter().map(|portal| with_port(portal)) {
        if !portals.contains(&portal) {
            portals.push(portal);
        }
    }
    portals
}

pub fn base_iface(iscsi: &IscsiVolumeSource) -> &str {
    if iscsi.iscsi_interface.is_empty() { "default" } else { &iscsi.iscsi_interface }
}

/// Returns the volume's portals in their normal spelling, sorted and without repeats.
pub fn normalized_portals(source: &IscsiVolumeSource) -> Vec<String> {
    let portals: BTreeSet<_> = listed_portals(source).iter().map(|portal| sessions::normalize_portal(portal)).collect();
    portals.into_iter().collect()
}

/// Returns the name of the iface that keelet clones, for an initiator name or to stay clear of one of the host's
/// records.
pub fn own_iface(source: &IscsiVolumeSource) -> String {
    format!("keelet-{:.16}", sha256_hex(&format!("{} {} {}", source.iqn, base_iface(source), source.initiator_name)))
}
