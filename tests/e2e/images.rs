//! Pull policies and registry credentials.

use crate::harness::*;

const PRIVATE: &str = "image: 'localhost:5001/private:1', imagePullPolicy: Always, run: echo in";
/// `puller:test-only` in base 64.
const LOGINS: &str = r#"{"localhost:5001": {"auth": "cHVsbGVyOnRlc3Qtb25seQ=="}}"#;

#[test]
fn a_pod_whose_image_is_corrected_starts() {
    let ns = Space::new();
    ns.pod("p", "image: 'localhost:5000/absent:1'");
    assert!(ns.waiting("p", "ImagePullBackOff").contains("not found"));
    assert!(ns.logs("p", "").contains("is waiting to start"));
    ns.patch("pods", "p", &format!("spec: {{containers: [{{name: main, image: '{IMAGE}'}}]}}"));
    assert_eq!(main_status(&ns.ready("p"))["image"], IMAGE);
}

#[test]
fn a_new_image_replaces_the_running_container() {
    let ns = Space::new();
    sh(r#"scripts/image localhost:5000/other:1 '{"Env": ["PATH=/bin", "WHICH=other"]}'"#);
    ns.run("p", "");
    ns.patch("pods", "p", "spec: {containers: [{name: main, image: 'localhost:5000/other:1'}]}");
    ns.wait("p", "the new container", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(ns.exec("p", "echo $WHICH"), "other");
}

#[test]
fn an_unusable_image_has_its_reason() {
    let ns = Space::new();
    ns.pod("never", "{image: 'localhost:5000/absent:2', imagePullPolicy: Never}");
    ns.pod("invalid", "image: 'UPPER/Case::1'");
    assert!(ns.waiting("never", "ErrImageNeverPull").contains("pull policy of Never"));
    assert!(ns.waiting("invalid", "InvalidImageName").contains("UPPER/Case::1"));
}

#[test]
fn pull_secrets_of_both_formats_open_a_registry() {
    let ns = Space::new();
    ns.pod("stranger", &format!("{{{PRIVATE}}}"));
    ns.waiting("stranger", "ImagePullBackOff");
    for (kind, file) in [("dockercfg", LOGINS.into()), ("dockerconfigjson", format!(r#"{{"auths": {LOGINS}}}"#))] {
        let secret = json!({"type": format!("kubernetes.io/{kind}"), "stringData": {format!(".{kind}"): file}});
        ns.create("secrets", kind, &secret.to_string());
        assert_eq!(ns.output(kind, &format!("{{{PRIVATE}, spec: {{imagePullSecrets: [{{name: {kind}}}]}}}}")), "in");
    }
}

#[test]
fn the_nodes_docker_config_and_its_provider_plugins_open_a_registry() {
    let ns = Space::alone();
    let config = Afterwards("rm /var/lib/kubelet/config.json".into());
    std::fs::write("/var/lib/kubelet/config.json", format!("\u{feff}{{\"auths\": {LOGINS}}}\r\n")).unwrap();
    assert_eq!(ns.output("config", &format!("{{{PRIVATE}}}")), "in");
    drop(config);

    let dir = tempfile::tempdir().unwrap();
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {"localhost:5001": {"username": "puller", "password": "test-only"}}});
    let providers = json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [
        {"name": "plugin", "apiVersion": version, "matchImages": ["localhost:5001"], "defaultCacheDuration": "1h"}]});
    let dir = dir.path().display();
    let plugin = format!("#!/bin/sh\ncat >>$0.asked; echo '{answer}'");
    sh(&format!("cd {dir}; echo '{providers}' >config; echo {} >plugin; chmod +x plugin", quoted(&plugin)));
    agent::restart(
        "",
        &format!("--image-credential-provider-config={dir}/config --image-credential-provider-bin-dir={dir}"),
    );
    for name in ["first", "second"] {
        assert_eq!(ns.output(name, &format!("{{{PRIVATE}}}")), "in");
    }
    assert_eq!(sh(&format!("jq -r .image {dir}/plugin.asked")), "localhost:5001/private");
}

#[test]
fn a_cached_private_image_serves_only_pods_that_could_pull_it() {
    let ns = Space::alone();
    let image = format!("localhost:5001/{}:1", ns.name);
    sh(&format!(r#"REGISTRY_LOGIN=puller:test-only scripts/image {image} '{{"Labels": {{"for": "{}"}}}}'"#, ns.name));
    let file = r#"{"Auths": {"localhost:5001": {"Username": "puller", "Password": "test-only"}}}"#;
    let secret = json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": file}});
    ns.create("secrets", "login", &secret.to_string());
    let pod = |policy: &str, secrets: &str| {
        format!(
            "{{image: '{image}', imagePullPolicy: {policy}, run: echo in, spec: {{imagePullSecrets: [{secrets}]}}}}"
        )
    };
    assert_eq!(ns.output("owner", &pod("IfNotPresent", "{name: login}")), "in");

    agent::restart("", "");
    ns.pod("stranger", &pod("IfNotPresent", ""));
    ns.pod("lurker", &pod("Never", ""));
    ns.waiting("stranger", "ImagePullBackOff");
    ns.waiting("lurker", "ErrImageNeverPull");
    assert_eq!(ns.output("known", &pod("Never", "{name: login}")), "in");

    agent::restart("imagePullCredentialsVerificationPolicy: NeverVerify", "");
    assert_eq!(ns.output("trusted", &pod("Never", "")), "in");
}
