//! Tests of the iptables mode against tables in memory.

use std::collections::BTreeMap;

use super::save::SaveOutput;
use super::*;
use crate::proxy::model::samples::{RandomCluster, facts, plan};

/// Applies scripts as strictly as `iptables-restore` does.
#[derive(Default)]
struct FakeTables(BTreeMap<String, BTreeMap<String, Vec<String>>>);

impl FakeTables {
    fn restore(&mut self, script: &str) {
        let mut table = "";
        for line in script.lines().filter(|line| *line != "COMMIT") {
            table = line.strip_prefix('*').unwrap_or(table);
            let chains = self.0.entry(table.into()).or_default();
            match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                [first, ..] if first.starts_with(':') => _ = chains.insert(first[1..].into(), Vec::new()),
                ["-A", chain, rule] => chains.get_mut(chain).unwrap().push(rule.into()),
                ["-I", chain, rule] => chains.entry(chain.into()).or_default().insert(0, rule.into()),
                ["-D", chain, rule] => {
                    assert_eq!(chains.get_mut(chain).unwrap().extract_if(.., |one| one == rule).count(), 1)
                }
                ["-X", chain] => assert_eq!(chains.remove(chain), Some(Vec::new())),
                _ => assert!(line.starts_with('*'), "{line}"),
            }
        }
        for chains in self.0.values() {
            let mut targets = chains.values().flatten().filter_map(|rule| rule.rsplit(' ').next());
            assert_eq!(targets.find(|target| target.starts_with("KUBE-") && !chains.contains_key(*target)), None);
        }
    }

    fn save(&self) -> String {
        let mut text = String::new();
        for (table, chains) in &self.0 {
            text += &format!("*{table}\n");
            text.extend(chains.keys().map(|chain| format!(":{chain} - [0:0]\n")));
            text.extend(
                chains.iter().flat_map(|(chain, rules)| rules.iter().map(move |rule| format!("-A {chain} {rule}\n"))),
            );
        }
        text
    }

    fn full_sync(&mut self, wanted: &Ruleset) -> String {
        let script = wanted.full_sync_script(&SaveOutput::parse(&self.save())).text(false);
        self.restore(&script);
        script
    }
}

#[test]
fn chains_have_the_names_that_kube_proxy_gives_them() {
    let service = "{metadata: {namespace: default, name: kubernetes}, spec: {ports: [{name: https, port: 443}]}}";
    let port = plan(service, "{}");
    let facts = facts();
    assert_eq!(PortChains::of(&port, &facts).policy_chain(Default::default()), "KUBE-SVC-NPX46M4PTMTKRN6Y");
}

#[test]
fn an_endpoint_change_writes_only_its_own_chains() {
    let with =
        |host| plan("{}", &format!("endpoints: [{{addresses: [10.244.0.1]}}, {{addresses: [10.244.0.{host}]}}]"));
    let [old, new] = [2, 3].map(|host| Layout::default().of_ports(&facts(), &[&with(host)]));
    let script = new.partial_sync_script(&old).text(false);
    let mut declared: Vec<_> =
        script.lines().filter_map(|line| line.strip_prefix(":KUBE-")).map(|name| &name[..3]).collect();
    declared.sort();
    assert_eq!(declared, ["SEP", "SEP", "SVC"], "{script}");
    assert!(!script.contains("KUBE-SERVICES"), "{script}");
}

#[test]
fn saved_rules_tell_their_udp_frontends() {
    let service = "spec: {ports: [{port: 53, nodePort: 30053, protocol: UDP}]}";
    let udp = plan(service, "{ports: [{port: 53, protocol: UDP}], endpoints: [{addresses: [10.244.0.1]}]}");
    let tcp = plan("{}", "endpoints: [{addresses: [10.244.0.1]}]");
    for layout in [0, 10_000].map(Layout::for_port_count) {
        let mut tables = FakeTables::default();
        tables.full_sync(&layout.complete(&facts(), &[&udp, &tcp], true));
        let found = SaveOutput::parse(&tables.save()).udp_frontends(IpFamily::V4);
        assert_eq!(format!("{found:?}"), "[0.0.0.0:30053, 10.96.0.5:53]");
    }
}

#[test]
fn removal_spares_others_rules_and_the_chains_that_they_need() {
    let mut tables = FakeTables::default();
    tables.full_sync(&Layout::default().complete(
        &facts(),
        &[&plan("{}", "endpoints: [{addresses: [10.244.0.1]}]")],
        true,
    ));
    tables.restore("*nat\n:CNI-HOSTPORT - [0:0]\n-A CNI-HOSTPORT -j KUBE-MARK-MASQ\n:KUBE-KUBELET-CANARY - [0:0]\n");
    tables.full_sync(&Ruleset::default());
    let saved = tables.save();
    let left: Vec<_> = saved.lines().filter(|line| line.contains("KUBE")).collect();
    assert_eq!(left, [":KUBE-KUBELET-CANARY - [0:0]", ":KUBE-MARK-MASQ - [0:0]", "-A CNI-HOSTPORT -j KUBE-MARK-MASQ"]);
}

#[test]
fn a_check_finds_every_lost_doubled_or_foreign_rule() {
    let wanted = Layout::default().complete(&facts(), &[&plan("{}", "endpoints: [{addresses: [10.244.0.1]}]")], true);
    let mut tables = FakeTables::default();
    tables.full_sync(&wanted);
    let saved = tables.save();
    let finds = |text: String| !wanted.differences(&SaveOutput::parse(&text)).is_empty();
    for (start, _) in saved.match_indices("-A ") {
        let (before, rest) = saved.split_at(start);
        let (line, after) = rest.split_once('\n').unwrap();
        let chain = line.split(' ').nth(1).unwrap();
        assert!(finds(format!("{before}{after}")), "without {line}");
        for added in [line, &format!("-A {chain} -j RETURN")] {
            assert_eq!(finds(format!("{before}{added}\n{rest}")), chain.starts_with("KUBE-"), "with {added}");
        }
    }
    assert!(finds(format!("{saved}*nat\n-A KUBE-SEP-STALE -j RETURN\n")));
}

#[test]
fn after_any_updates_a_full_comparison_finds_nothing_to_do() {
    for seed in 0..8 {
        let mut cluster = RandomCluster::new(seed, facts());
        let mut tables = FakeTables::default();
        let layout = Layout::for_port_count(seed as usize % 2 * 10_000);
        tables.full_sync(&layout.complete(&facts(), &[], false));
        for _ in 0..25 {
            let before = layout.complete(&facts(), &cluster.model.ports(IpFamily::V4), false);
            let changes = cluster.step();
            let (old, new) = changes.borrowed();
            let [old, new] = [old, new].map(|ports| layout.of_ports(&facts(), &ports));
            tables.restore(&new.partial_sync_script(&old).text(false));
            let after = layout.complete(&facts(), &cluster.model.ports(IpFamily::V4), false);
            let saved = tables.save();
            let found = SaveOutput::parse(&saved);
            assert_eq!(after.differences(&found), [].into(), "seed {seed}");
            assert_eq!(&before.differences(&found) - &new.changes_from(&old), [].into(), "seed {seed}");
            assert_eq!(tables.full_sync(&after), "", "seed {seed}");
        }
    }
}
