//! The Node object, its lease, and the agent's start.

use crate::harness::*;

#[test]
fn the_node_describes_its_machine() {
    let ns = Space::new();
    ns.run("p", "");
    let node = api::node();
    let labels = &node["metadata"]["labels"];
    let status = &node["status"];
    assert_eq!((text(&labels["kubernetes.io/hostname"]), text(&labels["kubernetes.io/os"])), (NODE, "linux"));
    assert_eq!(
        status["addresses"],
        json!([{"type": "InternalIP", "address": NODE_IP}, {"type": "Hostname", "address": NODE}])
    );
    assert_eq!(
        (text(&status["capacity"]["cpu"]), text(&status["capacity"]["pods"])),
        (sh("getconf _NPROCESSORS_ONLN").as_str(), "250")
    );
    assert_ne!(status["capacity"]["memory"], status["allocatable"]["memory"]);
    assert_eq!(status["nodeInfo"]["kernelVersion"], sh("uname -r"));
    assert!(text(&status["nodeInfo"]["kubeletVersion"]).starts_with("v1.34.3+keelet."));
    assert_eq!(status["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);
    for kind in ["MemoryPressure", "DiskPressure", "PIDPressure"] {
        assert_eq!(condition(&node, kind)["status"], "False");
    }
    for reason in ["Starting", "NodeHasSufficientMemory", "NodeAllocatableEnforced", "NodeReady"] {
        until(reason, || find_event("default", reason, "").is_some());
    }
    until("the list of images", || api::node()["status"]["images"].to_string().contains(IMAGE));
    until("the pod CIDR", || agent::log().contains("gave the runtime the pod CIDRs"));
}

#[test]
fn the_lease_is_owned_and_renewed_and_made_again() {
    let _ns = Space::new();
    let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/node-a";
    let after = |old: &Value| {
        let is_new = |lease: &Value| lease.is_object() && lease["spec"]["renewTime"] != old["spec"]["renewTime"];
        let lease = wait_for("a renewal", || Some(api::get(path)).filter(is_new));
        assert_eq!(
            (text(&lease["spec"]["holderIdentity"]), &lease["spec"]["leaseDurationSeconds"]),
            (NODE, &json!(40))
        );
        assert_eq!(lease["metadata"]["ownerReferences"][0]["uid"], api::node()["metadata"]["uid"]);
        lease
    };
    let renewed = after(&after(&Value::Null));
    api::delete(path);
    assert_ne!(after(&renewed)["metadata"]["uid"], renewed["metadata"]["uid"]);
}

#[test]
fn the_version_is_kubeadms_when_called_as_kubelet() {
    let version = format!("v1.34.3+keelet.{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(sh(&format!("{KEELET} --version")), format!("keelet {version}"));
    assert_eq!(sh(&format!("exec -a /usr/bin/kubelet {KEELET} --version")), format!("Kubernetes {version}"));
}

#[test]
fn a_start_that_cannot_work_names_its_cause() {
    let _ns = Space::new();
    let elsewhere = "--port=10350 --healthz-port=0 --fail-swap-on=false";
    let cases = [
        ("--max-pods=many".into(), "--max-pods: \"many\" is not a whole number"),
        ("--config=/no/such/file".into(), "/no/such/file: No such file"),
        ("".into(), "cannot listen on 0.0.0.0:10250"),
        (format!("{elsewhere} --kubeconfig=/no/such/file"), "/no/such/file"),
        (format!("{elsewhere} --authorization-mode=Webhook"), "webhooks need an API server"),
        (format!("{elsewhere} --client-ca-file=/etc/passwd"), "/etc/passwd: there is no PEM certificate"),
    ];
    for (flags, cause) in cases {
        let output = attempt(&format!("timeout 60 {KEELET} {flags}"), b"");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && errors.contains(cause), "{flags}: {errors}");
    }
}

#[test]
fn a_new_node_registers_with_its_labels_taints_and_cloud_provider() {
    let ns = Space::alone();
    let path = api::node_path("node-c");
    let kubeconfig = "/etc/kubernetes/node-c.conf";
    sh(&format!(
        "kubeadm kubeconfig user --client-name=system:node:node-c --org=system:nodes --config=/etc/kubernetes/kubeadm.yaml >{kubeconfig}"
    ));
    let _node = Afterwards("kubectl delete node node-c".into());
    let flags = "--hostname-override=Node-C --node-labels=a=1 --node-labels=b=2 --register-with-taints=k=v:NoSchedule \
                 --cloud-provider=external --provider-id=cloud://c --node-ip=fd99::1,10.99.0.1 --logging-format=json";
    agent::restart("", &format!("{flags} --kubeconfig={kubeconfig}"));
    let node = wait_for("the Node", || Some(api::get(&path)).filter(|node| holds(node, "Ready")));
    let metadata = &node["metadata"];
    let taints = node["spec"]["taints"].to_string();
    assert_eq!(
        json!([metadata["labels"]["a"], metadata["labels"]["b"], node["spec"]["providerID"]]),
        json!(["1", "2", "cloud://c"])
    );
    assert!(taints.contains(r#""key":"k""#) && taints.contains("node.cloudprovider.kubernetes.io/uninitialized"));
    assert_eq!(metadata["annotations"]["alpha.kubernetes.io/provided-node-ip"], "fd99::1,10.99.0.1");

    // The cloud controller's addresses stand, and pods get them.
    let pod = json!({"spec": {"nodeName": "node-c", "nodeSelector": null, "hostNetwork": true}});
    api::create(&ns.path("pods", ""), &merged(ns.manifest("p", ""), pod));
    assert_eq!(ns.ready("p")["status"]["hostIPs"], json!([{"ip": "fd99::1"}, {"ip": NODE_IP}]));
    let addresses = json!([{"type": "InternalIP", "address": NODE_IP}, {"$patch": "replace"}]);
    api::patch(&format!("{path}/status"), &json!({"status": {"addresses": addresses}}));
    ns.wait("p", "the new address", |pod| pod["status"]["hostIPs"] == json!([{"ip": NODE_IP}]));
    assert!(agent::log().lines().any(|line| line.parse::<Value>().is_ok_and(|entry| entry["node"] == "node-c")));
    ns.remove("p");
}

#[test]
fn both_address_families_and_pressure_are_reported() {
    let _ns = Space::alone();
    agent::restart(
        "evictionSoft: {pid.available: 99.99%}\nevictionSoftGracePeriod: {pid.available: 1h}",
        "--node-ip=10.99.0.1,fd99::1",
    );
    until("the pressure", || holds(&api::node(), "PIDPressure"));
    assert_eq!(api::node()["status"]["addresses"][1], json!({"type": "InternalIP", "address": "fd99::1"}));
    until("its event", || find_event("default", "NodeHasInsufficientPID", "").is_some());
}

#[test]
fn a_status_that_the_node_controller_has_changed_is_put_right() {
    let _ns = Space::alone();
    let unknown = json!({"status": {"conditions": [{"type": "DiskPressure", "status": "Unknown"}]}});
    api::patch(&format!("{}/status", api::node_path(NODE)), &unknown);
    until("the repair", || condition(&api::node(), "DiskPressure")["status"] == "False");
}

#[test]
fn without_a_pod_network_only_pods_on_the_hosts_start() {
    let ns = Space::alone();
    sh("mv /etc/cni/net.d/10-pods.conflist /etc/cni");
    // containerd notices a write, but not a file that is moved in.
    let network = Afterwards("cp /etc/cni/10-pods.conflist /etc/cni/net.d".into());
    until("a node that is not Ready", || {
        text(&condition(&api::node(), "Ready")["message"]).contains("network not ready")
    });
    ns.pod("late", "spec: {nodeName: node-a}");
    ns.run("host", "spec: {nodeName: node-a, hostNetwork: true}");
    ns.event("NetworkNotReady", "");
    assert_eq!(ns.get("pods", "late")["status"]["phase"], "Pending");
    drop(network);
    ns.ready("late");
}

#[test]
fn the_api_server_is_reached_through_a_proxy_unless_its_network_is_exempt() {
    let ns = Space::alone();
    let command = |exempt: &str| {
        format!(
            "env HTTPS_PROXY=http://127.0.0.1:18083 NO_PROXY={exempt} {KEELET} --config={} {}",
            agent::CONFIG,
            agent::IN_CLUSTER
        )
    };
    agent::stop(agent::Signal::TERM);
    agent::launch("", &command("example.com,10.99.0.0/24"));
    assert_eq!(ns.output("direct", "run: echo up"), "up");

    agent::stop(agent::Signal::TERM);
    let tunnel = r#"read -r line; echo "$line" >>$0.log; while read -r line && [ ${#line} -gt 1 ]; do :; done
        printf 'HTTP/1.1 200 OK\r\n\r\n'; exec busybox nc 127.0.0.1 6443"#;
    std::fs::write("/run/tunnel", tunnel).unwrap();
    let proxy = sh("busybox nc -ll -p 18083 -e sh /run/tunnel >/dev/null 2>&1 & echo $!");
    let _proxy = Afterwards(format!("kill {proxy}"));
    agent::launch("", &command("10.98.0.0/24"));
    assert_eq!(ns.output("proxied", "run: echo up"), "up");
    assert!(sh("cat /run/tunnel.log").starts_with("CONNECT 10.99.0.1:6443"));
}
