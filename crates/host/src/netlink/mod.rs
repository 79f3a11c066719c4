//! Netlink, through which the kernel's network tables are read and written. All of it blocks.

pub mod conntrack;
pub mod ipvs;
pub mod links;
mod message;
pub mod nftables;

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use self::message::{HEADER_BYTES, Request, Value};

const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;

const ERROR: u16 = 2;
const DONE: u16 = 3;
/// The kernel never sends more at once.
const DATAGRAM_BYTES: usize = 32 << 10;
/// Netfilter and generic netlink both put four bytes before their attributes.
const FAMILY_HEADER_BYTES: usize = 4;

struct Socket(OwnedFd);

impl Socket {
    fn open(protocol: Option<Protocol>) -> Result<Self> {
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol).map(Self)
    }

    fn tell(&self, request: &Request) -> Result<()> {
        self.ask(request, |_| {})
    }

    /// Hands each reply's attributes to `read`, and returns the first error.
    ///
    /// The kernel works within our own calls, so once nothing is left to receive, it has finished.
    fn ask(&self, request: &Request, mut read: impl FnMut(Value)) -> Result<()> {
        if request.0.len() > DATAGRAM_BYTES {
            sockopt::set_socket_send_buffer_size_force(&self.0, request.0.len())?;
        }
        net::send(&self.0, &request.0, SendFlags::empty())?;
        let mut buffer = vec![0; DATAGRAM_BYTES];
        let mut refusal = None;
        let mut overflow = None;
        loop {
            let mut rest = match net::recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => &buffer[..length],
                Err(Errno::AGAIN) => return refusal.or(overflow).map_or(Ok(()), Err),
                Err(Errno::NOBUFS) if overflow.replace(Errno::NOBUFS).is_none() => continue,
                Err(error) => return Err(error),
            };
            while rest.len() >= HEADER_BYTES {
                let length = (Value(rest).ne32() as usize).clamp(HEADER_BYTES, rest.len());
                let body = &rest[HEADER_BYTES..length];
                match (Value(&rest[4..]).ne16(), i32::from_ne_bytes(Value(body).array())) {
                    (ERROR | DONE, code @ -4095..0) => refusal = refusal.or(Some(Errno::from_raw_os_error(-code))),
                    (ERROR | DONE, _) => {}
                    _ => read(Value(body.get(FAMILY_HEADER_BYTES..).unwrap_or_default())),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// Takes these errors to mean that the work is already done.
fn unless(harmless: &[Errno], outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if harmless.contains(&error) { Ok(()) } else { Err(error) })
}
