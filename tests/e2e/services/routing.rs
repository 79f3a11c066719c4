//! Where packets go, and from which address they seem to come.

use super::rig::*;
use crate::harness::*;

const DUAL_STACK: &str = "ipFamilyPolicy: RequireDualStack";
const ELSEWHERE: &str = "a nodeName: elsewhere";

pub fn cluster_ips_follow_their_endpoints(rig: &Rig) {
    let spec = rig.service(DUAL_STACK);
    let [v4, v6] = [0, 1].map(|family| at("TCP", text(&spec["clusterIPs"][family]), 80));
    for (from, target) in [("node", &v4), ("pod-b", &v4), ("pod-b", &v6)] {
        rig.expect(from, target, "refused");
    }

    rig.serve_from(&["a"]);
    rig.expect("pod-b", &v4, &format!("a {POD_B}"));
    rig.expect("pod-b", &v6, "a fd44:0:0:b::2");
    for from in ["pod-a", "client", "node"] {
        rig.expect(from, &v4, &format!("a {MASQUERADED}"));
        rig.expect(from, &v6, "a fd44:0:0:a::1");
    }

    rig.serve_from(&["a", "b"]);
    until("both endpoints", || rig.answering(&v4, 4) == "ab");
    rig.change("{sessionAffinity: ClientIP}");
    until("one endpoint", || ["a", "b"].contains(&rig.answering(&v4, 20).as_str()));

    rig.change("{sessionAffinity: None, sessionAffinityConfig: null, internalTrafficPolicy: Local}");
    rig.serve_from(&[ELSEWHERE]);
    for (from, target) in [("node", &v4), ("pod-b", &v4), ("node", &v6)] {
        rig.expect(from, target, "dropped");
    }
    assert_eq!(
        rig.metric(r#"sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal"}"#),
        4.0
    );
    rig.serve_from(&[ELSEWHERE, "b conditions: {ready: false, serving: true, terminating: true}"]);
    rig.expect("pod-a", &v4, &format!("b {POD_A}"));

    rig.clear();
    rig.expect("pod-a", &v4, "dropped");
}

pub fn external_addresses_follow_the_policy(rig: &Rig) {
    let spec = rig.service(&format!("{{type: LoadBalancer, externalIPs: [192.0.2.1, '2001:db8:1::1'], {DUAL_STACK}}}"));
    rig.balance_at("[{ip: 192.0.2.2}, {ip: 192.0.2.3, ipMode: Proxy}]");
    let node_port = |ip| at("TCP", ip, spec["ports"][0]["nodePort"].clone());
    let targets = [node_port(rig.node_ip), at("TCP", "192.0.2.1", 80), at("TCP", "192.0.2.2", 80)];
    let of_ipv6 = [node_port("2001:db8::1"), at("TCP", "2001:db8:1::1", 80)];
    let expect = |from, wanted: &str| targets.iter().for_each(|target| rig.expect(from, target, wanted));
    expect("client", "refused");

    rig.serve_from(&["a"]);
    expect("client", &format!("a {MASQUERADED}"));
    of_ipv6.iter().for_each(|target| rig.expect("client", target, "a fd44:0:0:a::1"));
    assert_eq!(rig.probe("client", &at("TCP", "192.0.2.3", 80)), "dropped");

    let health_port = format!("{}/healthz", rig.change("{externalTrafficPolicy: Local}")["healthCheckNodePort"]);
    expect("client", &format!("a {CLIENT}"));
    let healthy =
        json!({"service": {"namespace": rig.ns.name, "name": "s"}, "localEndpoints": 1, "serviceProxyHealthy": true});
    until("a healthy port", || rig.health(&health_port) == (200, healthy.clone()));

    rig.serve_from(&[ELSEWHERE]);
    expect("client", "dropped");
    rig.expect("client", &of_ipv6[1], "dropped");
    expect("pod-b", &format!("a {POD_B}"));
    expect("node", &format!("a {MASQUERADED}"));
    assert_eq!(rig.health(&health_port).0, 503);
}

pub fn source_ranges_guard_the_balancer_alone(rig: &Rig) {
    let spec = rig.service("{type: LoadBalancer, loadBalancerSourceRanges: [198.51.100.0/24]}");
    rig.balance_at("[{ip: 192.0.2.2}]");
    let balancer = at("TCP", "192.0.2.2", 80);
    rig.expect("client", &balancer, "refused");
    assert_eq!(rig.probe("pod-b", &balancer), "dropped");

    rig.serve_from(&["a"]);
    rig.expect("client", &balancer, "a");
    rig.change(&format!("{{loadBalancerSourceRanges: [{POD_B}/32], externalTrafficPolicy: Local}}"));
    rig.expect("pod-b", &balancer, &format!("a {POD_B}"));
    for from in ["client", "pod-a", "node"] {
        rig.expect(from, &balancer, "dropped");
    }
    rig.expect("client", &at("TCP", rig.node_ip, spec["ports"][0]["nodePort"].clone()), "a");
}

pub fn source_ranges_of_one_family_close_the_other(rig: &Rig) {
    rig.service(&format!("{{type: LoadBalancer, loadBalancerSourceRanges: [198.51.100.0/24], {DUAL_STACK}}}"));
    rig.balance_at("[{ip: 192.0.2.2}, {ip: '2001:db8:1::2'}]");
    rig.serve_from(&["a"]);
    let [v4, v6] = ["192.0.2.2", "2001:db8:1::2"].map(|ip| at("TCP", ip, 80));
    rig.expect("client", &v4, "a");
    assert_eq!(rig.probe("client", &v6), "dropped");
    rig.change("{loadBalancerSourceRanges: ['2001:db8::/64']}");
    rig.expect("client", &v6, "a");
    rig.expect("client", &v4, "dropped");
}

pub fn a_shared_address_goes_to_the_service_with_endpoints(rig: &Rig) {
    rig.ns.create("services", "older", "spec: {externalIPs: [192.0.2.1], ports: [{port: 80}]}");
    let shared = at("TCP", "192.0.2.1", 80);
    rig.expect("client", &shared, "refused");
    rig.service("externalIPs: [192.0.2.1]");
    rig.serve_from(&["a"]);
    rig.expect("client", &shared, "a");
}

pub fn udp_flows_leave_an_endpoint_that_has_gone(rig: &Rig) {
    let spec = rig.service(&format!("{{type: NodePort, {DUAL_STACK}}}"));
    let [v4, v6] = [0, 1].map(|family| at("UDP", text(&spec["clusterIPs"][family]), 80));
    let flows = [(v4, 4000), (v6, 4001), (at("UDP", rig.node_ip, spec["ports"][1]["nodePort"].clone()), 4002)];
    for (pods, wanted) in [(&["a"][..], "a"), (&["b"], "b"), (&[], "refused")] {
        rig.serve_from(pods);
        flows.iter().for_each(|(target, port)| rig.expect("client", &format!("{target},sourceport={port}"), wanted));
    }
    assert!(rig.metric("conntrack_reconciler_deleted_entries_total") > 0.0 || rig.mode == "ipvs");
}

#[test]
fn every_way_to_tell_a_pod_decides_who_is_masqueraded() {
    for mode in ["iptables", "nftables"] {
        let rig = Rig::on_host(mode);
        let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
        rig.serve_from(&["a"]);
        // The node's own range is 10.244.0.0/22, which has neither of the two.
        for (config, pod_seems, client_seems) in [
            ("{detectLocalMode: NodeCIDR}", MASQUERADED, MASQUERADED),
            ("{detectLocalMode: BridgeInterface, detectLocal: {bridgeInterface: vclient}}", MASQUERADED, CLIENT),
            ("{detectLocalMode: InterfaceNamePrefix, detectLocal: {interfaceNamePrefix: vpod}}", POD_B, MASQUERADED),
            ("{clusterCIDR: ''}", POD_B, CLIENT),
            (&format!("{mode}: {{masqueradeAll: true, masqueradeBit: 3}}"), MASQUERADED, MASQUERADED),
        ] {
            rig.restart(config);
            let seen = ["pod-b", "client"].map(|from| rig.probe(from, &target));
            assert_eq!(seen, [pod_seems, client_seems].map(|ip| format!("a {ip}")), "{mode}: {config}");
        }
    }
}

#[test]
fn node_ports_answer_only_where_they_are_told_to() {
    for (mode, by_default) in [("iptables", ["a", "a", "a"]), ("nftables", ["a", "r", "r"])] {
        let rig = Rig::on_host(mode);
        let port = rig.service("type: NodePort")["ports"][0]["nodePort"].take();
        rig.serve_from(&["a"]);
        rig.expect("node", &at("TCP", NODE_IP, port.clone()), "a");
        let outcomes = || {
            [NODE_IP, "198.51.100.1", "127.0.0.1"]
                .map(|ip| rig.probe("node", &at("TCP", ip, port.clone()))[..1].to_owned())
        };
        let on_localhost = || rig.metric("iptables_localhost_nodeports_accepted_packets_total");
        let before = on_localhost();
        assert_eq!(outcomes(), by_default, "{mode}");
        assert_eq!(on_localhost() - before, f64::from(u8::from(mode == "iptables")));
        rig.restart("nodePortAddresses: [198.51.100.0/24]");
        assert_eq!(outcomes(), ["r", "a", "r"], "{mode}");
    }
}

#[test]
fn hints_follow_the_nodes_zone() {
    let rig = Rig::on_host("iptables");
    let _unlabel = Afterwards(format!("kubectl label node {NODE} topology.kubernetes.io/zone-"));
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    rig.serve_from(&["a hints: {forZones: [{name: north}]}", "b hints: {forZones: [{name: south}]}"]);
    for (zone, wanted) in [("north", "a"), ("south", "b"), ("west", "ab")] {
        sh(&format!("kubectl label --overwrite node {NODE} topology.kubernetes.io/zone={zone}"));
        until(&format!("{wanted} in the {zone}"), || rig.answering(&target, 20) == wanted);
    }
}

/// Both modes change their layout with size.
#[test]
fn many_ports_and_many_endpoints_route_like_a_few() {
    for mode in ["iptables", "nftables"] {
        let rig = Rig::on_host(mode);
        let ports: Value = (1..=600).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
        let spec = rig.service(&json!({"ports": ports, "ipFamilyPolicy": "RequireDualStack"}).to_string());
        let hosts = (10..30).map(|host| format!("10.244.200.{host}"));
        hosts.clone().for_each(|ip| drop(rig.run(&format!("ip -n pod-a addr add {ip}/24 dev eth0"))));
        let endpoints: Value = hosts.chain([POD_B.into()]).map(|ip| json!({"addresses": [ip]})).collect();
        let port = json!([{"name": "p600", "port": 8080}]);
        rig.slice("v4", json!({"ports": port, "endpoints": endpoints}));
        rig.slice("v6", json!({"addressType": "IPv6", "ports": port, "endpoints": [{"addresses": ["fd44:0:0:b::2"]}]}));

        let [v4, v6] = [0, 1].map(|family| at("TCP", text(&spec["clusterIPs"][family]), 600));
        until("the layout for many", || {
            rig.rules().contains(if mode == "iptables" { "BUCKET" } else { "random mod 21 map" })
        });
        until("both pods", || rig.answering(&v4, 40) == "ab");
        rig.expect("client", &v6, "b");
        super::handover::assert_restart_writes_nothing(&rig);
    }
}

#[test]
fn a_client_that_called_too_early_gets_through_on_the_same_port() {
    for mode in ["iptables", "nftables"] {
        let rig = Rig::on_host(mode);
        let target = format!("{},sourceport=4100,reuseaddr", at("TCP", "192.0.2.1", 80));
        assert_eq!(rig.probe("client", &target), "dropped");
        rig.serve_from(&["a"]);
        rig.service("externalIPs: [192.0.2.1]");
        // Each try would keep a stale entry alive.
        rig.expect("client", &target, "a");
        rig.clear();
        rig.run("conntrack -F");
    }
}

#[test]
fn udp_flows_end_with_a_service_that_went_while_the_agent_was_down() {
    for mode in ["iptables", "nftables"] {
        let rig = Rig::on_host(mode);
        let target = format!("{},sourceport=4101", at("UDP", text(&rig.service("")["clusterIP"]), 80));
        rig.serve_from(&["a"]);
        rig.expect("client", &target, "a");
        agent::stop(agent::Signal::TERM);
        api::delete(&rig.ns.path("services", "s"));
        rig.restart("");
        until("the flow's end", || !rig.probe("client", &target).starts_with('a'));
    }
}

#[test]
fn a_neighbours_nft_rule_in_an_iptables_table_freezes_nothing() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    for (table, pod) in [("filter", "a"), ("nat", "b")] {
        sh(&format!("nft 'add chain ip {table} other; add rule ip {table} other ct state established accept'"));
        let _rule = Afterwards(format!("nft 'flush chain ip {table} other; delete chain ip {table} other'"));
        rig.restart("");
        rig.serve_from(&[pod]);
        rig.expect("client", &target, pod);
    }
}

