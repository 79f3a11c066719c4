//! Makes the kernel's virtual servers, bound addresses and ipsets match the desired state.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use keelet_host::netlink::ipvs::{Destination, Scheduling, VirtualServer};
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;
use tracing::warn;

use super::desired_state::DesiredState;
use super::ipsets::Entry;
use crate::proxy::backend::{FullSyncOutcome, KernelObjects};
use crate::proxy::ref_counts::{Delta, RefCounts};

/// The kernel's state for one family. Tests implement it in memory.
pub trait Kernel {
    fn family(&self) -> IpFamily;
    fn services(&self) -> io::Result<Vec<(VirtualServer, Scheduling)>>;
    fn destinations(&self, service: VirtualServer) -> io::Result<Vec<Destination>>;
    fn addresses(&self) -> io::Result<BTreeSet<IpAddr>>;
    fn entries(&self) -> io::Result<BTreeSet<Entry>>;
    fn write(&mut self, write: Write) -> io::Result<()>;
}

/// One change to the kernel's state.
#[derive(Clone, Copy, Debug)]
pub enum Write<'a> {
    PutService(VirtualServer, &'a Scheduling),
    DeleteService(VirtualServer),
    /// Adds a destination, or changes its weight.
    SetWeight(VirtualServer, SocketAddr, u32),
    DeleteDestination(VirtualServer, SocketAddr),
    Bind(IpAddr),
    Unbind(IpAddr),
    AddEntries(&'a [Entry]),
    DeleteEntries(&'a [Entry]),
}

impl Write<'_> {
    fn objects(self, family: IpFamily) -> Vec<String> {
        match self {
            Self::PutService(key, _)
            | Self::DeleteService(key)
            | Self::SetWeight(key, ..)
            | Self::DeleteDestination(key, _) => vec![format!("virtual server {} {}", key.protocol, key.address)],
            Self::Bind(ip) | Self::Unbind(ip) => vec![format!("address {ip}")],
            Self::AddEntries(all) | Self::DeleteEntries(all) => {
                all.iter().map(|(set, member)| format!("ipset {} {member}", set.name(family))).collect()
            }
        }
    }
}

/// A kernel that takes no writes, with which a full sync only tells what it would write.
struct ReadOnly<K>(K);

impl<K: Kernel> Kernel for ReadOnly<K> {
    fn family(&self) -> IpFamily {
        self.0.family()
    }

    fn services(&self) -> io::Result<Vec<(VirtualServer, Scheduling)>> {
        self.0.services()
    }

    /// The virtual server may be missing, and then it has none.
    fn destinations(&self, service: VirtualServer) -> io::Result<Vec<Destination>> {
        Ok(self.0.destinations(service).unwrap_or_default())
    }

    fn addresses(&self) -> io::Result<BTreeSet<IpAddr>> {
        self.0.addresses()
    }

    fn entries(&self) -> io::Result<BTreeSet<Entry>> {
        self.0.entries()
    }

    fn write(&mut self, _: Write) -> io::Result<()> {
        Ok(())
    }
}

/// The objects in which the kernel differs from `wanted`. It writes nothing.
pub fn differences(kernel: impl Kernel, excluded: Vec<IpNet>, wanted: DesiredState) -> io::Result<KernelObjects> {
    let mut dry_run = Reconciler::new(ReadOnly(kernel), excluded);
    dry_run.sync_all(wanted, || Ok(FullSyncOutcome::default()))?;
    Ok(dry_run.written)
}

/// Orders the writes so that no packet arrives before its filters, and drains destinations before it deletes them.
pub struct Reconciler<K> {
    pub kernel: K,
    /// `ipvs.excludeCIDRs`, within which other programs' virtual servers are left alone.
    excluded: Vec<IpNet>,
    addresses: RefCounts<IpAddr>,
    entries: RefCounts<Entry>,
    /// The virtual servers that have a removed destination with open connections.
    draining: BTreeSet<VirtualServer>,
    /// What the current sync has written.
    written: KernelObjects,
}

impl<K: Kernel> Reconciler<K> {
    pub fn new(kernel: K, excluded: Vec<IpNet>) -> Self {
        Self {
            kernel,
            excluded,
            addresses: RefCounts::new(),
            entries: RefCounts::new(),
            draining: BTreeSet::new(),
            written: KernelObjects::new(),
        }
    }

    /// Compares everything with the kernel, and writes what differs. It also deletes the destinations that have
    /// drained, which does not count as a write.
    ///
    /// `write_rules` installs the filters, so it runs before the virtual servers with source ranges are created. It
    /// also removes the rules of the iptables mode, so the other virtual servers are created before it.
    pub fn full_sync(
        &mut self,
        wanted: DesiredState,
        write_rules: impl FnOnce() -> io::Result<FullSyncOutcome>,
    ) -> io::Result<FullSyncOutcome> {
        // A sync that failed has left its writes here.
        self.written.clear();
        let mut outcome = self.sync_all(wanted, write_rules)?;
        outcome.has_written |= !std::mem::take(&mut self.written).is_empty();
        Ok(outcome)
    }

    fn sync_all(
        &mut self,
        wanted: DesiredState,
        write_rules: impl FnOnce() -> io::Result<FullSyncOutcome>,
    ) -> io::Result<FullSyncOutcome> {
        let found: BTreeMap<_, _> = self.kernel.services()?.into_iter().collect();
        let addresses = self.addresses.reset(wanted.addresses, &self.kernel.addresses()?);
        let entries = self.entries.reset(wanted.entries, &self.kernel.entries()?);
        let is_excluded = |key: &VirtualServer| self.excluded.iter().any(|range| range.contains(&key.address.ip()));
        let stale: Vec<VirtualServer> =
            found.keys().filter(|key| !wanted.services.contains_key(key) && !is_excluded(key)).copied().collect();
        let services = wanted.services.iter().map(|(key, (scheduling, destinations))| {
            (*key, Some(scheduling).filter(|wanted| found.get(key) != Some(wanted)), *destinations)
        });
        let (firewalled, unrestricted): (Vec<_>, Vec<_>) =
            services.partition(|(key, ..)| wanted.firewalled.contains(key));

        self.draining.clear();
        self.add_entries(&entries)?;
        self.put_services(unrestricted)?;
        let mut outcome = write_rules()?;
        self.put_services(firewalled)?;
        let stale_udp = stale.iter().filter(|key| key.protocol == Protocol::Udp.number());
        outcome.udp_frontends.extend(stale_udp.map(|key| key.address));
        self.bind_and_prune(stale, addresses, entries)?;
        Ok(outcome)
    }

    /// Replaces `old` by `new`, and trusts the kernel to hold what was written before. Returns what it has written.
    pub fn partial_sync(&mut self, old: DesiredState, new: DesiredState) -> io::Result<KernelObjects> {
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
        self.bind_and_prune(stale, addresses, entries)?;
        Ok(std::mem::take(&mut self.written))
    }

    /// Deletes the removed destinations whose last connection has ended.
    pub fn delete_drained(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.draining).into_iter().try_for_each(|key| self.delete_drained_of(key))
    }

    fn delete_drained_of(&mut self, key: VirtualServer) -> io::Result<()> {
        for one in self.kernel.destinations(key)?.iter().filter(|one| one.weight == 0) {
            match one.connections {
                0 => self.kernel.write(Write::DeleteDestination(key, one.address))?,
                _ => _ = self.draining.insert(key),
            }
        }
        Ok(())
    }

    /// The ipsets filter packets and mark a virtual server as the proxier's, so entries are added first and deleted
    /// last.
    fn add_entries(&mut self, entries: &Delta<Entry>) -> io::Result<()> {
        if entries.added.is_empty() { Ok(()) } else { self.write(Write::AddEntries(&entries.added)) }
    }

    fn put_services<'a>(
        &mut self,
        services: impl IntoIterator<Item = (VirtualServer, Option<&'a Scheduling>, &'a [SocketAddr])>,
    ) -> io::Result<()> {
        for (key, scheduling, destinations) in services {
            scheduling.map_or(Ok(()), |scheduling| self.write(Write::PutService(key, scheduling)))?;
            self.sync_destinations(key, destinations)?;
        }
        Ok(())
    }

    /// Packets arrive as soon as an address is bound, so it is bound last and unbound first.
    fn bind_and_prune(
        &mut self,
        stale: Vec<VirtualServer>,
        addresses: Delta<IpAddr>,
        entries: Delta<Entry>,
    ) -> io::Result<()> {
        addresses.added.into_iter().try_for_each(|ip| self.write(Write::Bind(ip)))?;
        addresses.removed.into_iter().try_for_each(|ip| self.write(Write::Unbind(ip)))?;
        stale.iter().for_each(|key| _ = self.draining.remove(key));
        stale.into_iter().try_for_each(|key| self.write(Write::DeleteService(key)))?;
        if entries.removed.is_empty() { Ok(()) } else { self.write(Write::DeleteEntries(&entries.removed)) }
    }

    /// Gives the `wanted` destinations, which must be sorted, the weight 1. Drains or deletes the others.
    fn sync_destinations(&mut self, key: VirtualServer, wanted: &[SocketAddr]) -> io::Result<()> {
        let found = self.kernel.destinations(key)?;
        let live: BTreeSet<_> =
            found.iter().filter(|one| one.weight == 1 && one.is_nat).map(|one| one.address).collect();
        for address in wanted.iter().filter(|address| !live.contains(address)) {
            match self.write(Write::SetWeight(key, *address, 1)) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => warn!(%error, "skipping an endpoint"),
                other => other?,
            }
        }
        for one in found.iter().filter(|one| wanted.binary_search(&one.address).is_err()) {
            // A destination with the weight 0 gets no new connections and keeps its old ones. Only TCP connections ever
            // end, so the others are not drained.
            if key.protocol != Protocol::Tcp.number() {
                self.write(Write::DeleteDestination(key, one.address))?;
            } else if one.weight > 0 {
                self.write(Write::SetWeight(key, one.address, 0))?;
            }
        }
        // Connections are counted after the weight is 0, so that none can begin between the count and the deletion.
        if found.iter().any(|one| wanted.binary_search(&one.address).is_err()) {
            self.delete_drained_of(key)?;
        }
        Ok(())
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        self.kernel.write(write)?;
        self.written.extend(write.objects(self.kernel.family()));
        Ok(())
    }
}
