//! Creates and deletes a dummy network device, and binds addresses to it, through rtnetlink.

use std::io;
use std::net::IpAddr;

use libc::{RTM_DELADDR, RTM_DELLINK, RTM_NEWADDR, RTM_NEWLINK};
use netlink_packet_core::{Emitable, NLM_F_CREATE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::io::Errno;
use rustix::net::netdevice::name_to_index;

use super::message::Request;
use super::socket::{Socket, ignore_errors};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

/// A handle to a dummy device, which need not exist.
pub struct DummyDevice {
    socket: Socket,
    name: &'static str,
}

impl DummyDevice {
    pub fn named(name: &'static str) -> io::Result<Self> {
        Ok(Self { socket: Socket::open(NETLINK_ROUTE).on("open", "rtnetlink")?, name })
    }

    /// Creates the device unless it exists. It stays down, since its addresses count as local even then.
    pub fn create(&self) -> io::Result<()> {
        match self.index() {
            Err(Errno::NODEV) => match self.change_link(RTM_NEWLINK, NLM_F_CREATE) {
                Err(Errno::OPNOTSUPP) => {
                    Err(io::Error::other("the kernel module dummy is missing; install or load it"))
                }
                other => Ok(other?),
            },
            found => Ok(found.map(drop)?),
        }
        .on("create", self.name)
    }

    pub fn delete(&self) -> io::Result<()> {
        ignore_errors(&[Errno::NODEV], self.change_link(RTM_DELLINK, 0)).on("delete", self.name)
    }

    /// The device's addresses, except link-local ones.
    pub fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        let own = if_addrs::get_if_addrs()?.into_iter().filter(|one| one.name == self.name && !one.is_link_local());
        Ok(own.map(|one| one.ip()).collect())
    }

    pub fn bind(&self, ip: IpAddr) -> io::Result<()> {
        ignore_errors(&[Errno::EXIST], self.change_address(RTM_NEWADDR, NLM_F_CREATE, ip))
            .on(&format!("add {ip} to"), self.name)
    }

    pub fn unbind(&self, ip: IpAddr) -> io::Result<()> {
        ignore_errors(&[Errno::ADDRNOTAVAIL], self.change_address(RTM_DELADDR, 0, ip))
            .on(&format!("take {ip} from"), self.name)
    }

    fn index(&self) -> Result<u32, Errno> {
        name_to_index(&self.socket, self.name)
    }

    fn change_link(&self, message_type: u16, flags: u16) -> Result<(), Errno> {
        self.socket.execute(&request(message_type, flags, &link_message(self.name)))
    }

    fn change_address(&self, message_type: u16, flags: u16, ip: IpAddr) -> Result<(), Errno> {
        self.socket.execute(&request(message_type, flags, &address_message(self.index()?, ip)))
    }
}

fn link_message(name: &str) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes =
        vec![LinkAttribute::IfName(name.into()), LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)])];
    link
}

fn address_message(link_index: u32, ip: IpAddr) -> AddressMessage {
    let family = IpFamily::of(ip);
    let mut address = AddressMessage::default();
    address.header.family = family.pick(AddressFamily::Inet, AddressFamily::Inet6);
    address.header.prefix_len = family.pick(32, 128);
    // Every node binds the same addresses, so IPv6 must skip duplicate address detection.
    address.header.flags = family.pick(AddressHeaderFlags::empty(), AddressHeaderFlags::Nodad);
    address.header.index = link_index;
    address.attributes = vec![AddressAttribute::Local(ip)];
    address
}

/// Takes the payload alone, because `RouteNetlinkMessage` would link the encoders of all of rtnetlink into the binary.
fn request(message_type: u16, flags: u16, payload: &impl Emitable) -> Request {
    let mut bytes = vec![0; payload.buffer_len()];
    payload.emit(&mut bytes);
    let mut request = Request::default();
    request.message(message_type, flags, &bytes, |complete| complete);
    request
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::message::octets;

    #[test]
    fn requests_have_the_bytes_that_rtnetlink_defines() {
        let mut kind = Request::default();
        kind.text(libc::IFLA_INFO_KIND, "dummy");
        let mut link = Request::default();
        link.message(16, 0x400, &[0; 16], |out| {
            out.text(libc::IFLA_IFNAME, "kube-ipvs0").bytes(libc::IFLA_LINKINFO, &kind.0)
        });
        assert_eq!(request(RTM_NEWLINK, NLM_F_CREATE, &link_message("kube-ipvs0")).0, link.0);

        for (ip, header) in [("10.96.0.1", [2, 32, 0, 0]), ("fd96::1", [10, 128, 2, 0])] {
            let ip = ip.parse().unwrap();
            let mut address = Request::default();
            address.message(20, 0x400, &[header, 7u32.to_ne_bytes()].concat(), |out| {
                out.bytes(libc::IFA_LOCAL, &octets(ip))
            });
            assert_eq!(request(RTM_NEWADDR, NLM_F_CREATE, &address_message(7, ip)).0, address.0);
        }
    }
}
