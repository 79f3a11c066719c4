//! Tests of how objects are validated, and how frontends and endpoints are selected.

use keelet_config::proxy::ProxyConfig;
use serde_json::{Value, json};

use super::samples::{RandomCluster, facts, model, plan, service, slice};
use super::*;
use crate::pod::PodEndpoint;

const TERMINATING: &str = "conditions: {ready: false, serving: true, terminating: true}";

/// A slice's YAML with the endpoints 10.244.0.1, 10.244.0.2 and so on, each with the given fields.
fn endpoints(each: &[&str]) -> String {
    let each = (1..).zip(each).map(|(host, fields)| format!("{{addresses: [10.244.0.{host}], {fields}}}"));
    format!("endpoints: [{}]", each.collect::<Vec<_>>().join(", "))
}

fn hosts(addresses: &[SocketAddr]) -> String {
    addresses.iter().filter_map(|address| address.ip().to_string().pop()).collect()
}

fn frontends(model: &Model, family: IpFamily) -> Vec<String> {
    let of_port =
        |port: &PortPlan| Vec::from_iter(port.frontends.iter().map(|one| format!("{} {}", port.service, one.address)));
    model.ports(family).into_iter().flat_map(of_port).collect()
}

#[test]
fn terminating_endpoints_are_the_fallback_of_each_policy() {
    let local = "spec: {internalTrafficPolicy: Local}";
    let leaving = format!("nodeName: here, {TERMINATING}");
    let port = plan(local, &endpoints(&["nodeName: there", &leaving, "conditions: {ready: false}"]));
    assert_eq!([hosts(&port.endpoints.cluster), hosts(&port.endpoints.local)], ["1", "2"]);
    assert!(!port.endpoints.local_are_ready);
    let port = plan(local, &endpoints(&[TERMINATING, "conditions: {ready: false, serving: false, terminating: true}"]));
    assert_eq!(hosts(&port.endpoints.cluster), "1");
}

#[test]
fn no_endpoint_rejects_and_no_local_one_drops() {
    let local = "spec: {externalTrafficPolicy: Local, externalIPs: [192.0.2.1]}";
    let actions = |each| {
        [FrontendKind::ClusterIp, FrontendKind::ExternalIp].map(|kind| plan(local, &endpoints(each)).action(kind))
    };
    assert_eq!(actions(&["conditions: {ready: false}"]), [Action::Reject, Action::Reject]);
    assert_eq!(actions(&["nodeName: there"]), [Action::Forward(TrafficPolicy::Cluster), Action::Drop]);
    assert_eq!(
        actions(&["nodeName: here"]),
        [Action::Forward(TrafficPolicy::Cluster), Action::Forward(TrafficPolicy::Local)]
    );

    let routes = plan(local, &endpoints(&["nodeName: there"])).external_routes(&facts());
    let routes: Vec<_> = routes.iter().map(|route| (route.client, route.masquerade, route.to)).collect();
    assert_eq!(routes, [(Client::Pod, false, TrafficPolicy::Cluster), (Client::Node, true, TrafficPolicy::Cluster)]);
}

#[test]
fn hints_apply_only_if_every_ready_endpoint_has_one_and_one_fits() {
    let hint = |zone, node| format!("hints: {{forZones: [{{name: {zone}}}], forNodes: [{node}]}}");
    let mine = hint("south", "{name: here}");
    let south = hint("south", "");
    let other = hint("north", "{name: there}");
    let north = hint("north", "");
    for (each, wanted) in [
        (&[&*north, &south][..], "1"),
        (&[&north, &south, ""], "123"),
        (&[&north, &south, "conditions: {ready: false}"], "1"),
        (&[&south, &south], "12"),
        (&[&mine, &other], "1"),
        (&[&mine, &north], "2"),
    ] {
        assert_eq!(hosts(&plan("{}", &endpoints(each)).endpoints.cluster), wanted, "{each:?}");
    }
}

#[test]
fn slices_join_by_port_name_and_protocol_and_the_duplicate_that_is_not_terminating_wins() {
    let leaving = format!("{{metadata: {{name: a}}, {}}}", endpoints(&[TERMINATING, ""]));
    let arriving = format!("{{metadata: {{name: b}}, {}}}", endpoints(&[""]));
    let other = format!("{{ports: [{{port: 1, name: x}}, {{port: 2, protocol: UDP}}, {{}}], {}}}", endpoints(&[""; 3]));
    let model = model(&["{}"], &[&leaving, &arriving, &other]);
    assert_eq!(hosts(&model.ports(IpFamily::V4)[0].endpoints.cluster), "12");
}

