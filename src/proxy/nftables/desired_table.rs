//! What the table of the nftables mode should hold, as values.

use std::collections::BTreeMap;

use keelet_host::netlink::nftables::{Elements, Hook, Rule, SetKind, Verdict};

/// What the table should hold, or the part of it that belongs to some Services.
#[derive(Debug, Default)]
pub struct DesiredTable {
    pub hooks: BTreeMap<String, Hook>,
    pub chains: BTreeMap<String, Vec<Rule>>,
    pub sets: BTreeMap<String, SetKind>,
    pub elements: BTreeMap<&'static str, Elements>,
}

impl DesiredTable {
    pub fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.chains.insert(name.into(), rules.into_iter().collect());
    }

    pub fn element(&mut self, set: &'static str, key: Vec<u8>, verdict: Option<Verdict>) {
        self.elements.entry(set).or_default().insert(key, verdict);
    }
}
