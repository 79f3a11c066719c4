//! What only IPVS has, and the settings that only a machine of its own can test.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::rig::*;
use crate::harness::*;

#[test]
fn settings_reach_the_kernel_and_removal_is_graceful() {
    let rig = Rig::in_guest("ipvs");
    let spec = rig.service("type: NodePort");
    let ip = text(&spec["clusterIP"]);
    let echo_port = &spec["ports"][3]["nodePort"];
    rig.serve_from(&["a"]);
    rig.expect("client", &at("TCP", ip, 80), "a");
    assert_eq!(rig.probe("client", &at("TCP", ip, 10250)), "refused", "a bound address leads to the node's daemons");
    assert!(rig.run("ipvsadm -L --timeout").contains(": 86400 "), "idle connections expire before their keep-alive");

    let mut link = BufReader::new(TcpStream::connect(format!("{}:{echo_port}", rig.node_ip)).unwrap());
    let mut echoes =
        || link.get_mut().write_all(b"hello\n").and_then(|()| link.read_line(&mut String::new())).unwrap() == 6;
    let weight_of_a =
        || rig.run(&format!("ipvsadm -Ln -t {}:{echo_port} | awk '/{POD_A}/ {{ print $4 }}'", rig.node_ip));
    assert!(echoes());
    rig.serve_from(&["b"]);
    until("a weight of 0", || weight_of_a() == "0");
    assert!(echoes());

    rig.launch("ipvs: {scheduler: nosuch}");
    until("the module's name", || rig.log().contains("the kernel module ip_vs_nosuch is missing"));
    assert_eq!(rig.health("10256/healthz").0, 503);
    rig.serve_from(&["a", "b"]);
    rig.run("ipvsadm -A -t 203.0.113.1:80 -s rr; ipvsadm -A -t 203.0.113.129:80 -s rr");
    rig.restart(
        "{ipvs: {scheduler: mh, strictARP: true, excludeCIDRs: [203.0.113.0/25], tcpTimeout: 1h, tcpFinTimeout: 7s, udpTimeout: 8s},
          conntrack: {maxPerCore: 1, min: 400000, udpTimeout: 44s, tcpBeLiberal: true}}",
    );
    assert_eq!(weight_of_a(), "1");
    assert!(echoes());
    let services = rig.run("ipvsadm -Sn; ipvsadm -D -t 203.0.113.1:80");
    assert!(services.contains(&format!("-A -t {ip}:80 -s mh")) && !services.contains("203.0.113.129"), "{services}");
    assert!(rig.run("ipvsadm -L --timeout").ends_with(": 3600 7 8"));
    let conntrack = "net.netfilter.nf_conntrack_{max,udp_timeout,tcp_be_liberal,tcp_timeout_{established,close_wait}}";
    let settings =
        format!("sysctl -n net.ipv4.conf.all.arp_{{ignore,announce}} net.ipv4.vs.conntrack {conntrack} | xargs");
    until("the sysctls", || rig.run(&settings) == "1 2 1 400000 44 1 86400 3600");
    assert!(rig.run("cat /sys/module/nf_conntrack/parameters/hashsize").parse::<u32>().unwrap() >= 100_000);
    rig.run("ipvsadm --set 900 120 300; sysctl -qw net.ipv4.conf.all.arp_{ignore,announce}=0");
}

/// Unlike the other modes, IPVS forwards what conntrack does not track.
#[test]
fn source_ranges_hold_for_untracked_packets() {
    let rig = Rig::in_guest("ipvs");
    super::handover::elaborate_service(&rig);
    let exempt = |verb| rig.run(&format!("iptables -t raw {verb} PREROUTING -d 192.0.2.2 -j CT --notrack"));
    exempt("-A");
    let outcomes = ["client", "pod-b"].map(|from| rig.probe(from, &at("TCP", "192.0.2.2", 80)));
    exempt("-D");
    assert_eq!(outcomes, [&format!("a {CLIENT}"), "dropped"]);
}
