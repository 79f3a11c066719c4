//! What a node costs whose pods are probed, and which is scraped as Prometheus and metrics-server do.

use std::thread::sleep;

use crate::contender::{Contender, cpu_milliseconds};
use crate::harness::*;
use crate::pods::{SCRAPE_PERIOD, SCRAPES, start_with};
use crate::report::{Figures, median, milliseconds};

const ROUTES: [&str; 4] = ["/metrics/cadvisor", "/stats/summary", "/metrics/resource", "/metrics"];

/// The time of one request, without its TLS handshake.
fn scrape(route: &str) -> f64 {
    let identity = "/etc/kubernetes/pki/admin";
    let times = sh(&format!(
        "curl -fsk --compressed --cert {identity}.crt --key {identity}.key -o /dev/null \
         -w '%{{time_appconnect}} %{{time_total}}' https://{NODE_IP}:10250{route}"
    ));
    let seconds: Vec<f64> = times.split(' ').map(|time| time.parse().unwrap()).collect();
    (seconds[1] - seconds[0]) * 1000.0
}

pub fn measure(ns: &Space, contender: &Contender) -> Figures {
    let probe = json!({"httpGet": {"port": 8080}, "periodSeconds": 5, "timeoutSeconds": 5});
    start_with(ns, 0..50, json!({"run": WEB, "readinessProbe": probe, "livenessProbe": probe}));
    sleep(SCRAPE_PERIOD);
    let pids = contender.pids();
    let before = cpu_milliseconds(&pids);
    let mut rounds = Vec::new();
    let elapsed = milliseconds(|| {
        for _ in 0..SCRAPES {
            rounds.push(ROUTES.map(scrape));
            sleep(SCRAPE_PERIOD);
        }
    });
    let median_of = |route: usize| median(rounds.iter().map(|round| round[route]).collect());
    vec![
        ("CPU, 50 probed and scraped pods (ms/s)".into(), (cpu_milliseconds(&pids) - before) * 1000.0 / elapsed),
        ("Memory, 50 probed and scraped pods (MiB)".into(), contender.resident_mebibytes()),
        ("A cAdvisor scrape, median (ms)".into(), median_of(0)),
        ("A summary scrape, median (ms)".into(), median_of(1)),
    ]
}
