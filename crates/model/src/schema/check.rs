//! Checks a pod in JSON against the schema.

use serde::Deserialize;
use serde::de::{Error as _, IgnoredAny};
use serde_json::Value;

use super::{element_type, json_fields};
use crate::{PortNumberOrName, Quantity, document};

/// A step from a value to one inside it.
#[derive(Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

/// Walks a document beside its schema.
#[derive(Default)]
struct Walk<'a> {
    path: Vec<Step<'a>>,
    unknown: Vec<String>,
}

/// Returns the paths of the fields that the API does not define. Fails if a known field has the wrong type.
pub(crate) fn unknown_fields(pod: &Value) -> Result<Vec<String>, document::Error> {
    let mut walk = Walk::default();
    match walk.check(pod, "Pod") {
        Ok(()) => Ok(walk.unknown),
        Err(problem) => Err(document::Error::Field {
            field: walk.path_with(|index| format!("[{index}]")),
            problem: problem.to_string(),
        }),
    }
}

impl<'a> Walk<'a> {
    /// After an error, `path` leads to the value that caused it.
    fn check(&mut self, value: &'a Value, wanted: &str) -> serde_json::Result<()> {
        match (wanted, value) {
            ("any", _) | (_, Value::Null) => Ok(()),
            ("string", _) => <&str>::deserialize(value).map(drop).map_err(|_| mismatch(value, "a string")),
            ("bool", _) => bool::deserialize(value).map(drop),
            ("int32", _) => i32::deserialize(value).map(drop),
            ("int64", _) => i64::deserialize(value).map(drop),
            ("time", _) => jiff::Timestamp::deserialize(value).map(drop),
            ("quantity", _) => Quantity::deserialize(value).map(drop),
            ("int-or-string", _) => PortNumberOrName::deserialize(value).map(drop),
            (_, Value::Array(items)) if wanted.starts_with('[') => {
                let mut indexed = items.iter().enumerate();
                indexed.try_for_each(|(index, item)| self.enter(Step::Index(index), item, Some(element_type(wanted))))
            }
            _ if wanted.starts_with('[') => Vec::<IgnoredAny>::deserialize(value).map(drop),
            (_, Value::Object(entries)) if wanted.starts_with('{') => {
                entries.iter().try_for_each(|(key, item)| self.enter(Step::Key(key), item, Some(element_type(wanted))))
            }
            (_, Value::Object(given)) => {
                let fields = json_fields(wanted);
                let type_of = |key: &str| fields.iter().find(|(name, _)| *name == key).map(|(_, of)| *of);
                given.iter().try_for_each(|(key, item)| self.enter(Step::Key(key), item, type_of(key)))
            }
            _ => Err(mismatch(value, "a map")),
        }
    }

    /// Checks a value one step further in. It has no type if the schema does not know it.
    fn enter(&mut self, step: Step<'a>, value: &'a Value, wanted: Option<&str>) -> serde_json::Result<()> {
        self.path.push(step);
        match wanted {
            Some(wanted) => self.check(value, wanted)?,
            None => self.unknown.push(self.path_with(|index| format!(".{index}"))),
        }
        self.path.pop();
        Ok(())
    }

    fn path_with(&self, write_index: fn(usize) -> String) -> String {
        let steps = self.path.iter().map(|step| match *step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => write_index(index),
        });
        steps.collect::<String>().chars().skip(1).collect()
    }
}

