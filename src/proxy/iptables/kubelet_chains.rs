//! Maintains the kubelet's chains of `makeIPTablesUtilChains`, which a node needs whichever proxier it runs, if any.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use keelet_host::network::ip_family::IpFamily;
use keelet_host::network::iptables::{HINT_CHAIN, Iptables};
use keelet_host::{blocking, lock};
use tokio::time::sleep;
use tracing::info;

use super::restore::RestoreScript;
use super::table::Table;
use crate::problems::Problem;

const CANARY: &str = "KUBE-KUBELET-CANARY";
const FIREWALL: &str = "KUBE-FIREWALL";
const BLOCK_LOCALNET: &str = "! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment \"block incoming localnet connections\" \
    -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP";
const CHECK_PERIOD: Duration = Duration::from_secs(60);

/// Restores missing chains once a minute. It never returns.
pub async fn maintain() {
    let mut last_problems = Vec::new();
    loop {
        let outcomes = blocking(|| {
            [ensure_firewall()]
                .into_iter()
                .chain(IpFamily::of_this_kernel().map(ensure_hint_chains))
                .collect::<Vec<_>>()
        });
        let errors: Vec<_> = outcomes.await.into_iter().filter_map(Result::err).collect();
        let problems: Vec<_> = errors.iter().map(ToString::to_string).collect();
        match errors.first() {
            Some(error) if error.kind() == io::ErrorKind::NotFound => {
                if problems != last_problems {
                    info!(%error, "makeIPTablesUtilChains needs iptables");
                }
            }
            error => Problem::KubeletChainsMissing.set("", error),
        }
        last_problems = problems;
        sleep(CHECK_PERIOD).await;
    }
}

/// Blocks packets from other machines to loopback addresses, which `route_localnet` would let in.
pub fn ensure_firewall() -> io::Result<()> {
    // The proxier calls this too, and two callers at once could each add the same jump.
    static EXCLUSIVE: Mutex<()> = Mutex::new(());
    let _guard = lock(&EXCLUSIVE);
    let iptables = Iptables::detect(IpFamily::V4);
    let mut script = RestoreScript::default();
    let jump = format!("-j {FIREWALL}");
    if iptables
        .succeeds(&format!("*filter\n-C {FIREWALL} {BLOCK_LOCALNET}\n-C INPUT {jump}\n-C OUTPUT {jump}\nCOMMIT\n"))
    {
        return Ok(());
    }
    let lacks =
        |chain, rule| !iptables.run(&["-S", chain]).is_ok_and(|rules| rules.contains(&format!("-A {chain} {rule}\n")));
    if lacks(FIREWALL, BLOCK_LOCALNET) {
        script.write_chain(&(Table::Filter, FIREWALL.into()), [&BLOCK_LOCALNET.into()]);
    }
    for chain in ["INPUT", "OUTPUT"] {
        if iptables.run(&["-C", chain, "-j", FIREWALL]).is_err() {
            script.command(Table::Filter, "-I", chain, &jump);
        }
    }
    apply(iptables, &script)
}

/// Creates the empty chains by which network plugins tell which variant of iptables to use.
fn ensure_hint_chains(family: IpFamily) -> io::Result<()> {
    let iptables = Iptables::detect(family);
    let mut script = RestoreScript::default();
    let chains = [Table::ALL.map(|table| (table, CANARY)).as_slice(), &[(Table::Mangle, HINT_CHAIN)]].concat();
    let queries = chains.iter().map(|(table, chain)| format!("*{}\n-S {chain}\nCOMMIT\n", table.name()));
    if iptables.succeeds(&queries.collect::<String>()) {
        return Ok(());
    }
    for (table, chain) in chains {
        if iptables.run(&["-t", table.name(), "-S", chain]).is_err() {
            script.write_chain(&(table, chain.into()), []);
        }
    }
    apply(iptables, &script)
}

fn apply(iptables: Iptables, script: &RestoreScript) -> io::Result<()> {
    if script.is_empty() { Ok(()) } else { iptables.restore(&script.text(iptables.is_nft)) }
}
