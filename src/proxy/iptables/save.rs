//! Parses the output of `iptables-save`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use keelet_host::network::ip_family::IpFamily;

use super::chain_names::is_dispatch_chain;
use super::table::{ChainId, Table};

/// The parsed output of `iptables-save`.
pub struct SaveOutput<'a> {
    /// The rules of each chain, without their leading `-A CHAIN`.
    pub chains: BTreeMap<(Table, &'a str), Vec<&'a str>>,
    /// The tables that `iptables-save` refused to print. Other programs' chains in them are unknown.
    pub incompatible: Vec<Table>,
}

impl<'a> SaveOutput<'a> {
    /// Skips other tables, and lines that it does not understand.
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
        Self { chains, incompatible: text.lines().filter_map(parse_incompatible_table).collect() }
    }

    /// The frontends for which the proxier's rules translate UDP. A node port has the unspecified address.
    pub fn udp_frontends(&self, family: IpFamily) -> Vec<SocketAddr> {
        let frontend = |rule: &&str| {
            let option = |name| rule.split(' ').skip_while(|word| *word != name).nth(1);
            let ip = option("-d").map_or(Some(family.unspecified()), |range| range.split('/').next()?.parse().ok());
            option("-p").filter(|protocol| *protocol == "udp")?;
            Some(SocketAddr::new(ip?, option("--dport")?.parse().ok()?))
        };
        let dispatchers =
            self.chains.iter().filter(|((table, name), _)| *table == Table::Nat && is_dispatch_chain(name));
        dispatchers.flat_map(|(_, rules)| rules).filter_map(frontend).collect()
    }

    /// Returns `None` if the chain does not exist.
    pub fn rules(&self, (table, name): &'a ChainId) -> Option<&[&'a str]> {
        self.chains.get(&(*table, name)).map(Vec::as_slice)
    }
}

/// Parses the comment that `iptables-save` prints in place of an incompatible table.
pub fn parse_incompatible_table(line: &str) -> Option<Table> {
    let (name, _) = line.strip_prefix("# Table `")?.split_once("' is incompatible")?;
    Table::ALL.into_iter().find(|table| table.name() == name)
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;

    const VALID: &str = "# Table `filter' is incompatible, use 'nft' tool.\n*nat\n:KUBE-SERVICES - [0:0]\n\
        -A KUBE-SERVICES -d 10.96.0.10/32 -p udp -m udp --dport 53 -j KUBE-SVC-A\n\
        -A KUBE-NODEPORTS -p udp -m udp --dport 30053 -j KUBE-EXT-A\nCOMMIT\n";

    /// Checks that the parser has invented no rule, frontend or incompatible table.
    fn assert_all_comes_from(text: &str) {
        let saved = SaveOutput::parse(text);
        let rules: Vec<_> = saved.chains.values().flatten().collect();
        assert!(rules.len() <= text.lines().filter(|line| line.starts_with("-A")).count());
        assert!(rules.iter().all(|rule| text.lines().any(|line| line.ends_with(**rule))));
        assert!(saved.udp_frontends(IpFamily::V4).len() <= rules.iter().filter(|rule| rule.contains("-p udp")).count());
        assert!(saved.incompatible.len() <= text.matches("is incompatible").count());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_printed_chains_round_trip_and_other_tables_are_skipped(
            chains in btree_map((select(Table::ALL.to_vec()), "[A-Z-]{1,8}"), vec("[ -~é]{0,20}", 0..3), 0..5),
        ) {
            let mut text = String::new();
            for ((table, name), rules) in &chains {
                for table in [table.name(), "raw"] {
                    text += &format!("*{table}\n:{name} - [0:0]\n");
                    text.extend(rules.iter().map(|rule| format!("-A {name} {rule}\n")));
                    text += "COMMIT\n";
                }
            }
            let saved = SaveOutput::parse(&text);
            prop_assert_eq!(saved.chains.len(), chains.len());
            for (chain, rules) in &chains {
                prop_assert_eq!(saved.rules(chain).unwrap(), &rules[..]);
            }
        }

        #[test]
        fn fuzz_damaged_output_gives_only_what_it_contains(
            arbitrary in "[-A*:# \n\rnaté]{0,40}",
            edits in vec((any::<Index>(), prop_oneof![select(vec!['\n', ' ', '/', '*', ':']), any::<char>()]), 0..6),
        ) {
            let mut damaged: Vec<char> = VALID.chars().collect();
            edits.into_iter().for_each(|(at, character)| *at.get_mut(&mut damaged) = character);
            assert_all_comes_from(&String::from_iter(damaged));
            assert_all_comes_from(&format!("*nat\n{arbitrary}"));
        }
    }
}
