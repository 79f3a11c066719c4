//! keelet beside upstream's kubelet and kube-proxy, on the same work. `./dev bench` runs it, and
//! `docs/performance.md` gives the method.

mod churn;
mod contender;
#[path = "../tests/e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, clippy::disallowed_methods, reason = "the tests use the rest")]
mod harness;
mod pods;
mod pulls;
mod report;
mod scrapes;
mod services;
mod topology;

use contender::Contender;
use harness::*;
use report::{Figures, Report};

type Scenario = fn(&Space, &Contender) -> Figures;

const SCENARIOS: [(&str, Scenario); 9] = [
    ("latency", pods::latency),
    ("density", pods::density),
    ("pulls", pulls::measure),
    ("busy", scrapes::measure),
    ("churn", churn::measure),
    ("services", services::measure),
    ("fleet", churn::fleet),
    ("growth", pods::growth),
    ("topology", topology::measure),
];
/// These run only when they are named.
const EXTRA: [&str; 3] = ["fleet", "growth", "topology"];
const WITHOUT_UPSTREAM: [&str; 2] = ["growth", "topology"];

/// Takes the binary, and then the names of scenarios. Without a name, all but the extra ones run.
fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let (binary, names) = arguments.split_first().expect("use ./dev bench");
    assert!(names.iter().all(|name| SCENARIOS.iter().any(|(known, _)| known == name)), "no such scenario: {names:?}");
    let ns = Space::alone();
    let mut report = Report::default();
    let is_wanted =
        |name: &str| if names.is_empty() { !EXTRA.contains(&name) } else { names.iter().any(|it| it == name) };
    for (name, scenario) in SCENARIOS.into_iter().filter(|(name, _)| is_wanted(name)) {
        let measure = |contender: Contender| {
            contender.start();
            let figures = scenario(&ns, &contender);
            api::delete(&ns.path("pods", ""));
            // What is left of these pods would slow the start of the next scenario.
            api::await_empty(NODE);
            until("the pods' directories to go", || sh("ls /var/lib/kubelet/pods").is_empty());
            contender.stop();
            figures
        };
        let upstream = if WITHOUT_UPSTREAM.contains(&name) { Vec::new() } else { measure(Contender::Upstream) };
        report.add(&upstream, &measure(Contender::Keelet(binary.clone())));
    }
    std::fs::write(format!("{}/chart.svg", std::env::var("KEELET_LOGS").unwrap()), report.chart()).unwrap();
    // Dropping it would start the debug build again.
    std::mem::forget(ns);
}
