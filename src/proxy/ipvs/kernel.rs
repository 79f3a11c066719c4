//! The real [`Kernel`]: its modules, its settings, and how our state is removed from it.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use keelet_config::proxy::ProxyConfig;
use keelet_host::if_present;
use keelet_host::kernel::sysctl;
use keelet_host::machine::Machine;
use keelet_host::netlink::ipvs::{Destination, Ipvs, Scheduling, VirtualServer};
use keelet_host::netlink::links::Dummy;
use keelet_host::network::addresses;
use keelet_host::network::ip_family::IpFamily;
use keelet_host::process::command::run_blocking;
use keelet_model::Protocol;

use super::balancer::{Kernel, Write};
use super::layout::{entry, node_port_sets};
use super::sets;
use super::sets::Entry;

pub const DEVICE: &str = "kube-ipvs0";

/// It ends an idle connection long before the first keep-alive, which comes after two hours.
const KERNELS_TCP_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Linux {
    family: IpFamily,
    ipvs: Ipvs,
    device: Dummy,
}

impl Linux {
    pub fn open(family: IpFamily) -> io::Result<Self> {
        let ipvs = match Ipvs::open()? {
            Some(ipvs) => ipvs,
            None => {
                let cause = run_blocking("modprobe", &["ip_vs"], "").err().map(|error| format!(" ({error})"));
                let missing = format!("the kernel module ip_vs is missing{}", cause.unwrap_or_default());
                Ipvs::open()?
                    .ok_or_else(|| io::Error::other(format!("{missing}; install it, or choose another mode")))?
            }
        };
        Ok(Self { family, ipvs, device: Dummy::named(DEVICE)? })
    }

    /// Ensures all that does not depend on Services.
    pub fn prepare(&self, config: &ProxyConfig, machine: &Machine) -> io::Result<()> {
        let settings = [
            ("ip_forward", 1, true),
            ("vs/conntrack", 1, true),
            ("vs/expire_nodest_conn", 1, true),
            ("vs/expire_quiescent_template", 1, true),
            // Older kernels drop the first packet from a port that was used before.
            ("vs/conn_reuse_mode", 0, !machine.kernel_is_at_least(5, 9)),
            ("conf/all/arp_ignore", 1, config.ipvs.strict_arp),
            ("conf/all/arp_announce", 2, config.ipvs.strict_arp),
        ];
        for (name, value, _) in settings.into_iter().filter(|(_, _, applies)| *applies) {
            sysctl::ensure(&format!("net/ipv4/{name}"), value)?;
        }
        let mut tcp = config.ipvs.tcp_timeout.0;
        if tcp.is_zero() && self.ipvs.tcp_timeout()? == KERNELS_TCP_TIMEOUT {
            tcp = config.conntrack.tcp_established_timeout.0;
        }
        self.ipvs.set_timeouts([tcp, config.ipvs.tcp_fin_timeout.0, config.ipvs.udp_timeout.0])?;
        self.device.create()?;
        sets::create_missing(self.family)
    }
}

impl Kernel for Linux {
    fn services(&self) -> io::Result<Vec<(VirtualServer, Scheduling)>> {
        self.ipvs.services(self.family)
    }

    fn destinations(&self, service: VirtualServer) -> io::Result<Vec<Destination>> {
        self.ipvs.destinations(service)
    }

    fn addresses(&self) -> io::Result<BTreeSet<IpAddr>> {
        Ok(self.device.addresses()?.into_iter().filter(|ip| self.family.has(*ip)).collect())
    }

    fn entries(&self) -> io::Result<BTreeSet<Entry>> {
        sets::entries(self.family)
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        match write {
            Write::PutService(key, scheduling) => self.ipvs.put_service(key, scheduling),
            Write::DeleteService(key) => self.ipvs.delete_service(key),
            Write::Weigh(key, address, weight) => self.ipvs.put_destination(key, address, weight),
            Write::DeleteDestination(key, address) => self.ipvs.delete_destination(key, address),
            Write::Bind(ip) => self.device.bind(ip),
            Write::Unbind(ip) => self.device.unbind(ip),
            Write::AddEntries(entries) => sets::change(self.family, true, entries),
            Write::DeleteEntries(entries) => sets::change(self.family, false, entries),
        }
    }
}

/// Deletes the device, and the virtual services that it or the sets show to be ours. The sets stay.
pub fn remove_services(excluded: &[IpNet]) -> io::Result<()> {
    let device = Dummy::named(DEVICE)?;
    if let Some(ipvs) = Ipvs::open()? {
        let bound = BTreeSet::from_iter(device.addresses()?);
        let own_ips = addresses::except_on(DEVICE)?;
        for family in IpFamily::BOTH {
            let entries = if_present(sets::entries(family))?.unwrap_or_default();
            let is_listed = |VirtualServer { address, protocol }: VirtualServer| {
                let known = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter();
                known.filter(|known| known.number() == protocol).any(|protocol| {
                    let node_ports = own_ips.contains(&address.ip()).then(|| node_port_sets(protocol).0);
                    let portals = [sets::CLUSTER_IP, sets::BALANCER, sets::EXTERNAL_IP, sets::EXTERNAL_IP_LOCAL];
                    portals.into_iter().chain(node_ports).any(|set| entries.contains(&entry(set, address, protocol)))
                })
            };
            let is_bound = |ip| bound.contains(&ip) && !excluded.iter().any(|range| range.contains(&ip));
            for (key, _) in ipvs.services(family)? {
                if is_listed(key) || is_bound(key.address.ip()) {
                    ipvs.delete_service(key)?;
                }
            }
        }
    }
    device.delete()
}
