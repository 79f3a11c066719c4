//! Builds the input of `iptables-restore`.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::table::{ChainId, Table};

/// The input for `iptables-restore --noflush`.
#[derive(Default)]
pub struct RestoreScript {
    sections: BTreeMap<Table, Section>,
    /// The tables in which `-S` would fail.
    unlistable: Vec<Table>,
}

/// The part of a script that is for one table.
#[derive(Default)]
struct Section {
    /// Declaring a chain creates it, or flushes it if it exists.
    declarations: String,
    commands: String,
    deletions: String,
    jumps: String,
    chains: usize,
    rules: usize,
}

/// `iptables-nft-restore` searches a list of all chains for each chain in a script, unless some command concerns every
/// chain. With more chains than this, it is quicker to add a command that lists the table.
const MAX_CHAINS_WITHOUT_LISTING: usize = 300;

impl RestoreScript {
    /// An empty script that never lists these tables.
    pub fn with_unlistable(unlistable: Vec<Table>) -> Self {
        Self { unlistable, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.sections.is_empty()
    }

    /// The number of rules that the script adds or deletes in the table, not counting new jumps.
    pub fn rules(&self, table: Table) -> usize {
        self.sections.get(&table).map_or(0, |section| section.rules)
    }

    /// Creates or flushes a chain, and appends the rules to it.
    pub fn write_chain<'a>(&mut self, (table, name): &ChainId, rules: impl IntoIterator<Item = &'a String>) {
        let section = self.sections.entry(*table).or_default();
        section.chains += 1;
        _ = writeln!(section.declarations, ":{name} - [0:0]");
        rules.into_iter().for_each(|rule| self.command(*table, "-A", name, rule));
    }

    pub fn command(&mut self, table: Table, verb: &str, chain: &str, rule: &str) {
        let section = self.sections.entry(table).or_default();
        section.rules += 1;
        _ = writeln!(section.commands, "{verb} {chain} {rule}");
    }

    pub fn insert_jump(&mut self, (table, name): &ChainId, rule: &str) {
        _ = writeln!(self.sections.entry(*table).or_default().jumps, "-I {name} {rule}");
    }

    pub fn delete_chain(&mut self, table: Table, name: &str) {
        self.write_chain(&(table, name.into()), []);
        _ = writeln!(self.sections.entry(table).or_default().deletions, "-X {name}");
    }

    pub fn text(&self, is_nft: bool) -> String {
        let section = |(table, section): (&Table, &Section)| {
            let Section { declarations, commands, deletions, jumps, chains, .. } = section;
            let lists = is_nft && *chains > MAX_CHAINS_WITHOUT_LISTING && !self.unlistable.contains(table);
            let table = table.name();
            let listing = if lists { "-S\n" } else { "" };
            // After a listing, built-in chains are no longer created on demand, so the jumps need a new transaction.
            let new_transaction =
                if lists && !jumps.is_empty() { format!("COMMIT\n*{table}\n") } else { String::new() };
            format!("*{table}\n{listing}{declarations}{commands}{deletions}{new_transaction}{jumps}COMMIT\n")
        };
        self.sections.iter().map(section).collect()
    }
}
