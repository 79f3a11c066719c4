//! A node in one proxy mode, with the network of `network.sh` around it.

use std::net::{IpAddr, SocketAddr};

use crate::harness::*;

pub const CONFIG: &str = "/run/proxy.json";

pub const POD_A: &str = "10.244.200.2";
pub const POD_B: &str = "10.244.201.2";
pub const CLIENT: &str = "198.51.100.2";
/// The node's address towards pod a, and so the source of what it masqueraded.
pub const MASQUERADED: &str = "10.244.200.1";

pub struct Rig {
    pub ns: Space,
    pub mode: &'static str,
    pub node_ip: &'static str,
}

impl Rig {
    pub fn on_host(mode: &'static str) -> Self {
        Self { ns: Space::alone(), mode, node_ip: NODE_IP }.set_up()
    }

    pub fn in_guest(mode: &'static str) -> Self {
        Self { ns: Space::in_guest_of_idle_cluster(), mode, node_ip: guest::IP }.set_up()
    }

    fn set_up(self) -> Self {
        self.run(include_str!("network.sh"));
        self.restart("");
        self
    }

    fn is_guest(&self) -> bool {
        self.ns.node == guest::NAME
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        if self.is_guest() { guest::run(script) } else { sh(script) }
    }

    pub fn log(&self) -> String {
        if self.is_guest() { self.run("journalctl -u agent -o cat") } else { agent::log() }
    }

    /// Restarts the agent with this YAML laid over the proxier's usual configuration.
    pub fn launch(&self, changes: &str) {
        // Frequent checks would take much of the emulated machine's time.
        let sync_period = if self.is_guest() { "40s" } else { "2s" };
        let quick = json!({"mode": self.mode, self.mode: {"syncPeriod": sync_period, "minSyncPeriod": "1ms"}});
        let config = merged(merged(yaml(include_str!("../../../scripts/proxy.yaml")), quick), yaml(changes));
        self.run(&format!("echo {} >{CONFIG}", quoted(&config.to_string())));
        self.restart_agent(&format!("--proxy-config={CONFIG}"));
    }

    pub fn restart_agent(&self, flags: &str) {
        if self.is_guest() { guest::restart_agent("", flags) } else { agent::restart("", flags) }
    }

    pub fn restart(&self, changes: &str) {
        self.launch(changes);
        self.await_rules();
    }

    pub fn await_rules(&self) {
        until("the proxier's first sync", || self.health("10256/healthz").0 == 200);
    }

    pub fn health(&self, port_and_path: &str) -> (u16, Value) {
        let (code, body) = api::call("GET", &format!("http://{}:{port_and_path}", self.node_ip), &Value::Null);
        (code, body.parse().unwrap_or_default())
    }

    /// The value of the first sample that begins so, after `kubeproxy_`.
    pub fn metric(&self, name: &str) -> f64 {
        let all = self.run("curl -s 127.0.0.1:10249/metrics");
        let sample = all.lines().find(|line| line.starts_with(&format!("kubeproxy_{name}")));
        sample.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or(0.0)
    }

    /// The Service `s`, with a port 80 for each protocol and the echo on 81. Returns its spec.
    pub fn service(&self, spec: &str) -> Value {
        let spec = merged(json!({"ports": ports(80)}), yaml(spec));
        self.ns.create("services", "s", &json!({"spec": spec}).to_string())["spec"].take()
    }

    pub fn change(&self, spec: &str) -> Value {
        self.ns.patch("services", "s", &format!("spec: {spec}"))["spec"].take()
    }

    pub fn balance_at(&self, ingress: &str) {
        let status = yaml(&format!("status: {{loadBalancer: {{ingress: {ingress}}}}}"));
        api::patch(&format!("{}/status", self.ns.path("services", "s")), &status);
    }

    /// Gives `s` these endpoints in both families: a pod's name and then, after a space, any fields.
    pub fn serve_from(&self, pods: &[&str]) {
        for (family, [a, b]) in [("IPv4", [POD_A, POD_B]), ("IPv6", ["fd44:0:0:a::2", "fd44:0:0:b::2"])] {
            let endpoint = |pod: &&str| {
                let usual = json!({"addresses": [if pod.starts_with('a') { a } else { b }], "nodeName": self.ns.node});
                merged(usual, yaml(&pod[1..]))
            };
            let endpoints: Value = pods.iter().map(endpoint).collect();
            self.slice(
                &family.to_lowercase(),
                json!({"addressType": family, "ports": ports(8080), "endpoints": endpoints}),
            );
        }
    }

