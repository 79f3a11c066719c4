//! The proxier as a part of the node: its identity, its configuration, its health and its failures.

use super::handover::kube_names;
use super::rig::*;
use crate::harness::*;

const RBAC: &str = "packaging/proxy-rbac.yaml";

fn served_by_pods(ns: &Space) -> String {
    let service = ns.create("services", "s", "spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}");
    text(&service["spec"]["clusterIP"]).into()
}

fn web(ns: &Space, name: &str) {
    let probe = json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 1});
    ns.run(name, &json!({"run": WEB, "readinessProbe": probe, "metadata": {"labels": {"app": "web"}}}).to_string());
}

#[test]
fn a_pod_reaches_another_and_itself_through_a_service() {
    let ns = Space::new();
    let ip = served_by_pods(&ns);
    web(&ns, "a");
    until("an answer", || fetch(&ip) == "a");
    assert_eq!([ns.output("b", &format!("run: wget -qO- {ip}")), ns.exec("a", &format!("wget -qO- {ip}"))], ["a", "a"]);
}

#[test]
fn routing_follows_local_pods_while_the_node_is_cut_off() {
    let ns = Space::alone();
    let ip = served_by_pods(&ns);
    ["a", "b"].into_iter().for_each(|name| web(&ns, name));
    let answers = || sh(&format!("for _ in $(seq 20); do curl -s -m 3 {ip} || echo x; done | sort -u | xargs"));
    until("both pods", || answers() == "a b");
    let id = text(&main_status(&ns.get("pods", "b"))["containerID"]).replace("containerd://", "");
    let _cut = cut_off("drop");
    sh(&format!("ctr -n k8s.io tasks exec --exec-id remove {id} rm /tmp/index.html"));
    until("the ready pod alone", || answers() == "a");
}

