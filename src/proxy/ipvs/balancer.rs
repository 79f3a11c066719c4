//! Brings the kernel's virtual services, bound addresses and ipsets to what the ports need.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use keelet_host::netlink::ipvs::{Destination, Scheduling, VirtualServer};
use keelet_model::Protocol;
use tracing::warn;

use super::layout::Needs;
use super::sets::Entry;
use crate::proxy::backend::Comparison;

/// The kernel's state for one family.
pub trait Kernel {
    fn services(&self) -> io::Result<Vec<(VirtualServer, Scheduling)>>;
    fn destinations(&self, service: VirtualServer) -> io::Result<Vec<Destination>>;
    fn addresses(&self) -> io::Result<BTreeSet<IpAddr>>;
    fn entries(&self) -> io::Result<BTreeSet<Entry>>;
    fn write(&mut self, write: Write) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub enum Write<'a> {
    PutService(VirtualServer, &'a Scheduling),
    DeleteService(VirtualServer),
    Weigh(VirtualServer, SocketAddr, u32),
    DeleteDestination(VirtualServer, SocketAddr),
    Bind(IpAddr),
    Unbind(IpAddr),
    AddEntries(&'a [Entry]),
    DeleteEntries(&'a [Entry]),
}

pub struct Balancer<K> {
    pub kernel: K,
    excluded: Vec<IpNet>,
    addresses: Uses<IpAddr>,
    entries: Uses<Entry>,
    has_written: bool,
}

impl<K: Kernel> Balancer<K> {
    pub fn new(kernel: K, excluded: Vec<IpNet>) -> Self {
        Self { kernel, excluded, addresses: Uses(BTreeMap::new()), entries: Uses(BTreeMap::new()), has_written: false }
    }

    /// Also deletes the destinations that have drained, which does not count as a write.
    ///
    /// `write_rules` puts the filters in place, so it comes before all that they guard. It also removes the rules of the
    /// iptables mode, so the other virtual services are ready by then.
    pub fn reconcile(
        &mut self,
        wanted: Needs,
        write_rules: impl FnOnce() -> io::Result<Comparison>,
    ) -> io::Result<Comparison> {
        let found: BTreeMap<_, _> = self.kernel.services()?.into_iter().collect();
        let addresses = self.addresses.reset(wanted.addresses, &self.kernel.addresses()?);
        let entries = self.entries.reset(wanted.entries, &self.kernel.entries()?);
        let is_excluded = |key: &VirtualServer| self.excluded.iter().any(|range| range.contains(&key.address.ip()));
        let stale: Vec<VirtualServer> =
            found.keys().filter(|key| !wanted.services.contains_key(key) && !is_excluded(key)).copied().collect();
        let services = wanted.services.iter().map(|(key, (scheduling, destinations))| {
            (*key, Some(scheduling).filter(|wanted| found.get(key) != Some(wanted)), *destinations)
        });
        let (guarded, open): (Vec<_>, Vec<_>) = services.partition(|(key, ..)| wanted.guarded.contains(key));

        self.has_written = false;
        self.add_entries(&entries)?;
        self.put_services(open)?;
        let mut comparison = write_rules()?;
        self.put_services(guarded)?;
        let stale_udp = stale.iter().filter(|key| key.protocol == Protocol::Udp.number());
        comparison.udp_frontends.extend(stale_udp.map(|key| key.address));
        self.finish(stale, addresses, entries)?;
        comparison.has_written |= self.has_written;
        Ok(comparison)
    }

    pub fn update(&mut self, old: Needs, new: Needs) -> io::Result<()> {
        let addresses = self.addresses.exchange(old.addresses, new.addresses);
        let entries = self.entries.exchange(old.entries, new.entries);
        let stale = old.services.keys().filter(|key| !new.services.contains_key(key)).copied().collect();
        let changed = new.services.iter().filter(|(key, wanted)| old.services.get(key) != Some(wanted));
        let services = changed.map(|(key, (scheduling, destinations))| {
            let is_current = old.services.get(key).is_some_and(|(former, _)| former == scheduling);
            (*key, Some(scheduling).filter(|_| !is_current), *destinations)
        });
        self.add_entries(&entries)?;
        self.put_services(services)?;
        self.finish(stale, addresses, entries)
    }

    /// The sets filter packets and mark a virtual service as ours, so their entries come first and go last.
    fn add_entries(&mut self, entries: &Turnover<Entry>) -> io::Result<()> {
        if entries.added.is_empty() { Ok(()) } else { self.write(Write::AddEntries(&entries.added)) }
    }

    fn put_services<'a>(
        &mut self,
        services: impl IntoIterator<Item = (VirtualServer, Option<&'a Scheduling>, &'a [SocketAddr])>,
    ) -> io::Result<()> {
        for (key, scheduling, destinations) in services {
            scheduling.map_or(Ok(()), |scheduling| self.write(Write::PutService(key, scheduling)))?;
            self.converge(key, destinations)?;
        }
        Ok(())
    }

    /// Packets arrive once an address is bound, so that comes last and goes first.
    fn finish(
        &mut self,
        stale: Vec<VirtualServer>,
        addresses: Turnover<IpAddr>,
        entries: Turnover<Entry>,
    ) -> io::Result<()> {
        addresses.added.into_iter().try_for_each(|ip| self.write(Write::Bind(ip)))?;
        addresses.removed.into_iter().try_for_each(|ip| self.write(Write::Unbind(ip)))?;
        stale.into_iter().try_for_each(|key| self.write(Write::DeleteService(key)))?;
        if entries.removed.is_empty() { Ok(()) } else { self.write(Write::DeleteEntries(&entries.removed)) }
    }

    fn converge(&mut self, key: VirtualServer, wanted: &[SocketAddr]) -> io::Result<()> {
        let found = self.kernel.destinations(key)?;
        let live: BTreeSet<_> =
            found.iter().filter(|one| one.weight == 1 && one.is_nat).map(|one| one.address).collect();
        for address in wanted.iter().filter(|address| !live.contains(address)) {
            match self.write(Write::Weigh(key, *address, 1)) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => warn!(%error, "skipping an endpoint"),
                other => other?,
            }
        }
        for one in found.iter().filter(|one| wanted.binary_search(&one.address).is_err()) {
            // With no weight it gets no new connection, and keeps those it has. Only TCP ever ends them.
            if key.protocol != Protocol::Tcp.number() {
                self.write(Write::DeleteDestination(key, one.address))?;
            } else if one.weight > 0 {
                self.write(Write::Weigh(key, one.address, 0))?;
            }
        }
        // Counted after the weight went, so that no connection slips in between.
        if found.iter().any(|one| wanted.binary_search(&one.address).is_err()) {
            for one in self.kernel.destinations(key)?.iter().filter(|one| one.weight == 0 && one.connections == 0) {
                self.kernel.write(Write::DeleteDestination(key, one.address))?;
            }
        }
        Ok(())
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        self.kernel.write(write).inspect(|()| self.has_written = true)
    }
}

/// How many ports use each thing.
struct Uses<T>(BTreeMap<T, u32>);

struct Turnover<T> {
    added: Vec<T>,
    removed: Vec<T>,
}

impl<T: Ord + Clone> Uses<T> {
    fn reset(&mut self, wanted: Vec<T>, found: &BTreeSet<T>) -> Turnover<T> {
        self.0.clear();
        let mut added = self.exchange(Vec::new(), wanted).added;
        added.retain(|one| !found.contains(one));
        Turnover { added, removed: found.iter().filter(|one| !self.0.contains_key(one)).cloned().collect() }
    }

    fn exchange(&mut self, mut old: Vec<T>, mut new: Vec<T>) -> Turnover<T> {
        new.retain(|one| *self.0.entry(one.clone()).and_modify(|count| *count += 1).or_insert(1) == 1);
        old.retain(|one| {
            let is_last = self.0.get_mut(one).is_some_and(|count| std::mem::replace(count, *count - 1) == 1);
            is_last && self.0.remove(one).is_some()
        });
        Turnover { added: new, removed: old }
    }
}
