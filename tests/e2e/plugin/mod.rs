//! `kubectl keelet`, run by kubectl itself, for a user who has nothing but a kubeconfig and the package's roles.

mod fleet;
mod scale;
mod views;

use std::path::Path;
use std::sync::LazyLock;

use crate::config::HEADER;
use crate::harness::*;

/// Begins a script in which kubectl finds the plugin, and is the user `operator` with all of the package's roles.
static AS_OPERATOR: LazyLock<String> = LazyLock::new(|| {
    let dir = sh("mktemp -d");
    let program = Path::new(KEELET).with_file_name("kubectl-keelet");
    sh(&format!(
        "kubectl apply -f packaging/dynamic-config-rbac.yaml -f packaging/kubectl-keelet-rbac.yaml
         for role in view configure switch; do kubectl create clusterrolebinding operator-$role --clusterrole=keelet-$role --user=operator; done
         kubectl -n keelet-system create rolebinding operator --role=keelet-configure --user=operator
         kubectl -n kube-system create rolebinding operator --role=keelet-switch --user=operator
         kubeadm kubeconfig user --client-name=operator --config=/etc/kubernetes/kubeadm.yaml >{dir}/kubeconfig
         ln -s {0} {dir}/kubectl-keelet; ln -s {0} {dir}/kubectl_complete-keelet",
        program.display()
    ));
    format!("export PATH={dir}:$PATH KUBECONFIG=/none:{dir}/kubeconfig")
});

/// Returns the exit code, and what it prints on both streams.
fn try_plugin(arguments: &str) -> (i32, String) {
    let output = attempt(&format!("{}; kubectl keelet {arguments} 2>&1", *AS_OPERATOR), b"");
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    std::io::Write::write_all(&mut log_file("plugin"), format!("$ kubectl keelet {arguments}\n{said}\n").as_bytes())
        .unwrap();
    (output.status.code().unwrap(), said)
}

#[track_caller]
fn plugin(arguments: &str) -> String {
    let (code, said) = try_plugin(arguments);
    assert_eq!(code, 0, "{arguments}: {said}");
    said
}

#[track_caller]
fn failing_plugin(arguments: &str) -> String {
    let (code, said) = try_plugin(arguments);
    assert_eq!(code, 1, "{arguments}: {said}");
    said
}

#[track_caller]
fn assert_says(said: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| said.contains(part)), "{parts:?} in:\n{said}");
}

#[track_caller]
fn await_saying(arguments: &str, parts: &[&str]) {
    until(&format!("{parts:?} from {arguments}"), || {
        let (_, said) = try_plugin(arguments);
        parts.iter().all(|part| said.contains(part))
    });
}

fn create_config(name: &str, fields: &str) {
    LazyLock::force(&AS_OPERATOR);
    let object = json!({"metadata": {"name": name}, "data": {"kubelet": format!("{HEADER}{fields}")}});
    api::create("/api/v1/namespaces/keelet-system/configmaps", &object);
}

/// A pod that waits for a Secret which does not exist.
const LACKS_A_SECRET: &str =
    "{volumeMounts: [{name: keys, mountPath: /keys}], spec: {volumes: [{name: keys, secret: {secretName: tls}}]}}";
