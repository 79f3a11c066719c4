//! keelet's metric families beside those of upstream's kubelet.

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use crate::harness::*;
use crate::monitoring::sample;

const ROUTES: [&str; 4] = ["/metrics", "/metrics/cadvisor", "/metrics/resource", "/metrics/slis"];

/// Returns each family's route, name and type.
fn families() -> BTreeSet<(&'static str, String, String)> {
    let mut all = BTreeSet::new();
    for route in ROUTES {
        let page = api::from_node(route);
        let types = text(&page).lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
        all.extend(types.map(|(name, kind)| (route, name.into(), kind.into())));
    }
    all
}

/// The patterns in the first column of the manual's table.
fn documented_as_absent() -> Vec<WildMatch> {
    let manual = std::fs::read_to_string("docs/monitoring.md").unwrap();
    let table = manual.split_once("## Families that keelet lacks").unwrap().1.split("\n## ").next().unwrap();
    let first_cells = table.lines().filter_map(|row| row.split('|').nth(1));
    first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(WildMatch::new).collect()
}

/// A pod that the node refuses.
fn too_large() -> String {
    format!("{{resources: {{limits: {{a.example/b: 1, cpu: '500'}}}}, spec: {{nodeName: {NODE}}}}}")
}

fn work(ns: &Space, name: &str) {
    ns.run(name, "{imagePullPolicy: Always, volumeMounts: [{name: v, mountPath: /v}], spec: {volumes: [{name: v}]}}");
    ns.exec(name, "true");
    ns.finish(&format!("{name}-refused"), &too_large());
    api::from_node("/healthz");
}

#[test]
fn every_family_of_the_kubelet_is_served_or_documented_as_absent() {
    let ns = Space::alone();
    crate::takeover::switch_to_kubelet("");
    work(&ns, "theirs");
    let theirs = wait_for("the kubelet's families", || {
        Some(families())
            .filter(|all| all.iter().any(|(_, name, _)| name == "kubelet_container_log_filesystem_used_bytes"))
    });
    agent::restart("", "");
    work(&ns, "ours");
    let ours = families();
    let absent = documented_as_absent();
    let is_documented = |name: &str| absent.iter().any(|pattern| pattern.matches(name));
    // The kernel measures stalls only on cgroup v2. On v1 the kubelet serves zeros.
    let is_unmeasured =
        |name: &str| name.starts_with("container_pressure_") && std::fs::exists("/sys/fs/cgroup/memory").unwrap();
    let missing: Vec<_> =
        theirs.difference(&ours).filter(|(_, name, _)| !is_documented(name) && !is_unmeasured(name)).collect();
    let denied: Vec<_> = ours.iter().filter(|(_, name, _)| is_documented(name)).collect();
    assert_eq!((missing, denied), (vec![], vec![]));
}

#[test]
fn the_counts_follow_what_happens() {
    let ns = Space::alone();
    agent::restart("", "");
    ns.run("p", "spec: {initContainers: [{name: init, run: 'true'}]}");
    ns.finish("failed", "run: exit 3");
    ns.finish("refused", &too_large());
    let wanted = [
        ("desired_pods", "static=\"\"", 3),
        ("active_pods", "static=\"\"", 1),
        ("working_pods", "static=\"\",config=\"desired\",lifecycle=\"terminated\"", 2),
        ("started_pods_total", "", 2),
        ("started_pods_errors_total", "", 0),
        ("started_containers_total", "\"init_container\"", 1),
        ("started_containers_total", "\"container\"", 2),
        ("terminated_containers_total", "exit_code=\"3\"", 1),
        ("admission_rejections_total", "OutOf", 1),
        ("containers_per_pod_count_count", "", 3),
    ];
    until("the counts", || {
        let page = api::from_node("/metrics");
        wanted.iter().all(|(name, labels, count)| {
            sample(&page, &format!("kubelet_{name}"), &[labels]) == Some(f64::from(*count))
        })
    });
    assert!(sample(&api::from_node("/metrics"), "kubelet_pod_start_sli_duration_seconds_count", &[]) >= Some(1.0));
}

#[test]
fn scrapers_get_gzip_and_the_verbose_health_check() {
    let _ns = Space::new();
    let admin = "--cert /etc/kubernetes/pki/admin.crt --key /etc/kubernetes/pki/admin.key";
    for url in [&format!("https://{NODE_IP}:10250/metrics"), "http://127.0.0.1:10249/metrics"] {
        let page = sh(&format!("curl -sk {admin} -H 'Accept-Encoding: gzip' {url} | gunzip")).into();
        assert!(sample(&page, "process_resident_memory_bytes", &[]) > Some(1e6), "{url}");
    }
    let lines = "[+]ping ok\n[+]log excluded: ok\n[+]syncloop ok\n[+]device-plugin ok\nhealthz check passed\n";
    assert_eq!(api::from_node("/healthz?verbose&exclude=log"), lines);
}
