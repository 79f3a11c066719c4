//! Computes the changes that turn the actual table into the desired one.

use std::collections::BTreeMap;

use keelet_host::netlink::nftables::{Elements, SetKind, Snapshot, Transaction, Verdict, digest};

use super::desired_table::DesiredTable;
use crate::proxy::backend::KernelObjects;

/// What the kernel's table holds, or the part of it that belongs to some Services.
#[derive(Debug, Default, PartialEq)]
pub struct ActualTable {
    pub objects: Snapshot,
    pub elements: BTreeMap<&'static str, Elements>,
}

impl From<DesiredTable> for ActualTable {
    fn from(DesiredTable { hooks, chains, sets, elements }: DesiredTable) -> Self {
        let chains = chains.into_iter().map(|(name, rules)| (name, rules.iter().map(digest).collect())).collect();
        Self { objects: Snapshot { is_active: true, hooks, chains, sets: sets.into_keys().collect() }, elements }
    }
}

/// The objects to add, rewrite and delete.
#[derive(Debug, Default)]
pub struct Difference<'a> {
    pub new_sets: Vec<(&'a str, SetKind)>,
    pub new_chains: Vec<&'a str>,
    pub changed_chains: Vec<&'a str>,
    pub stale_elements: Vec<(&'static str, Vec<&'a [u8]>)>,
    pub new_elements: Vec<(&'static str, Vec<Element<'a>>)>,
    pub stale_chains: Vec<&'a str>,
    pub stale_sets: Vec<&'a str>,
}

type Element<'a> = (&'a [u8], Option<&'a Verdict>);

impl<'a> Difference<'a> {
    pub fn between(actual: &'a ActualTable, desired: &'a DesiredTable) -> Self {
        let Snapshot { chains, sets, .. } = &actual.objects;
        let mut all = Self::default();
        for (name, rules) in &desired.chains {
            match chains.get(name) {
                None => all.new_chains.push(name),
                Some(digests) if !rules.iter().map(digest).eq(digests.iter().copied()) => all.changed_chains.push(name),
                Some(_) => {}
            }
        }
        all.stale_chains.extend(chains.keys().filter(|name| !desired.chains.contains_key(*name)).map(String::as_str));
        all.new_sets
            .extend(desired.sets.iter().filter(|(name, _)| !sets.contains(*name)).map(|(name, kind)| (&**name, *kind)));
        all.stale_sets.extend(sets.iter().filter(|name| !desired.sets.contains_key(*name)).map(String::as_str));
        all.new_elements = only_in(&desired.elements, &actual.elements).collect();
        let keys = |(set, elements): (_, Vec<Element<'a>>)| (set, elements.into_iter().map(|(key, _)| key).collect());
        all.stale_elements = only_in(&actual.elements, &desired.elements).map(keys).collect();
        all
    }

    pub fn is_empty(&self) -> bool {
        [&self.new_chains, &self.changed_chains, &self.stale_chains, &self.stale_sets]
            .iter()
            .all(|list| list.is_empty())
            && (self.new_sets.is_empty() && self.new_elements.is_empty() && self.stale_elements.is_empty())
    }

    pub fn objects(&self) -> KernelObjects {
        let chains = self.new_chains.iter().chain(&self.changed_chains).chain(&self.stale_chains);
        let sets = self.new_sets.iter().map(|(name, _)| name).chain(&self.stale_sets);
        let new = self.new_elements.iter().flat_map(|(set, all)| all.iter().map(move |(key, _)| (set, key)));
        let stale = self.stale_elements.iter().flat_map(|(set, keys)| keys.iter().map(move |key| (set, key)));
        let elements = new.chain(stale).map(|(set, key)| format!("element {set} {}", hex::encode(key)));
        chains
            .map(|name| format!("chain {name}"))
            .chain(sets.map(|name| format!("set {name}")))
            .chain(elements)
            .collect()
    }

    /// Adds the changes to a transaction, in an order in which no object is referred to before it exists or after its
    /// deletion. Stale chains are only flushed, and the caller deletes them.
    pub fn write(&self, desired: &DesiredTable, out: &mut Transaction) {
        self.new_sets.iter().for_each(|(name, kind)| out.add_set(name, *kind));
        self.new_chains.iter().for_each(|name| out.add_chain(name, desired.hooks.get(*name).copied()));
        self.changed_chains.iter().chain(&self.stale_chains).for_each(|name| out.flush_chain(name));
        self.stale_elements.iter().for_each(|(set, keys)| out.delete_elements(set, keys));
        for name in self.new_chains.iter().chain(&self.changed_chains) {
            desired.chains[*name].iter().for_each(|rule| out.add_rule(name, rule));
        }
        self.new_elements.iter().for_each(|(set, elements)| out.add_elements(set, elements));
        self.stale_sets.iter().for_each(|name| out.delete_set(name));
    }
}

type Sets = BTreeMap<&'static str, Elements>;

/// The elements of `these` that `those` lacks, or has with another verdict.
fn only_in<'a>(these: &'a Sets, those: &'a Sets) -> impl Iterator<Item = (&'static str, Vec<Element<'a>>)> {
    let of_set = |(set, elements): (&&'static str, &'a Elements)| {
        let others = those.get(set);
        let own = elements.iter().filter(|(key, verdict)| others.and_then(|others| others.get(*key)) != Some(verdict));
        (*set, own.map(|(key, verdict)| (&key[..], verdict.as_ref())).collect::<Vec<_>>())
    };
    these.iter().map(of_set).filter(|(_, elements)| !elements.is_empty())
}
