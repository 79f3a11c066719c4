//! What a pod holds that Kubernetes 1.34 does not define: a typing error in a manifest, or a later release's feature.

use std::fmt;

use serde_json::{Value, json};

use crate::{Meta, Pod, Source, document};

/// Fields of later releases that only the scheduler reads.
const OF_THE_SCHEDULER: [&str; 2] = ["spec.workloadRef", "spec.schedulingGroup"];

const SELECTOR_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
const TERMS: &str = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms.*";

/// The enumerations that the models keep as text, so that reading a pod does not check them. Each is a parent, a field
/// in it, and the values. `*` stands for every item of a list.
const TEXT_ENUMS: [(&str, &str, &[&str]); 8] = [
    ("spec.tolerations.*", "operator", &["Exists", "Equal"]),
    ("spec.tolerations.*", "effect", &["NoSchedule", "PreferNoSchedule", "NoExecute"]),
    ("spec.containers.*", "resizePolicy.*.restartPolicy", &["NotRequired", "RestartContainer"]),
    ("spec.initContainers.*", "resizePolicy.*.restartPolicy", &["NotRequired", "RestartContainer"]),
    ("spec.securityContext", "fsGroupChangePolicy", &["OnRootMismatch", "Always"]),
    ("spec.securityContext", "seLinuxChangePolicy", &["MountOption", "Recursive"]),
    (TERMS, "matchExpressions.*.operator", SELECTOR_OPERATORS),
    (TERMS, "matchFields.*.operator", SELECTOR_OPERATORS),
];

#[derive(Clone, Debug, PartialEq)]
pub enum Unknown {
    /// The path is as in `spec.containers.0.name`.
    Field {
        path: String,
    },
    Value {
        path: String,
        value: String,
    },
    /// The pod does not fit the model at all. Only its outline has been read.
    Unreadable {
        problem: String,
    },
}

impl Unknown {
    /// Whether running the pod anyway could do what its owner has forbidden, or is not possible.
    pub fn prevents_start(&self) -> bool {
        match self {
            Self::Field { path } | Self::Value { path, .. } => path.split('.').any(|key| key == "securityContext"),
            Self::Unreadable { .. } => true,
        }
    }

    /// All that is unknown in a Pod object. An error if a known field has the wrong type.
    pub fn all_in(pod: &Value) -> Result<Vec<Self>, document::Error> {
        let (_, fields) = document::interpret::<k8s_openapi::api::core::v1::Pod>(pod)?;
        let mut found: Vec<Self> = fields.into_iter().map(|path| Self::Field { path }).collect();
        for (parent, field, known) in TEXT_ENUMS {
            for (path, value) in values_at(pod, &format!("{parent}.{field}")) {
                let value = value.as_str().filter(|value| !value.is_empty() && !known.contains(value));
                found.extend(value.map(|value| Self::Value { path, value: value.into() }));
            }
        }
        Ok(found)
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Field { path } => write!(out, "unknown field {path}"),
            Self::Value { path, value } => write!(out, "unknown value {value:?} of {path}"),
            Self::Unreadable { problem } => write!(out, "unreadable field {problem}"),
        }
    }
}

/// The values that a pattern reaches, each with its path.
fn values_at<'a>(root: &'a Value, pattern: &str) -> Vec<(String, &'a Value)> {
    let mut reached = vec![(Vec::new(), root)];
    for key in pattern.split('.') {
        let step = |(path, value): (Vec<String>, &'a Value)| {
            let children: Vec<(String, &Value)> = match value {
                Value::Array(items) if key == "*" => (0..).map(|index: usize| index.to_string()).zip(items).collect(),
                _ => value.get(key).map(|child| (key.to_owned(), child)).into_iter().collect(),
            };
            children.into_iter().map(move |(name, child)| ([&path[..], &[name]].concat(), child))
        };
        reached = reached.into_iter().flat_map(step).collect();
    }
    reached.into_iter().map(|(path, value)| (path.join("."), value)).collect()
}

