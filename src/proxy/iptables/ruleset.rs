//! Chains and rules as values, and the scripts that turn one set of them into another.
//!
//! Rules are spelled as `iptables-save` prints them, so that what is found can be compared as text.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::SocketAddr;

use keelet_host::network::ip_family::IpFamily;

use super::common::{is_our_chain, is_our_jump, is_portal_chain, is_shared_chain};
use super::hidden;

/// In the order of writing, which puts traffic on its new way before its old one is barred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Nat,
    Filter,
    Mangle,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Nat, Self::Filter, Self::Mangle];

    pub fn name(self) -> &'static str {
        ["nat", "filter", "mangle"][self as usize]
    }
}

type Chain = (Table, String);

#[derive(Debug, Default)]
pub struct Ruleset {
    /// Chains that are written as a whole.
    chains: BTreeMap<Chain, Vec<String>>,
    /// Rules that Services put at the head of shared chains, in any order. They come and go one by one.
    portals: BTreeMap<Chain, BTreeSet<String>>,
    /// Rules for the built-in chains, which others write too. Each goes to the front.
    jumps: Vec<(Chain, String)>,
}

/// The output of `iptables-save`.
pub struct Saved<'a> {
    chains: BTreeMap<(Table, &'a str), Vec<&'a str>>,
    /// The tables of which others' chains are missing.
    hidden: Vec<Table>,
}

impl<'a> Saved<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut chains = BTreeMap::<_, Vec<_>>::new();
        let mut table = None;
        for line in text.lines() {
            let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
            match (first.split_at_checked(1), table) {
                (Some(("*", name)), _) => table = Table::ALL.into_iter().find(|table| table.name() == name),
                (Some((":", name)), Some(table)) => _ = chains.insert((table, name), Vec::new()),
                (Some(("-", "A")), Some(table)) => {
                    let (name, rule) = rest.split_once(' ').unwrap_or((rest, ""));
                    chains.entry((table, name)).or_default().push(rule);
                }
                _ => {}
            }
        }
        Self { chains, hidden: text.lines().filter_map(hidden::table_named_by).collect() }
    }

    /// The addresses that our rules translate UDP for. A node port has the unspecified one.
    pub fn udp_frontends(&self, family: IpFamily) -> Vec<SocketAddr> {
        let frontend = |rule: &&str| {
            let option = |name| rule.split(' ').skip_while(|word| *word != name).nth(1);
            let ip = option("-d").map_or(Some(family.unspecified()), |range| range.split('/').next()?.parse().ok());
            option("-p").filter(|protocol| *protocol == "udp")?;
            Some(SocketAddr::new(ip?, option("--dport")?.parse().ok()?))
        };
        let portals = self.chains.iter().filter(|((table, name), _)| *table == Table::Nat && is_portal_chain(name));
        portals.flat_map(|(_, rules)| rules).filter_map(frontend).collect()
    }

    fn rules(&self, (table, name): &'a Chain) -> Option<&[&'a str]> {
        self.chains.get(&(*table, name)).map(Vec::as_slice)
    }
}

impl Ruleset {
    pub fn chain(&mut self, table: Table, name: &str, rules: impl IntoIterator<Item = String>) {
        self.chains.insert((table, name.into()), rules.into_iter().collect());
    }

    pub fn portal(&mut self, table: Table, chain: &str, rule: String) {
        self.portals.entry((table, chain.into())).or_default().insert(rule);
    }

    pub fn jump(&mut self, table: Table, from: &str, rule: String) {
        self.jumps.push(((table, from.into()), rule));
    }

    pub fn jumps_from(&self, table: Table, chain: &str) -> impl Iterator<Item = &str> {
        self.jumps.iter().filter(move |(from, _)| from.0 == table && from.1 == chain).map(|(_, rule)| rule.as_str())
    }

    pub fn count(&self, table: Table) -> usize {
        let whole = self.chains.iter().filter(|(chain, _)| chain.0 == table).map(|(_, rules)| rules.len());
        whole.chain(self.portals.iter().filter(|(chain, _)| chain.0 == table).map(|(_, rules)| rules.len())).sum()
    }

