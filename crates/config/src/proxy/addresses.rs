//! The addresses and ranges of a KubeProxyConfiguration, each written as a string.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The reason why a text is not a valid address or range.
#[derive(Debug, thiserror::Error)]
pub enum ParseAddressError {
    #[error("{0:?} is not a CIDR such as 10.0.0.0/16")]
    Cidr(String),
    #[error("must be one CIDR, or one of each family")]
    RepeatedFamily,
    #[error("{0:?} is not IP or IP:port")]
    BindAddress(String),
}

/// An address range. Host bits in its text are cleared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cidr(pub IpNet);

/// The value of `clusterCIDR`: at most one range of each family, separated by a comma.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterCidrs(pub Vec<IpNet>);

/// An entry of `nodePortAddresses`, which selects the addresses that serve node ports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodePortAddress {
    /// Selects the addresses in the Node's status.
    Primary,
    Within(IpNet),
}

/// An address whose port may be left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BindAddress(pub(super) IpAddr, pub(super) Option<u16>);

impl FromStr for Cidr {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = text.trim().parse::<IpNet>().map_err(|_| ParseAddressError::Cidr(text.into()))?;
        Ok(Self(range.trunc()))
    }
}

impl FromStr for ClusterCidrs {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ranges = text.split(',').map(|part| Ok(part.parse::<Cidr>()?.0)).collect::<Result<Vec<_>, Self::Err>>()?;
        match ranges[..] {
            [_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)] => Ok(Self(ranges)),
            _ => Err(ParseAddressError::RepeatedFamily),
        }
    }
}

impl FromStr for NodePortAddress {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(if text == "primary" { Self::Primary } else { Self::Within(text.parse::<Cidr>()?.0) })
    }
}

impl FromStr for BindAddress {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let with_port = text.parse::<SocketAddr>().ok().filter(|address| address.port() > 0);
        let parsed = with_port.map(|address| Self(address.ip(), Some(address.port())));
        parsed
            .or_else(|| Some(Self(text.parse().ok()?, None)))
            .ok_or_else(|| ParseAddressError::BindAddress(text.into()))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl fmt::Display for ClusterCidrs {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.iter().map(IpNet::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for NodePortAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Primary => out.write_str("primary"),
            Self::Within(range) => range.fmt(out),
        }
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self(ip, Some(port)) => SocketAddr::new(ip, port).fmt(out),
            Self(ip, None) => ip.fmt(out),
        }
    }
}

macro_rules! written_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

written_as_text!(Cidr, ClusterCidrs, NodePortAddress, BindAddress);
