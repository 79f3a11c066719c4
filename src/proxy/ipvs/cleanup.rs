//! Removes what the IPVS mode has left in the kernel, and spares other programs' virtual servers.

use std::collections::BTreeSet;
use std::io;

use ipnet::IpNet;
use keelet_host::if_present;
use keelet_host::netlink::dummy_device::DummyDevice;
use keelet_host::netlink::ipvs::{Ipvs, VirtualServer};
use keelet_host::network::addresses;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;

use super::desired_state::{entry, node_port_sets};
use super::ipsets;
use super::kernel::DEVICE;

/// Deletes the dummy device, and the virtual servers that its addresses or the ipsets show to be the proxier's. The
/// ipsets stay.
pub fn remove_services(excluded: &[IpNet]) -> io::Result<()> {
    let device = DummyDevice::named(DEVICE)?;
    if let Some(ipvs) = Ipvs::open()? {
        let bound = BTreeSet::from_iter(device.addresses()?);
        let own_ips = addresses::except_on(DEVICE)?;
        for family in IpFamily::BOTH {
            let entries = if_present(ipsets::entries(family))?.unwrap_or_default();
            let is_listed = |VirtualServer { address, protocol }: VirtualServer| {
                let known = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter();
                known.filter(|known| known.number() == protocol).any(|protocol| {
                    let node_ports = own_ips.contains(&address.ip()).then(|| node_port_sets(protocol).0);
                    let frontend_sets =
                        [ipsets::CLUSTER_IP, ipsets::LOAD_BALANCER, ipsets::EXTERNAL_IP, ipsets::EXTERNAL_IP_LOCAL];
                    frontend_sets
                        .into_iter()
                        .chain(node_ports)
                        .any(|set| entries.contains(&entry(set, address, protocol)))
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
