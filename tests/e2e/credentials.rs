//! The node's certificates and tokens, against the real API server and signer.

use std::sync::Once;

use crate::harness::agent::Signal;
use crate::harness::*;

const CA: &str = "/etc/kubernetes/pki/ca";
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

/// Leaves in the cluster what `kubeadm init` would for the nodes to come.
pub fn allow_joining() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        sh(&format!(
            "cd $(mktemp -d); sed s/127.0.0.1/{NODE_IP}/ $KUBECONFIG >admin.conf
             {{ cat /etc/kubernetes/kubeadm.yaml; echo ---; grep -v resolvConf $OLDPWD/scripts/kubelet.yaml; }} >all.yaml
             for phase in bootstrap-token 'upload-config all'; do
               kubeadm init phase $phase --config=all.yaml --kubeconfig=admin.conf
             done"
        ));
    });
}

/// `node-a` to itself, with a directory for its credentials.
struct Node {
    dir: String,
    ns: Space,
}

impl Node {
    fn new() -> Self {
        let ns = Space::alone();
        allow_joining();
        Self { dir: sh("mktemp -d"), ns }
    }

    fn sh(&self, script: &str) -> String {
        sh(&format!("cd {}; {script}", self.dir))
    }

    fn write_kubeconfig(&self, name: &str, user: &str) {
        let file = format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
             clusters: [{{name: k, cluster: {{server: 'https://{NODE_IP}:6443', certificate-authority: {CA}.crt}}}}]\n\
             users: [{{name: u, user: {user}}}]\n"
        );
        self.sh(&format!("echo {} >draft; mv draft {name}", quoted(&file)));
    }

    fn write_bootstrap_kubeconfig(&self) {
        self.write_kubeconfig("bootstrap.conf", &format!("{{token: {}}}", sh("kubeadm token create")));
    }

    /// Writes `node.crt` and `node.key`, which hold for so many seconds more.
    fn issue_certificate(&self, seconds: u32) {
        self.sh(&format!(
            "kubeadm kubeconfig user --client-name=system:node:{NODE} --org=system:nodes --validity-period={seconds}s \
               --config=/etc/kubernetes/kubeadm.yaml >issued.conf
             awk '/client-certificate-data/ {{ print $2 }}' issued.conf | base64 -d >node.crt
             awk '/client-key-data/ {{ print $2 }}' issued.conf | base64 -d >node.key"
        ));
        self.write_kubeconfig("node.conf", "{client-certificate: node.crt, client-key: node.key}");
    }

    /// Returns once the API server refuses `node.crt`.
    fn await_expiry(&self) {
        let whoami = format!("kubectl --kubeconfig={}/issued.conf auth whoami", self.dir);
        until("the certificate to expire", || !attempt(&whoami, b"").status.success());
    }

    /// With the flags that kubeadm's drop-in gives.
    fn start(&self, changes: &str) {
        let dir = &self.dir;
        let flags =
            format!("--kubeconfig={dir}/node.conf --bootstrap-kubeconfig={dir}/bootstrap.conf --cert-dir={dir}/pki");
        agent::start(changes, &flags);
    }

    fn restart(&self, changes: &str) {
        agent::stop(Signal::TERM);
        self.start(changes);
    }

    /// A pod's end is seen only if the node can write to the API.
    #[track_caller]
    fn assert_is_in_cluster(&self, pod: &str) {
        assert_eq!(self.ns.output(pod, "run: echo joined"), "joined");
    }
}

fn metric(name: &str) -> f64 {
    wait_for(name, || {
        text(&api::from_node("/metrics")).lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
    })
}

/// What `openssl x509` says of the certificate on port 10250. Empty if there is none.
fn served(options: &str) -> String {
    sh(&format!("openssl s_client -connect {NODE_IP}:10250 </dev/null 2>&1 | openssl x509 -noout {options} || true"))
}

