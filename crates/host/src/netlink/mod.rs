//! Reads and writes the kernel's network tables through netlink. Every call blocks.

pub mod conntrack;
pub mod dummy_device;
#[cfg(test)]
mod fuzz;
pub mod ipvs;
mod message;
pub mod nfacct;
pub mod nftables;
mod socket;
