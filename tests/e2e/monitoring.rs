//! Statistics, metrics, and the other routes that tell about the node.

use std::collections::BTreeMap;

use crate::harness::*;

/// A pod with known figures: 20 MiB in memory, 3 MiB in a volume on disk, 2 MiB in its layer and 1 MB of logs.
const KNOWN: &str = "
    run: dd if=/dev/zero of=/m/f bs=1M count=20; dd if=/dev/zero of=/d/f bs=1M count=3; dd if=/dev/zero of=/tmp/f bs=1M count=2;
      yes \"$(printf %999s x)\" | head -1000; touch /tmp/done; exec tini -sg -- sleep 9999
    readinessProbe: {exec: {command: [test, -e, /tmp/done]}, periodSeconds: 3, timeoutSeconds: 60}
    resources: {requests: {cpu: 10m}, limits: {cpu: 500m, memory: 64Mi}}
    volumeMounts: [{name: m, mountPath: /m}, {name: d, mountPath: /d}]
    spec: {volumes: [{name: m, emptyDir: {medium: Memory}}, {name: d}]}";

fn route(ns: &Space, path: &str) -> Value {
    api::get(&format!("{}/proxy{path}", api::node_path(ns.node)))
}

fn mebibytes(value: &Value) -> i64 {
    value.as_i64().map_or(-1, |bytes| bytes >> 20)
}

/// The value of the first row that has all of `parts`.
pub fn sample(metrics: &Value, name: &str, parts: &[&str]) -> Option<f64> {
    let rows = text(metrics).lines().filter(|row| row.split(['{', ' ']).next() == Some(name));
    let row = rows.into_iter().find(|row| parts.iter().all(|part| row.contains(part)))?;
    row.rsplit_once('}').map_or(&row[name.len()..], |(_, rest)| rest).split_whitespace().next()?.parse().ok()
}

/// The node's part of the summary and the known pod's, once its files have been counted.
fn await_figures(ns: &Space) -> (Value, Value) {
    wait_for("the pod's figures", || {
        let summary = route(ns, "/stats/summary");
        let pod = items(&summary["pods"]).iter().find(|pod| pod["podRef"]["namespace"] == ns.name)?.clone();
        (mebibytes(&pod["containers"][0]["rootfs"]["usedBytes"]) == 2
            && mebibytes(&pod["ephemeral-storage"]["usedBytes"]) == 6)
            .then(|| (summary["node"].clone(), pod))
    })
}

/// Returns the pod's part of the summary.
fn check_the_known_pod(ns: &Space) -> Value {
    ns.run("p", KNOWN);
    let (node, pod) = await_figures(ns);
    let main = &pod["containers"][0];
    let volume = |name| items(&pod["volume"]).iter().find(|one| one["name"] == name).unwrap();
    assert_eq!([&volume("m")["usedBytes"], &volume("d")["usedBytes"]].map(mebibytes), [20, 3]);
    assert!((20..32).contains(&mebibytes(&main["memory"]["workingSetBytes"])), "{main}");
    assert_eq!(
        main["memory"]["availableBytes"].as_i64().unwrap() + main["memory"]["workingSetBytes"].as_i64().unwrap(),
        64 << 20
    );
    assert!(main["logs"]["usedBytes"].as_i64() > Some(1_000_000) && pod["network"]["name"] == "eth0");
    assert!(pod["cpu"]["usageCoreNanoSeconds"].as_i64() > Some(0) && node["cpu"]["usageNanoCores"].as_i64() > Some(0));
    for figure in
        [&node["memory"]["availableBytes"], &node["fs"]["usedBytes"], &node["runtime"]["imageFs"]["capacityBytes"]]
    {
        assert!(mebibytes(figure) > 0, "{node}");
    }
    let brief = route(ns, "/stats/summary?only_cpu_and_memory=true")["node"].take();
    assert!(mebibytes(&brief["memory"]["availableBytes"]) > 0 && brief["fs"].is_null(), "{brief}");

    let namespace = format!("namespace=\"{}\"", ns.name);
    let of_main = [namespace.as_str(), "container=\"main\""];
    let resource = route(ns, "/metrics/resource");
    let cadvisor = route(ns, "/metrics/cadvisor");
    for metrics in [&resource, &cadvisor] {
        assert!((20e6..34e6).contains(&sample(metrics, "container_memory_working_set_bytes", &of_main).unwrap()));
        assert!(sample(metrics, "container_start_time_seconds", &of_main) > Some(1.7e9));
    }
    assert!(sample(&resource, "pod_cpu_usage_seconds_total", &[&namespace]) > Some(0.0));
    let exact = [
        ("spec_cpu_quota", 50_000),
        ("spec_cpu_period", 100_000),
        ("spec_memory_limit_bytes", 64 << 20),
        ("oom_events_total", 0),
    ];
    for (name, value) in exact {
        assert_eq!(sample(&cadvisor, &format!("container_{name}"), &of_main), Some(value.into()), "{name}");
    }
    for name in
        "cpu_cfs_throttled_periods_total memory_rss memory_cache memory_swap last_seen threads processes".split(' ')
    {
        assert!(sample(&cadvisor, &format!("container_{name}"), &of_main).is_some(), "{name}");
    }
    assert!(sample(&cadvisor, "container_network_transmit_bytes_total", &[&namespace, "interface=\"eth0\""]).is_some());
    assert!(sample(&cadvisor, "container_memory_usage_bytes", &[&namespace, "image=\"\""]) > Some(20e6));
    assert!(
        sample(&cadvisor, "container_fs_limit_bytes", &["id=\"/\""]).is_some()
            && sample(&cadvisor, "machine_cpu_cores", &[]).is_some()
    );
    assert!(sample(&route(ns, "/metrics/probes"), "prober_probe_total", &[&namespace, "successful"]) > Some(0.0));
    pod
}

