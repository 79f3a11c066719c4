//! From a manifest to a static pod: its name, its UID, and the defaults that an API server would have given it.

use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::{MANIFEST_ANNOTATION, stamp, validate};
use crate::cluster::model::{HASH_ANNOTATION, MIRROR_ANNOTATION, Pod, Source};
use crate::config::document;

pub struct Origin<'a> {
    pub source: Source,
    /// The file or the URL.
    pub location: &'a str,
    pub node_name: &'a str,
}

/// The pod, and the fields that no Pod has.
pub fn to_pod(mut json: Value, origin: &Origin) -> Result<(Pod, Vec<String>), String> {
    if json["apiVersion"] != "v1" || json["kind"] != "Pod" {
        return Err("it needs apiVersion: v1 and kind: Pod".into());
    }
    // What `kubectl get -o yaml` adds says nothing about the pod that is wanted.
    json.as_object_mut().map(|fields| fields.remove("status"));
    if let Some(metadata) = json["metadata"].as_object_mut() {
        metadata.retain(|key, _| {
            !["resourceVersion", "generation", "managedFields"].contains(&key.as_str()) && !key.starts_with("deletion")
        });
    }
    let (given, _) = document::interpret::<Pod>(&json).map_err(|error| error.to_string())?;
    if given.meta.name.is_empty() {
        return Err("metadata.name: must be given".into());
    }
    let has_derived_uid = given.meta.uid.is_empty();
    let uid = if has_derived_uid { derive_uid(&json, origin) } else { given.meta.uid };

    apply_defaults(&mut json["spec"], origin.source);
    let unknown = document::interpret::<k8s_openapi::api::core::v1::Pod>(&json).map_err(|error| error.to_string())?.1;
    let namespace = Some(given.meta.namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default");
    let name = format!("{}-{}", given.meta.name, origin.node_name);
    // A URL may hold credentials.
    let manifest = if origin.source == Source::File { origin.location } else { "staticPodURL" };
    let annotations = json!({HASH_ANNOTATION: uid, MANIFEST_ANNOTATION: manifest, MIRROR_ANNOTATION: null});
    let metadata = json!({"name": name, "namespace": namespace, "uid": uid, "annotations": annotations});
    document::merge(&mut json, json!({"metadata": metadata, "spec": {"nodeName": origin.node_name}}));
    stamp(&mut json, origin.source, Timestamp::now());

    let mut pod = Pod::from_json(json, origin.source).map_err(|error| error.to_string())?;
    pod.has_derived_uid = has_derived_uid;
    validate::check(&pod)?;
    Ok((pod, unknown))
}

pub fn with_uid(pod: &Pod, uid: &str) -> Option<Pod> {
    let mut json = pod.to_json();
    document::merge(&mut json, json!({"metadata": {"uid": uid, "annotations": {HASH_ANNOTATION: uid}}}));
    Pod::from_json(json, pod.source).ok()
}

/// The same content at the same place on the same node is the same pod, whatever its layout and comments.
/// A change here would restart every static pod at an upgrade.
fn derive_uid(manifest: &Value, origin: &Origin) -> String {
    let text = format!("{manifest}\n{}\n{}", origin.node_name, origin.location);
    digest(&SHA256, text.as_bytes()).as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

/// Only those that the model does not have built in.
fn apply_defaults(spec: &mut Value, source: Source) {
    let host_network = spec["hostNetwork"] == true;
    for list in ["initContainers", "containers"] {
        for container in items(spec, list) {
            if let Some(resources) = container.get_mut("resources") {
                let mut defaulted = json!({"requests": resources["limits"]});
                document::merge(&mut defaulted, resources.take());
                *resources = defaulted;
            }
            for port in
                items(container, "ports").filter(|port| host_network && port["hostPort"].as_u64().unwrap_or(0) == 0)
            {
                port["hostPort"] = port["containerPort"].clone();
            }
        }
    }
    if source == Source::File {
        // No taint may evict its mirror pod: the static pod would go on running unseen.
        let everything = json!({"operator": "Exists", "effect": "NoExecute"});
        let others = items(spec, "tolerations").map(Value::take).filter(|toleration| *toleration != everything);
        spec["tolerations"] = others.chain([everything.clone()]).collect();
    }
    document::drop_nulls(spec);
}

fn items<'a>(object: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn manifest(name: &str, spec: &str) -> String {
        format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n")
    }

    fn read(text: &str) -> Result<(Pod, Vec<String>), String> {
        to_pod(
            document::parse(text.as_bytes()).unwrap(),
            &Origin { source: Source::File, location: "/m/a.yaml", node_name: "n" },
        )
    }

    #[test]
    fn a_static_pod_gets_its_name_defaults_and_a_stable_uid() {
        let spec = "hostNetwork: true, containers: [{name: c, image: i, comand: [x], ports: [{containerPort: 80}], resources: {limits: {cpu: 1}}}]";
        let (pod, unknown) = read(&manifest("web", spec)).unwrap();
        assert_eq!(
            (pod.full_name(), pod.meta.uid.as_str()),
            (("default", "web-n"), "5c2358b50e4c8f7c474f5a69f4526561")
        );
        assert_eq!(unknown, ["spec.containers.0.comand"]);
        let container = &pod.spec.containers[0];
        assert_eq!((container.ports[0].host_port, container.resources.requests["cpu"].milli()), (80, 1000));
        assert_eq!(
            read(&format!("# a comment\n{}status: {{phase: Failed}}\n", manifest("web", spec))).unwrap().0.meta.uid,
            pod.meta.uid
        );
    }

    #[test]
    fn a_bad_manifest_names_its_field() {
        let with = |container: &str, rest: &str| {
            manifest("p", &format!("containers: [{{name: c, image: i, {container}}}], {rest}"))
        };
        let cases = [
            (manifest("p", ""), "spec.containers"),
            (manifest("Upper", "containers: [{name: c, image: i}]"), "metadata.name"),
            (with("", "").replace("name: p", "name: p, uid: ../x"), "metadata.uid"),
            (with("", "").replace("Pod", "Deployment"), "kind: Pod"),
            (manifest("p", "containers: [{name: c}]"), "image"),
            (manifest("p", "containers: 7"), "spec.containers"),
            (with("", "").replace("spec: {", "spec: [{").replace("}\n", "}]\n").replace("p}]", "p}"), "spec"),
            (with("", "initContainers: [{name: c, image: i}]"), "twice"),
            (with("env: [{name: A, value: 1}]", ""), "spec.containers[0].env[0].value"),
            (with("volumeMounts: [{name: v, mountPath: /v}]", ""), "volumeMounts"),
            (with("", "volumes: [{name: ../v}]"), "spec.volumes"),
            (with("", "volumes: [{name: v, secret: {secretName: s}}]"), "may not reference"),
            (with("envFrom: [{configMapRef: {name: m}}]", ""), "may not reference"),
            (with("resources: {requests: {cpu: 2}, limits: {cpu: 1}}", ""), "resources"),
            (with("livenessProbe: {periodSeconds: 1}", ""), "livenessProbe"),
            (with("", "restartPolicy: Sometimes"), "spec.restartPolicy"),
            (with("", "hostname: a/b"), "spec.hostname"),
        ];
        for (text, wanted) in cases {
            let problem = read(&text).map(drop).unwrap_err();
            assert!(problem.contains(wanted), "{text}: {problem}");
        }
    }
}