impl Pod {
    /// Reads a pod of the API server, which may be newer than keelet, and notes what is unknown in it.
    pub fn from_api(mut json: Value) -> Result<Self, document::Error> {
        document::drop_nulls(&mut json);
        let read = Unknown::all_in(&json!({"spec": json["spec"]}))
            .and_then(|unknown| Ok((Self::from_json(json.clone(), Source::Api)?, unknown)));
        let (mut pod, mut unknown) = match read {
            Ok(read) => read,
            Err(error) => {
                let unreadable = Unknown::Unreadable { problem: error.to_string() };
                (Self::from_json(outline(json), Source::Api)?, vec![unreadable])
            }
        };
        unknown.retain(|one| !matches!(one, Unknown::Field { path } if OF_THE_SCHEDULER.contains(&path.as_str())));
        pod.unknown = unknown;
        Ok(pod)
    }

    pub fn is_outline(&self) -> bool {
        matches!(self.unknown[..], [Unknown::Unreadable { .. }])
    }

    /// This pod's spec, with the metadata and status of a later version whose spec cannot be read.
    pub fn with_news_of(&self, outline: &Self) -> Self {
        let mut pod = self.clone();
        pod.meta = Meta { generation: self.meta.generation, ..outline.meta.clone() };
        pod.status = outline.status.clone();
        pod
    }
}

/// Enough of a pod to write a valid status for it and to stop it, but not to run it.
fn outline(mut pod: Value) -> Value {
    let keep = |object: &mut Value, keys: &[&str]| {
        if let Some(fields) = object.as_object_mut() {
            fields.retain(|key, _| keys.contains(&key.as_str()));
        }
    };
    let lists = ["initContainers", "containers", "ephemeralContainers"];
    let others = ["nodeName", "hostNetwork", "terminationGracePeriodSeconds", "resources", "overhead", "priority"];
    if let Some(spec) = pod.get_mut("spec") {
        keep(spec, &[&lists[..], &others[..]].concat());
        for list in lists {
            for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                keep(container, &["name", "image", "resources"]);
            }
        }
    }
    pod
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::QosClass;

    fn from_api(spec: &str) -> Pod {
        let spec = document::parse(spec.as_bytes()).unwrap();
        Pod::from_api(json!({"metadata": {"name": "p", "uid": "u", "later": 1}, "spec": spec, "status": {"later": 1}}))
            .unwrap()
    }

    #[test]
    fn unknown_fields_and_values_are_named() {
        let pod = from_api(
            "workloadRef: {name: w}\n\
             tolerations: [{operator: Exists}, {key: k, operator: Gt, value: '1'}, {key: k, operator: ''}]\n\
             containers: [{name: c, later: 1, securityContext: {jail: true}}]",
        );
        let found: Vec<_> = pod.unknown.iter().map(|one| (one.to_string(), one.prevents_start())).collect();
        let wanted = [
            ("unknown field spec.containers.0.later".to_owned(), false),
            ("unknown field spec.containers.0.securityContext.jail".to_owned(), true),
            ("unknown value \"Gt\" of spec.tolerations.1.operator".to_owned(), false),
        ];
        assert_eq!(found, wanted);
        assert!(!pod.is_outline());
        assert_eq!(from_api("containers: [{name: c, image: i}]").unknown, []);
    }

    #[test]
    fn a_pod_that_does_not_fit_the_model_keeps_its_outline() {
        let spec = "containers: [{name: c, command: [x], imagePullPolicy: POLICY, resources: {limits: {cpu: 1}}}]";
        let mut outline = from_api(&spec.replace("POLICY", "Sometimes"));
        assert!(outline.is_outline() && outline.unknown[0].prevents_start());
        assert!(outline.unknown[0].to_string().contains("spec.containers[0].imagePullPolicy"));
        assert_eq!((outline.spec.containers[0].name.as_str(), outline.qos()), ("c", QosClass::Burstable));

        outline.meta.generation = 2;
        outline.meta.deletion_grace_period_seconds = Some(5);
        let running = from_api(&spec.replace("POLICY", "Always")).with_news_of(&outline);
        assert_eq!(running.spec.containers[0].command, ["x"]);
        assert_eq!((running.meta.generation, running.meta.deletion_grace_period_seconds), (0, Some(5)));
    }
}
