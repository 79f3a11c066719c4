//! Tests that partial syncs write little, and lead to the same table as a full sync.

use keelet_host::netlink::nftables::{Statement, Verdict, digest};

use super::*;
use crate::proxy::model::samples::{RandomCluster, facts, plan};

/// Applies a difference to a table in memory, and panics where the kernel would refuse it.
fn apply(table: &mut ActualTable, difference: &Difference, desired: &DesiredTable) {
    let objects = &mut table.objects;
    difference.new_sets.iter().for_each(|(name, _)| assert!(objects.sets.insert(name.to_string())));
    difference.stale_sets.iter().for_each(|name| assert!(objects.sets.remove(*name)));
    for name in difference.new_chains.iter().chain(&difference.changed_chains) {
        let former = objects.chains.insert(name.to_string(), desired.chains[*name].iter().map(digest).collect());
        assert_eq!(former.is_none(), difference.new_chains.contains(name));
    }
    difference.stale_chains.iter().for_each(|name| assert!(objects.chains.remove(*name).is_some()));
    for (set, keys) in &difference.stale_elements {
        keys.iter().for_each(|key| assert!(table.elements.get_mut(set).unwrap().remove(*key).is_some()));
    }
    for (set, elements) in &difference.new_elements {
        for (key, verdict) in elements {
            assert_eq!(table.elements.get_mut(set).unwrap().insert(key.to_vec(), verdict.cloned()), None);
        }
    }
}

fn assert_targets_exist(all: &DesiredTable) {
    let in_rules = all.chains.values().flatten().flatten().filter_map(|statement| match statement {
        Statement::Immediate(verdict) => Some(verdict),
        _ => None,
    });
    for verdict in in_rules.chain(all.elements.values().flat_map(|set| set.values().flatten())) {
        if let Verdict::Goto(chain) | Verdict::Jump(chain) = verdict {
            assert!(all.chains.contains_key(chain), "{chain}");
        }
    }
}

#[test]
fn an_endpoint_change_writes_only_its_own_chains() {
    let endpoint_chains = ["n/s/tcp/__10.244.0.3/8080", "n/s/tcp/__10.244.0.2/8080"];
    for (service, [added, removed]) in [("{}", ["", ""]), ("spec: {sessionAffinity: ClientIP}", endpoint_chains)] {
        let with = |host| {
            plan(service, &format!("endpoints: [{{addresses: [10.244.0.1]}}, {{addresses: [10.244.0.{host}]}}]"))
        };
        let [old, new] = [2, 3].map(|host| DesiredTable::of_ports(&facts(), &[&with(host)]));
        let actual = old.into();
        let difference = Difference::between(&actual, &new);
        let ends = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.rsplit('-').next().unwrap())).join(" ");
        assert_eq!(
            [&difference.changed_chains, &difference.new_chains, &difference.stale_chains].map(|names| ends(names)),
            ["n/s/tcp/", added, removed]
        );
        assert!(difference.new_elements.is_empty() && difference.stale_elements.is_empty());
    }
}

#[test]
fn after_any_updates_the_table_equals_a_fresh_one() {
    for seed in 0..8 {
        let mut cluster = RandomCluster::new(seed, facts());
        let mut table = ActualTable::from(DesiredTable::complete(&facts(), &[]));
        let mut hairpins = HairpinSet::of(&[]);
        for _ in 0..25 {
            let changes = cluster.step();
            let (old, new) = changes.borrowed();
            let mut actual = DesiredTable::of_ports(&facts(), &old).into();
            let mut desired = DesiredTable::of_ports(&facts(), &new);
            hairpins.exchange(&old, &new, &mut actual, &mut desired);
            apply(&mut table, &Difference::between(&actual, &desired), &desired);
            let fresh = DesiredTable::complete(&facts(), &cluster.model.ports(IpFamily::V4));
            assert_targets_exist(&fresh);
            assert_eq!(table, fresh.into(), "seed {seed}");
        }
    }
}
