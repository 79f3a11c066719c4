//! Reads the proxier's chains in a table that `iptables-save` calls incompatible and will not print. That happens when
//! another program has added a rule to the table with `nft`.

use std::fmt::Write;
use std::io;

use keelet_host::netlink::nftables;
use keelet_host::network::iptables::Iptables;

use super::chain_names::is_our_chain;
use super::ruleset::Ruleset;
use super::save::parse_incompatible_table;
use super::table::Table;

/// Returns the proxier's chains and the built-in ones of the tables that `saved` lacks, in the format of
/// `iptables-save`.
pub fn read(iptables: Iptables, saved: &str, wanted: &Ruleset) -> io::Result<String> {
    let mut text = String::new();
    for table in saved.lines().filter_map(parse_incompatible_table) {
        let chains = nftables::Table::named(iptables.family, table.name())?.read()?.chains;
        let ours: Vec<&str> = chains.keys().map(String::as_str).filter(|name| is_our_chain(name)).collect();
        _ = writeln!(text, "*{}", table.name());
        ours.iter().for_each(|name| _ = writeln!(text, ":{name} - [0:0]"));
        match iptables.list(table.name(), &ours) {
            Ok(rules) => text += &rules,
            // The incompatible rule is in one of the proxier's chains. A placeholder that equals no desired rule gets
            // each of them rewritten.
            Err(_) => ours.iter().for_each(|name| _ = writeln!(text, "-A {name} unreadable")),
        }
        for name in ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"] {
            if chains.contains_key(name) {
                text += &iptables.list(table.name(), &[name]).unwrap_or_else(|_| jumps(iptables, table, name, wanted));
            }
        }
    }
    Ok(text)
}

/// The desired jumps that a chain has. Even if a chain cannot be listed, it can be checked for one rule at a time.
fn jumps(iptables: Iptables, table: Table, chain: &str, wanted: &Ruleset) -> String {
    let present = wanted.jumps_from(table, chain).filter(|rule| iptables.has_rule(table.name(), chain, rule));
    present.map(|rule| format!("-A {chain} {rule}\n")).collect()
}
