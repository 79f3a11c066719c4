//! The proxier's work on the kernel's connection tracking: its sysctls, and deleting entries that have become stale.

pub mod sysctls;
pub mod tcp;
pub mod udp;

use std::io;
use std::net::IpAddr;

use keelet_host::network::addresses;

use super::ipvs;
use super::model::NodeFacts;

/// The addresses on which node ports are served. A flow to the same port of another machine must not be deleted.
fn node_port_ips(facts: &NodeFacts) -> io::Result<Vec<IpAddr>> {
    facts.node_port_ips.clone().map_or_else(|| addresses::except_on(ipvs::DEVICE), Ok)
}
