//! Turns a manifest into a static pod, with its name, its UID, and the defaults that an API server would have given it.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keelet_config::{Config, Feature};
use keelet_model::{CONFIG_HASH_ANNOTATION, CONFIG_MIRROR_ANNOTATION, Pod, PodSource, UnknownContent, document};
use serde_json::{Value, json};

use super::annotations::annotate_source;
use super::validation::{self, ValidationError};
use crate::runtime::labels::MANIFEST_ANNOTATION;

/// Why a manifest does not describe a pod that can run.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error(transparent)]
    Document(#[from] document::Error),
    #[error("it needs apiVersion: v1 and kind: Pod")]
    NotAPod,
    #[error("metadata.name: must be given")]
    NoName,
    #[error(transparent)]
    Invalid(#[from] ValidationError),
}

/// Where a manifest was read.
pub struct ManifestOrigin<'a> {
    pub source: PodSource,
    /// The file or the URL.
    pub location: &'a str,
    pub node: &'a StaticPodConfig,
}

/// What the node's configuration says about its static pods.
pub struct StaticPodConfig {
    pub name: String,
    pub allows_api_references: bool,
}

impl StaticPodConfig {
    pub fn of(config: &Config) -> Self {
        let allows_api_references = !config.is_enabled(Feature::PreventStaticPodAPIReferences);
        Self { name: config.node_name.clone(), allows_api_references }
    }
}

