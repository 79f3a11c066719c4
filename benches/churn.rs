//! What a start and a steady stream of endpoint changes cost the node and the API server.

use std::thread::sleep;
use std::time::Duration;

use crate::contender::{Contender, Traffic, cpu_milliseconds};
use crate::harness::*;
use crate::report::Figures;
use crate::services::{self, slice};

const SLICES: &str = "discovery.k8s.io/v1/endpointslices";
const SERVICES: u32 = 300;
const ENDPOINTS: u32 = 20;
const CHANGES: u32 = 200;
const CHANGE_INTERVAL: Duration = Duration::from_millis(200);
/// By this time after its first sync, a contender has made all its lists.
const SETTLING: Duration = Duration::from_secs(20);

/// The slice of one Service. Its last endpoint is another at each `turn`.
fn slice_at(number: u32, turn: u32) -> Value {
    let blocks = (0..ENDPOINTS - 1).chain([ENDPOINTS + turn]);
    let ips: Vec<_> = blocks.map(|block| format!("10.244.{}.{}", 128 + block, number % 250 + 1)).collect();
    slice(&format!("s{number}"), &ips, 8080)
}

/// Starts the stopped contender, and returns all that it has asked of the API server once it has settled.
fn start_counted(contender: &Contender) -> Traffic {
    let before = Traffic::bytes_so_far();
    contender.start();
    until("the first sync", || api::call("GET", "http://127.0.0.1:10256/healthz", &Value::Null).0 == 200);
    sleep(SETTLING);
    let after = contender.traffic();
    Traffic { bytes: after.bytes - before, ..after }
}

/// Makes five changes a second. Returns the CPU time and the bytes for each.
fn stream_of_changes(ns: &Space, contender: &Contender) -> (f64, f64) {
    let pids = contender.pids();
    let before = (cpu_milliseconds(&pids), Traffic::bytes_so_far());
    for number in 0..CHANGES {
        assert_eq!(api::call("PUT", &ns.path(SLICES, &format!("s{number}")), &slice_at(number, 1)).0, 200);
        sleep(CHANGE_INTERVAL);
    }
    sleep(Duration::from_secs(2));
    let changes = f64::from(CHANGES);
    ((cpu_milliseconds(&pids) - before.0) / changes, (Traffic::bytes_so_far() - before.1) / changes)
}

fn with_services(ns: &Space, count: u32, measure: impl FnOnce() -> Figures) -> Figures {
    for number in 0..count {
        ns.create("services", &format!("s{number}"), "spec: {ports: [{port: 80}]}");
        api::create(&ns.path(SLICES, ""), &slice_at(number, 0));
    }
    let figures = measure();
    ["services", SLICES].into_iter().for_each(|kind| api::delete(&ns.path(kind, "")));
    figures
}

pub fn measure(ns: &Space, contender: &Contender) -> Figures {
    contender.stop();
    with_services(ns, SERVICES, || {
        let start = start_counted(contender);
        let (cpu, bytes) = stream_of_changes(ns, contender);
        vec![
            (format!("API traffic for a start, {SERVICES} Services (KiB)"), start.bytes / 1024.0),
            ("API traffic for a slice change (bytes)".into(), bytes),
            ("CPU for a slice change (ms)".into(), cpu),
        ]
    })
}

/// One node's load on the API server among 10,000 Services.
pub fn fleet(ns: &Space, contender: &Contender) -> Figures {
    contender.stop();
    services::fill_up_to(10_000 - CHANGES as usize);
    with_services(ns, CHANGES, || {
        let start = start_counted(contender);
        let before = contender.traffic();
        sleep(Duration::from_secs(60));
        let after = contender.traffic();
        let mut figures = vec![
            ("API requests for a start".into(), start.requests),
            ("API traffic for a start (KiB)".into(), start.bytes / 1024.0),
            ("API requests in a quiet minute".into(), after.requests - before.requests),
            ("API traffic in a quiet minute (KiB)".into(), (after.bytes - before.bytes) / 1024.0),
            ("API traffic for a slice change (bytes)".into(), stream_of_changes(ns, contender).1),
        ];
        if let Contender::Keelet(_) = contender {
            figures.extend(relist(ns, start.bytes));
        }
        figures
    })
}

/// keelet lists everything again after an outage.
fn relist(ns: &Space, bytes_of_a_start: f64) -> Figures {
    let process = format!("/proc/{}", agent::pid());
    let mebibytes = |field| sh(&format!("awk '/^{field}:/ {{print $2 / 1024}}' {process}/status")).parse().unwrap();
    let settled = mebibytes("VmRSS");
    // This resets the peak.
    std::fs::write(format!("{process}/clear_refs"), "5").unwrap();
    let cut = cut_off("reject with tcp reset");
    // The watch notices the outage when it acknowledges an event.
    assert_eq!(api::call("PUT", &ns.path(SLICES, "s0"), &slice_at(0, 2)).0, 200);
    sleep(Duration::from_secs(3));
    drop(cut);
    let before = Traffic::bytes_so_far();
    until("the lists", || Traffic::bytes_so_far() - before > 0.8 * bytes_of_a_start);
    sleep(Duration::from_secs(5));
    vec![("Memory, settled (MiB)".into(), settled), ("Memory, peak of a relist (MiB)".into(), mebibytes("VmHWM"))]
}