#[test]
fn a_pods_figures_are_what_it_uses() {
    let ns = Space::new();
    check_the_known_pod(&ns);
    // A second pod keeps each page from being empty, so that a page which fails cannot pass for one without the first.
    ns.run("stays", "readinessProbe: {exec: {command: ['true']}, periodSeconds: 3, timeoutSeconds: 60}");
    let paths = ["/metrics/resource", "/metrics/cadvisor", "/metrics/probes"];
    let namespace = format!("namespace=\"{}\"", ns.name);
    let lists = |page: &Value, pod: &str| {
        text(page).lines().any(|row| row.contains(&namespace) && row.contains(&format!("pod=\"{pod}\"")))
    };
    for path in paths {
        until("both pods' figures", || ["p", "stays"].iter().all(|pod| lists(&route(&ns, path), pod)));
    }
    ns.remove("p");
    for path in paths {
        let page = route(&ns, path);
        assert_eq!((lists(&page, "p"), lists(&page, "stays")), (false, true), "{path}");
    }
}

/// Every number in `value`, by its path. An entry of a list goes by its name.
fn numbers(value: &Value, path: &str) -> Vec<(String, f64)> {
    let below = |name: &str, part| numbers(part, &format!("{path}/{name}"));
    match value {
        Value::Object(fields) => fields.iter().flat_map(|(name, field)| below(name, field)).collect(),
        Value::Array(entries) => entries.iter().flat_map(|entry| below(text(&entry["name"]), entry)).collect(),
        other => other.as_f64().map(|number| (path.into(), number)).into_iter().collect(),
    }
}

/// The kubelet's figures that we lack, or that differ by more than 5%.
fn differences(theirs: &(Value, Value), ours: &(Value, Value)) -> Vec<(String, f64, Option<f64>)> {
    let [mut theirs, ours] =
        [theirs, ours].map(|(node, pod)| BTreeMap::from_iter([numbers(node, "node"), numbers(pod, "pod")].concat()));
    // docs/monitoring.md explains these.
    *theirs.get_mut("pod/ephemeral-storage/inodesUsed").unwrap() += 6.0;
    let known = ["/psi/", "logs/inodesUsed", "pod/memory/pageF", "pod/memory/majorPageF", "main/swap/swapAvailable"];
    let differs = |(path, theirs, ours): &(String, f64, Option<f64>)| {
        // The node's use changes with the agent, a rate with the moment, and the page cache at any time.
        let is_one_of = |names: &[&str]| names.iter().any(|name| path.ends_with(name));
        let is_fixed = is_one_of(&["capacityBytes", "inodes", "maxpid"]);
        let is_steady = is_fixed || path.starts_with("pod") && !is_one_of(&["usageNanoCores", "memory/usageBytes"]);
        // A few packets of IPv6's set-up may come between the two readings.
        let slack = if path.contains("/network/") { 2000.0 } else { theirs * 0.05 };
        !known.iter().any(|part| path.contains(part))
            && !ours.is_some_and(|ours| !is_steady || (ours - theirs).abs() <= slack)
    };
    theirs.iter().map(|(path, theirs)| (path.clone(), *theirs, ours.get(path).copied())).filter(differs).collect()
}

