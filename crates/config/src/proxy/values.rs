//! The addresses and ranges of a KubeProxyConfiguration, each written as a string.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::ProxyConfig;

/// A range without host bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cidr(pub IpNet);

/// At most one range of each family, separated by a comma.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterCidrs(pub Vec<IpNet>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodePortAddress {
    /// The Node's own addresses.
    Primary,
    Within(IpNet),
}

/// An address whose port may be left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BindAddress(IpAddr, Option<u16>);

impl ProxyConfig {
    pub fn health_address(&self) -> SocketAddr {
        self.address(self.healthz_bind_address, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, 10256)
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.address(self.metrics_bind_address, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST, 10249)
    }

    fn address(&self, given: Option<BindAddress>, ipv4: Ipv4Addr, ipv6: Ipv6Addr, usual_port: u16) -> SocketAddr {
        let usual_ip = if self.bind_address.is_ipv4() { ipv4.into() } else { ipv6.into() };
        let BindAddress(ip, port) = given.unwrap_or(BindAddress(usual_ip, None));
        SocketAddr::new(ip, port.unwrap_or(usual_port))
    }
}

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text.trim().parse::<IpNet>().map_err(|_| format!("{text:?} is not a CIDR such as 10.0.0.0/16"))?;
        Ok(Self(range.trunc()))
    }
}

impl FromStr for ClusterCidrs {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ranges = text.split(',').map(|part| Ok(part.parse::<Cidr>()?.0)).collect::<Result<Vec<_>, String>>()?;
        match ranges[..] {
            [_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)] => Ok(Self(ranges)),
            _ => Err("must be one CIDR, or one of each family".into()),
        }
    }
}

impl FromStr for NodePortAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(if text == "primary" { Self::Primary } else { Self::Within(text.parse::<Cidr>()?.0) })
    }
}

impl FromStr for BindAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let with_port = text.parse::<SocketAddr>().ok().filter(|address| address.port() > 0);
        let parsed = with_port.map(|address| Self(address.ip(), Some(address.port())));
        parsed.or_else(|| Some(Self(text.parse().ok()?, None))).ok_or_else(|| format!("{text:?} is not IP or IP:port"))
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