#[test]
fn kubeadms_configuration_is_read_and_kept_and_a_refusal_names_the_manifest() {
    let ns = Space::alone();
    let _restore = Afterwards(format!("kubectl apply -f {RBAC}; kubectl -n kube-system delete configmap kube-proxy"));
    sh("kubeadm init phase addon kube-proxy --print-manifest --config=/etc/kubernetes/kubeadm.yaml --kubeconfig=$KUBECONFIG |
        awk -v RS='---' '/kind: ConfigMap/' | sed 's/maxPerCore: null/maxPerCore: 0/; s/mode: \"\"/mode: nftables/' | kubectl apply -f -");
    let mode = || api::get("http://127.0.0.1:10249/proxyMode");
    agent::restart("", "--proxy-config=kubeadm");
    until("kubeadm's mode", || mode() == "nftables");

    sh(&format!("kubectl delete -f {RBAC}"));
    let mark = agent::log().len();
    agent::restart("", "--proxy-config=kubeadm");
    until("the saved mode", || mode() == "nftables");
    let is_explained =
        |line: &str| line.contains("cannot watch EndpointSlices") && line.contains("/usr/share/keelet/proxy-rbac.yaml");
    until("the manifest's name", || agent::log()[mark..].lines().any(is_explained));
    assert_eq!(api::call("GET", "http://127.0.0.1:10256/healthz", &Value::Null).0, 503);
    assert_eq!(ns.output("p", "run: echo unharmed"), "unharmed");

    sh(&format!("kubectl apply -f {RBAC}"));
    until("its recovery", || api::get("http://127.0.0.1:10256/healthz")["healthy"] == true);
}

fn use_kube_proxys_identity(rig: &Rig) {
    sh(
        "kubeadm kubeconfig user --client-name=system:kube-proxy --config=/etc/kubernetes/kubeadm.yaml >/run/proxy.conf",
    );
    rig.restart("clientConnection: {kubeconfig: /run/proxy.conf}");
}

#[test]
fn the_files_kubeconfig_is_the_proxiers_identity() {
    let rig = Rig::on_host("iptables");
    let _restore = Afterwards(format!("kubectl apply -f {RBAC}"));
    sh(&format!("kubectl delete -f {RBAC}"));
    use_kube_proxys_identity(&rig);
    rig.expect("client", &at("TCP", text(&rig.service("")["clusterIP"]), 80), "refused");
}

#[test]
fn a_proxier_with_its_own_identity_follows_the_node_while_the_nodes_identity_is_refused() {
    let rig = Rig::on_host("iptables");
    use_kube_proxys_identity(&rig);
    sh("kubeadm kubeconfig user --client-name=nobody --config=/etc/kubernetes/kubeadm.yaml >/run/nobody.conf");
    rig.restart_agent(&format!("--proxy-config={CONFIG} --kubeconfig=/run/nobody.conf"));
    rig.await_rules();
    let _untaint = Afterwards(format!("kubectl taint node {NODE} ToBeDeletedByClusterAutoscaler-"));
    sh(&format!("kubectl taint node {NODE} ToBeDeletedByClusterAutoscaler:NoSchedule"));
    until("its withdrawal", || rig.health("10256/healthz").1["nodeEligible"] == false);
}

#[test]
fn failed_writes_show_in_the_health_and_leave_no_stale_flow() {
    let rig = Rig::on_host("iptables");
    let flow = format!("{},sourceport=4000", at("UDP", text(&rig.service("")["clusterIP"]), 80));
    rig.serve_from(&["a"]);
    rig.expect("client", &flow, "a");

    let programs = "$(realpath $(command -v iptables-restore))";
    // keelet keeps running the program, and a mount that is busy just then would stay for all later tests.
    let mended = Afterwards(format!("umount -l {}", sh(&format!("echo {programs}"))));
    sh(&format!("mount --bind /bin/false {programs}"));
    rig.serve_from(&["b"]);
    until("an unhealthy proxier", || rig.health("10256/livez").0 == 503);
    assert!(rig.metric("sync_proxy_rules_iptables_partial_restore_failures_total") > 0.0);
    rig.expect("client", &flow, "a");
    drop(mended);
    rig.expect("client", &flow, "b");
    rig.await_rules();
}

#[test]
fn a_node_that_is_about_to_go_is_live_but_not_healthy() {
    let rig = Rig::on_host("nftables");
    let _untaint = Afterwards(format!("kubectl taint node {NODE} ToBeDeletedByClusterAutoscaler-"));
    sh(&format!("kubectl taint node {NODE} ToBeDeletedByClusterAutoscaler:NoSchedule"));
    until("its withdrawal", || rig.health("10256/healthz").1["nodeEligible"] == false);
    assert_eq!(["10256/healthz", "10256/livez"].map(|path| rig.health(path).0), [503, 200]);
    assert_eq!(api::get("http://127.0.0.1:10249/configz")["kubeproxy.config.k8s.io"]["mode"], "nftables");
}

#[test]
fn changes_wait_for_min_sync_period() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    rig.serve_from(&["a"]);
    rig.restart("iptables: {syncPeriod: 1h, minSyncPeriod: 1h}");
    rig.serve_from(&["b"]);
    until("a pending change", || rig.metric("sync_proxy_rules_endpoint_changes_pending") >= 2.0);
    stays("the old endpoint", 2, || rig.probe("client", &target).starts_with('a'));
}

#[test]
fn a_stream_of_changes_shares_writes_and_its_last_change_arrives() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    rig.restart("iptables: {syncPeriod: 30s, minSyncPeriod: 0s}");
    let began = std::time::Instant::now();
    for host in 1..=60 {
        rig.slice("ipv4", json!({"ports": [{"name": "tcp", "port": 80}], "endpoints": [endpoint(host)]}));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    rig.serve_from(&["b"]);
    rig.expect("client", &target, "b");
    let writes = rig.metric("sync_partial_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"");
    assert!((5.0..=6.0 + began.elapsed().as_secs_f64()).contains(&writes), "{writes} in {:?}", began.elapsed());
}

fn endpoint(host: u32) -> Value {
    json!({"addresses": [format!("10.244.{}.{}", 128 + host / 250, host % 250 + 1)]})
}

#[test]
fn a_change_passes_a_check_that_hangs_and_the_check_still_finds_damage() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    rig.serve_from(&["a"]);
    rig.expect("client", &target, "a");
    let program = sh("realpath $(command -v iptables-save)");
    let wrapper = "#!/bin/bash\nname=${0##*/}\n\
        while [[ $name = ip*tables*-save && -e /run/hold ]]; do touch /run/held; sleep .1; done\nexec -a $name /run/xtables \"$@\"";
    let _restored = Afterwards(format!("rm -f /run/hold /run/held; umount -l {program}"));
    sh(&format!(
        "touch /run/hold; cp {program} /run/xtables; echo {} >/run/wrapper; chmod +x /run/wrapper
        mount --bind /run/wrapper {program}; iptables -F KUBE-FORWARD",
        quoted(wrapper)
    ));
    until("a check", || std::fs::exists("/run/held").unwrap());
    rig.serve_from(&["b"]);
    rig.expect("client", &target, "b");
    sh("rm /run/hold");
    until("the repair", || sh("iptables -S KUBE-FORWARD").contains("-A"));
}

