//! The kernel's load balancer, through generic netlink.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::net::netlink::GENERIC;

use super::message::{Request, Value, number_of, octets};
use super::{DUMP, Socket, unless};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

const NEW_SERVICE: u8 = 1;
const SET_SERVICE: u8 = 2;
const DELETE_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const NEW_DESTINATION: u8 = 5;
const SET_DESTINATION: u8 = 6;
const DELETE_DESTINATION: u8 = 7;
const GET_DESTINATION: u8 = 8;
const SET_CONFIG: u8 = 12;
const GET_CONFIG: u8 = 13;

const SERVICE: u16 = 1;
const DESTINATION: u16 = 2;
/// For TCP, for TCP after FIN, and for UDP.
const TIMEOUTS: [u16; 3] = [4, 5, 6];

mod service {
    pub const FAMILY: u16 = 1;
    pub const PROTOCOL: u16 = 2;
    pub const ADDRESS: u16 = 3;
    pub const PORT: u16 = 4;
    pub const FIREWALL_MARK: u16 = 5;
    pub const SCHEDULER: u16 = 6;
    pub const FLAGS: u16 = 7;
    pub const TIMEOUT: u16 = 8;
    pub const NETMASK: u16 = 9;
}

mod destination {
    pub const ADDRESS: u16 = 1;
    pub const PORT: u16 = 2;
    pub const METHOD: u16 = 3;
    pub const WEIGHT: u16 = 4;
    pub const UPPER_THRESHOLD: u16 = 5;
    pub const LOWER_THRESHOLD: u16 = 6;
    pub const ACTIVE: u16 = 7;
    pub const INACTIVE: u16 = 8;
}

