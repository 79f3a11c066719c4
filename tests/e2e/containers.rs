//! What a container is given: its environment, names, ports and privileges.

use crate::harness::*;

#[test]
fn the_environment_comes_from_every_source() {
    let ns = Space::new();
    ns.create("configmaps", "c", "data: {A: '1', B: '2'}");
    ns.create("secrets", "s", "stringData: {k: sécret}");
    let pod = "
        run: env; echo ARG=$(B)
        resources: {limits: {memory: 64Mi}, requests: {cpu: 10m}}
        envFrom: [{configMapRef: {name: c}}, {configMapRef: {name: c}, prefix: P_}]
        env:
        - {name: B, value: mine}
        - {name: BOTH, value: $(P_A)-$(B)-$$(B)-$(NOPE)}
        - {name: S, valueFrom: {secretKeyRef: {name: s, key: k}}}
        - {name: OPTIONAL, valueFrom: {configMapKeyRef: {name: absent, key: k, optional: true}}}
        - {name: HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
        - {name: CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}";
    let output = ns.output("p", pod);
    let wanted = "A=1 B=mine P_B=2 BOTH=1-mine-$(B)-$(NOPE) S=sécret HOST=10.99.0.1 MEMORY=64 CPU=1 ARG=mine \
                  KUBERNETES_SERVICE_HOST=10.96.0.1 KUBERNETES_PORT=tcp://10.96.0.1:443";
    for line in wanted.split_whitespace() {
        assert!(output.lines().any(|found| found == line), "{line} is not in {output}");
    }
    assert!(!output.contains("OPTIONAL"));
}

#[test]
fn a_missing_key_is_waited_for() {
    let ns = Space::new();
    ns.pod("p", "env: [{name: A, valueFrom: {configMapKeyRef: {name: late, key: k}}}]");
    assert_eq!(ns.waiting("p", "CreateContainerConfigError"), "configmap \"late\" not found");
    ns.create("configmaps", "late", "data: {k: v}");
    ns.ready("p");
    assert_eq!(ns.exec("p", "echo $A"), "v");
}

#[test]
fn hosts_and_resolver_follow_the_spec() {
    let ns = Space::new();
    let pod = "
        run: hostname; cat /etc/hosts /etc/resolv.conf
        spec:
          hostname: h
          subdomain: d
          hostAliases: [{ip: 10.99.0.9, hostnames: [one, two]}]
          dnsConfig: {options: [{name: ndots, value: '2'}]}";
    let output = ns.output("p", pod);
    let domain = format!("{}.svc.cluster.local", ns.name);
    let search = format!("search {domain} svc.cluster.local cluster.local host.example\n");
    let own = format!("\th.d.{domain}\th\n");
    for part in
        ["h\n# Kubernetes-managed", &own, "10.99.0.9\tone\ttwo", "nameserver 10.96.0.10", &search, "options ndots:2"]
    {
        assert!(output.contains(part), "{part} is not in {output}");
    }
}

#[test]
fn a_pod_on_the_host_network_has_the_nodes_names() {
    let ns = Space::new();
    assert_eq!(ns.run("p", "spec: {hostNetwork: true}")["status"]["podIP"], NODE_IP);
    assert_eq!(ns.exec("p", "hostname; grep nameserver /etc/resolv.conf"), "node-a\nnameserver 10.99.0.53");
}

#[test]
fn a_host_port_is_reached_from_outside_and_given_once() {
    let ns = Space::new();
    let port = "ports: [{containerPort: 8080, hostPort: 18080}]";
    ns.run("p", &format!("{{run: '{WEB}', {port}}}"));
    until("the answer", || sh("ip netns exec outside curl -s -m 3 10.99.0.1:18080 || true") == "p");
    ns.pod("clash", &format!("{{{port}, spec: {{nodeName: {NODE}}}}}"));
    assert_eq!(ns.ended("clash")["status"]["reason"], "NodePorts");
}

#[test]
fn the_security_context_is_applied() {
    let pod = "
        run: id -u; id -G; touch /tmp/x 2>&1; grep -E 'CapBnd|NoNewPrivs|Seccomp:' /proc/1/status; cat /proc/sys/net/ipv4/ip_local_port_range
        securityContext:
          {runAsUser: 1001, readOnlyRootFilesystem: true, allowPrivilegeEscalation: false,
           capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}
        spec:
          securityContext:
            {runAsUser: 5, runAsGroup: 20, supplementalGroups: [30], seccompProfile: {type: RuntimeDefault},
             sysctls: [{name: net.ipv4.ip_local_port_range, value: 2000 3000}]}";
    let wanted = "1001\n20 30\ntouch: /tmp/x: Read-only file system\nCapBnd:\t0000000000000400\nNoNewPrivs:\t1\nSeccomp:\t2\n2000\t3000";
    assert_eq!(Space::new().output("p", pod), wanted);
}

#[test]
fn a_seccomp_profile_of_the_node_is_applied() {
    let ns = Space::new();
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]});
    sh(&format!("mkdir -p /var/lib/kubelet/seccomp; echo '{profile}' >/var/lib/kubelet/seccomp/no-mkdir.json"));
    let pod = "{run: '! mkdir /tmp/d', securityContext: {seccompProfile: {type: Localhost, localhostProfile: no-mkdir.json}}}";
    assert!(ns.output("p", pod).contains("Operation not permitted"));
}

#[test]
fn privileges_and_namespaces_are_only_given_when_asked_for() {
    let ns = Space::new();
    let look = "run: 'cat /proc/1/comm; ls /dev/kmsg /dev/loop-control 2>/dev/null | grep -q . && echo devices; true'";
    assert_eq!(ns.output("plain", look), "sh");
    let shared = format!("{{{look}, securityContext: {{privileged: true}}, spec: {{shareProcessNamespace: true}}}}");
    assert_eq!(ns.output("privileged", &shared), "tini\ndevices");
}

#[test]
fn run_as_non_root_refuses_a_root_image() {
    let ns = Space::new();
    ns.pod("p", "securityContext: {runAsNonRoot: true}");
    assert!(ns.waiting("p", "CreateContainerConfigError").contains("image will run as root"));
}

/// containerd 1 would drop the request without a word. containerd 2 honours it if its runc is 1.2 or later.
#[test]
fn a_user_namespace_is_given_or_refused_but_never_dropped() {
    let ns = Space::new();
    ns.pod("p", "{run: cat /proc/self/uid_map, spec: {hostUsers: false, restartPolicy: Never}}");
    if api::node()["status"]["runtimeHandlers"][0]["features"]["userNamespaces"] != true {
        ns.event("FailedCreatePodSandBox", "hostUsers: false needs a runtime that supports user namespaces");
    } else {
        ns.ended("p");
        assert!(ns.logs("p", "").ends_with(" 65536\n"));
    }
}
