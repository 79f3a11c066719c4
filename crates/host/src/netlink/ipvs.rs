//! Reads and writes the virtual servers of IPVS, the kernel's load balancer, through generic netlink.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_GENERIC;
use rustix::io::Errno;

use super::message::{Attribute, Request, address_family, octets};
use super::socket::{Socket, ignore_errors};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

// The controller of generic netlink tells the id of a family. Its numbers are those of `linux/genetlink.h`.
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

// Commands and attributes are numbered as in `linux/ip_vs.h`.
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
/// The attributes of the timeouts for TCP, for TCP after a FIN, and for UDP.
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
/// The kernel sets this flag on each service in its table, so comparisons have to ignore it.
const HASHED: u32 = 0x2;

/// Identifies an IPVS service: the address, port and IP protocol that clients connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VirtualServer {
    pub address: SocketAddr,
    pub protocol: u8,
}

/// How a virtual server picks a destination for a new connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheduling {
    pub scheduler: String,
    pub flags: u32,
    /// How many seconds a client keeps its destination. It applies only with [`Self::PERSISTENT`].
    pub timeout: u32,
}

impl Scheduling {
    /// Sends all connections of one client to the same destination.
    pub const PERSISTENT: u32 = 0x1;
    /// Makes `sh` and `mh` try another destination if the hashed one has no weight.
    pub const FALLBACK: u32 = 0x8;
    /// Makes `sh` and `mh` hash the source port too.
    pub const HASH_PORT: u32 = 0x10;
}

/// A real server behind a virtual server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Destination {
    pub address: SocketAddr,
    pub weight: u32,
    pub is_nat: bool,
    /// The sum of its active and inactive connections.
    pub connections: u32,
}

/// A connection to IPVS.
pub struct Ipvs {
    socket: Socket,
    family_id: u16,
}

impl Ipvs {
    /// Returns `None` if the module `ip_vs` is not loaded.
    pub fn open() -> io::Result<Option<Self>> {
        let socket = Socket::open(NETLINK_GENERIC).on("open", "generic netlink")?;
        let mut family_id = None;
        let mut query = Request::default();
        query.message(CONTROLLER, 0, &[GET_FAMILY, 1, 0, 0], |query| query.text(FAMILY_NAME, "IPVS"));
        let asked = socket.query(&query, |family| family_id = Some(family.get(FAMILY_ID).ne16()));
        ignore_errors(&[Errno::NOENT], asked).on("look for", "IPVS")?;
        Ok(family_id.map(|family_id| Self { socket, family_id }))
    }

    /// Lists the virtual servers of one family, except those that match by firewall mark.
    pub fn services(&self, family: IpFamily) -> io::Result<Vec<(VirtualServer, Scheduling)>> {
        let mut all = Vec::new();
        let query = self.request(GET_SERVICE, NLM_F_DUMP, |query| query);
        let listed = self.socket.query(&query, |reply| all.extend(parse_service(family, reply.get(SERVICE))));
        listed.on("list", "IPVS services").map(|()| all)
    }

    /// Creates a virtual server, or changes its scheduling if it exists.
    pub fn put_service(&self, key: VirtualServer, scheduling: &Scheduling) -> io::Result<()> {
        let outcome =
            self.create_or_change([NEW_SERVICE, SET_SERVICE], |request| key.write_with_scheduling(request, scheduling));
        let scheduler = &scheduling.scheduler;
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
        ignore_errors(&[Errno::SRCH], self.socket.execute(&request)).on("delete", key.to_string())
    }

    pub fn destinations(&self, key: VirtualServer) -> io::Result<Vec<Destination>> {
        let query = self.request(GET_DESTINATION, NLM_F_DUMP, |query| query.nest(SERVICE, |one| key.write(one)));
        let family = IpFamily::of(key.address.ip());
        let mut all = Vec::new();
        let listed = self.socket.query(&query, |reply| all.push(parse_destination(family, reply.get(DESTINATION))));
        listed.on("list the destinations of", key.to_string()).map(|()| all)
    }

    /// Adds a destination or changes its weight. Fails with `InvalidInput` if the kernel cannot send to the address.
    pub fn put_destination(&self, key: VirtualServer, address: SocketAddr, weight: u32) -> io::Result<()> {
        let outcome = self.create_or_change([NEW_DESTINATION, SET_DESTINATION], |request| {
            key.write_with_destination(request, address, weight)
        });
        outcome.on(&format!("add {address} to"), key.to_string())
    }

    pub fn delete_destination(&self, key: VirtualServer, address: SocketAddr) -> io::Result<()> {
        let request = self.request(DELETE_DESTINATION, 0, |request| key.write_with_destination(request, address, 0));
        ignore_errors(&[Errno::NOENT], self.socket.execute(&request))
            .on(&format!("take {address} from"), key.to_string())
    }

    pub fn tcp_timeout(&self) -> io::Result<Duration> {
        let query = self.request(GET_CONFIG, 0, |query| query);
        let mut seconds = 0;
        self.socket.query(&query, |reply| seconds = reply.get(TIMEOUTS[0]).ne32()).on("read", "the IPVS timeouts")?;
        Ok(Duration::from_secs(seconds.into()))
    }