#[test]
fn the_node_overrides_the_slice_on_whether_its_own_pods_are_ready() {
    let each = endpoints(&[
        "nodeName: here, targetRef: {uid: a}",
        "nodeName: here, targetRef: {uid: b}, conditions: {ready: false}",
    ]);
    let by =
        |manager| format!("{{metadata: {{labels: {{endpointslice.kubernetes.io/managed-by: {manager}}}}}, {each}}}");
    for (service, manager, wanted) in [
        ("{}", "endpointslice-controller.k8s.io", "2"),
        ("{}", "an-operator", "1"),
        ("spec: {publishNotReadyAddresses: true}", "endpointslice-controller.k8s.io", "12"),
    ] {
        let mut model = model(&[service], &[&by(manager)]);
        model.set_pods(
            [("a", false), ("b", true)]
                .map(|(uid, is_ready)| (uid.into(), PodEndpoint { is_ready, ips: vec![] }))
                .into(),
        );
        model.replan();
        assert_eq!(hosts(&model.ports(IpFamily::V4)[0].endpoints.cluster), wanted, "{service} by {manager}");
    }
}

#[test]
fn each_family_takes_its_own_addresses() {
    let dual = "{spec: {clusterIPs: [10.96.0.5, 'fd96::5'], externalIPs: [192.000.002.010, '2001:db8::1']}, status:
        {loadBalancer: {ingress: [{ip: 192.0.2.7, ipMode: Proxy}, {hostname: lb}, {ip: 0.0.0.0}, {ip: '2001:db8::2'}]}}}";
    let model = model(&[dual], &["{addressType: IPv6, endpoints: [{addresses: ['fd44::2']}]}"]);
    assert_eq!(frontends(&model, IpFamily::V4), ["n/s 10.96.0.5:80", "n/s 192.0.2.10:80"]);
    assert_eq!(frontends(&model, IpFamily::V6), ["n/s [2001:db8::1]:80", "n/s [2001:db8::2]:80", "n/s [fd96::5]:80"]);
    assert_eq!(IpFamily::BOTH.map(|family| model.ports(family)[0].endpoints.cluster.len()), [0, 1]);
}

#[test]
fn source_ranges_admit_the_balancer_itself_if_they_admit_the_node() {
    let sources = |ranges: &str| {
        let service = format!(
            "{{spec: {{loadBalancerSourceRanges: [{ranges}]}}, status: {{loadBalancer: {{ingress: [{{ip: 192.0.2.1}}]}}}}}}"
        );
        plan(&service, "{}").source_ranges.map_or("all".into(), |ranges| format!("{ranges:?}"))
    };
    assert_eq!(sources("' 198.51.100.9/24 '"), "[198.51.100.0/24]");
    assert_eq!(sources("'::ffff:198.51.100.0/120'"), "[198.51.100.0/24]");
    assert_eq!(sources("10.0.0.0/24"), "[10.0.0.0/24, 192.0.2.1/32]");
    for of_ipv6 in ["'2001:db8::/32'", "'::ffff:0.0.0.0/95'"] {
        assert_eq!(sources(of_ipv6), "[]");
    }
    for open in ["", "10.0.0.0/24, 0.0.0.0/0", "'::/0'", "'2001:db8::/32', 0.0.0.0/0"] {
        assert_eq!(sources(open), "all", "{open}");
    }
}

#[test]
fn a_contested_address_goes_to_its_cluster_ip_or_else_to_the_older_service() {
    let wanting = |name, year, cluster_ip| {
        let metadata = format!("{{name: {name}, creationTimestamp: '{year}-01-01T00:00:00Z'}}");
        format!("{{metadata: {metadata}, spec: {{clusterIP: {cluster_ip}, externalIPs: [10.96.0.1, 192.0.2.1]}}}}")
    };
    let mut model = model(&[&wanting("a", 2021, "10.96.0.1"), &wanting("b", 2020, "10.96.0.2")], &[]);
    assert_eq!(frontends(&model, IpFamily::V4), ["n/a 10.96.0.1:80", "n/b 10.96.0.2:80", "n/b 192.0.2.1:80"]);
    model.set_service(NamespacedName::new("n", "b"), None);
    model.replan();
    assert_eq!(frontends(&model, IpFamily::V4), ["n/a 10.96.0.1:80", "n/a 192.0.2.1:80"]);
}

