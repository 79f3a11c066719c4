//! Rules outlive their writer: through restarts, damage, a change of proxier and a change of mode.

use std::io::Read;
use std::net::Shutdown;

use super::rig::*;
use crate::harness::*;

const BALANCERS: [&str; 2] = ["192.0.2.2", "2001:db8:1::2"];

/// A Service with every kind of rule. Returns its cluster IP.
pub fn elaborate_service(rig: &Rig) -> String {
    let spec = "{type: LoadBalancer, externalIPs: [192.0.2.1], externalTrafficPolicy: Local, sessionAffinity: ClientIP,
        loadBalancerSourceRanges: [198.51.100.0/24, 10.0.0.1/32, '2001:db8::/64'], ipFamilyPolicy: RequireDualStack}";
    let ip = text(&rig.service(spec)["clusterIP"]).to_owned();
    rig.balance_at(&json!(BALANCERS.map(|ip| json!({"ip": ip}))).to_string());
    rig.serve_from(&["a"]);
    BALANCERS.iter().for_each(|ip| rig.expect("client", &at("TCP", ip, 80), "a"));
    ip
}

pub fn assert_restart_writes_nothing(rig: &Rig) {
    rig.restart("");
    let log = rig.log();
    let since = &log[log.rfind("the proxier is starting").unwrap()..];
    assert!(since.contains("has_written=false") && !since.contains("has_written=true"), "{since}");
}

pub fn damage_is_repaired(rig: &Rig) {
    let target = at("TCP", &elaborate_service(rig), 80);
    let damages = match rig.mode {
        "iptables" => &[
            "for table in nat filter mangle; do iptables -t $table -F; iptables -t $table -X; done",
            "for chain in $(iptables-save | grep -o '^:KUBE-SEP[^ ]*' | tr -d :); do iptables -t nat -I $chain -j RETURN; done",
            "iptables -t nat -I KUBE-SERVICES -j RETURN",
        ][..],
        "nftables" => &[
            "nft delete table ip kube-proxy",
            "nft flush map ip kube-proxy service-ips",
            "nft insert rule ip kube-proxy services return",
            "nft 'add chain ip kube-proxy filter-forward { type filter hook forward priority 0; policy drop; }'",
            "nft 'add table ip kube-proxy { flags dormant; }'",
        ],
        _ => &["ipvsadm -C; ip link del kube-ipvs0; ipset flush; iptables -t nat -F"],
    };
    for damage in damages {
        rig.run(damage);
        rig.expect("client", &target, &format!("a {MASQUERADED}"));
    }
    assert!(rig.metric("sync_proxy_rules_duration_seconds_count") > 0.0);

    // The rules of a Service without local endpoints, or without any, are read back as they were written too.
    for (pods, outcome) in [(&["a nodeName: elsewhere", "b nodeName: elsewhere"][..], "dropped"), (&[], "refused")] {
        rig.serve_from(pods);
        BALANCERS.iter().for_each(|ip| rig.expect("client", &at("TCP", ip, 80), outcome));
        assert_restart_writes_nothing(rig);
    }
}

pub fn restarts_and_handovers_cost_no_connection(rig: &Rig) {
    let ip = elaborate_service(rig);
    let target = at("TCP", &ip, 80);
    let flow = format!("{},sourceport=4000", at("UDP", &ip, 80));
    rig.expect("client", &flow, "a");
    let flow_id = || rig.run(&format!("conntrack -L -p udp -d {ip} -o id 2>/dev/null | grep -o 'id=.*'"));
    let id = flow_id();
    let pause = if rig.mode == "ipvs" { 2.0 } else { 0.05 };
    let traffic = format!(
        "while [ -e /run/busy ]; do socat -u {target},connect-timeout=9 - >>/run/short 2>&1; echo | socat -u - {flow}; sleep {pause}; echo more; done |
         (cat; echo end) | socat -t9 - {} >/run/long",
        at("TCP", &ip, 81)
    );
    rig.run(&format!(
        "touch /run/busy; rm -f /run/short /run/long; setsid ip netns exec client sh -c {} >/dev/null 2>&1 &",
        quoted(&traffic)
    ));
    until("traffic", || rig.run("cat /run/long || true").contains("more"));

    assert_restart_writes_nothing(rig);
    assert_eq!(flow_id(), id, "a valid UDP flow was cleared");

    rig.restart_agent("--proxy-config=");
    start_kube_proxy(rig);
    let mark = rig.log().len();
    rig.launch("");
    until("keelet to stand back", || rig.log()[mark..].contains("another proxier holds it"));
    assert!(!rig.log()[mark..].contains("has_written"));
    rig.run("kill $(cat /run/kube-proxy.pid)");
    until("keelet to take over", || rig.log()[mark..].contains("has_written=true"));
    rig.await_rules();
    rig.expect("client", &at("TCP", "192.0.2.2", 80), &format!("a {CLIENT}"));

    rig.run("rm /run/busy");
    until("the long connection's last word", || rig.run("tail -n1 /run/long") == "end");
    assert_eq!(rig.run("grep -v '^a ' /run/short || true"), "", "some connections failed");
}

