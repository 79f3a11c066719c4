//! The choice between IPv4 and IPv6.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

/// One of the two IP families of a dual-stack cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum IpFamily {
    #[default]
    V4,
    V6,
}

impl IpFamily {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// IPv4, and IPv6 unless the kernel lacks it.
    pub fn of_this_kernel() -> impl Iterator<Item = Self> {
        Self::BOTH.into_iter().filter(|family| *family == Self::V4 || Path::new("/proc/sys/net/ipv6").exists())
    }

    /// Returns the argument that belongs to this family.
    pub fn pick<T>(self, ipv4: T, ipv6: T) -> T {
        if self == Self::V4 { ipv4 } else { ipv6 }
    }

    /// The name that the Kubernetes API uses.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn has(self, ip: IpAddr) -> bool {
        Self::of(ip) == self
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn loopback(self) -> ipnet::IpNet {
        let (ip, length) = self.pick((Ipv4Addr::new(127, 0, 0, 0).into(), 8), (Ipv6Addr::LOCALHOST.into(), 128));
        ipnet::IpNet::new_assert(ip, length)
    }
}
