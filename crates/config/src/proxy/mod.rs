//! kube-proxy's configuration, which `--proxy-config` names.

mod addresses;
mod load;
mod types;

pub use self::addresses::{BindAddress, Cidr, ClusterCidrs, NodePortAddress, ParseAddressError};
pub use self::load::ProxySource;
pub use self::types::*;

#[cfg(test)]
mod tests;
