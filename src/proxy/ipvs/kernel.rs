//! Implements [`Kernel`] on Linux, and sets up the module, sysctls, device and ipsets that the mode needs.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use keelet_config::proxy::ProxyConfig;
use keelet_host::kernel::sysctl;
use keelet_host::machine::Machine;
use keelet_host::netlink::dummy_device::DummyDevice;
use keelet_host::netlink::ipvs::{Destination, Ipvs, Scheduling, VirtualServer};
use keelet_host::network::ip_family::IpFamily;
use keelet_host::process::command::run_blocking;

use super::ipsets;
use super::ipsets::Entry;
use super::reconciler::{Kernel, Write};

/// The dummy device to which Service addresses are bound.
pub const DEVICE: &str = "kube-ipvs0";

/// The kernel's default. It would end an idle connection long before its first keep-alive, which comes after two hours,
/// so it is replaced unless `ipvs.tcpTimeout` is set.
const DEFAULT_TCP_TIMEOUT: Duration = Duration::from_secs(900);

/// The IPVS table, the dummy device and the ipsets, as far as they belong to one family.
pub struct LinuxKernel {
    family: IpFamily,
    ipvs: Ipvs,
    device: DummyDevice,
}

impl LinuxKernel {
    /// Loads the module `ip_vs` if it is not loaded yet.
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
        Ok(Self { family, ipvs, device: DummyDevice::named(DEVICE)? })
    }

    /// Sets up all that does not depend on Services.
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
        if tcp.is_zero() && self.ipvs.tcp_timeout()? == DEFAULT_TCP_TIMEOUT {
            tcp = config.conntrack.tcp_established_timeout.0;
        }
        self.ipvs.set_timeouts([tcp, config.ipvs.tcp_fin_timeout.0, config.ipvs.udp_timeout.0])?;
        self.device.create()?;
        ipsets::create_missing(self.family)
    }
}

impl Kernel for LinuxKernel {
    fn family(&self) -> IpFamily {
        self.family
    }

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
        ipsets::entries(self.family)
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        match write {
            Write::PutService(key, scheduling) => self.ipvs.put_service(key, scheduling),
            Write::DeleteService(key) => self.ipvs.delete_service(key),
            Write::SetWeight(key, address, weight) => self.ipvs.put_destination(key, address, weight),
            Write::DeleteDestination(key, address) => self.ipvs.delete_destination(key, address),
            Write::Bind(ip) => self.device.bind(ip),
            Write::Unbind(ip) => self.device.unbind(ip),
            Write::AddEntries(entries) => ipsets::change(self.family, true, entries),
            Write::DeleteEntries(entries) => ipsets::change(self.family, false, entries),
        }
    }
}
