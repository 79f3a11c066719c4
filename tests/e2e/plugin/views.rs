//! The commands that only look, and what Prometheus sees of the same troubles.

use super::*;

#[test]
fn pods_and_services_are_explained_and_stuck_ones_are_grouped_by_cause() {
    let ns = Space::new();
    let here = format!("-n {}", ns.name);
    ns.pod("hog", "{run: exec tail /dev/zero, resources: {limits: {memory: 24Mi}}}");
    ns.pod(
        "shy",
        &format!("{{run: '{WEB}', readinessProbe: {{httpGet: {{port: 8080, path: /none}}, periodSeconds: 1}}}}"),
    );
    ns.pod("homeless", "spec: {nodeSelector: {pool: none}}");
    ["web-1", "web-2"].iter().for_each(|name| drop(ns.pod(name, LACKS_A_SECRET)));
    ns.run("fine", "");
    let address = ns.expose();

    let oom = "it exited with 137 (OOMKilled, with a memory limit of 24Mi)";
    let groups = [
        "Volume: 2 pods",
        "secret \"tls\" not found",
        "OOMKilled: 1 pod",
        oom,
        "Probe: 1 pod",
        "404",
        "Unscheduled: 1 pod",
    ];
    await_saying(&format!("explain {here}"), &groups);
    ns.event("OOMKilled", "Container main was OOMKilled, with a memory limit of 24Mi");
    let overview: Value = plugin(&format!("explain {here} -l kubernetes.io/hostname={NODE} -o json")).parse().unwrap();
    let volume = items(&overview["groups"]).iter().find(|group| group["reason"] == "Volume").unwrap();
    assert_eq!((&volume["items"][1]["node"], volume["remedy"].is_string()), (&json!(NODE), true), "{overview}");

    assert_says(&plugin(&format!("explain pod/fine {here}")), &["Running and ready", "█", "RunPodSandbox"]);
    assert_says(&plugin(&format!("explain pod web-1 {here}")), &["volume keys (goes on)", "Remedy: "]);
    assert_says(&plugin(&format!("explain homeless {here}")), &["has no node", "didn't match"]);
    let report: Value = plugin(&format!("explain pod/shy {here} -o json")).parse().unwrap();
    assert_eq!(report["waitingFor"][0]["reason"], "Probe");
    await_saying(
        &format!("explain service/s {here}"),
        &["As the node node-a sees it", &address, "no endpoint is ready"],
    );
    assert_says(&plugin("explain node/node-a"), &["Node node-a, v1.", "Runtime"]);
    assert_says(&failing_plugin(&format!("explain pod/none {here}")), &["pods \"none\" not found"]);

    let exit = format!("a container has exited pod={}/hog container=\"main\" exit_code=137", ns.name);
    assert_says(&plugin("logs node-a --tail=10000"), &[&exit]);
    assert!(!plugin("logs node-a --tail=10000 --warnings").contains(&format!("{}/", ns.name)));
    assert_eq!(plugin("logs node/node-a --tail=3").lines().count(), 3);
    let completed = sh(&format!("{}; kubectl __complete keelet explain {here} pod/web 2>/dev/null", *AS_OPERATOR));
    assert_eq!(completed, "pod/web-1\npod/web-2\n:4");
    assert_eq!(sh(&format!("curl -sk -o /dev/null -w %{{http_code}} https://{NODE_IP}:10250/keelet/explain")), "401");
}