/// Returns the pod, and the fields and values in the manifest that keelet does not know. `json` must still have its
/// nulls.
pub fn to_pod(mut json: Value, origin: &ManifestOrigin) -> Result<(Pod, Vec<UnknownContent>), ManifestError> {
    if json["apiVersion"] != "v1" || json["kind"] != "Pod" {
        return Err(ManifestError::NotAPod);
    }
    // What `kubectl get -o yaml` adds says nothing about the pod that is wanted.
    json.as_object_mut().map(|fields| fields.remove("status"));
    if let Some(metadata) = json["metadata"].as_object_mut() {
        metadata.retain(|key, _| {
            !["resourceVersion", "generation", "managedFields"].contains(&key.as_str()) && !key.starts_with("deletion")
        });
    }
    let derived_uid = derive_uid(&json, origin);
    fill_null_strings(&mut json);
    document::drop_nulls(&mut json);
    let unknown = UnknownContent::find_all(&json)?;
    drop_unknown_fields(&mut json, &unknown);
    let given = document::deserialize::<Pod>(&json)?;
    if given.meta.name.is_empty() {
        return Err(ManifestError::NoName);
    }
    let has_derived_uid = given.meta.uid.is_empty();
    let uid = if has_derived_uid { derived_uid } else { given.meta.uid };

    apply_defaults(&mut json["spec"], origin.source);
    let namespace = Some(given.meta.namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default");
    let name = format!("{}-{}", given.meta.name, origin.node.name);
    // A URL may hold credentials.
    let manifest = if origin.source == PodSource::File { origin.location } else { "staticPodURL" };
    let annotations =
        json!({CONFIG_HASH_ANNOTATION: uid, MANIFEST_ANNOTATION: manifest, CONFIG_MIRROR_ANNOTATION: null});
    let metadata = json!({"name": name, "namespace": namespace, "uid": uid, "annotations": annotations});
    document::merge(&mut json, json!({"metadata": metadata, "spec": {"nodeName": origin.node.name}}));
    annotate_source(&mut json, origin.source, Timestamp::now());

    let mut pod = Pod::from_json(json, origin.source)?;
    pod.has_derived_uid = has_derived_uid;
    validation::validate(&pod, origin.node.allows_api_references)?;
    Ok((pod, unknown))
}

/// Returns the pod under another UID, which is also its config hash.
pub fn with_uid(pod: &Pod, uid: &str) -> Option<Pod> {
    let mut json = pod.to_json();
    document::merge(&mut json, json!({"metadata": {"uid": uid, "annotations": {CONFIG_HASH_ANNOTATION: uid}}}));
    Pod::from_json(json, pod.source).ok()
}

/// The same content at the same place on the same node is the same pod, whatever its layout and comments.
/// A change here would restart every static pod at an upgrade.
fn derive_uid(manifest: &Value, origin: &ManifestOrigin) -> String {
    let mut manifest = manifest.clone();
    document::drop_nulls(&mut manifest);
    let text = format!("{manifest}\n{}\n{}", origin.node.name, origin.location);
    digest(&SHA256, text.as_bytes()).as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

/// Go reads a null among strings as an empty string, so the label `debug:` exists and the argument `- ` counts.
fn fill_null_strings(pod: &mut Value) {
    let fill = |strings: Option<&mut Value>| {
        let members: Vec<&mut Value> = match strings {
            Some(Value::Object(map)) => map.values_mut().collect(),
            Some(Value::Array(list)) => list.iter_mut().collect(),
            _ => Vec::new(),
        };
        members.into_iter().filter(|member| member.is_null()).for_each(|member| *member = "".into());
    };
    for map in ["/metadata/labels", "/metadata/annotations", "/spec/nodeSelector"] {
        fill(pod.pointer_mut(map));
    }
    for list in ["initContainers", "containers"] {
        for container in pod.get_mut("spec").into_iter().flat_map(|spec| items(spec, list)) {
            fill(container.get_mut("command"));
            fill(container.get_mut("args"));
        }
    }
}

/// The kubelet never sees unknown fields. A misspelt volume source stays, so that its pod is refused: the kubelet
/// makes an emptyDir of such a volume, and what is written there is lost with the pod.
fn drop_unknown_fields(pod: &mut Value, unknown: &[UnknownContent]) {
    let before = pod["spec"]["volumes"].clone();
    for one in unknown {
        if let UnknownContent::Field { path } = one {
            remove(pod, path);
        }
    }
    let volumes = pod.get_mut("spec").into_iter().flat_map(|spec| items(spec, "volumes"));
    for (volume, before) in volumes.zip(before.as_array().into_iter().flatten()) {
        if volume.as_object().is_some_and(|fields| fields.keys().all(|key| key == "name")) {
            *volume = before.clone();
        }
    }
}

/// Only the last key of a path can hold dots, since all before it are known fields or indexes.
fn remove(parent: &mut Value, path: &str) {
    let removed = parent.as_object_mut().and_then(|fields| fields.remove(path));
    if removed.is_none()
        && let Some((first, rest)) = path.split_once('.')
        && let Some(child) = parent.pointer_mut(&format!("/{first}"))
    {
        remove(child, rest);
    }
}

/// Applies those defaults of the API server and the kubelet that the model does not have built in.
fn apply_defaults(spec: &mut Value, source: PodSource) {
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
    if source == PodSource::File {
        // No taint may evict its mirror pod: the static pod would go on running unseen.
        let everything = json!({"operator": "Exists", "effect": "NoExecute"});
        let is_like = |one: &Value| {
            let is_blank = |key| one[key].as_str().is_none_or(str::is_empty);
            one["operator"] == "Exists" && one["effect"] == "NoExecute" && is_blank("key") && is_blank("value")
        };
        let given = items(spec, "tolerations").map(Value::take);
        let mut all: Vec<Value> = given.map(|one| if is_like(&one) { everything.clone() } else { one }).collect();
        if !all.contains(&everything) {
            all.push(everything);
        }
        spec["tolerations"] = all.into();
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

    pub fn node() -> StaticPodConfig {
        StaticPodConfig { name: "n".into(), allows_api_references: false }
    }

    fn read_on(node: &StaticPodConfig, text: &str) -> Result<(Pod, Vec<UnknownContent>), ManifestError> {
        let origin = ManifestOrigin { source: PodSource::File, location: "/m/a.yaml", node };
        to_pod(document::Document::parse_with_nulls(text.as_bytes()).unwrap().fields, &origin)
    }

    fn read(text: &str) -> Result<(Pod, Vec<UnknownContent>), ManifestError> {
        read_on(&node(), text)
    }

    #[test]
    fn what_the_kubelet_runs_is_run_and_means_the_same() {
        let text = "
            apiVersion: v1
            kind: Pod
            metadata: {name: p, labels: {debug: }, misplaced.example/note: x}
            spec:
              hostNetwork: true
              imagePullSecrets: [{name: ''}]
              hostAliases: [{ip: 010.0.0.1, hostnames: [a]}]
              tolerations: [{operator: Exists, effect: NoExecute, tolerationSeconds: 5}, {key: k, operator: Exists}]
              volumes: [{name: v, hostPath: {path: /v}, readOnly: true}]
              initContainers: [{name: i, image: i, ports: [{containerPort: 1, hostPort: 2}]}]
              containers:
              - name: c
                image: i
                args: [a, null]
                env: [{name: A, valueFrom: {fieldRef: {fieldPath: metadata.name}, optional: true}}]
                lifecycle: {preStop: {exec: {command: [x]}, timeoutSeconds: 1}}";
        let (pod, unknown) = read(text).unwrap();
        assert_eq!(unknown.len(), 4, "{unknown:?}");
        assert_eq!(pod.meta.labels["debug"], "");
        assert_eq!(pod.spec.containers[0].args, ["a", ""]);
        let spec = &pod.to_json()["spec"];
        assert_eq!(spec["volumes"], json!([{"name": "v", "hostPath": {"path": "/v"}}]));
        let tolerations = json!([{"operator": "Exists", "effect": "NoExecute"}, {"key": "k", "operator": "Exists"}]);
        assert_eq!(spec["tolerations"], tolerations);
    }

    #[test]
    fn a_misspelt_volume_source_does_not_become_an_empty_dir() {
        let spec = "containers: [{name: c, image: i}], volumes: [{name: v, hostpath: {path: /v}}]";
        let (pod, _) = read(&manifest("p", spec)).unwrap();
        assert_eq!(pod.spec.volumes[0].source, keelet_model::VolumeSource::Unsupported("hostpath".into()));
    }

    #[test]
    fn a_gate_allows_references_to_the_api() {
        let text = manifest("p", "containers: [{name: c, image: i}], volumes: [{name: v, configMap: {name: m}}]");
        assert!(read(&text).is_err());
        assert!(read_on(&StaticPodConfig { allows_api_references: true, ..node() }, &text).is_ok());
    }

    #[test]
    fn a_static_pod_gets_its_name_defaults_and_a_stable_uid() {
        let spec = "hostNetwork: true, containers: [{name: c, image: i, comand: [x], ports: [{containerPort: 80}], resources: {limits: {cpu: 1}}}]";
        let (pod, unknown) = read(&manifest("web", spec)).unwrap();
        assert_eq!(
            (pod.full_name(), pod.meta.uid.as_str()),
            (("default", "web-n"), "5c2358b50e4c8f7c474f5a69f4526561")
        );
        assert_eq!(unknown, [UnknownContent::Field { path: "spec.containers.0.comand".into() }]);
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
            (manifest("p", "").replace("spec: {}", "spec: []"), "spec"),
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
            let problem = read(&text).map(drop).unwrap_err().to_string();
            assert!(problem.contains(wanted), "{text}: {problem}");
        }
    }
}
