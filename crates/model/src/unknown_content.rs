//! Finds what no release that keelet knows defines in a pod: a typing error in a manifest, or a later release's feature.

use std::fmt;

use serde_json::Value;

use crate::{document, schema};

const SELECTOR_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
const NODE_SELECTOR_TERMS: &str =
    "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms.*";

/// The enumerations that the models keep as text, so that reading a pod does not check them. Each entry has the path of
/// a parent, a field in it, and the known values. `*` stands for every item of a list.
const TEXT_ENUMS: [(&str, &str, &[&str]); 8] = [
    ("spec.tolerations.*", "operator", &["Exists", "Equal"]),
    ("spec.tolerations.*", "effect", &["NoSchedule", "PreferNoSchedule", "NoExecute"]),
    ("spec.containers.*", "resizePolicy.*.restartPolicy", &["NotRequired", "RestartContainer"]),
    ("spec.initContainers.*", "resizePolicy.*.restartPolicy", &["NotRequired", "RestartContainer"]),
    ("spec.securityContext", "fsGroupChangePolicy", &["OnRootMismatch", "Always"]),
    ("spec.securityContext", "seLinuxChangePolicy", &["MountOption", "Recursive"]),
    (NODE_SELECTOR_TERMS, "matchExpressions.*.operator", SELECTOR_OPERATORS),
    (NODE_SELECTOR_TERMS, "matchFields.*.operator", SELECTOR_OPERATORS),
];

/// A part of a pod that keelet does not understand.
#[derive(Clone, Debug, PartialEq)]
pub enum UnknownContent {
    /// A field is unknown. Its path has the form `spec.containers.0.name`.
    Field { path: String },
    /// A known field has an unknown value.
    Value { path: String, value: String },
    /// The pod does not fit the model at all, so only its essential fields have been read.
    Unreadable { problem: String },
}

impl UnknownContent {
    /// Whether the pod must not start, because it cannot be read or might run without a restriction that it asks for.
    pub fn prevents_start(&self) -> bool {
        match self {
            Self::Field { path } | Self::Value { path, .. } => path.split('.').any(|key| key == "securityContext"),
            Self::Unreadable { .. } => true,
        }
    }

    /// Finds all unknown fields and values in a Pod object. Fails if a known field has the wrong type.
    pub fn find_all(pod: &Value) -> Result<Vec<Self>, document::Error> {
        let fields = schema::unknown_fields(pod)?;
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

impl fmt::Display for UnknownContent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Field { path } => write!(out, "unknown field {path}"),
            Self::Value { path, value } => write!(out, "unknown value {value:?} of {path}"),
            Self::Unreadable { problem } => write!(out, "unreadable field {problem}"),
        }
    }
}

/// Returns the values that a dotted pattern matches, each with its path.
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
