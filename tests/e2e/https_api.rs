//! Port 10250: logs, streams, and who may use them.

use crate::harness::*;

/// The status of a request. `options` are curl's.
fn code(route: &str, options: &str) -> String {
    sh(&format!("curl -sk -m 60 -o /dev/null -w '%{{http_code}}' {options} 'https://{NODE_IP}:10250{route}'"))
}

fn certificate(name: &str) -> String {
    format!("--cert /etc/kubernetes/pki/{name}.crt --key /etc/kubernetes/pki/{name}.key")
}

#[test]
fn logs_take_every_option() {
    let ns = Space::new();
    let uid = ns.finish("p", "run: echo a; sleep .3; echo b >&2; sleep .3; echo c")["metadata"]["uid"].take();
    let cases = [
        ("", "a\nb\nc\n"),
        ("tailLines=2", "b\nc\n"),
        ("tailLines=0", ""),
        ("limitBytes=3", "a\nb"),
        ("sinceSeconds=9999&follow=true", "a\nb\nc\n"),
        ("sinceTime=2200-01-01T00:00:00Z", ""),
    ];
    for (query, wanted) in cases {
        assert_eq!(ns.logs("p", query), wanted, "{query}");
    }
    let stamped = ns.logs("p", "timestamps=true&tailLines=1");
    assert!(stamped.strip_suffix(" c\n").unwrap().parse::<jiff::Timestamp>().is_ok());
    assert!(ns.logs("p", "previous=true").contains("previous terminated container"));
    let file = sh(&format!("readlink /var/log/containers/p_{}_main-*.log", ns.name));
    assert_eq!(file, format!("/var/log/pods/{}_p_{}/main/0.log", ns.name, text(&uid)));
}

#[test]
fn a_follower_gets_long_lines_whole_and_ends_with_the_container() {
    let ns = Space::new();
    ns.run("p", r"{run: 'until [ -e /tmp/go ]; do sleep .1; done; sleep 1; head -c 100000 /dev/zero | tr \\0 x; echo', spec: {restartPolicy: Never}}");
    ns.exec("p", "touch /tmp/go");
    assert_eq!(ns.logs("p", "follow=true"), "x".repeat(100_000) + "\n");
}

#[test]
fn exec_carries_streams_and_the_exit_code_over_both_protocols() {
    let ns = Space::new();
    ns.run("p", "");
    for websockets in [true, false] {
        let exec = format!("KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} kubectl -n {} exec -i p --", ns.name);
        let output = attempt(&format!("{exec} sh -c 'wc -c; echo oops >&2; exit 9'"), &[b'x'; 300_000]);
        assert_eq!((output.status.code(), output.stdout.as_slice()), (Some(9), b"300000\n".as_slice()));
        assert!(output.stderr.starts_with(b"oops\n"));
    }
    assert!(sh(&format!("script -qec 'kubectl -n {} exec -it p -- tty' /dev/null", ns.name)).contains("/dev/pts/"));
}

#[test]
fn attach_reaches_the_containers_input() {
    let ns = Space::new();
    ns.run("p", "{run: read line; echo got $line; sleep 1, stdin: true, spec: {restartPolicy: Never}}");
    ns.kubectl("attach -i p <<<hello");
    until("the echo", || ns.logs("p", "") == "got hello\n");
}

#[test]
fn a_port_is_forwarded() {
    let ns = Space::new();
    ns.run("p", &format!("{{run: '{WEB}', readinessProbe: {{tcpSocket: {{port: 8080}}}}}}"));
    let tunnel = ns.kubectl("port-forward p 18084:8080 >/dev/null 2>&1 & echo $!");
    let _tunnel = Afterwards(format!("kill {tunnel}"));
    for _ in 0..3 {
        until("the page", || fetch("127.0.0.1:18084") == "p");
    }
}

#[test]
fn a_checkpoint_is_asked_of_the_runtime_for_a_container_that_exists() {
    let ns = Space::new();
    ns.run("p", "");
    let post = |rest: &str| {
        api::call("POST", &format!("{}/proxy/checkpoint/{}/{rest}", api::node_path(NODE), ns.name), &Value::Null)
    };
    assert_eq!([post("q/main").0, post("p/other").0, post("p/main?timeout=soon").0], [404, 404, 400]);
    // The cluster's runtime has no CRIU.
    let (code, message) = post("p/main?timeout=200");
    assert!(code == 500 && message.contains("CheckpointContainer failed"), "{code} {message}");
    assert_eq!(sh("stat -c %a /var/lib/kubelet/checkpoints"), "700");
}

#[test]
fn a_checkpoint_holds_the_memory_of_a_container_that_goes_on_running() {
    let ns = Space::in_guest();
    let id =
        main_status(&ns.run("p", "run: word=$(echo needle | tr a-z A-Z); while :; do sleep 600; done"))["containerID"]
            .clone();
    let route = format!("{}/proxy/checkpoint/{}/p/main", api::node_path(guest::NAME), ns.name);
    let archive = api::create(&route, &Value::Null)["items"][0].take();
    guest::run(&format!("tar -xOf {} --wildcards '*checkpoint/pages-*.img' | grep -ac NEEDLE", text(&archive)));
    assert_eq!(guest::run(&format!("stat -c %a {}", text(&archive))), "600");
    assert_eq!(ns.exec("p", "echo alive"), "alive");
    assert_eq!(main_status(&ns.ready("p"))["containerID"], id);
}

