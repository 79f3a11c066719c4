//! The rules that the proxier wants, and their comparison with older ones or with the kernel's.
//!
//! Rules are spelled exactly as `iptables-save` prints them, so that they can be compared as text.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::chain_names::{is_our_chain, is_our_jump, is_shared_chain};
use super::restore::RestoreScript;
use super::save::SaveOutput;
use super::table::{ChainId, Table};
use crate::proxy::backend::KernelObjects;

/// The proxier's rules, or those that belong to some Services.
#[derive(Debug, Default)]
pub struct Ruleset {
    /// The chains that are written as a whole.
    chains: BTreeMap<ChainId, Vec<String>>,
    /// The rules that Services have at the head of shared chains. Their order does not matter, so they are inserted and
    /// deleted one by one.
    service_rules: BTreeMap<ChainId, BTreeSet<String>>,
    /// The rules in built-in chains, which other programs write too. Each is inserted at the front.
    jumps: Vec<(ChainId, String)>,
}

impl Ruleset {
    pub fn chain(&mut self, table: Table, name: &str, rules: impl IntoIterator<Item = String>) {
        self.chains.insert((table, name.into()), rules.into_iter().collect());
    }

    pub fn add_service_rule(&mut self, table: Table, chain: &str, rule: String) {
        self.service_rules.entry((table, chain.into())).or_default().insert(rule);
    }

    pub fn jump(&mut self, table: Table, from: &str, rule: String) {
        self.jumps.push(((table, from.into()), rule));
    }

    pub fn jumps_from(&self, table: Table, chain: &str) -> impl Iterator<Item = &str> {
        self.jumps.iter().filter(move |(from, _)| from.0 == table && from.1 == chain).map(|(_, rule)| rule.as_str())
    }

    /// The number of rules in the proxier's own chains of one table.
    pub fn count(&self, table: Table) -> usize {
        let in_chains = self.chains.iter().filter(|(chain, _)| chain.0 == table).map(|(_, rules)| rules.len());
        in_chains
            .chain(self.service_rules.iter().filter(|(chain, _)| chain.0 == table).map(|(_, rules)| rules.len()))
            .sum()
    }

    /// The script of a partial sync, which replaces `old` by these rules. Both hold the rules of the changed Services
    /// only.
    pub fn partial_sync_script(&self, old: &Self) -> RestoreScript {
        let mut script = RestoreScript::default();
        self.changed_chains(old).for_each(|(chain, rules)| script.write_chain(chain, rules));
        for (verb, these, those) in [("-I", self, old), ("-D", old, self)] {
            these
                .service_rules_not_in(those)
                .for_each(|((table, name), rule)| script.command(*table, verb, name, rule));
        }
        old.chains_not_in(self).for_each(|(table, name)| script.delete_chain(*table, name));
        script
    }

    /// What [`Self::partial_sync_script`] writes.
    pub fn changes_from(&self, old: &Self) -> KernelObjects {
        let chains = self.changed_chains(old).map(|(chain, _)| chain).chain(old.chains_not_in(self));
        let rules = self.service_rules_not_in(old).chain(old.service_rules_not_in(self));
        let chains = chains.map(|(table, name)| object_name(*table, name, ""));
        chains.chain(rules.map(|((table, name), rule)| object_name(*table, name, rule))).collect()
    }

    /// The chains, and the single rules of shared chains, in which the kernel differs from these rules. An empty stale
    /// chain does not count, because it is left where another program jumps to it.
    pub fn differences(&self, found: &SaveOutput) -> KernelObjects {
        let mut objects = KernelObjects::new();
        for (chain @ (table, name), tail) in &self.chains {
            let has_head = is_shared_chain(name) || tail.is_empty();
            let parts =
                found.rules(chain).and_then(|rules| rules.split_at_checked(rules.len().checked_sub(tail.len())?));
            let head = parts.filter(|parts| parts.1 == tail && (has_head || parts.0.is_empty())).map(|parts| parts.0);
            let distinct = BTreeSet::from_iter(head.unwrap_or_default().iter().copied());
            if head.is_none_or(|head| head.len() != distinct.len()) {
                objects.insert(object_name(*table, name, ""));
                continue;
            }
            let wanted = self.service_rules_of(chain);
            let wanted = BTreeSet::from_iter(wanted.iter().map(String::as_str));
            objects.extend(wanted.symmetric_difference(&distinct).map(|rule| object_name(*table, name, rule)));
        }
        objects.extend(self.missing_jumps(found).map(|((table, name), rule)| object_name(*table, name, rule)));
        for (&(table, name), rules) in &found.chains {
            if !is_our_chain(name) {
                let stale = rules.iter().filter(|rule| self.is_stale_jump(table, name, rule));
                objects.extend(stale.map(|rule| object_name(table, name, rule)));
            } else if !rules.is_empty() && !self.chains.contains_key(&(table, name.into())) {
                objects.insert(object_name(table, name, ""));
            }
        }
        objects
    }

