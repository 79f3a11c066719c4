//! The interface that the iptables, IPVS and nftables modes implement.

use std::io;
use std::net::SocketAddr;

use super::model::{NodeFacts, PortPlan};

/// What a full sync found in the kernel.
#[derive(Debug, Default)]
pub struct FullSyncOutcome {
    pub has_written: bool,
    /// The UDP frontends that the kernel had rules for. Some may belong to Services that were deleted while no proxier
    /// ran.
    pub udp_frontends: Vec<SocketAddr>,
}

/// Writes the ports of one family to the kernel. Every call blocks.
pub trait Backend: Send {
    /// Compares everything with the kernel and writes what differs.
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome>;

    /// Replaces the rules of `old` by those of `new`, and trusts the kernel to hold what was written before. After an
    /// error, the next call must be [`Self::full_sync`].
    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<()>;

    /// Whether it is certain, without reading the rules, that [`Self::full_sync`] would find nothing to do.
    fn is_known_in_sync(&mut self) -> bool;
}
