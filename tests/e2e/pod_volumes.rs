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
    let ns = Space::new();
    let dir = tempfile::tempdir().unwrap();
    let source = |kind: &str| format!("hostPath: {{path: {}/new, type: {kind}}}", dir.path().display());
    ns.output("made", &mounting(&source("DirectoryOrCreate"), "touch /v/f"));
    assert!(dir.path().join("new/f").exists());
    ns.pod("wrong", &mounting(&source("File"), IDLE));
    ns.event("FailedMount", "is not a file");
}

#[test]
fn a_sub_path_shows_part_of_a_volume_and_never_leaves_it() {
    let ns = Space::new();
    let dir = tempfile::tempdir().unwrap();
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

#[test]
fn an_immutable_config_map_that_is_made_anew_reaches_only_new_pods() {
    let ns = Space::new();
    ns.create("configmaps", "c", "{data: {k: old}, immutable: true}");
    ns.run("p", &mounting("configMap: {name: c}", IDLE));
    api::delete(&ns.path("configmaps", "c"));
    ns.create("configmaps", "c", "{data: {k: new}, immutable: true}");
    assert_eq!(ns.output("later", &mounting("configMap: {name: c}", "cat /v/k")), "new");
    ns.patch("pods", "p", "metadata: {annotations: {sync: now}}");
    stays("the old text", 3, || ns.exec("p", "cat /v/k") == "old");
}

#[test]
fn a_sub_path_of_a_missing_key_blocks_no_update() {
    let ns = Space::new();
    ns.create("configmaps", "c", "data: {a: '1'}");
    let mounts = "volumeMounts: [{name: v, mountPath: /v}, {name: v, mountPath: /late, subPath: b}]";
    ns.run("p", &merged(yaml(&mounting("configMap: {name: c}", IDLE)), yaml(mounts)).to_string());
    ns.patch("configmaps", "c", "data: {a: '2', b: '3'}");
    until("both keys", || ns.exec("p", "cat /v/a /v/b 2>&1; true") == "23");
}

#[test]
fn sub_paths_are_whole_while_their_config_map_keeps_changing() {
    let ns = Space::new();
    ns.create("configmaps", "c", "data: {k: v0}");
    let mounts = yaml("{volumeMounts: [{name: v, mountPath: /k, subPath: k}], spec: {restartPolicy: Never}}");
    let names = ["a", "b", "c", "d"];
    for name in names {
        ns.pod(name, &merged(yaml(&mounting("configMap: {name: c}", "grep v /k")), mounts.clone()).to_string());
    }
    let mut count = 0;
    until("their ends", || {
        count += 1;
        ns.patch("configmaps", "c", &format!("data: {{k: v{count}}}"));
        names.iter().all(|name| main_status(&ns.get("pods", name))["state"]["terminated"].is_object())
    });
    assert_eq!(names.map(|name| ns.ended(name)["status"]["phase"].take()), ["Succeeded"; 4]);
}

#[test]
fn a_message_file_in_a_shared_empty_dir_does_not_keep_the_pod() {
    let ns = Space::new();
    let shared = "{volumeMounts: [{name: v, mountPath: /v, mountPropagation: Bidirectional}], \
        securityContext: {privileged: true}, terminationMessagePath: /v/message}";
    let uid =
        ns.run("p", &merged(yaml(&mounting("emptyDir: {}", IDLE)), yaml(shared)).to_string())["metadata"]["uid"].take();
    ns.remove("p");
    assert!(!sh("cat /proc/self/mountinfo").contains(text(&uid)));
}