    pub fn slice(&self, name: &str, fields: Value) {
        let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": "s"}});
        let slice = merged(json!({"metadata": metadata, "addressType": "IPv4"}), fields);
        let kind = "discovery.k8s.io/v1/endpointslices";
        if api::call("PUT", &self.ns.path(kind, name), &slice).0 != 200 {
            api::create(&self.ns.path(kind, ""), &slice);
        }
    }

    /// Deletes the Service and waits for its rules to go, lest they answer for the next one at the same address.
    pub fn clear(&self) {
        until("the deletion of the Service", || self.delete_objects());
        until("the removal of its rules", || {
            let rules = self.rules();
            let traces = [&format!("{}/s", self.ns.name), POD_A, POD_B, "192.0.2.", "2001:db8:1:"];
            !traces.iter().any(|trace| rules.contains(trace))
        });
    }

    fn delete_objects(&self) -> bool {
        let delete = |kind| api::call("DELETE", &self.ns.path(kind, ""), &Value::Null).0;
        ["services", "discovery.k8s.io/v1/endpointslices"].map(delete) == [200, 200]
    }

    /// `a 10.0.0.1` for the pod that answered and the source that it saw, or `refused`, or `dropped`.
    /// `from` is `node`, `client`, `pod-a` or `pod-b`, and `target` is socat's, as in `TCP:10.96.0.1:80`.
    pub fn probe(&self, from: &str, target: &str) -> String {
        let enter = if from == "node" { String::new() } else { format!("ip netns exec {from}") };
        // A refusal that comes back within `connect` counts only when it is repeated, a second later.
        let wait = if self.is_guest() { 3.0 } else { 1.4 };
        let socat = match target.starts_with("UDP") {
            true => format!("echo | {enter} socat -t{wait} - '{target}'"),
            false => format!("{enter} socat -T9 -u '{target},connect-timeout={wait}' -"),
        };
        let output = self.run(&format!("{socat} 2>&1 || true"));
        let greeting = output
            .split_once(' ')
            .and_then(|(name, peer)| Some((name, peer.trim_matches(['[', ']']).parse::<IpAddr>().ok()?)));
        match greeting {
            Some((name, peer)) => format!("{name} {}", peer.to_canonical()),
            None if output.contains("refused") => "refused".into(),
            None if output.is_empty() || output.contains("timed out") => "dropped".into(),
            None => output,
        }
    }

    /// Waits until a probe's outcome begins with `wanted`.
    #[track_caller]
    pub fn expect(&self, from: &str, target: &str, wanted: &str) {
        let mut last = String::new();
        until(&format!("{wanted:?} from {from} to {target}"), || {
            let outcome = self.probe(from, target);
            if outcome != last && !outcome.starts_with(wanted) {
                eprintln!("from {from} to {target}: {outcome}, and not yet {wanted}");
            }
            last = outcome;
            last.starts_with(wanted)
        });
    }

    /// The pods that answer a number of the client's connections, as in `ab`.
    pub fn answering(&self, target: &str, count: u32) -> String {
        let each = format!("for _ in $(seq {count}); do socat -u '{target},connect-timeout=5' - || echo x; done");
        self.run(
            &format!("ip netns exec client sh -c \"{each}\" 2>/dev/null | cut -c1 | sort -u | tr -d '\\n'")
                .replace("$(", "\\$("),
        )
    }

    /// All that any mode has written.
    pub fn rules(&self) -> String {
        self.run("iptables-save; ip6tables-save; nft list ruleset 2>&1; ipset save; ip addr; ipvsadm -Sn 2>&1 || true")
    }
}

fn ports(first: u16) -> Value {
    let ports = [("tcp", "TCP", first), ("udp", "UDP", first), ("sctp", "SCTP", first), ("echo", "TCP", first + 1)];
    ports.map(|(name, protocol, port)| json!({"name": name, "protocol": protocol, "port": port})).into()
}

/// A target for [`Rig::probe`].
pub fn at(protocol: &str, ip: &str, port: impl Into<Value>) -> String {
    let address = SocketAddr::new(ip.parse().unwrap(), port.into().to_string().parse().unwrap());
    format!("{protocol}{}:{address}", if address.is_ipv6() { "6" } else { "4" })
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.is_guest() {
            eprintln!(
                "{:.20000}",
                String::from_utf8_lossy(&attempt("iptables-save; nft list table ip kube-proxy", b"").stdout)
            );
        }
        self.delete_objects();
        let script = "for name in pod-a pod-b client; do ip netns pids $name | xargs -r kill || true; ip link del v$name; ip netns del $name; done";
        if self.is_guest() { drop(guest::attempt(script)) } else { drop(attempt(script, b"")) }
    }
}
