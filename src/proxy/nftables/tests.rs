use keelet_host::netlink::nftables::{Step, Verdict, digest};

use super::*;
use crate::proxy::model::samples::{Churn, plan, site};

/// Refuses what the kernel would.
fn apply(table: &mut Found, difference: &Difference, wanted: &Contents) {
    let objects = &mut table.objects;
    difference.new_sets.iter().for_each(|(name, _)| assert!(objects.sets.insert(name.to_string())));
    difference.stale_sets.iter().for_each(|name| assert!(objects.sets.remove(*name)));
    for name in difference.new_chains.iter().chain(&difference.changed_chains) {
        let former = objects.chains.insert(name.to_string(), wanted.chains[*name].iter().map(digest).collect());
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

fn assert_targets_exist(all: &Contents) {
    let in_rules = all.chains.values().flatten().flatten().filter_map(|step| match step {
        Step::Then(verdict) => Some(verdict),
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
    let with =
        |host| plan("{}", &format!("endpoints: [{{addresses: [10.244.0.1]}}, {{addresses: [10.244.0.{host}]}}]"));
    let [old, new] = [2, 3].map(|host| Contents::of_ports(&site(), &[&with(host)]));
    let found = old.into();
    let difference = Difference::between(&found, &new);
    let ends = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.rsplit('-').next().unwrap())).join(" ");
    assert_eq!(
        [&difference.changed_chains, &difference.new_chains, &difference.stale_chains].map(|names| ends(names)),
        ["n/s/tcp/", "n/s/tcp/__10.244.0.3/8080", "n/s/tcp/__10.244.0.2/8080"]
    );
    assert!(difference.new_elements.is_empty() && difference.stale_elements.is_empty());
}

#[test]
fn after_any_updates_the_table_equals_a_fresh_one() {
    for seed in 0..8 {
        let mut churn = Churn::new(seed, site());
        let mut table = Found::from(Contents::whole(&site(), &[]));
        for _ in 0..25 {
            let changes = churn.step();
            let (old, new) = changes.borrowed();
            let found = Contents::of_ports(&site(), &old).into();
            let wanted = Contents::of_ports(&site(), &new);
            apply(&mut table, &Difference::between(&found, &wanted), &wanted);
            let fresh = Contents::whole(&site(), &churn.model.ports(IpFamily::V4));
            assert_targets_exist(&fresh);
            assert_eq!(table, fresh.into(), "seed {seed}");
        }
    }
}