    /// The script of a full sync, after which these are the proxier's only rules, whichever mode wrote the others. A
    /// stale chain that another program may jump to is flushed instead of deleted.
    pub fn full_sync_script(&self, found: &SaveOutput) -> RestoreScript {
        let mut script = RestoreScript::with_unlistable(found.incompatible.clone());
        for (chain, tail) in &self.chains {
            let head = self.service_rules_of(chain);
            let is_intact = found
                .rules(chain)
                .and_then(|rules| rules.split_at_checked(head.len()))
                .is_some_and(|parts| parts.1 == tail && BTreeSet::from_iter(parts.0).into_iter().eq(head.iter()));
            if !is_intact {
                script.write_chain(chain, head.iter().chain(tail));
            }
        }
        self.missing_jumps(found).for_each(|(chain, rule)| script.insert_jump(chain, rule));

        let (ours, foreign): (Vec<_>, Vec<_>) = found.chains.iter().partition(|((_, name), _)| is_our_chain(name));
        let mut needed_by_others = BTreeSet::new();
        for (&(table, name), rule) in
            foreign.into_iter().flat_map(|(chain, rules)| rules.iter().map(move |rule| (chain, rule)))
        {
            if !is_our_jump(rule) {
                needed_by_others.extend(rule.rsplit(' ').next().map(|target| (table, target)));
            } else if self.is_stale_jump(table, name, rule) {
                script.command(table, "-D", name, rule);
            }
        }
        for (&(table, name), rules) in ours {
            let may_be_needed = found.incompatible.contains(&table) && is_shared_chain(name);
            match may_be_needed || needed_by_others.contains(&(table, name)) {
                _ if self.chains.contains_key(&(table, name.into())) => {}
                true if rules.is_empty() => {}
                true => script.write_chain(&(table, name.into()), []),
                false => script.delete_chain(table, name),
            }
        }
        script
    }

    fn changed_chains<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = (&'a ChainId, &'a Vec<String>)> {
        self.chains.iter().filter(|(chain, rules)| old.chains.get(chain) != Some(rules))
    }

    fn chains_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a ChainId> {
        self.chains.keys().filter(|chain| !other.chains.contains_key(chain))
    }

    fn service_rules_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a ChainId, &'a String)> {
        let all = self.service_rules.iter().flat_map(|(chain, rules)| rules.iter().map(move |rule| (chain, rule)));
        all.filter(|(chain, rule)| !other.service_rules_of(chain).contains(*rule))
    }

    fn missing_jumps<'a>(&'a self, found: &'a SaveOutput) -> impl Iterator<Item = &'a (ChainId, String)> {
        self.jumps.iter().filter(|(chain, rule)| !found.rules(chain).is_some_and(|all| all.contains(&rule.as_str())))
    }

    fn is_stale_jump(&self, table: Table, chain: &str, rule: &str) -> bool {
        is_our_jump(rule) && !self.jumps_from(table, chain).any(|jump| jump == rule)
    }

    fn service_rules_of(&self, chain: &ChainId) -> Cow<'_, BTreeSet<String>> {
        self.service_rules.get(chain).map(Cow::Borrowed).unwrap_or_default()
    }
}

/// An empty `rule` stands for the whole chain.
fn object_name(table: Table, chain: &str, rule: &str) -> String {
    format!("{} {chain} {rule}", table.name()).trim_end().into()
}
