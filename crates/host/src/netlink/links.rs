//! A dummy device and its addresses.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::netdevice::name_to_index;

use super::message::{Request, number_of, octets};
use super::{CREATE, Socket, unless};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

const NEW_LINK: u16 = 16;
const DELETE_LINK: u16 = 17;
const NEW_ADDRESS: u16 = 20;
const DELETE_ADDRESS: u16 = 21;

const LINK_NAME: u16 = 3;
const LINK_INFO: u16 = 18;
const INFO_KIND: u16 = 1;
const ADDRESS_LOCAL: u16 = 2;
const NO_DUPLICATE_DETECTION: u8 = 2;

pub struct Dummy {
    socket: Socket,
    name: &'static str,
}

impl Dummy {
    pub fn named(name: &'static str) -> io::Result<Self> {
        Ok(Self { socket: Socket::open(None).on("open", "rtnetlink")?, name })
    }

    /// The device stays down. Its addresses are local all the same.
    pub fn create(&self) -> io::Result<()> {
        match self.index() {
            Err(Errno::NODEV) => match self.link(NEW_LINK, CREATE) {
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
        unless(&[Errno::NODEV], self.link(DELETE_LINK, 0)).on("delete", self.name)
    }

    pub fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        let own = if_addrs::get_if_addrs()?.into_iter().filter(|one| one.name == self.name && !one.is_link_local());
        Ok(own.map(|one| one.ip()).collect())
    }

    pub fn bind(&self, ip: IpAddr) -> io::Result<()> {
        unless(&[Errno::EXIST], self.address(NEW_ADDRESS, CREATE, ip)).on(&format!("add {ip} to"), self.name)
    }

    pub fn unbind(&self, ip: IpAddr) -> io::Result<()> {
        unless(&[Errno::ADDRNOTAVAIL], self.address(DELETE_ADDRESS, 0, ip)).on(&format!("take {ip} from"), self.name)
    }

    fn index(&self) -> Result<u32, Errno> {
        name_to_index(&self.socket.0, self.name)
    }

    fn link(&self, kind: u16, flags: u16) -> Result<(), Errno> {
        self.socket.tell(Request::default().message(kind, flags, &[0; 16], |link| {
            link.text(LINK_NAME, self.name).nest(LINK_INFO, |info| info.text(INFO_KIND, "dummy"))
        }))
    }

    fn address(&self, kind: u16, flags: u16, ip: IpAddr) -> Result<(), Errno> {
        let family = IpFamily::of(ip);
        let settings = [number_of(family), family.pick(32, 128), family.pick(0, NO_DUPLICATE_DETECTION), 0];
        let header = [settings, self.index()?.to_ne_bytes()].concat();
        self.socket.tell(Request::default().message(kind, flags, &header, |all| all.bytes(ADDRESS_LOCAL, &octets(ip))))
    }
}
