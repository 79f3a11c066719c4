//! Reads our share of a table that `iptables-save` will not print, because a neighbour has put a rule in it with nft.

use std::fmt::Write;
use std::io;

use keelet_host::netlink::nftables;
use keelet_host::network::iptables::Iptables;

use super::common::is_our_chain;
use super::ruleset::{Ruleset, Table};

/// The comment that stands in the table's place.
pub fn table_named_by(line: &str) -> Option<Table> {
    let (name, _) = line.strip_prefix("# Table `")?.split_once("' is incompatible")?;
    Table::ALL.into_iter().find(|table| table.name() == name)
}

/// What `saved` lacks, in the same form.
pub fn read(iptables: Iptables, saved: &str, wanted: &Ruleset) -> io::Result<String> {
    let mut text = String::new();
    for table in saved.lines().filter_map(table_named_by) {
        let chains = nftables::Table::named(iptables.family, table.name())?.read()?.chains;
        let ours: Vec<&str> = chains.keys().map(String::as_str).filter(|name| is_our_chain(name)).collect();
        _ = writeln!(text, "*{}", table.name());
        ours.iter().for_each(|name| _ = writeln!(text, ":{name} - [0:0]"));
        match iptables.list(table.name(), &ours) {
            Ok(rules) => text += &rules,
            // The foreign rule is in one of ours. With a rule that nobody wants, each is written anew.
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

/// A chain that cannot be listed can still be asked about one rule at a time.
fn jumps(iptables: Iptables, table: Table, chain: &str, wanted: &Ruleset) -> String {
    let present = wanted.jumps_from(table, chain).filter(|rule| iptables.has_rule(table.name(), chain, rule));
    present.map(|rule| format!("-A {chain} {rule}\n")).collect()
}
