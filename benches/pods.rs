//! How soon pods start and stop, and what they cost while they idle.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::contender::{Contender, cpu_milliseconds, open_watches, runtime_milliseconds};
use crate::harness::*;
use crate::report::{Figures, median, milliseconds, milliseconds_until};
use crate::services;

const BOUND: &str = "spec: {nodeName: node-a, restartPolicy: Never}";
pub const SCRAPE_PERIOD: Duration = Duration::from_secs(15);
pub const SCRAPES: u32 = 4;

fn watch_pods(ns: &Space, version: &Value) -> impl Iterator<Item = Value> + use<> {
    let url = format!("http://127.0.0.1:8001{}?watch=true&resourceVersion={}", ns.path("pods", ""), text(version));
    let watch = BufReader::new(ureq::get(url).call().unwrap().into_body().into_reader());
    watch.lines().map(|line| line.unwrap().parse().unwrap())
}

/// From `action` until the watch of pods shows an event that passes `test`.
fn until_seen(ns: &Space, action: impl FnOnce(), mut test: impl FnMut(&str, &Value) -> bool) -> f64 {
    let mut version = api::get(&format!("{}?limit=1", ns.path("pods", "")))["metadata"]["resourceVersion"].take();
    let mut events = watch_pods(ns, &version);
    milliseconds(|| {
        action();
        loop {
            for mut event in events {
                assert_ne!(event["type"], "ERROR", "{event}");
                if test(text(&event["type"]), &event["object"]) {
                    return;
                }
                version = event["object"]["metadata"]["resourceVersion"].take();
            }
            // The API server ends a watch whose reader falls behind, as this one does in a large burst.
            events = watch_pods(ns, &version);
        }
    })
}

fn start(ns: &Space, numbers: Range<u32>) -> f64 {
    start_with(ns, numbers, json!({}))
}

/// From the first creation until all are Ready. `fields` are in the short form of [`Space::manifest`].
pub fn start_with(ns: &Space, numbers: Range<u32>, fields: Value) -> f64 {
    let pod = merged(yaml(BOUND), fields).to_string();
    let mut waiting: BTreeSet<_> = numbers.clone().map(|number| format!("p{number}")).collect();
    let create = || numbers.for_each(|number| drop(ns.pod(&format!("p{number}"), &pod)));
    until_seen(ns, create, |_, pod| {
        holds(pod, "Ready") && waiting.remove(text(&pod["metadata"]["name"])) && waiting.is_empty()
    })
}

/// At uneven intervals, so that they fall on all phases of a polling loop.
fn start_one_by_one(ns: &Space, numbers: Range<u32>) -> Vec<f64> {
    let timed = |number| {
        sleep(Duration::from_millis(200 + u64::from(number) * 370 % 1000));
        start(ns, number..number + 1)
    };
    numbers.map(timed).collect()
}

pub fn latency(ns: &Space, contender: &Contender) -> Figures {
    ns.run("warm", BOUND);
    let before = contender.traffic();
    let starts = start_one_by_one(ns, 0..20);
    let after = contender.traffic();
    let mut exits = Vec::new();
    let mut deletions = Vec::new();
    for number in 0..10 {
        sleep(Duration::from_millis(200 + number * 610 % 1000));
        let victim = ns.get("pods", &format!("p{number}"));
        let doomed = format!("p{}", number + 10);
        let pid = Pid::from_raw(cri::pid_of(&victim).parse().unwrap()).unwrap();
        let has_ended = |_: &str, pod: &Value| {
            pod["metadata"]["uid"] == victim["metadata"]["uid"] && main_status(pod)["state"]["terminated"].is_object()
        };
        exits.push(until_seen(ns, || kill_process(pid, Signal::KILL).unwrap(), has_ended));
        sleep(Duration::from_millis(500 + number * 370 % 1000));
        deletions.push(until_seen(ns, || api::delete(&ns.path("pods", &doomed)), |kind, _| kind == "DELETED"));
    }

    ns.create("configmaps", "c", "data: {key: old}");
    let reader = "{volumeMounts: [{name: v, mountPath: /v}], spec: {volumes: [{name: v, configMap: {name: c}}]}}";
    let file = format!("/proc/{}/root/v/key", cri::pid_of(&ns.run("reader", reader)));
    sleep(Duration::from_secs(5));
    ns.patch("configmaps", "c", "data: {key: new}");
    let update = milliseconds_until(|| std::fs::read(&file).is_ok_and(|content| content == b"new"));
    api::delete(&ns.path("configmaps", "c"));
    vec![
        ("Pod start, worst of 20 (ms)".into(), starts.iter().copied().fold(0.0, f64::max)),
        ("Pod start, median (ms)".into(), median(starts)),
        ("Exit to status, median (ms)".into(), median(exits)),
        ("Pod deletion, median (ms)".into(), median(deletions)),
        ("ConfigMap to file (ms)".into(), update),
        ("API requests for a pod's start".into(), (after.requests - before.requests) / 20.0),
        ("API traffic for a pod's start (KiB)".into(), (after.bytes - before.bytes) / 20.0 / 1024.0),
    ]
}