#[test]
fn figures_agree_with_the_kubelets_for_the_same_pod() {
    let ns = Space::alone();
    // Probes and tini's polling would add to its CPU time between the two readings.
    let changes = json!({"readinessProbe": null, "spec": {"terminationGracePeriodSeconds": 1}});
    let still = merged(yaml(&KNOWN.replace("tini -sg -- ", "")), changes);
    let often = "volumeStatsAggPeriod: 5s";
    crate::takeover::switch_to_kubelet(often);
    ns.run("p", &still.to_string());
    await_figures(&ns);
    let since = format!("{:.0}", jiff::Timestamp::now());
    let theirs = wait_for("the kubelet's next samples", || {
        let is_fresh = |part: &Value| *text(&part["memory"]["time"]) > *since;
        Some(await_figures(&ns)).filter(|(_, pod)| is_fresh(pod) && is_fresh(&pod["containers"][0]))
    });
    agent::restart(often, "");
    // Just after a start, some volumes have no figures yet.
    let mut told = Vec::new();
    until("the same figures", || {
        let differences = differences(&theirs, &await_figures(&ns));
        if std::mem::replace(&mut told, differences.clone()) != differences {
            eprintln!("{differences:?}");
        }
        differences.is_empty()
    });
}

#[test]
fn cgroup_v2_gives_the_same_figures_and_its_stalls() {
    let pod = check_the_known_pod(&Space::in_guest());
    assert!(pod["containers"][0]["cpu"]["psi"]["some"]["total"].as_i64() > Some(0));
}

#[test]
fn the_agent_has_the_metrics_that_dashboards_use() {
    let ns = Space::new();
    ns.run("p", "");
    let metrics = route(&ns, "/metrics");
    let names = "kubelet_node_name kubelet_running_pods kubelet_running_containers kubelet_pod_start_duration_seconds_count \
        kubelet_pod_worker_duration_seconds_count kubelet_cgroup_manager_duration_seconds_count kubernetes_build_info \
        kubelet_pleg_relist_duration_seconds_count kubelet_runtime_operations_total rest_client_requests_total \
        kubelet_runtime_operations_duration_seconds_count process_resident_memory_bytes process_cpu_seconds_total";
    for name in names.split_whitespace() {
        assert!(sample(&metrics, name, &[]) > Some(0.0), "{name}");
    }
    assert!(sample(&metrics, "kubelet_runtime_operations_errors_total", &["\"run_podsandbox\""]).is_some());
    assert!(!text(&metrics).contains("\ngo_"));
    assert_eq!(sample(&route(&ns, "/metrics/slis"), "kubernetes_healthcheck", &["ping"]), Some(1.0));
}

#[test]
fn running_pods_are_listed_and_run_commands() {
    let ns = Space::new();
    let uid = ns.run("p", "")["metadata"]["uid"].take();
    let pods = route(&ns, "/runningpods/");
    assert_eq!(
        items(&pods["items"]).iter().find(|pod| pod["metadata"]["uid"] == uid).unwrap()["spec"]["containers"][0]["name"],
        "main"
    );
    let run = |line: &str| {
        api::call("POST", &format!("{}/proxy/run/{}/p/main?cmd={line}", api::node_path(NODE), ns.name), &Value::Null)
    };
    assert_eq!((run("echo+a%3Bb"), run("false").0), ((200, "a;b\n".into()), 500));
}

#[test]
fn the_nodes_logs_are_served_and_nothing_else() {
    let ns = Space::new();
    sh(
        "mkdir /var/log/own; cd /var/log/own; echo line >'a <b>'; ln -s 'a <b>' inside; ln -s /etc/passwd outside; mkfifo pipe",
    );
    assert_eq!([route(&ns, "/logs/own/a%20%3Cb%3E"), route(&ns, "/logs/own/inside")], ["line\n"; 2]);
    assert!(
        text(&route(&ns, "/logs/own/")).contains("href=\"a%20%3Cb%3E\"")
            && text(&route(&ns, "/logs/")).contains("own/")
    );
    let admin = "--cert /etc/kubernetes/pki/admin.crt --key /etc/kubernetes/pki/admin.key";
    for path in ["own/outside", "own/pipe", "../../etc/passwd", "%2e%2e/%2e%2e/etc/passwd"] {
        assert_eq!(
            sh(&format!("curl -sk --path-as-is {admin} https://{NODE_IP}:10250/logs/{path}")),
            "that is not a file in /var/log"
        );
    }
}

#[test]
fn the_read_only_port_only_tells() {
    let _ns = Space::alone();
    agent::restart("readOnlyPort: 10255", "");
    let code = |path| api::call("GET", &format!("http://127.0.0.1:10255{path}"), &Value::Null).0;
    assert_eq!(
        ["/pods", "/stats/summary", "/metrics/cadvisor", "/configz", "/exec/a/b/c", "/logs/"].map(code),
        [200, 200, 200, 404, 404, 404]
    );
}
