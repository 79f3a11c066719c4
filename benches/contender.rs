//! The programs under test, and what they use.

use crate::harness::agent::{self, CONFIG, IN_CLUSTER, Signal};
use crate::harness::*;

pub enum Contender {
    Upstream,
    /// With the binary's path.
    Keelet(String),
}

/// What the node has asked of the API server so far.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub requests: f64,
    pub bytes: f64,
}

impl Traffic {
    /// In both directions. Only the node uses its own address to reach the API server, so a counter on that sees all.
    pub fn bytes_so_far() -> f64 {
        let count = |end: char| format!("ip {end}addr {NODE_IP} tcp {end}port 6443 counter;");
        let chain = format!("type filter hook output priority 0; {} {}", count('d'), count('s'));
        let listed =
            sh(&format!("nft list table ip tally 2>/dev/null || nft 'table ip tally {{ chain out {{ {chain} }}; }}'"));
        sum(listed.lines().filter_map(|line| Some(line.split_once("bytes ")?.1)))
    }
}

impl Contender {
    pub fn start(&self) {
        self.launch();
        agent::await_health();
        api::await_schedulable(NODE);
    }

    /// Both get the same two files.
    pub fn launch(&self) {
        agent::stop(Signal::TERM);
        let mode = std::env::var("KEELET_PROXY_MODE").unwrap_or("iptables".into());
        let own =
            json!({"mode": mode, "oomScoreAdj": 0, "clientConnection": {"kubeconfig": "/etc/kubernetes/kubelet.conf"}});
        std::fs::write("/run/proxy.json", merged(yaml(include_str!("../scripts/proxy.yaml")), own).to_string())
            .unwrap();
        match self {
            Self::Keelet(binary) => {
                agent::launch("", &format!("{binary} --config={CONFIG} {IN_CLUSTER} --proxy-config=/run/proxy.json"));
            }
            Self::Upstream => {
                agent::launch("", &format!("kubelet --config={CONFIG} {IN_CLUSTER}"));
                let log = log_path("kube-proxy");
                sh(&format!("kube-proxy --config=/run/proxy.json >>{log} 2>&1 & echo $! >/run/kube-proxy.pid"));
            }
        }
    }

    pub fn stop(&self) {
        if let Self::Upstream = self {
            sh("pid=$(cat /run/kube-proxy.pid); kill $pid; tail --pid=$pid -s.05 -f /dev/null");
        }
        agent::stop(Signal::TERM);
    }

    pub fn pids(&self) -> Vec<String> {
        let proxy = matches!(self, Self::Upstream).then(|| sh("cat /run/kube-proxy.pid"));
        proxy.into_iter().chain([agent::pid().to_string()]).collect()
    }

    /// With its children's.
    pub fn resident_mebibytes(&self) -> f64 {
        let pids = self.pids().join(",");
        sum(sh(&format!("ps -o rss= --pid {pids} --ppid {pids}")).split_whitespace()) / 1024.0
    }

    pub fn traffic(&self) -> Traffic {
        let bytes = Traffic::bytes_so_far();
        let mut metrics = text(&api::from_node("/metrics")).to_owned();
        if let Self::Upstream = self {
            metrics += &fetch("127.0.0.1:10249/metrics");
        }
        Traffic { requests: total(&metrics, "rest_client_requests_total{"), bytes }
    }
}

/// What containerd has taken so far for the three calls that start a pod.
pub fn runtime_milliseconds() -> f64 {
    let metrics = api::from_node("/metrics");
    let of = |call| {
        total(text(&metrics), &format!("kubelet_runtime_operations_duration_seconds_sum{{operation_type=\"{call}\""))
    };
    ["run_podsandbox", "create_container", "start_container"].into_iter().map(of).sum::<f64>() * 1000.0
}

/// Of all clients.
pub fn open_watches() -> f64 {
    total(text(&api::get("/metrics")), "apiserver_longrunning_requests{")
}

/// Of these processes and the children that they have waited for.
pub fn cpu_milliseconds(pids: &[String]) -> f64 {
    let of = |pid| sum(std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().split(' ').skip(13).take(4));
    pids.iter().map(of).sum::<f64>() * 1000.0 / rustix::param::clock_ticks_per_second() as f64
}

fn total(metrics: &str, series: &str) -> f64 {
    sum(metrics.lines().filter(|line| line.starts_with(series)).filter_map(|line| line.rsplit(' ').next()))
}

fn sum<'a>(numbers: impl Iterator<Item = &'a str>) -> f64 {
    numbers.map(|number| number.trim().parse::<f64>().unwrap()).sum()
}