    /// Sets the timeouts for TCP, for TCP after a FIN, and for UDP. Zero leaves a timeout unchanged.
    pub fn set_timeouts(&self, timeouts: [Duration; 3]) -> io::Result<()> {
        let seconds = timeouts.map(|timeout| timeout.as_secs().try_into().unwrap_or(u32::MAX));
        let request = self.request(SET_CONFIG, 0, |request| {
            TIMEOUTS.into_iter().zip(seconds).fold(request, |request, (kind, seconds)| request.ne32(kind, seconds))
        });
        self.socket.execute(&request).on("set", "the IPVS timeouts")
    }

    /// Sends the first command, and the second if the object exists already.
    fn create_or_change(&self, commands: [u8; 2], fill: impl Fn(&mut Request) -> &mut Request) -> Result<(), Errno> {
        match self.socket.execute(&self.request(commands[0], 0, &fill)) {
            Err(Errno::EXIST) => self.socket.execute(&self.request(commands[1], 0, &fill)),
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
        out.bytes(FAMILY, &u16::from(address_family(IpFamily::of(self.address.ip()))).to_ne_bytes());
        out.bytes(PROTOCOL, &u16::from(self.protocol).to_ne_bytes());
        out.bytes(ADDRESS, &octets(self.address.ip())).bytes(PORT, &self.address.port().to_be_bytes())
    }

    fn write_with_scheduling<'a>(self, out: &'a mut Request, scheduling: &Scheduling) -> &'a mut Request {
        use service::*;
        let Scheduling { scheduler, flags, timeout } = scheduling;
        out.nest(SERVICE, |one| {
            // The flags are followed by a mask of the bits to change.
            self.write(one).text(SCHEDULER, scheduler).bytes(FLAGS, &[flags.to_ne_bytes(), [0xff; 4]].concat());
            one.ne32(TIMEOUT, *timeout).ne32(NETMASK, IpFamily::of(self.address.ip()).pick(u32::MAX, 128))
        })
    }

    fn write_with_destination(self, out: &mut Request, address: SocketAddr, weight: u32) -> &mut Request {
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

/// Returns `None` for a service of another family, or one that matches by firewall mark.
fn parse_service(family: IpFamily, one: Attribute) -> Option<(VirtualServer, Scheduling)> {
    use service::*;
    if one.get(FAMILY).ne16() != u16::from(address_family(family)) || one.get(FIREWALL_MARK).ne32() != 0 {
        return None;
    }
    let address = SocketAddr::new(one.get(ADDRESS).ip(family), one.get(PORT).be16());
    let scheduler = one.get(SCHEDULER).text().into();
    let flags = one.get(FLAGS).ne32() & !HASHED;
    let scheduling = Scheduling { scheduler, flags, timeout: one.get(TIMEOUT).ne32() };
    Some((VirtualServer { address, protocol: one.get(PROTOCOL).ne16() as u8 }, scheduling))
}

fn parse_destination(family: IpFamily, one: Attribute) -> Destination {
    use destination::*;
    Destination {
        address: SocketAddr::new(one.get(ADDRESS).ip(family), one.get(PORT).be16()),
        weight: one.get(WEIGHT).ne32(),
        is_nat: one.get(METHOD).ne32() == NAT,
        connections: one.get(ACTIVE).ne32().saturating_add(one.get(INACTIVE).ne32()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::fuzz;

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_services_round_trip_in_their_own_family_only(
            (family, [address, _]) in fuzz::addresses(),
            (protocol, flags, timeout) in any::<(u8, u32, u32)>(),
            scheduler in "[a-z]{1,5}",
            damage in fuzz::damage(),
        ) {
            let key = VirtualServer { address, protocol };
            let scheduling = Scheduling { scheduler, flags, timeout };
            let mut request = Request::default();
            key.write_with_scheduling(&mut request, &scheduling);
            let service = Attribute(&request.0).get(SERVICE);
            prop_assert_eq!(parse_service(family, service), Some((key, Scheduling { flags: flags & !HASHED, ..scheduling })));
            prop_assert_eq!(parse_service(family.pick(IpFamily::V6, IpFamily::V4), service), None);

            let mut marked = Request::default();
            marked.raw_attributes(service).ne32(service::FIREWALL_MARK, 1);
            prop_assert_eq!(parse_service(family, Attribute(&marked.0)), None);

            if let Some((key, scheduling)) = parse_service(family, Attribute(&damage.apply(service.0))) {
                prop_assert!(family.has(key.address.ip()) && scheduling.flags & HASHED == 0);
            }
        }

        #[test]
        fn fuzz_destinations_round_trip_and_their_connections_do_not_overflow(
            (family, [frontend, address]) in fuzz::addresses(),
            (weight, active, inactive) in any::<(u32, u32, u32)>(),
            damage in fuzz::damage(),
        ) {
            let mut request = Request::default();
            VirtualServer { address: frontend, protocol: 6 }.write_with_destination(&mut request, address, weight);
            let mut reply = Request::default();
            reply.raw_attributes(Attribute(&request.0).get(DESTINATION));
            reply.ne32(destination::ACTIVE, active).ne32(destination::INACTIVE, inactive);
            let connections = active.saturating_add(inactive);
            prop_assert_eq!(parse_destination(family, Attribute(&reply.0)), Destination { address, weight, is_nat: true, connections });
            prop_assert!(family.has(parse_destination(family, Attribute(&damage.apply(&reply.0))).address.ip()));
        }
    }
}