fn mismatch(value: &Value, expected: &str) -> serde_json::Error {
    let found = match value {
        Value::Array(_) => "sequence".to_owned(),
        Value::Object(_) => "map".to_owned(),
        scalar => format!("`{scalar}`"),
    };
    serde_json::Error::custom(format!("invalid type: {found}, expected {expected}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Pod, PodSource};

    /// The fields that mean nothing on a Linux node. The scheduler, the API server or a controller acts on them.
    const NOT_FOR_NODES: &str = "Affinity.podAffinity Affinity.podAntiAffinity ObjectFieldSelector.apiVersion \
        NodeAffinity.preferredDuringSchedulingIgnoredDuringExecution PodSpec.automountServiceAccountToken \
        PodSpec.preemptionPolicy PodSpec.schedulerName PodSpec.schedulingGates PodSpec.schedulingGroup \
        PodSpec.serviceAccount PodSpec.topologySpreadConstraints Toleration.tolerationSeconds \
        EphemeralVolumeSource.volumeClaimTemplate PodSecurityContext.windowsOptions SecurityContext.windowsOptions";
    /// The fields with which a pod or its volume is refused, so that their content does not matter.
    const REFUSED: &str = "Lifecycle.stopSignal \
        VolumeProjection.clusterTrustBundle VolumeProjection.podCertificate \
        Volume.cephfs Volume.flocker Volume.gitRepo Volume.glusterfs Volume.photonPersistentDisk \
        Volume.quobyte Volume.scaleIO Volume.storageos";
    /// The volumes that are kept whole, for their translation to CSI.
    const TRANSLATED: &str = "Volume.awsElasticBlockStore Volume.azureDisk Volume.azureFile Volume.cinder \
        Volume.gcePersistentDisk Volume.portworxVolume Volume.vsphereVolume";

    /// Returns a value of this type in which every field is set.
    fn complete(of: &str) -> Value {
        match of {
            "string" | "int-or-string" | "quantity" => json!("1"),
            "bool" => json!(true),
            "int32" | "int64" => json!(1),
            "time" => json!("2026-01-01T00:00:00Z"),
            "any" => json!({}),
            _ if of.starts_with('[') => json!([complete(element_type(of))]),
            _ if of.starts_with('{') => json!({"key": complete(element_type(of))}),
            _ => json_fields(of).into_iter().map(|(name, of)| (name, complete(of))).collect(),
        }
    }

    #[test]
    fn the_table_has_exactly_the_fields_of_the_api() {
        let pod =
            json!({"metadata": complete("ObjectMeta"), "spec": complete("PodSpec"), "status": complete("PodStatus")});
        let (typed, surplus) = document::deserialize_with_unknown::<k8s_openapi::api::core::v1::Pod>(&pod).unwrap();
        assert_eq!(surplus, [""; 0]);
        let printed = format!("{:#?}", (typed.metadata, typed.spec, typed.status));
        assert_eq!(printed.lines().filter(|line| line.ends_with(": None,")).collect::<Vec<_>>(), [""; 0]);
        assert_eq!(unknown_fields(&pod).unwrap(), [""; 0]);
    }

    /// Lists the fields of `object` that are neither modelled nor listed. `in_pod` puts such an object into a pod.
    fn list_missed(object: &str, in_pod: &dyn Fn(Value) -> Value, missed: &mut Vec<String>) {
        for (name, of) in json_fields(object) {
            let field = format!("{object}.{name}");
            if [NOT_FOR_NODES, REFUSED, TRANSLATED]
                .iter()
                .flat_map(|list| list.split_whitespace())
                .any(|listed| listed == field)
            {
                continue;
            }
            let with = |value: Value| {
                let mut fields = match object {
                    "Volume" => json!({"name": "v"}),
                    "AppArmorProfile" | "SeccompProfile" => json!({"type": "Localhost"}),
                    _ => json!({}),
                };
                fields[name] = value;
                in_pod(fields)
            };
            if !json_fields(element_type(of)).is_empty() {
                let nested = |value| with(if of.starts_with('[') { json!([value]) } else { value });
                list_missed(element_type(of), &nested, missed);
                continue;
            }
            // No type accepts this number, so a model that reads the field names one of the two in an error.
            let error = Pod::from_json(with(json!(-0.125)), PodSource::Api).err().map(|error| error.to_string());
            if !error.is_some_and(|error| error.contains("0.125") || error.contains(name)) {
                missed.push(field);
            }
        }
    }

    #[test]
    fn the_models_miss_no_field_of_a_pods_spec() {
        let mut missed = Vec::new();
        list_missed("PodSpec", &|spec| json!({"spec": spec}), &mut missed);
        assert_eq!(missed, [""; 0]);
    }

    #[test]
    fn a_wrong_type_is_named_with_its_path() {
        for (spec, wanted) in [
            ("{containers: [{}, {args: [1]}]}", "spec.containers[1].args[0]: invalid type: `1`, expected a string"),
            ("{containers: {name: c}}", "spec.containers: invalid type: map, expected a sequence"),
            ("{nodeSelector: [a]}", "spec.nodeSelector: invalid type: sequence, expected a map"),
            ("{hostPID: 'yes'}", "spec.hostPID: invalid type: string \"yes\", expected a boolean"),
        ] {
            let pod = document::parse(format!("spec: {spec}").as_bytes()).unwrap();
            assert_eq!(unknown_fields(&pod).unwrap_err().to_string(), wanted);
        }
    }
}
