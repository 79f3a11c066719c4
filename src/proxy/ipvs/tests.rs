//! Tests of the IPVS reconciler against a kernel in memory, with injected failures.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use keelet_host::lock;
use keelet_host::netlink::ipvs::{Destination, Scheduling, VirtualServer};

use super::ipsets::Entry;
use super::reconciler::{Kernel, Write};
use super::*;
use crate::proxy::family_syncer::FamilySyncer;
use crate::proxy::model::samples::{RandomCluster, plan};
use crate::proxy::model::{Changes, Model, samples};

#[derive(Clone, Debug, Default, PartialEq)]
struct State {
    is_ipv6: bool,
    services: BTreeMap<VirtualServer, (Scheduling, BTreeMap<SocketAddr, Destination>)>,
    addresses: BTreeSet<IpAddr>,
    entries: BTreeSet<Entry>,
    /// If set, this many more items are written, and then one write fails.
    fails_after: Option<usize>,
}

/// IPVS, the dummy device and the ipsets, in memory.
#[derive(Clone, Default)]
struct FakeKernel(Arc<Mutex<State>>);

impl State {
    fn count_write(&mut self) -> io::Result<()> {
        let before = self.fails_after;
        self.fails_after = before.and_then(|left| left.checked_sub(1));
        if before == Some(0) { Err(io::Error::other("injected")) } else { Ok(()) }
    }

    fn destinations(&mut self, key: VirtualServer) -> &mut BTreeMap<SocketAddr, Destination> {
        &mut self.services.get_mut(&key).expect("a destination needs its service").1
    }

    fn each_destination(&mut self) -> impl Iterator<Item = &mut Destination> {
        self.services.values_mut().flat_map(|(_, destinations)| destinations.values_mut())
    }
}

impl Kernel for FakeKernel {
    fn family(&self) -> IpFamily {
        if lock(&self.0).is_ipv6 { IpFamily::V6 } else { IpFamily::V4 }
    }

    fn services(&self) -> io::Result<Vec<(VirtualServer, Scheduling)>> {
        Ok(lock(&self.0).services.iter().map(|(key, (scheduling, _))| (*key, scheduling.clone())).collect())
    }

    fn destinations(&self, service: VirtualServer) -> io::Result<Vec<Destination>> {
        let state = lock(&self.0);
        Ok(state.services.get(&service).ok_or(io::ErrorKind::NotFound)?.1.values().copied().collect())
    }

    fn addresses(&self) -> io::Result<BTreeSet<IpAddr>> {
        Ok(lock(&self.0).addresses.clone())
    }

    fn entries(&self) -> io::Result<BTreeSet<Entry>> {
        Ok(lock(&self.0).entries.clone())
    }

    fn write(&mut self, write: Write) -> io::Result<()> {
        let state = &mut *lock(&self.0);
        state.count_write()?;
        match write {
            Write::PutService(key, new) => {
                state.services.entry(key).or_insert((new.clone(), BTreeMap::new())).0 = new.clone()
            }
            Write::DeleteService(key) => assert!(state.services.remove(&key).is_some()),
            Write::SetWeight(key, address, weight) => {
                let new = Destination { address, weight, is_nat: true, connections: 0 };
                state.destinations(key).entry(address).or_insert(new).weight = weight;
            }
            Write::DeleteDestination(key, address) => {
                let connections = state.destinations(key).remove(&address).unwrap().connections;
                assert!(connections == 0 || key.protocol != 6, "TCP connections were cut");
            }
            Write::Bind(ip) => assert!(state.addresses.insert(ip)),
            Write::Unbind(ip) => assert!(state.addresses.remove(&ip)),
            Write::AddEntries(all) => all
                .iter()
                .try_for_each(|one| state.count_write().map(|()| assert!(state.entries.insert(one.clone()))))?,
            Write::DeleteEntries(all) => {
                all.iter().try_for_each(|one| state.count_write().map(|()| assert!(state.entries.remove(one))))?
            }
        }
        Ok(())
    }
}

impl Backend for Reconciler<FakeKernel> {
    fn full_sync(&mut self, facts: &NodeFacts, ports: &[&PortPlan]) -> io::Result<FullSyncOutcome> {
        Reconciler::full_sync(self, DesiredState::of(facts, "rr", ports), || Ok(FullSyncOutcome::default()))
    }

