//! Reads the proxier's chains by name, where the nft variant's `iptables-save` cannot be used.
//!
//! That program will not print a table to which another has added a rule with `nft`. And it starts over at each commit,
//! so that it may never get through a large table that keeps changing.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::io;

use keelet_host::netlink::nftables;
use keelet_host::network::iptables::Iptables;

use super::chain_names::is_our_chain;
use super::ruleset::Ruleset;
use super::table::Table;

/// This many chains are read by one process, in about 15 ms.
pub const CHAINS_PER_LISTING: usize = 300;

pub fn chain_names(iptables: Iptables, table: Table) -> io::Result<BTreeSet<String>> {
    nftables::Table::named(iptables.family, table.name())?.chain_names()
}

/// Returns the proxier's chains and the built-in ones of these tables, in the format of `iptables-save`.
pub fn read(iptables: Iptables, tables: impl IntoIterator<Item = Table>, wanted: &Ruleset) -> io::Result<String> {
    let mut text = String::new();
    for table in tables {
        let chains = chain_names(iptables, table)?;
        let ours: Vec<&str> = chains.iter().map(String::as_str).filter(|name| is_our_chain(name)).collect();
        _ = writeln!(text, "*{}", table.name());
        for names in ours.chunks(CHAINS_PER_LISTING) {
            text += &own_chains(iptables, table, names.to_vec())?;
        }
        for name in ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"] {
            if chains.contains(name) {
                text += &iptables.list(table.name(), &[name]).unwrap_or_else(|_| jumps(iptables, table, name, wanted));
            }
        }
    }
    Ok(text)
}

/// Leaves out the chains that have been deleted since their names were read.
fn own_chains(iptables: Iptables, table: Table, mut names: Vec<&str>) -> io::Result<String> {
    let rules = loop {
        if let Ok(rules) = iptables.list(table.name(), &names) {
            break rules;
        }
        let asked = names.len();
        let remaining = chain_names(iptables, table)?;
        names.retain(|name| remaining.contains(*name));
        if names.len() == asked {
            // One of the chains has an incompatible rule. A placeholder that equals no desired rule gets each of them
            // rewritten.
            break names.iter().map(|name| format!("-A {name} unreadable\n")).collect();
        }
    };
    Ok(names.iter().map(|name| format!(":{name} - [0:0]\n")).chain([rules]).collect())
}

/// The desired jumps that a chain has. Even if a chain cannot be listed, it can be checked for one rule at a time.
fn jumps(iptables: Iptables, table: Table, chain: &str, wanted: &Ruleset) -> String {
    let present = wanted.jumps_from(table, chain).filter(|rule| iptables.has_rule(table.name(), chain, rule));
    present.map(|rule| format!("-A {chain} {rule}\n")).collect()
}
