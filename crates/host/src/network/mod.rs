//! The machine's addresses, interfaces and iptables programs.

pub mod addresses;
pub mod interface_stats;
pub mod ip_family;
pub mod iptables;
pub mod resolver;