    fn partial_sync(&mut self, facts: &NodeFacts, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<KernelObjects> {
        Reconciler::partial_sync(self, DesiredState::of(facts, "rr", old), DesiredState::of(facts, "rr", new))
    }

    fn is_known_in_sync(&mut self) -> bool {
        false
    }

    fn drift_check(&mut self) -> DriftCheck {
        let kernel = self.kernel.clone();
        Box::new(|facts, ports| reconciler::differences(kernel, Vec::new(), DesiredState::of(facts, "rr", ports)))
    }

    fn delete_drained(&mut self) -> io::Result<()> {
        Reconciler::delete_drained(self)
    }
}

fn facts() -> NodeFacts {
    let host_ips = vec![[10, 0, 0, 1].into(), [10, 0, 1, 1].into()];
    NodeFacts { node_port_ips: Some(host_ips.clone()), expands_node_ports: true, host_ips, ..samples::facts() }
}

fn syncer_on(kernel: &FakeKernel) -> FamilySyncer {
    let kernel = kernel.clone();
    FamilySyncer::new(
        IpFamily::V4,
        Duration::ZERO,
        Box::new(move || Ok(Box::new(Reconciler::new(kernel.clone(), Vec::new())))),
    )
}

fn fresh_sync(model: &Model) -> State {
    let kernel = FakeKernel::default();
    syncer_on(&kernel).sync(&facts(), model, &Changes::default());
    lock(&kernel.0).clone()
}

#[test]
fn after_any_changes_failures_and_restarts_the_state_equals_a_fresh_sync() {
    let mut failures = 0;
    for seed in 0..20 {
        let mut cluster = RandomCluster::new(seed, facts());
        let kernel = FakeKernel::default();
        let mut syncer = syncer_on(&kernel);
        for _ in 0..30 {
            let changes = cluster.step();
            match cluster.random.u8(..10) {
                0 => syncer = syncer_on(&kernel),
                1..4 => lock(&kernel.0).fails_after = Some(cluster.random.usize(..12)),
                4..7 => lock(&kernel.0).each_destination().for_each(|one| one.connections = cluster.random.u32(..2)),
                _ => {}
            }
            syncer.sync(&facts(), &cluster.model, &changes);
            if syncer.failure.is_some() {
                failures += 1;
                continue;
            }
            let mut live = State { fails_after: None, ..lock(&kernel.0).clone() };
            live.services.values_mut().for_each(|(_, destinations)| destinations.retain(|_, one| one.weight > 0));
            live.each_destination().for_each(|one| one.connections = 0);
            assert_eq!(live, fresh_sync(&cluster.fresh()), "seed {seed}");
        }

        lock(&kernel.0).fails_after = None;
        lock(&kernel.0).each_destination().for_each(|one| one.connections = 0);
        syncer.sync(&facts(), &cluster.model, &Changes::default());
        assert_eq!(syncer.begin_check(&cluster.model, true).unwrap()().unwrap(), [].into(), "seed {seed}");
        assert_eq!(*lock(&kernel.0), fresh_sync(&cluster.fresh()), "seed {seed}, once drained");
    }
    assert!(failures > 50, "only {failures} writes failed");
}

#[test]
fn a_check_among_changes_finds_damage_and_nothing_else() {
    for seed in 0..20 {
        let mut cluster = RandomCluster::new(seed, facts());
        let kernel = FakeKernel::default();
        let mut syncer = syncer_on(&kernel);
        syncer.sync(&facts(), &cluster.model, &Changes::default());
        for is_damaged in [[false; 20].as_slice(), &[true]].concat() {
            let check = syncer.begin_check(&cluster.model, true).unwrap();
            let changes = cluster.step();
            syncer.sync(&facts(), &cluster.model, &changes);
            lock(&kernel.0).addresses.extend(is_damaged.then(|| IpAddr::from([203, 0, 113, 99])));
            syncer.finish_check(check());
            assert_eq!(syncer.due().is_some_and(|due| due <= tokio::time::Instant::now()), is_damaged, "seed {seed}");
        }
        if let Some(second_check) = syncer.begin_check(&cluster.model, false) {
            syncer.finish_check(second_check());
        }
        syncer.sync(&facts(), &cluster.model, &Changes::default());
        assert_eq!(*lock(&kernel.0), fresh_sync(&cluster.fresh()), "seed {seed}");
    }
}

#[test]
fn a_stray_member_is_reported_under_the_name_of_its_familys_set() {
    let entries = BTreeSet::from([(ipsets::NODE_PORT_TCP, "30001".to_owned())]);
    let kernel = FakeKernel(Arc::new(Mutex::new(State { is_ipv6: true, entries, ..State::default() })));
    let differing = reconciler::differences(kernel, Vec::new(), DesiredState::of(&facts(), "rr", &[])).unwrap();
    assert!(differing.contains("ipset KUBE-6-NODE-PORT-TCP 30001"), "{differing:?}");
}

#[test]
fn a_draining_endpoint_that_returns_gets_its_weight_back_also_after_a_restart() {
    let with = plan("{}", "endpoints: [{addresses: [10.244.0.1]}]");
    let without = plan("{}", "{}");
    let kernel = FakeKernel::default();
    let after = |port| {
        Backend::full_sync(&mut Reconciler::new(kernel.clone(), Vec::new()), &facts(), &[port]).unwrap();
        let mut state = lock(&kernel.0);
        Vec::from_iter(state.each_destination().map(|one| (one.weight, std::mem::replace(&mut one.connections, 7))))
    };
    assert_eq!([&with, &without, &with].map(after), [[(1, 0)], [(0, 7)], [(1, 7)]]);
}

#[test]
fn only_excluded_addresses_keep_foreign_services() {
    let kernel = FakeKernel::default();
    let foreign =
        ["192.0.2.1:80", "198.51.100.1:80"].map(|text| VirtualServer { address: text.parse().unwrap(), protocol: 6 });
    let scheduling = Scheduling { scheduler: "wlc".into(), flags: 0, timeout: 0 };
    lock(&kernel.0).services = foreign.map(|key| (key, (scheduling.clone(), BTreeMap::new()))).into();
    let mut reconciler = Reconciler::new(kernel.clone(), vec!["192.0.2.0/24".parse().unwrap()]);
    Backend::full_sync(&mut reconciler, &facts(), &[]).unwrap();
    assert_eq!(Vec::from_iter(lock(&kernel.0).services.keys()), [&foreign[0]]);
}

#[test]
fn nothing_that_the_rules_guard_is_reachable_before_them() {
    let service =
        "{spec: {loadBalancerSourceRanges: [198.51.100.0/24]}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}}";
    let port = plan(service, "endpoints: [{addresses: [10.244.0.1]}]");
    let kernel = FakeKernel::default();
    let desired = DesiredState::of(&facts(), "rr", &[&port]);
    Reconciler::new(kernel.clone(), Vec::new())
        .full_sync(desired, || Err(io::Error::other("no iptables")))
        .unwrap_err();
    let state = lock(&kernel.0);
    assert_eq!(Vec::from_iter(state.services.keys().map(|key| key.address.to_string())), ["10.96.0.5:80"]);
    assert!(state.addresses.is_empty());
}