const NAT: u32 = 0;
/// The kernel's own note that a service is in its table.
const HASHED: u32 = 0x2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VirtualServer {
    pub address: SocketAddr,
    pub protocol: u8,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduling {
    pub scheduler: String,
    pub flags: u32,
    /// In seconds. It counts only with [`Self::PERSISTENT`].
    pub timeout: u32,
}

impl Scheduling {
    pub const PERSISTENT: u32 = 0x1;
    /// For `sh` and `mh`: try another destination if the hashed one has no weight.
    pub const FALLBACK: u32 = 0x8;
    /// For `sh` and `mh`: hash the source port too.
    pub const HASH_PORT: u32 = 0x10;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Destination {
    pub address: SocketAddr,
    pub weight: u32,
    pub is_nat: bool,
    pub connections: u32,
}

pub struct Ipvs {
    socket: Socket,
    family_id: u16,
}

impl Ipvs {
    /// `None` if the module is not loaded.
    pub fn open() -> io::Result<Option<Self>> {
        let socket = Socket::open(Some(GENERIC)).on("open", "generic netlink")?;
        let mut family_id = None;
        let mut query = Request::default();
        query.message(CONTROLLER, 0, &[GET_FAMILY, 1, 0, 0], |query| query.text(FAMILY_NAME, "IPVS"));
        let asked = socket.ask(&query, |family| family_id = Some(family.get(FAMILY_ID).ne16()));
        unless(&[Errno::NOENT], asked).on("look for", "IPVS")?;
        Ok(family_id.map(|family_id| Self { socket, family_id }))
    }

    /// Those that match by firewall mark are left out.
    pub fn services(&self, family: IpFamily) -> io::Result<Vec<(VirtualServer, Scheduling)>> {
        use service::*;
        let mut all = Vec::new();
        let listed = self.socket.ask(&self.request(GET_SERVICE, DUMP, |query| query), |reply| {
            let one = reply.get(SERVICE);
            if one.get(FAMILY).ne16() == u16::from(number_of(family)) && one.get(FIREWALL_MARK).ne32() == 0 {
                let address = SocketAddr::new(one.get(ADDRESS).ip(family), one.get(PORT).be16());
                let scheduler = one.get(SCHEDULER).text().into();
                let flags = one.get(FLAGS).ne32() & !HASHED;
                let scheduling = Scheduling { scheduler, flags, timeout: one.get(TIMEOUT).ne32() };
                all.push((VirtualServer { address, protocol: one.get(PROTOCOL).ne16() as u8 }, scheduling));
            }
        });
        listed.on("list", "IPVS services").map(|()| all)
    }

    pub fn put_service(&self, key: VirtualServer, scheduling: &Scheduling) -> io::Result<()> {
        use service::*;
        let Scheduling { scheduler, flags, timeout } = scheduling;
        let outcome = self.create_or_change([NEW_SERVICE, SET_SERVICE], |request| {
            request.nest(SERVICE, |one| {
                key.write(one).text(SCHEDULER, scheduler).bytes(FLAGS, &[flags.to_ne_bytes(), [0xff; 4]].concat());
                one.ne32(TIMEOUT, *timeout).ne32(NETMASK, IpFamily::of(key.address.ip()).pick(u32::MAX, 128))
            })
        });
        let outcome = outcome.map_err(|error| match error {
            Errno::NOENT => io::Error::other(format!(
                "the kernel module ip_vs_{scheduler} is missing; install it, or choose another ipvs.scheduler"
            )),
            other => other.into(),
        });
        outcome.on("write", key.to_string())
    }

    pub fn delete_service(&self, key: VirtualServer) -> io::Result<()> {
        let request = self.request(DELETE_SERVICE, 0, |request| request.nest(SERVICE, |one| key.write(one)));
        unless(&[Errno::SRCH], self.socket.tell(&request)).on("delete", key.to_string())
    }

    pub fn destinations(&self, key: VirtualServer) -> io::Result<Vec<Destination>> {
        use destination::*;
        let query = self.request(GET_DESTINATION, DUMP, |query| query.nest(SERVICE, |one| key.write(one)));
        let family = IpFamily::of(key.address.ip());
        let mut all = Vec::new();
        let read = |one: Value| Destination {
            address: SocketAddr::new(one.get(ADDRESS).ip(family), one.get(PORT).be16()),
            weight: one.get(WEIGHT).ne32(),
            is_nat: one.get(METHOD).ne32() == NAT,
            connections: one.get(ACTIVE).ne32().saturating_add(one.get(INACTIVE).ne32()),
        };
        let listed = self.socket.ask(&query, |reply| all.push(read(reply.get(DESTINATION))));
        listed.on("list the destinations of", key.to_string()).map(|()| all)
    }

    /// Fails with `InvalidInput` if the address is none that the kernel would send to.
    pub fn put_destination(&self, key: VirtualServer, address: SocketAddr, weight: u32) -> io::Result<()> {
        let outcome = self
            .create_or_change([NEW_DESTINATION, SET_DESTINATION], |request| key.write_with(request, address, weight));
        outcome.on(&format!("add {address} to"), key.to_string())
    }

    pub fn delete_destination(&self, key: VirtualServer, address: SocketAddr) -> io::Result<()> {
        let request = self.request(DELETE_DESTINATION, 0, |request| key.write_with(request, address, 0));
        unless(&[Errno::NOENT], self.socket.tell(&request)).on(&format!("take {address} from"), key.to_string())
    }

    pub fn tcp_timeout(&self) -> io::Result<Duration> {
        let query = self.request(GET_CONFIG, 0, |query| query);
        let mut seconds = 0;
        self.socket.ask(&query, |reply| seconds = reply.get(TIMEOUTS[0]).ne32()).on("read", "the IPVS timeouts")?;
        Ok(Duration::from_secs(seconds.into()))
    }

    /// For TCP, for TCP after FIN, and for UDP. Zero keeps what is set.
    pub fn set_timeouts(&self, timeouts: [Duration; 3]) -> io::Result<()> {
        let seconds = timeouts.map(|timeout| timeout.as_secs().try_into().unwrap_or(u32::MAX));
        let request = self.request(SET_CONFIG, 0, |request| {
            TIMEOUTS.into_iter().zip(seconds).fold(request, |request, (kind, seconds)| request.ne32(kind, seconds))
        });
        self.socket.tell(&request).on("set", "the IPVS timeouts")
    }

    fn create_or_change(&self, commands: [u8; 2], fill: impl Fn(&mut Request) -> &mut Request) -> Result<(), Errno> {
        match self.socket.tell(&self.request(commands[0], 0, &fill)) {
            Err(Errno::EXIST) => self.socket.tell(&self.request(commands[1], 0, &fill)),
            other => other,
        }
    }

    fn request(&self, command: u8, flags: u16, fill: impl FnOnce(&mut Request) -> &mut Request) -> Request {
        let mut request = Request::default();
        request.message(self.family_id, flags, &[command, 1, 0, 0], fill);
        request
    }
}

impl VirtualServer {
    fn write(self, out: &mut Request) -> &mut Request {
        use service::*;
        out.bytes(FAMILY, &u16::from(number_of(IpFamily::of(self.address.ip()))).to_ne_bytes());
        out.bytes(PROTOCOL, &u16::from(self.protocol).to_ne_bytes());
        out.bytes(ADDRESS, &octets(self.address.ip())).bytes(PORT, &self.address.port().to_be_bytes())
    }

    fn write_with(self, out: &mut Request, address: SocketAddr, weight: u32) -> &mut Request {
        use destination::*;
        out.nest(SERVICE, |one| self.write(one)).nest(DESTINATION, |one| {
            one.bytes(ADDRESS, &octets(address.ip())).bytes(PORT, &address.port().to_be_bytes());
            one.ne32(METHOD, NAT).ne32(WEIGHT, weight).ne32(UPPER_THRESHOLD, 0).ne32(LOWER_THRESHOLD, 0)
        })
    }
}

impl fmt::Display for VirtualServer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the IPVS service {} (protocol {})", self.address, self.protocol)
    }
}
