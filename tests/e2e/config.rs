//! Local configuration: `keelet config`, and the flags that concern the process.

use std::fs;

use crate::harness::*;

pub const HEADER: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

/// The exit code and both streams of `keelet config`, run by `nobody` in a directory with these files.
fn keelet_config(files: &[(&str, &str)], flags: &str) -> (Option<i32>, Value, String) {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    // The binary and the directory may lie where only root can go, so both are opened first.
    let script = format!(
        "cd {}; chmod 755 .; exec setpriv --reuid=65534 --regid=65534 --clear-groups /proc/self/fd/3 config {flags} 3<{KEELET}",
        dir.path().display()
    );
    let output = attempt(&script, b"");
    let printed = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code(), printed, String::from_utf8_lossy(&output.stderr).trim().into())
}

#[test]
fn keelet_config_reads_what_kubeadm_writes_and_its_own_output() {
    let defaults = sh("kubeadm config print init-defaults --component-configs KubeletConfiguration");
    let files = [("config.yaml", defaults.rsplit("---\n").next().unwrap())];
    let (code, effective, warnings) = keelet_config(&files, "--config=config.yaml --max-pods=7 --kubeconfig=/no/such");
    assert_eq!((code, warnings.as_str()), (Some(0), ""));
    assert_eq!([&effective["maxPods"], &effective["syncFrequency"]], [&json!(7), &json!("1m0s")]);
    let again = keelet_config(&[("again.json", &effective.to_string())], "--config=again.json");
    assert_eq!(again, (code, effective, warnings));
}

#[test]
fn keelet_config_names_file_line_and_field() {
    let drop_in = format!("{HEADER}authorization:\n  mode: Open\n");
    let files = [("config.yaml", HEADER), ("10.conf", &drop_in), ("kube", "clusters: 1")];
    for (flags, wanted) in [
        ("--config=config.yaml --config-dir=.", "keelet: ./10.conf, line 4: authorization.mode: unknown variant"),
        ("--kubeconfig=kube", "keelet: kube, line 1: clusters: invalid type"),
        ("--max-pod=1", "error: unexpected argument '--max-pod'"),
    ] {
        let (code, printed, complaint) = keelet_config(&files, flags);
        assert_eq!((code, printed), (Some(1), Value::Null));
        assert!(complaint.starts_with(wanted), "{complaint}");
    }
}

#[test]
fn every_flag_and_gate_of_upstream_is_known() {
    let flags = sh("kubelet --help | grep -oP '^ +(-., )?\\K--[\\w-]+'");
    assert!(flags.lines().count() > 100, "{flags}");
    // Each flag is judged by the complaint that an unknown one really gets, whatever its wording.
    let complaint = |flag: &str| {
        let printed = attempt(&format!("{KEELET} config {flag}"), b"").stderr;
        String::from_utf8_lossy(&printed).lines().next().unwrap_or_default().to_owned()
    };
    let of_unknown = complaint("--no-such-flag");
    assert!(of_unknown.contains("--no-such-flag"), "{of_unknown}");
    for flag in flags.lines() {
        assert_ne!(complaint(flag), of_unknown.replace("--no-such-flag", flag));
    }
    let gates = sh(r"kubelet --help | sed -nE 's/^\s*(\w+)=true\|false .* default=(\w+).*/\1=\2/p' | paste -sd,");
    let (code, effective, warnings) =
        keelet_config(&[("config.yaml", HEADER)], &format!("--config=config.yaml --feature-gates={gates}"));
    assert_eq!((code, warnings.as_str()), (Some(0), ""));
    assert!(effective["featureGates"].as_object().unwrap().len() > 100);
}

#[test]
fn the_lock_file_is_given_up_when_another_wants_it() {
    let _ns = Space::alone();
    agent::restart("", "--lock-file=/run/agent.lock --exit-on-lock-contention");
    let waits_before = agent::log().matches("waiting for the lock").count();
    let holder = std::process::Command::new("flock")
        .args(["/run/agent.lock", "cat"])
        .stdin(std::process::Stdio::piped())
        .spawn();
    until("the next agent to wait", || agent::log().matches("waiting for the lock").count() > waits_before);
    assert_eq!(fetch("127.0.0.1:10248/healthz"), "");
    assert!(holder.unwrap().wait().unwrap().success());
    agent::await_health();
}