    /// Puts these rules in place of `old`. Both are the rules of some Services only.
    pub fn script_after(&self, old: &Self) -> Script {
        let mut script = Script::default();
        for (chain, rules) in self.chains.iter().filter(|(chain, rules)| old.chains.get(chain) != Some(rules)) {
            script.fill(chain, rules);
        }
        for (verb, these, those) in [("-I", self, old), ("-D", old, self)] {
            for (chain, rules) in &these.portals {
                let changed = rules.iter().filter(|rule| !those.portals_of(chain).contains(*rule));
                changed.for_each(|rule| script.command(chain.0, verb, &chain.1, rule));
            }
        }
        for (table, name) in old.chains.keys().filter(|chain| !self.chains.contains_key(chain)) {
            script.delete(*table, name);
        }
        script
    }

    /// Makes these all the rules that the proxier has, of any mode.
    pub fn script_over(&self, found: &Saved) -> Script {
        let mut script = Script { unlistable: found.hidden.clone(), ..Script::default() };
        for (chain, tail) in &self.chains {
            let head = self.portals_of(chain);
            let is_intact = found
                .rules(chain)
                .and_then(|rules| rules.split_at_checked(head.len()))
                .is_some_and(|parts| parts.1 == tail && BTreeSet::from_iter(parts.0).into_iter().eq(head.iter()));
            if !is_intact {
                script.fill(chain, head.iter().chain(tail));
            }
        }
        for (chain, rule) in &self.jumps {
            if !found.rules(chain).is_some_and(|rules| rules.contains(&rule.as_str())) {
                script.enter(chain, rule);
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
            let may_be_needed = found.hidden.contains(&table) && is_shared_chain(name);
            match may_be_needed || needed_by_others.contains(&(table, name)) {
                _ if self.chains.contains_key(&(table, name.into())) => {}
                true if rules.is_empty() => {}
                true => script.fill(&(table, name.into()), []),
                false => script.delete(table, name),
            }
        }
        script
    }

    fn portals_of(&self, chain: &Chain) -> Cow<'_, BTreeSet<String>> {
        self.portals.get(chain).map(Cow::Borrowed).unwrap_or_default()
    }
}

/// Input for `iptables-restore --noflush`.
#[derive(Default)]
pub struct Script {
    sections: BTreeMap<Table, Section>,
    unlistable: Vec<Table>,
}

#[derive(Default)]
struct Section {
    /// Declaring a chain creates or empties it.
    declarations: String,
    commands: String,
    deletions: String,
    jumps: String,
    chains: usize,
    rules: usize,
}

/// `iptables-nft-restore` looks up each chain that it is given in a list of them all, unless some command is about
/// every chain. Beyond this many, listing the table is the cheaper.
const CHAINS_WORTH_A_LISTING: usize = 300;

impl Script {
    pub fn is_empty(&self) -> bool {
        self.sections.is_empty()
    }

    pub fn rules(&self, table: Table) -> usize {
        self.sections.get(&table).map_or(0, |section| section.rules)
    }

    pub fn fill<'a>(&mut self, (table, name): &Chain, rules: impl IntoIterator<Item = &'a String>) {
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

    fn enter(&mut self, (table, name): &Chain, rule: &str) {
        _ = writeln!(self.sections.entry(*table).or_default().jumps, "-I {name} {rule}");
    }

    fn delete(&mut self, table: Table, name: &str) {
        self.fill(&(table, name.into()), []);
        _ = writeln!(self.sections.entry(table).or_default().deletions, "-X {name}");
    }

    pub fn text(&self, is_nft: bool) -> String {
        let section = |(table, section): (&Table, &Section)| {
            let Section { declarations, commands, deletions, jumps, chains, .. } = section;
            let lists = is_nft && *chains > CHAINS_WORTH_A_LISTING && !self.unlistable.contains(table);
            let table = table.name();
            let listing = if lists { "-S\n" } else { "" };
            // After a listing, built-in chains are no longer created on demand.
            let fresh_start = if lists && !jumps.is_empty() { format!("COMMIT\n*{table}\n") } else { String::new() };
            format!("*{table}\n{listing}{declarations}{commands}{deletions}{fresh_start}{jumps}COMMIT\n")
        };
        self.sections.iter().map(section).collect()
    }
}