/// Returns once it has written its rules over ours.
fn start_kube_proxy(rig: &Rig) {
    if rig.ns.node == guest::NAME {
        let mut link = guest::connect("cat >/usr/local/bin/kube-proxy; chmod +x /usr/local/bin/kube-proxy").unwrap();
        std::io::copy(&mut std::fs::File::open(sh("command -v kube-proxy")).unwrap(), &mut link).unwrap();
        link.shutdown(Shutdown::Write).and_then(|()| link.read_to_end(&mut Vec::new())).unwrap();
    }
    let own = json!({"oomScoreAdj": 0, "clientConnection": {"kubeconfig": "/etc/kubernetes/kubelet.conf"}});
    let config = merged(yaml(&rig.run(&format!("cat {CONFIG}"))), own).to_string();
    rig.run(&format!(
        "echo {} >/run/kube-proxy.json; setsid kube-proxy --config=/run/kube-proxy.json -v4 >/run/kube-proxy.log 2>&1 &
         echo $! >/run/kube-proxy.pid",
        quoted(&config)
    ));
    until("kube-proxy's sync of both families", || {
        rig.run("grep -ci 'syncProxyRules complete' /run/kube-proxy.log || true").parse::<u32>().unwrap() >= 2
    });
    assert_eq!(rig.run("grep -E '^E.*proxier.go' /run/kube-proxy.log || true"), "");
}

#[test]
fn a_new_mode_removes_the_old_one_and_cleanup_removes_only_ours() {
    let mut rig = Rig::in_guest("ipvs");
    let ip = elaborate_service(&rig);
    let marks = [
        ("ipvs", "kube-ipvs0"),
        ("ipvs", "KUBE-CLUSTER-IP"),
        ("ipvs", "-A -t 192.0.2.1"),
        ("nftables", "table ip kube-proxy"),
        ("iptables", "KUBE-SVL-"),
    ];
    for mode in ["nftables", "iptables", "ipvs"] {
        rig.mode = mode;
        rig.restart("");
        until(&format!("the state of {mode} alone"), || {
            let rules = rig.rules();
            marks.iter().all(|(of, mark)| rules.contains(mark) == (*of == mode))
        });
        rig.expect("client", &at("SCTP", &ip, 80), &format!("a {MASQUERADED}"));
        rig.expect("client", &at("SCTP", "192.0.2.2", 80), &format!("a {CLIENT}"));
    }

    rig.restart_agent("--proxy-config=");
    rig.run(&format!(
        "ipvsadm -A -t {}:7 -s rr; ipset create KUBE-OTHER hash:ip; iptables -N KUBE-ROUTER; nft add table ip other",
        rig.node_ip
    ));
    rig.run("keelet cleanup; keelet cleanup");
    let rules = rig.rules();
    rig.run("ipvsadm -C; ipset destroy KUBE-OTHER; iptables -X KUBE-ROUTER; nft delete table ip other");
    assert_eq!(
        Vec::from_iter(rules.lines().filter(|line| line.starts_with("-A -"))),
        [format!("-A -t {}:7 -s rr", rig.node_ip)]
    );
    assert!(rules.contains("table ip other") && !rules.contains("kube-ipvs0"), "{rules}");
    assert_eq!(kube_names(&rules), "FIREWALL IPTABLES-HINT KUBELET-CANARY OTHER ROUTER");
}

#[test]
fn cleanup_needs_neither_rules_nor_an_api_server() {
    for mode in ["iptables", "nftables"] {
        let rig = Rig::on_host(mode);
        elaborate_service(&rig);
        agent::stop(agent::Signal::TERM);
        sh(&format!("{KEELET} cleanup"));
        assert_eq!(kube_names(&rig.rules()), "FIREWALL IPTABLES-HINT KUBELET-CANARY", "{mode}");
        assert!(!rig.rules().contains("kube-proxy"), "{mode}");
    }
    assert_eq!(sh(&format!("unshare --net sh -ec '{KEELET} cleanup; PATH= {KEELET} cleanup; nft list ruleset'")), "");
}

/// What follows `KUBE-` in the names of chains and sets.
pub fn kube_names(rules: &str) -> String {
    let words = rules.split([' ', ':', '\n']).filter_map(|word| word.strip_prefix("KUBE-"));
    Vec::from_iter(std::collections::BTreeSet::from_iter(words)).join(" ")
}
