//! The interface that the iptables, IPVS and nftables modes implement.

use std::collections::BTreeSet;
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

/// Names of chains, rules, set elements or virtual servers. A back end spells each the same way at every call.
pub type KernelObjects = BTreeSet<String>;

/// Reads the kernel, and returns the objects that are not as these ports need them. It blocks, and runs on a thread of
/// its own while the back end goes on writing.
pub type DriftCheck = Box<dyn FnOnce(&NodeFacts, &[&PortPlan]) -> io::Result<KernelObjects> + Send>;

/// Writes the ports of one family to the kernel. Every call blocks.
pub trait Backend: Send {
    /// Compares everything with the kernel and writes what differs.
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome>;

    /// Replaces the rules of `old` by those of `new`, and trusts the kernel to hold what was written before. Returns
    /// what it has written. After an error, the next call must be [`Self::full_sync`].
    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<KernelObjects>;

    /// Whether it is certain, without reading the rules, that [`Self::full_sync`] would find nothing to do.
    fn is_known_in_sync(&mut self) -> bool;

    /// Prepares a check. [`Self::is_known_in_sync`] counts from this call on, so the caller has to act on the result.
    fn drift_check(&mut self) -> DriftCheck;

    /// Deletes the removed endpoints whose last connection has ended, in a mode that keeps such endpoints.
    fn delete_drained(&mut self) -> io::Result<()> {
        Ok(())
    }
}