#[test]
fn a_nodes_troubles_reach_the_plugin_the_alerts_and_the_dashboard() {
    let ns = Space::alone();
    let dir = sh("mktemp -d");
    agent::restart("", &format!("--dynamic-config-dir={dir}/config --max-pods=58"));
    let prometheus = Prometheus::start(&dir);
    ns.pod("web", LACKS_A_SECRET);
    create_config("typo", "maxpods: 10\nport: 1");
    create_config("void", "maxPods: 120\npodsPerCore: 99");
    let diff = plugin(&format!("config diff void -l kubernetes.io/hostname={NODE}"));
    assert_says(
        &diff,
        &["- podsPerCore: 0\n  + podsPerCore: 99", "maxPods: has no effect, because --max-pods overrides it"],
    );
    let diff = failing_plugin(&format!("config diff typo -l kubernetes.io/hostname={NODE}"));
    assert_says(&diff, &["line 3: maxpods: unknown field", "line 4: port: only the node's own"]);

    let _unlabel = Afterwards(format!("kubectl label node {NODE} keelet.io/config-"));
    sh(&format!("kubectl label node {NODE} keelet.io/config=typo"));
    let cni = Afterwards(format!("mv {dir}/*.conflist /etc/cni/net.d"));
    sh(&format!("mv /etc/cni/net.d/*.conflist {dir}"));
    await_saying("status node-a", &["NotReady", "keelet", "local (typo: Refused)", "NetworkNotReady,ConfigNotUsed"]);
    assert_says(
        &plugin(&format!("explain -l kubernetes.io/hostname={NODE}")),
        &["ConfigNotUsed: 1 node", "maxpods", "NetworkNotReady: 1 node", "Remedy: Install a CNI"],
    );
    assert_says(&plugin("logs node-a --warnings --tail=5"), &["the node is NotReady, because of the pod network"]);
    let status: Value = plugin("status node-a -o json").parse().unwrap();
    assert_eq!(
        [&status["items"][0]["assignedConfig"], &status["items"][0]["problems"][0]["reason"]],
        ["typo", "NetworkNotReady"]
    );

    for alert in ["KeeletNodeProblem", "KeeletPodsStuckOnNode", "KeeletConfigNotUsed"] {
        until(alert, || !prometheus.query(&format!("ALERTS{{alertname=\"{alert}\"}}")).is_empty());
    }
    let dashboard: Value = std::fs::read_to_string("packaging/grafana-dashboard.json").unwrap().parse().unwrap();
    for panel in items(&dashboard["panels"]) {
        let query = text(&panel["targets"][0]["expr"]).replace("$instance", ".*");
        until(&query, || !prometheus.query(&query).is_empty());
    }
    drop(cni);
    await_saying("status node-a -o wide", &[" Ready ", "keeps up", "   ConfigNotUsed"]);
}

#[test]
fn the_alerts_fire_when_they_should() {
    assert_says(&sh("promtool check rules packaging/prometheus-alerts.yaml"), &["7 rules found"]);
    assert_says(&sh("promtool test rules tests/e2e/plugin/alerts.yaml"), &["SUCCESS"]);
}

/// A server that scrapes `node-a` each second, and evaluates the package's rules.
struct Prometheus {
    _stop: Afterwards,
}

impl Prometheus {
    fn start(dir: &str) -> Self {
        let config = format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 1s}}
rule_files: [{}/packaging/prometheus-alerts.yaml]
scrape_configs:
  - job_name: kubelet
    scheme: https
    tls_config: {{cert_file: /etc/kubernetes/pki/admin.crt, key_file: /etc/kubernetes/pki/admin.key, insecure_skip_verify: true}}
    static_configs: [{{targets: ['{NODE_IP}:10250']}}]",
            env!("CARGO_MANIFEST_DIR")
        );
        std::fs::write(format!("{dir}/prometheus.yaml"), config).unwrap();
        let flags = format!(
            "--config.file={dir}/prometheus.yaml --storage.tsdb.path={dir}/data --web.listen-address=127.0.0.1:9090"
        );
        let pid = sh(&format!("prometheus {flags} >>{} 2>&1 </dev/null & echo $!", log_path("prometheus")));
        Self { _stop: Afterwards(format!("kill {pid}")) }
    }

    fn query(&self, query: &str) -> Vec<Value> {
        let answer =
            attempt(&format!("curl -s 127.0.0.1:9090/api/v1/query --data-urlencode query={}", quoted(query)), b"");
        items(&serde_json::from_slice::<Value>(&answer.stdout).unwrap_or_default()["data"]["result"]).to_vec()
    }
}