/// With this many endpoints, iptables' chains are listed by name, and nftables' rules take several messages.
#[test]
fn checks_of_a_large_table_take_no_change_for_damage_and_miss_none() {
    for (mode, damage) in
        [("iptables", "iptables -t nat -F KUBE-MARK-MASQ"), ("nftables", "nft flush chain ip kube-proxy masquerading")]
    {
        let rig = Rig::on_host(mode);
        rig.service("");
        let write = |name, hosts: std::ops::Range<u32>| {
            let endpoints: Value = hosts.map(endpoint).collect();
            rig.slice(name, json!({"ports": [{"name": "tcp", "port": 80}], "endpoints": endpoints}));
        };
        write("many", 0..700);
        rig.restart("");
        let checks = || rig.metric("sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"");
        let mark = rig.log().len();
        let has_found_damage = || rig.log()[mark..].contains("not as they should be");
        let mut turn = 1000;
        let mut change = || {
            turn += 1;
            write("few", turn..turn + 3);
            sh("nft add table ip other; nft delete table ip other");
        };
        let before = checks();
        until("three checks", || (change(), checks() >= before + 3.0).1);
        assert!(!has_found_damage(), "{}", &rig.log()[mark..]);
        sh(damage);
        until("the damage to be found", || (change(), has_found_damage()).1);
    }
}

/// Counts those of all the API server's clients.
fn open_watches(resource: &str) -> u32 {
    let all = api::get("/metrics");
    let of_resource = text(&all).lines().filter(|line| {
        line.starts_with("apiserver_longrunning_requests{") && line.contains(&format!("resource=\"{resource}\""))
    });
    of_resource.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
}

#[test]
fn a_start_makes_one_connection_and_one_watch_of_the_node() {
    let rig = Rig::on_host("iptables");
    rig.restart_agent("--proxy-config=");
    rig.ns.output("p", "run: echo");
    let without_proxier = open_watches("nodes");

    agent::stop(agent::Signal::TERM);
    let rule = format!("ip daddr {NODE_IP} tcp dport 6443 ct state new counter name dials");
    sh(&format!(
        "nft 'table ip count {{ counter dials {{ }}; chain out {{ type filter hook output priority 0; {rule}; }}; }}'"
    ));
    let _counter = Afterwards("nft delete table ip count".into());
    agent::start("", "");
    rig.await_rules();
    rig.ns.output("q", "run: echo");
    let dials = sh("nft list counter ip count dials");
    assert!(dials.contains("packets 1 "), "{dials}");
    until("one watch", || open_watches("nodes") <= without_proxier);
}

#[test]
fn one_watch_of_services_serves_routing_and_variables() {
    let rig = Rig::on_host("iptables");
    let watches = || open_watches("services");
    let labelled =
        "{metadata: {labels: {service.kubernetes.io/service-proxy-name: other}}, spec: {ports: [{port: 80}]}}";
    let ip = rig.ns.create("services", "other", labelled)["spec"]["clusterIP"].take();
    assert_eq!(rig.ns.output("p", "run: echo $OTHER_SERVICE_HOST"), text(&ip));
    let with_proxier = watches();
    rig.restart_agent("--proxy-config=");
    assert_eq!(rig.ns.output("q", "run: echo $OTHER_SERVICE_HOST"), text(&ip));
    assert!(with_proxier <= watches());
}

#[test]
fn the_kubelets_chains_guard_loopback_without_a_proxier() {
    let rig = Rig::on_host("iptables");
    agent::stop(agent::Signal::TERM);
    sh(
        "for table in nat filter mangle; do for tool in iptables ip6tables; do $tool -t $table -F; $tool -t $table -X; done; done",
    );
    sh("ip netns exec client sh -ec 'sysctl -qw net.ipv4.conf.all.route_localnet=1; ip addr flush dev lo'");
    let loopback = || sh("ip netns exec client curl -s -m 1 127.0.0.1:10248/healthz || true");
    agent::start("makeIPTablesUtilChains: false", "--proxy-config=");
    assert_eq!((loopback().as_str(), kube_names(&rig.rules()).as_str()), ("ok", ""), "route_localnet should expose it");

    agent::restart("", "--proxy-config=");
    until("the chains", || kube_names(&rig.rules()) == "FIREWALL IPTABLES-HINT KUBELET-CANARY");
    assert_eq!(loopback(), "");
}

#[test]
fn the_legacy_variant_is_used_where_the_hint_says_so() {
    let rig = Rig::on_host("iptables");
    let flush = |variant| {
        format!(
            "for table in nat filter mangle; do for tool in iptables ip6tables; do $tool-{variant} -t $table -F; $tool-{variant} -t $table -X; done; done"
        )
    };
    agent::stop(agent::Signal::TERM);
    let _flushed = Afterwards(flush("legacy"));
    sh(&format!("{}; iptables-legacy -t mangle -N KUBE-IPTABLES-HINT", flush("nft")));
    rig.restart("");
    let ip = super::handover::elaborate_service(&rig);
    assert!(sh("iptables-legacy-save").contains(&ip) && !sh("iptables-nft-save").contains("KUBE"));
    super::handover::assert_restart_writes_nothing(&rig);
    agent::stop(agent::Signal::TERM);
    assert!(!sh(&format!("{KEELET} cleanup; iptables-legacy-save")).contains("KUBE-SERVICES"));
}

#[test]
fn services_that_want_one_address_block_nobody() {
    let rig = Rig::on_host("nftables");
    rig.service("externalIPs: [192.0.2.1]");
    rig.serve_from(&["a"]);
    let rival = "spec: {externalIPs: [192.0.2.1, 192.0.2.9], ports: [{port: 80}]}";
    rig.ns.create("services", "t", rival);
    rig.expect("client", &at("TCP", "192.0.2.9", 80), "refused");
    rig.expect("client", &at("TCP", "192.0.2.1", 80), "a");
    api::delete(&rig.ns.path("services", "s"));
    rig.expect("client", &at("TCP", "192.0.2.1", 80), "refused");
    assert_eq!(rig.metric("sync_proxy_rules_nftables_sync_failures_total"), 0.0);
}

#[test]
fn a_label_takes_a_service_from_the_proxier() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    rig.serve_from(&["a"]);
    for label in ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"] {
        rig.expect("node", &target, "a");
        rig.ns.patch("services", "s", &format!("metadata: {{labels: {{{label}: other}}}}"));
        until("the removal of its rules", || !rig.rules().contains(&format!("{}/s", rig.ns.name)));
        rig.ns.patch("services", "s", &format!("metadata: {{labels: {{{label}: null}}}}"));
    }
    rig.expect("node", &target, "a");
}

/// The API server admits a multicast address as an endpoint.
#[test]
fn a_malformed_slice_is_skipped_with_a_warning() {
    let rig = Rig::on_host("iptables");
    let target = at("TCP", text(&rig.service("")["clusterIP"]), 80);
    let ports = json!([{"name": "tcp", "port": 8080}]);
    rig.slice("bad", json!({"ports": ports, "endpoints": [{"addresses": [POD_B]}, {"addresses": ["239.1.1.1"]}]}));
    rig.serve_from(&["a"]);
    rig.restart("");
    assert_eq!(rig.answering(&target, 10), "a");
    let is_named =
        |line: &str| line.contains("malformed EndpointSlice") && line.contains(&format!("{}/bad", rig.ns.name));
    assert!(rig.log().lines().any(is_named));
}