#[test]
fn a_node_joins_with_a_token_and_is_healthy_before_that() {
    let node = Node::new();
    node.write_bootstrap_kubeconfig();
    let outage = cut_off("reject with tcp reset");
    node.restart("");
    drop(outage);
    node.assert_is_in_cluster("joined");
    assert!(node.sh("kubectl --kubeconfig=node.conf auth whoami").contains("system:node:node-a"));
    assert_eq!(
        node.sh("test -L pki/kubelet-client-current.pem; stat -Lc %a pki/*client-current.pem node.conf"),
        "600\n600"
    );
    assert!(metric(r#"rest_client_requests_total{code="201",host="10.99.0.1:6443",method="POST"}"#) > 0.0);

    node.sh("rm bootstrap.conf");
    node.restart("");
    node.assert_is_in_cluster("restarted");
    assert_eq!(node.sh("ls pki | grep -c kubelet-client-2"), "1");
}

#[test]
fn the_client_certificate_is_rotated_without_a_restart() {
    let node = Node::new();
    agent::stop(Signal::TERM);
    node.issue_certificate(15);
    node.start("rotateCertificates: true");
    let pid = agent::pid();
    node.await_expiry();
    node.assert_is_in_cluster("p");
    assert!(metric("kubelet_certificate_manager_client_ttl_seconds") > 86400.0);
    assert_eq!(agent::pid(), pid);
}

#[test]
fn a_node_whose_certificate_expires_joins_again_once_it_has_a_token() {
    let node = Node::new();
    agent::stop(Signal::TERM);
    node.issue_certificate(3);
    node.start("");
    let pid = agent::pid();
    node.await_expiry();
    until("the remedy in the log", || agent::log().contains("put a kubeconfig with a token at --bootstrap-kubeconfig"));
    node.write_bootstrap_kubeconfig();
    node.assert_is_in_cluster("p");
    assert!(node.sh("cat node.conf").contains("kubelet-client-current.pem"));
    assert_eq!(agent::pid(), pid);
}

#[test]
fn a_client_certificate_that_someone_else_renews_is_followed() {
    let node = Node::new();
    node.issue_certificate(1);
    node.await_expiry();
    agent::restart("", &format!("--kubeconfig={}/node.conf", node.dir));
    node.issue_certificate(3600);
    node.assert_is_in_cluster("p");
}

#[test]
fn an_exec_plugin_is_asked_again_after_a_refusal_and_at_expiry() {
    let node = Node::new();
    node.issue_certificate(3600);
    // First a token that is refused, then certificates that are said to last a second.
    let plugin = r#"#!/bin/bash
        cd "$(dirname "$0")"
        echo "$1 $WORD $KUBERNETES_EXEC_INFO" >>calls
        jq -n --rawfile crt node.crt --rawfile key node.key --argjson calls "$(wc -l <calls)" '
          {apiVersion: "client.authentication.k8s.io/v1", kind: "ExecCredential", status: (if $calls == 1 then {token: "stale"}
           else {clientCertificateData: $crt, clientKeyData: $key, expirationTimestamp: (now + 1 | todate)} end)}'"#;
    node.sh(&format!("echo {} >plugin; chmod +x plugin", quoted(plugin)));
    let exec = "{exec: {apiVersion: client.authentication.k8s.io/v1, command: ./plugin, args: ['$a;b'], \
        env: [{name: WORD, value: w}], provideClusterInfo: true, interactiveMode: Never}}";
    node.write_kubeconfig("node.conf", exec);
    node.restart("");
    node.assert_is_in_cluster("p");
    until("a third call", || node.sh("cat calls").lines().count() >= 3);
    let request: Value = node.sh("head -n 1 calls").strip_prefix("$a;b w ").unwrap().parse().unwrap();
    assert_eq!(request["spec"]["cluster"]["server"], "https://10.99.0.1:6443");
}

#[test]
fn a_token_file_is_read_again_after_a_refusal() {
    let node = Node::new();
    let name = &node.ns.name;
    node.sh(&format!(
        "kubectl create clusterrolebinding {name} --clusterrole=cluster-admin --serviceaccount={name}:default; echo stale >token"
    ));
    node.write_kubeconfig("node.conf", "{tokenFile: token}");
    let refusals = agent::log().matches("Unauthorized").count();
    node.restart("");
    until("a refusal", || agent::log().matches("Unauthorized").count() > refusals);
    node.sh(&format!("kubectl -n {name} create token default >draft; mv draft token"));
    node.assert_is_in_cluster("p");
}

#[test]
fn the_serving_certificate_is_self_signed_or_follows_its_files() {
    let node = Node::new();
    assert!(served("-subject -issuer").lines().all(|line| line.ends_with(NODE)) && !served("-subject").is_empty());
    let replace = |name: &str| {
        node.sh(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout key -out crt"
        ))
    };
    replace("first");
    agent::restart(&format!("{{tlsCertFile: {0}/crt, tlsPrivateKeyFile: {0}/key}}", node.dir), "");
    assert!(served("-subject").ends_with("first"));
    node.sh("echo broken >key");
    assert!(served("-subject").ends_with("first"));
    replace("second");
    assert!(served("-subject").ends_with("second"));
}

#[test]
fn the_serving_certificate_is_requested_and_rotated() {
    let node = Node::new();
    let next_request = || {
        wait_for("a request for a serving certificate", || {
            let requests = api::get(REQUESTS);
            let is_open = |one: &&Value| {
                one["spec"]["signerName"] == "kubernetes.io/kubelet-serving" && one["status"] == json!({})
            };
            Some(text(&items(&requests["items"]).iter().find(is_open)?["metadata"]["name"]).to_owned())
        })
    };
    agent::restart("serverTLSBootstrap: true", &format!("--cert-dir={}", node.dir));
    sh(&format!("kubectl certificate deny {}", next_request()));
    assert_eq!(served("-subject"), "");

    // The test signs this one, for no time at all, so that it is due at once.
    let name = next_request();
    node.sh(&format!(
        "kubectl get csr {name} -o jsonpath={{.spec.request}} | base64 -d |
           openssl x509 -req -CA {CA}.crt -CAkey {CA}.key -set_serial 7 -days 0 -copy_extensions copy -out brief"
    ));
    api::patch(&format!("{REQUESTS}/{name}/status"), &json!({"status": {"certificate": node.sh("base64 -w0 brief")}}));
    until("the first certificate", || served("-serial") == "serial=07");

    sh(&format!("kubectl certificate approve {}", next_request()));
    until("the second certificate", || served("-serial") != "serial=07");
    sh(&format!("curl -s --cacert {CA}.crt https://{NODE_IP}:10250/healthz"));
    assert!(served("-ext subjectAltName").contains("DNS:node-a"));
    assert_eq!(metric("kubelet_server_expiration_renew_errors"), 1.0);
    assert_eq!(metric("kubelet_certificate_manager_server_rotation_seconds_count"), 1.0);
    assert!(metric("kubelet_certificate_manager_server_ttl_seconds") > 86400.0);
    node.sh("test -L kubelet-server-current.pem");
}
