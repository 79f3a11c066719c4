//! Reads pods from an API server that may be newer than keelet, so that even an unreadable pod gets a status.

use serde_json::{Value, json};

use crate::{ObjectMeta, Pod, PodSource, UnknownContent, document};

/// Only 1.35 has this field. It is not reported as unknown, because only the scheduler reads it.
const WORKLOAD_REF: &str = "spec.workloadRef";

impl Pod {
    /// Reads a pod and records what is unknown in it. A pod that does not fit the model is read in part.
    pub fn from_api(mut json: Value) -> Result<Self, document::Error> {
        document::drop_nulls(&mut json);
        let read = UnknownContent::find_all(&json!({"spec": json["spec"]}))
            .and_then(|unknown| Ok((Self::from_json(json.clone(), PodSource::Api)?, unknown)));
        let (mut pod, mut unknown) = match read {
            Ok(read) => read,
            Err(error) => {
                let unreadable = UnknownContent::Unreadable { problem: error.to_string() };
                (Self::from_json(strip_to_essentials(json), PodSource::Api)?, vec![unreadable])
            }
        };
        unknown.retain(|content| !matches!(content, UnknownContent::Field { path } if path == WORKLOAD_REF));
        pod.unknown = unknown;
        Ok(pod)
    }

    /// Whether only the essential fields could be read. Such a pod can be reported and stopped, but not started.
    pub fn is_partially_read(&self) -> bool {
        matches!(self.unknown[..], [UnknownContent::Unreadable { .. }])
    }

    /// Returns this pod with the metadata and status of a later version whose spec cannot be read. The generation
    /// stays, because the spec does.
    pub fn with_metadata_and_status_of(&self, partial: &Self) -> Self {
        let mut pod = self.clone();
        pod.meta = ObjectMeta { generation: self.meta.generation, ..partial.meta.clone() };
        pod.status = partial.status.clone();
        pod
    }
}

/// Keeps enough of a pod to write a valid status for it and to stop it, but not to run it.
fn strip_to_essentials(mut pod: Value) -> Value {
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
        let found: Vec<_> = pod.unknown.iter().map(|content| (content.to_string(), content.prevents_start())).collect();
        let wanted = [
            ("unknown field spec.containers.0.later".to_owned(), false),
            ("unknown field spec.containers.0.securityContext.jail".to_owned(), true),
            ("unknown value \"Gt\" of spec.tolerations.1.operator".to_owned(), false),
        ];
        assert_eq!(found, wanted);
        assert!(!pod.is_partially_read());
        assert_eq!(from_api("containers: [{name: c, image: i}]").unknown, []);
    }

    #[test]
    fn a_pod_that_does_not_fit_the_model_keeps_its_essential_fields() {
        let spec = "containers: [{name: c, command: [x], imagePullPolicy: POLICY, resources: {limits: {cpu: 1}}}]";
        let mut partial = from_api(&spec.replace("POLICY", "Sometimes"));
        assert!(partial.is_partially_read() && partial.unknown[0].prevents_start());
        assert!(partial.unknown[0].to_string().contains("spec.containers[0].imagePullPolicy"));
        assert_eq!((partial.spec.containers[0].name.as_str(), partial.qos()), ("c", QosClass::Burstable));

        partial.meta.generation = 2;
        partial.meta.deletion_grace_period_seconds = Some(5);
        let running = from_api(&spec.replace("POLICY", "Always")).with_metadata_and_status_of(&partial);
        assert_eq!(running.spec.containers[0].command, ["x"]);
        assert_eq!((running.meta.generation, running.meta.deletion_grace_period_seconds), (0, Some(5)));
    }
}
