//! Reads the ruleset's generation, to learn cheaply whether another program has changed any rule.

use std::sync::atomic::{AtomicU32, Ordering};

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::protocol::GET_GENERATION;
use crate::netlink::message::Request;
use crate::netlink::socket::Socket;

/// Whether the kernel answers nftables requests.
pub fn is_available() -> bool {
    GenerationTracker::default().foreign_commits().is_some()
}

/// Detects other programs' commits without reading any rule. The kernel's ruleset generation counts all commits, and
/// keelet counts its own, so the difference changes only when another program commits.
#[derive(Default)]
pub struct GenerationTracker {
    socket: Option<Socket>,
    foreign_when_marked: Option<u32>,
}

/// The commits of this process, in all tables and families, including those made through `iptables-nft`.
static OWN_COMMITS: AtomicU32 = AtomicU32::new(0);

impl GenerationTracker {
    pub fn count_own_commits(count: u32) {
        OWN_COMMITS.fetch_add(count, Ordering::SeqCst);
    }

    /// Remembers how many commits others have made. Call it before reading the rules, so that no commit is missed.
    pub fn mark(&mut self) {
        self.foreign_when_marked = self.foreign_commits();
    }

    pub fn clear_mark(&mut self) {
        self.foreign_when_marked = None;
    }

    /// Returns false if there is no mark, or if the generation cannot be read.
    pub fn has_only_own_commits_since_mark(&mut self) -> bool {
        self.foreign_when_marked.is_some() && self.foreign_commits() == self.foreign_when_marked
    }

    fn foreign_commits(&mut self) -> Option<u32> {
        // Closing a socket blocks until the kernel has freed what the last commit deleted, so the socket stays open.
        self.socket = self.socket.take().or_else(|| Socket::open(NETLINK_NETFILTER).ok());
        let mut query = Request::default();
        let mut generation = 0;
        query.message(GET_GENERATION, 0, &[0; 4], |query| query);
        self.socket.as_ref()?.query(&query, |reply| generation = reply.get(1).be32()).ok()?;
        Some(generation.wrapping_sub(OWN_COMMITS.load(Ordering::SeqCst)))
    }
}