/// A minute of being scraped as by metrics-server. Returns the contender's CPU and containerd's, in ms/s.
fn idle(contender: &Contender) -> (f64, f64) {
    sleep(SCRAPE_PERIOD);
    let own = contender.pids();
    let runtime = [sh("cat /run/containerd.pid")];
    let before = (cpu_milliseconds(&own), cpu_milliseconds(&runtime));
    let seconds = milliseconds(|| {
        for _ in 0..SCRAPES {
            assert!(text(&api::from_node("/metrics/resource")).contains("container_memory_working_set_bytes{"));
            sleep(SCRAPE_PERIOD);
        }
    }) / 1000.0;
    ((cpu_milliseconds(&own) - before.0) / seconds, (cpu_milliseconds(&runtime) - before.1) / seconds)
}

pub fn density(ns: &Space, contender: &Contender) -> Figures {
    sleep(SCRAPE_PERIOD);
    let empty = contender.resident_mebibytes();
    let watches = open_watches();
    let before = contender.traffic();
    sleep(Duration::from_secs(60));
    let after = contender.traffic();
    contender.stop();
    sleep(Duration::from_secs(2));
    let watches = watches - open_watches();
    contender.start();

    ns.run("warm", BOUND);
    ns.remove("warm");
    let burst = start(ns, 0..50);
    start(ns, 50..100);
    let (own, runtime) = idle(contender);
    vec![
        ("50 pods at once, all Ready (ms)".into(), burst),
        ("Memory, no pods (MiB)".into(), empty),
        ("Memory, 100 pods (MiB)".into(), contender.resident_mebibytes()),
        ("CPU, 100 idle pods (ms/s)".into(), own),
        ("CPU with containerd's, 100 idle pods (ms/s)".into(), own + runtime),
        ("API watches of an idle node".into(), watches),
        ("API requests of an idle node in a minute".into(), after.requests - before.requests),
        ("API traffic of an idle node in a minute (KiB)".into(), (after.bytes - before.bytes) / 1024.0),
    ]
}

/// Ten starts, and what they take besides containerd's part, which grows with the node's mounts and processes.
fn dissect_starts(ns: &Space, first: u32, load: &str) -> Figures {
    let dissect = |number| {
        let before = runtime_milliseconds();
        let whole = start_one_by_one(ns, number..number + 1)[0];
        (whole, whole - (runtime_milliseconds() - before))
    };
    let (whole, rest) = (first..first + 10).map(dissect).unzip();
    vec![
        (format!("Pod start, {load}, median (ms)"), median(whole)),
        (format!("Pod start less containerd's part, {load}, median (ms)"), median(rest)),
    ]
}

/// An empty node, one with a tenth of the load, and a full one.
pub fn growth(ns: &Space, contender: &Contender) -> Figures {
    ns.run("warm", BOUND);
    ns.remove("warm");
    let mut figures = dissect_starts(ns, 0, "empty node");
    for (had, pods, services) in [(10, 25, 1000), (25, 250, 10_000)] {
        // It is quicker without an agent that follows each step.
        contender.stop();
        services::fill_up_to(services);
        contender.start();
        start(ns, had..pods - 10);
        sleep(SCRAPE_PERIOD);
        let load = format!("{pods} pods and {services} Services");
        figures.extend(dissect_starts(ns, pods - 10, &load));
        figures.push((format!("CPU, {load} (ms/s)"), idle(contender).0));
        figures.push((format!("Memory, {load} (MiB)"), contender.resident_mebibytes()));
    }
    figures
}