/// With this many endpoints, the nftables mode chooses through a map.
#[test]
fn many_endpoints_share_the_traffic_and_reach_themselves() {
    let rig = Rig::on_host("nftables");
    let spec = rig.service(DUAL_STACK);
    let families =
        [("IPv4", ["10.244.200.", "10.244.201."], "/24"), ("IPv6", ["fd44:0:0:a::", "fd44:0:0:b::"], "/64 nodad")];
    let mut added = Vec::new();
    for (family, prefixes, mask) in families {
        let mut endpoints = Vec::new();
        for (pod, prefix) in ["pod-a", "pod-b"].into_iter().zip(prefixes) {
            for address in (40..49).map(|host| format!("{prefix}{host}")) {
                sh(&format!("ip -n {pod} addr add {address}{mask} dev eth0"));
                added.push(Afterwards(format!("ip -n {pod} addr del {address}{} dev eth0", &mask[..3])));
                endpoints.push(json!({"addresses": [address], "nodeName": NODE}));
            }
        }
        let ports = json!([{"name": "tcp", "port": 8080}]);
        rig.slice(&family.to_lowercase(), json!({"addressType": family, "ports": ports, "endpoints": endpoints}));
    }
    let [v4, v6] = [0, 1].map(|family| at("TCP", text(&spec["clusterIPs"][family]), 80));
    for target in [&v4, &v6] {
        until("both pods", || rig.answering(target, 6) == "ab");
    }
    // An answer from pod a that names the node has come back to the very address that it left.
    until("a connection to itself", || {
        rig.probe("pod-a", &format!("{v4},bind=10.244.200.40")) == format!("a {MASQUERADED}")
    });

    let listed = sh("nft list table ip kube-proxy; nft list table ip6 kube-proxy");
    assert!(listed.contains("10.244.200.40 . 8080") && listed.contains("fd44:0:0:b::48 . 8080"), "{listed}");
    assert!(!listed.contains("chain endpoint-"), "{listed}");
}
