//! Sends a request to the kernel, and collects its replies and errors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NLMSG_ALIGNTO, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use super::message::{Attribute, HEADER_BYTES, Request};

/// The kernel puts no more than this into one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
/// Netfilter and generic netlink both put four bytes before their attributes.
const FAMILY_HEADER_BYTES: usize = 4;

/// A netlink socket that has one request in flight at a time.
pub struct Socket(netlink_sys::Socket);

impl Socket {
    /// `protocol` is one of [`netlink_sys::protocols`].
    pub fn open(protocol: isize) -> Result<Self> {
        netlink_sys::Socket::new(protocol).map(Self).map_err(errno_of)
    }

    /// Sends a request that has no reply but an error.
    pub fn execute(&self, request: &Request) -> Result<()> {
        self.query(request, |_| {})
    }

    /// Hands each reply's attributes to `read`, and returns the first error.
    ///
    /// The kernel does its work inside the calls that send and receive. So the request is complete once nothing is left
    /// to receive, and neither an acknowledgement nor a timeout is needed.
    pub fn query(&self, request: &Request, mut read: impl FnMut(Attribute)) -> Result<()> {
        // An nftables transaction has to be one datagram, which may be larger than `net.core.wmem_max`.
        if request.0.len() > DATAGRAM_BYTES {
            sockopt::set_socket_send_buffer_size_force(self, request.0.len())?;
        }
        self.0.send(&request.0, 0).map_err(errno_of)?;
        let mut datagram = Vec::with_capacity(DATAGRAM_BYTES);
        let mut first_error = None;
        let mut overflow = None;
        loop {
            datagram.clear();
            match self.0.recv(&mut datagram, libc::MSG_DONTWAIT).map_err(errno_of) {
                Ok(_) => first_error = first_error.or(parse_datagram(&datagram, &mut read)),
                Err(Errno::AGAIN) => return first_error.or(overflow).map_or(Ok(()), Err),
                // Many errors at once overflow the receive buffer. Those that did fit tell the real cause.
                Err(Errno::NOBUFS) if overflow.is_none() => overflow = Some(Errno::NOBUFS),
                Err(error) => return Err(error),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Hands the attributes of each data message to `read`, and returns the first error that the datagram reports.
fn parse_datagram(mut rest: &[u8], read: &mut impl FnMut(Attribute)) -> Option<Errno> {
    let mut first_error = None;
    while rest.len() >= HEADER_BYTES {
        // An error quotes the refused message, so it can be longer than the buffer. Its code still has to be read,
        // which is why the length is clamped where `new_checked` would refuse it.
        let header = NetlinkBuffer::new(rest);
        let length = (header.length() as usize).clamp(HEADER_BYTES, rest.len());
        let payload = &rest[HEADER_BYTES..length];
        match (header.message_type(), i32::from_ne_bytes(Attribute(payload).array())) {
            (NLMSG_ERROR | NLMSG_DONE, code @ -4095..0) => {
                first_error = first_error.or(Some(Errno::from_raw_os_error(-code)))
            }
            (NLMSG_ERROR | NLMSG_DONE, _) => {}
            _ => read(Attribute(payload.get(FAMILY_HEADER_BYTES..).unwrap_or_default())),
        }
        rest = rest.get(length.next_multiple_of(NLMSG_ALIGNTO.into())..).unwrap_or_default();
    }
    first_error
}

fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Turns into success the errors which mean that the work is already done.
pub fn ignore_errors(harmless: &[Errno], outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if harmless.contains(&error) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::fuzz;

    #[test]
    fn an_error_that_is_longer_than_the_buffer_keeps_its_code() {
        let mut reply = Request::default();
        reply.message(NLMSG_ERROR, 0, &(-libc::EBUSY).to_ne_bytes(), |quoted| quoted.bytes(1, &[0; 40_000]));
        assert_eq!(parse_datagram(&reply.0[..DATAGRAM_BYTES], &mut |_| panic!("not data")), Some(Errno::BUSY));
    }

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_a_datagram_gives_all_its_data_and_its_first_error(
            messages in vec((prop::sample::select(vec![NLMSG_ERROR, NLMSG_DONE, 0x100]), 0..130i32), 0..6),
            damage in fuzz::damage(),
        ) {
            let mut datagram = Request::default();
            for (kind, number) in &messages {
                datagram.message(*kind, 0, &(-number).to_ne_bytes(), |out| out.ne32(1, number.cast_unsigned()));
            }
            let mut data = Vec::new();
            let error = parse_datagram(&datagram.0, &mut |reply| data.push((0x100, reply.get(1).ne32().cast_signed())));
            let (sent, codes): (Vec<_>, Vec<_>) = messages.into_iter().partition(|(kind, _)| *kind == 0x100);
            prop_assert_eq!(data, sent);
            prop_assert_eq!(error.map(Errno::raw_os_error), codes.into_iter().map(|(_, code)| code).find(|code| *code > 0));

            let damaged = damage.apply(&datagram.0);
            let mut consumed = 0;
            parse_datagram(&damaged, &mut |reply| consumed += HEADER_BYTES + reply.0.len());
            prop_assert!(consumed <= damaged.len());
        }
    }
}
