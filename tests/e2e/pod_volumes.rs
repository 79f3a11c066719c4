//! The volumes that the node makes by itself.

use base64::prelude::*;

use crate::harness::*;

/// A pod that runs `script` with a volume at `/v`.
fn mounting(source: &str, script: &str) -> String {
    let spec = format!("{{volumes: [{{name: v, {source}}}]}}");
    format!("{{run: {}, volumeMounts: [{{name: v, mountPath: /v}}], spec: {spec}}}", json!(script))
}

#[test]
fn an_empty_dir_has_its_medium_size_and_group() {
    let ns = Space::new();
    assert_eq!(
        ns.output("memory", &mounting("emptyDir: {medium: Memory, sizeLimit: 8Mi}", "stat -fc '%T %b' /v")),
        "tmpfs 2048"
    );
    let grouped = yaml(&mounting("emptyDir: {}", "touch /v/f; stat -c '%g %a' /v /v/f"));
    let grouped = merged(grouped, yaml("spec: {securityContext: {runAsUser: 1000, fsGroup: 2000}}"));
    assert_eq!(ns.output("group", &grouped.to_string()), "2000 2777\n2000 644");
}

#[test]
fn a_config_map_has_its_items_modes_and_bytes() {
    let ns = Space::new();
    ns.create("configmaps", "c", "{data: {a: text, unused: x}, binaryData: {b: AP8=}}");
    let source =
        "configMap: {name: c, defaultMode: 0640, items: [{key: a, path: deep/er/a, mode: 0400}, {key: b, path: b}]}";
    let script = "ls /v; stat -Lc %a /v/deep/er/a /v/b; xxd -p /v/b; readlink /v/b; ! touch /v/x 2>&1";
    assert_eq!(
        ns.output("p", &mounting(source, script)),
        "b\ndeep\n400\n640\n00ff\n..data/b\ntouch: /v/x: Read-only file system"
    );
}

#[test]
fn a_missing_secret_is_waited_for_and_stays_in_memory() {
    let ns = Space::new();
    ns.pod("p", &mounting("secret: {secretName: late}", IDLE));
    ns.event("FailedMount", "secret \"late\" not found");
    ns.waiting("p", "ContainerCreating");
    ns.create("secrets", "late", "stringData: {k: v}");
    ns.ready("p");
    assert_eq!(ns.exec("p", "cat /v/k; stat -fc ' %T' /v"), "v tmpfs");
}

#[test]
fn changes_reach_the_files() {
    let ns = Space::new();
    ns.create("configmaps", "c", "data: {a: '1', old: x}");
    let labels = "{downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}";
    let sources = format!("[{{configMap: {{name: c}}}}, {{secret: {{name: s, optional: true}}}}, {labels}]");
    ns.run("p", &mounting(&format!("projected: {{sources: {sources}}}"), IDLE));
    ns.patch("configmaps", "c", "data: {a: '2', old: null}");
    ns.create("secrets", "s", "stringData: {b: '3'}");
    ns.patch("pods", "p", "metadata: {labels: {k: v}}");
    until("the new files", || ns.exec("p", "ls /v; cat /v/*; true") == "a\nb\nlabels\n23k=\"v\"");
}

#[test]
fn a_token_is_bound_to_its_pod() {
    let ns = Space::new();
    let pod = ns.run("p", &mounting("projected: {sources: [{serviceAccountToken: {path: t, audience: vault}}]}", IDLE));
    let claims = BASE64_URL_SAFE_NO_PAD.decode(ns.exec("p", "cut -d. -f2 /v/t")).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!((&claims["aud"], &claims["kubernetes.io"]["pod"]["uid"]), (&json!(["vault"]), &pod["metadata"]["uid"]));
    assert_eq!(ns.exec("p", "ls /var/run/secrets/kubernetes.io/serviceaccount"), "ca.crt\nnamespace\ntoken");
}

#[test]
fn a_host_path_is_checked_or_made() {
    let (ns, dir) = (Space::new(), tempfile::tempdir().unwrap());
    let source = |kind: &str| format!("hostPath: {{path: {}/new, type: {kind}}}", dir.path().display());
    ns.output("made", &mounting(&source("DirectoryOrCreate"), "touch /v/f"));
    assert!(dir.path().join("new/f").exists());
    ns.pod("wrong", &mounting(&source("File"), IDLE));
    ns.event("FailedMount", "is not a file");
}

#[test]
fn a_sub_path_shows_part_of_a_volume_and_never_leaves_it() {
    let (ns, dir) = (Space::new(), tempfile::tempdir().unwrap());
    sh(&format!(
        "cd {}; mkdir volume secret; ln -s $PWD/secret volume/out; echo one >volume/file",
        dir.path().display()
    ));
    let with = |script: &str, mount: &str| {
        let pod = yaml(&mounting(&format!("hostPath: {{path: {}/volume}}", dir.path().display()), script));
        let more = format!("{{env: [{{name: D, value: x/y}}], volumeMounts: [{{name: v, mountPath: /v, {mount}}}]}}");
        merged(pod, yaml(&more)).to_string()
    };
    assert_eq!(ns.output("file", &with("cat /v", "subPath: file")), "one");
    ns.output("expr", &with("touch /v/f", "subPathExpr: $(D)"));
    ns.remove("expr");
    assert!(dir.path().join("volume/x/y/f").exists());
    ns.pod("escape", &with("touch /v/escaped", "subPath: out/deeper"));
    assert!(ns.waiting("escape", "CreateContainerConfigError").contains("leads out of its volume"));
    assert_eq!(dir.path().join("secret").read_dir().unwrap().count(), 0);
}