#[test]
fn a_shared_address_follows_the_endpoints_unless_it_is_a_cluster_ip() {
    let older = "{metadata: {name: older, creationTimestamp: '2020-01-01T00:00:00Z'},
        spec: {clusterIP: 10.96.0.1, externalIPs: [192.0.2.1]}}";
    let newer = "{metadata: {creationTimestamp: '2021-01-01T00:00:00Z'}, spec: {externalIPs: [10.96.0.1, 192.0.2.1]}}";
    let mut model = model(&[older, newer], &[&endpoints(&[""])]);
    assert_eq!(frontends(&model, IpFamily::V4), ["n/older 10.96.0.1:80", "n/s 10.96.0.5:80", "n/s 192.0.2.1:80"]);
    model.set_slice(NamespacedName::new("n", "s-1"), None);
    model.replan();
    assert_eq!(frontends(&model, IpFamily::V4), ["n/older 10.96.0.1:80", "n/older 192.0.2.1:80", "n/s 10.96.0.5:80"]);
}

#[test]
fn malformed_objects_are_named_and_refused() {
    for yaml in [
        r#"metadata: {namespace: "n\" -j ACCEPT"}"#,
        r#"spec: {ports: [{port: 80, name: "a\n-A INPUT -j DROP"}]}"#,
        "spec: {ports: [{port: 80, name: a}, {port: 80, name: b}]}",
        "spec: {ports: [{port: 65536}]}",
        "spec: {ports: [{port: 80, protocol: ICMP}]}",
        "spec: {externalIPs: ['192.0.2.1 -j ACCEPT']}",
        "spec: {loadBalancerSourceRanges: [10.0.0.0/33]}",
    ] {
        let (name, read) = service(yaml);
        assert!(read.is_err() && name.parts().1 == "s", "{yaml}");
    }
    for address in ["'fd44::2'", "224.0.0.1", "pod"] {
        assert!(slice(&format!("endpoints: [{{addresses: [{address}]}}]")).1.is_err(), "{address}");
    }
    assert_eq!(
        ["spec: {clusterIP: None}", "spec: {type: ExternalName}"].map(|yaml| service(yaml).1.unwrap()),
        [None, None]
    );
    assert_eq!(slice("addressType: FQDN").1.unwrap(), None);
}

#[test]
fn node_ports_are_served_where_the_mode_and_the_configuration_say() {
    let host_ips = ["10.0.0.1", "127.0.0.1", "172.16.0.1"].map(|ip| ip.parse().unwrap()).to_vec();
    let observed = ObservedNode { node_ips: host_ips[..1].into(), host_ips, ..ObservedNode::default() };
    for (config, ips, on_localhost) in [
        (json!({}), Value::Null, true),
        (json!({"iptables": {"localhostNodePorts": false}}), Value::Null, false),
        (json!({"nodePortAddresses": ["127.0.0.0/8", "172.16.0.0/12"]}), json!(["127.0.0.1", "172.16.0.1"]), true),
        (json!({"nodePortAddresses": ["primary"], "bindAddress": "172.16.0.1"}), json!(["172.16.0.1"]), false),
        (json!({"mode": "nftables"}), json!(["10.0.0.1"]), false),
        (json!({"mode": "nftables", "nodePortAddresses": ["0.0.0.0/0"]}), Value::Null, false),
        (json!({"mode": "ipvs"}), json!(["10.0.0.1", "172.16.0.1"]), false),
    ] {
        let facts =
            NodeFacts::new(IpFamily::V4, &serde_json::from_value::<ProxyConfig>(config.clone()).unwrap(), &observed);
        assert_eq!((json!(facts.node_port_ips), facts.localhost_node_ports), (ips, on_localhost), "{config}");
    }
}

#[test]
fn a_change_plans_only_the_service_that_it_touches() {
    let mut model = model(&["{}", "{metadata: {name: other}, spec: {clusterIP: 10.96.0.6}}"], &[]);
    let (name, one) = slice(&endpoints(&[""]));
    model.set_slice(name, one.unwrap());
    assert_eq!(Vec::from_iter(&model.dirty), [&NamespacedName::new("n", "s")]);
}

#[test]
fn any_sequence_of_changes_ends_where_a_fresh_start_does() {
    for seed in 0..15 {
        let mut cluster = RandomCluster::new(seed, facts());
        let mut reported = Vec::new();
        for _ in 0..30 {
            let changes = cluster.step();
            reported.retain(|port| !changes.old.contains(port));
            reported.extend(changes.new);
            reported.sort_by_key(PortPlan::label);
            assert_eq!(Vec::from_iter(&reported), cluster.fresh().ports(IpFamily::V4), "seed {seed}");
        }
    }
}