#[test]
fn pods_and_configuration_are_shown() {
    let ns = Space::new();
    let uid = ns.run("p", "")["metadata"]["uid"].take();
    let pods = api::from_node("/pods");
    assert_eq!(
        items(&pods["items"]).iter().find(|pod| pod["metadata"]["uid"] == uid).unwrap()["status"]["phase"],
        "Running"
    );
    let config = api::from_node("/configz")["kubeletconfig"].take();
    assert_eq!((&config["maxPods"], &config["containerLogMaxSize"]), (&json!(250), &json!("10Mi")));
    assert_eq!(api::from_node("/healthz"), "ok");
}

#[test]
fn strangers_stay_out_and_users_get_what_their_role_allows() {
    let ns = Space::new();
    let dir = tempfile::tempdir().unwrap();
    let bearer = |token: &str| format!("-H 'Authorization: Bearer {token}'");
    let nobody = bearer(&ns.kubectl("create token default"));
    let dir = dir.path().display();
    sh(&format!(
        "openssl req -x509 -newkey ed25519 -nodes -subj /O=system:masters/CN=me -keyout {dir}/key -out {dir}/crt"
    ));
    let self_made = format!("--cert {dir}/crt --key {dir}/key");
    for route in ["/pods", "/configz", "/metrics", "/containerLogs/a/b/c", "/exec/a/b/c", "/no/such/route"] {
        let callers = ["", &bearer("nonsense"), &self_made, &nobody, &certificate("apiserver-kubelet-client")];
        assert_eq!(callers.map(|caller| code(route, caller)), ["401", "401", "401", "403", "403"], "{route}");
    }
    assert_eq!(["/pods", "/no/such/route"].map(|route| code(route, &certificate("admin"))), ["200", "404"]);

    ns.create("serviceaccounts", "reader", "");
    ns.kubectl(&format!("create clusterrole {} --verb=get --resource=nodes/pods", ns.name));
    ns.kubectl(&format!("create clusterrolebinding {0} --clusterrole={0} --serviceaccount={0}:reader", ns.name));
    let reader = bearer(&ns.kubectl("create token reader"));
    until("the role to apply", || code("/pods", &reader) == "200");
    for route in ["/configz", "/exec/a/b/c", "/podsx"] {
        assert_eq!(code(route, &reader), "403", "{route}");
    }
    assert_eq!(code("/pods/../configz", &format!("--path-as-is {reader}")), "404");
}

#[test]
fn tls_and_routes_follow_the_configuration() {
    let _ns = Space::alone();
    let open = "authentication: {anonymous: {enabled: true}}, authorization: {mode: AlwaysAllow}";
    agent::restart(&format!("{{{open}, enableDebuggingHandlers: false, tlsMinVersion: VersionTLS13}}"), "");
    assert_eq!(["/pods", "/exec/a/b/c", "/configz"].map(|route| code(route, "")), ["200", "405", "405"]);
    assert_eq!(code("/pods", "-H 'Authorization: Bearer nonsense'"), "401");
    assert!(!attempt(&format!("curl -sk --tls-max 1.2 https://{NODE_IP}:10250/healthz"), b"").status.success());
}

#[test]
fn exec_takes_an_argument_of_100_000_bytes() {
    let ns = Space::new();
    ns.run("p", "");
    assert_eq!(ns.kubectl("exec p -- sh -c 'echo ${#0}' $(printf %0100000d 0)"), "100000");
}

#[test]
fn every_form_of_certificate_counts_but_only_from_the_clusters_authority() {
    let _ns = Space::new();
    let dir = sh("mktemp -d");
    let impostor = "-subj /CN=kubernetes -newkey rsa:2048 -keyout ca.key -out ca.crt";
    sh(&format!("cd {dir}; openssl req -x509 -nodes {impostor}"));
    for (key, extensions) in [
        ("rsa:2048", ""),
        ("ec -pkeyopt ec_paramgen_curve:P-521", "-extfile <(echo extendedKeyUsage=clientAuth)"),
        ("ed25519", "-extfile <(echo basicConstraints=CA:TRUE)"),
    ] {
        sh(&format!(
            "cd {dir}; openssl req -new -nodes -subj /O=system:masters/CN=me -newkey {key} -keyout key -out csr"
        ));
        for (authority, days, wanted) in
            [("/etc/kubernetes/pki", 1, "200"), ("/etc/kubernetes/pki", -1, "401"), (".", 1, "401")]
        {
            let issuer = format!("-CA {authority}/ca.crt -CAkey {authority}/ca.key -set_serial 1 -days {days}");
            sh(&format!("cd {dir}; openssl x509 -req -in csr {issuer} {extensions} -out crt"));
            assert_eq!(code("/healthz", &format!("--cert {dir}/crt --key {dir}/key")), wanted, "{key} {issuer}");
            let old_tls = code("/healthz", &format!("--tls-max 1.2 --cert {dir}/crt --key {dir}/key"));
            assert_eq!(old_tls, wanted, "{key} {issuer}");
        }
    }
}

#[test]
fn without_a_file_the_api_is_closed() {
    let _ns = Space::alone();
    agent::stop(agent::Signal::TERM);
    let flags = "--fail-swap-on=false --oom-score-adj=0 --client-ca-file=/etc/kubernetes/pki/ca.crt";
    agent::launch("", &format!("{KEELET} {} {flags}", agent::IN_CLUSTER));
    agent::await_health();
    let callers = ["", &certificate("apiserver-kubelet-client"), &certificate("admin")];
    assert_eq!(callers.map(|caller| code("/healthz", caller)), ["401", "403", "200"]);
}
