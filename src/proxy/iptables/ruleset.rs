//! The rules that the proxier wants, and their comparison with older ones or with the kernel's.
//!
//! Rules are spelled exactly as `iptables-save` prints them, so that they can be compared as text.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::chain_names::{is_our_chain, is_our_jump, is_shared_chain};
use super::restore::RestoreScript;
use super::save::SaveOutput;
use super::table::{ChainId, Table};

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
        for (chain, rules) in self.chains.iter().filter(|(chain, rules)| old.chains.get(chain) != Some(rules)) {
            script.write_chain(chain, rules);
        }
        for (verb, these, those) in [("-I", self, old), ("-D", old, self)] {
            for (chain, rules) in &these.service_rules {
                let changed = rules.iter().filter(|rule| !those.service_rules_of(chain).contains(*rule));
                changed.for_each(|rule| script.command(chain.0, verb, &chain.1, rule));
            }
        }
        for (table, name) in old.chains.keys().filter(|chain| !self.chains.contains_key(chain)) {
            script.delete_chain(*table, name);
        }
        script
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
        for (chain, rule) in &self.jumps {
            if !found.rules(chain).is_some_and(|rules| rules.contains(&rule.as_str())) {
                script.insert_jump(chain, rule);
            }
        }

        let (ours, foreign): (Vec<_>, Vec<_>) = found.chains.iter().partition(|((_, name), _)| is_our_chain(name));
        let mut needed_by_others = BTreeSet::new();
        for (&(table, name), rule) in
            foreign.into_iter().flat_map(|(chain, rules)| rules.iter().map(move |rule| (chain, rule)))
        {
            if !is_our_jump(rule) {
                needed_by_others.extend(rule.rsplit(' ').next().map(|target| (table, target)));
            } else if !self.jumps.contains(&((table, name.into()), rule.to_string())) {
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

    fn service_rules_of(&self, chain: &ChainId) -> Cow<'_, BTreeSet<String>> {
        self.service_rules.get(chain).map(Cow::Borrowed).unwrap_or_default()
    }
}
