//! The patch by which a pod's status is written.

use k8s_openapi::api::core::v1::PodStatus;
use serde_json::{Value, json};

use super::api_status::owned_conditions;
use crate::pod::status::OWNED_CONDITIONS;

/// A strategic merge patch that makes the node's fields equal `status`, and leaves everyone else's.
pub fn patch_for(status: &PodStatus) -> Value {
    let mut patch = json!(status);
    let clear_missing = |object: &mut Value| {
        for field in ["reason", "message"] {
            object[field] = object[field].take();
        }
    };
    clear_missing(&mut patch);
    for field in
        ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses", "resources", "allocatedResources"]
    {
        patch[field] = patch[field].take();
    }
    for list in ["podIPs", "hostIPs"] {
        if let Some(Value::Array(addresses)) = patch.get_mut(list) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    if let Some(Value::Array(conditions)) = patch.get_mut("conditions") {
        conditions.iter_mut().for_each(clear_missing);
        // They are deleted whether or not the pod seems to have them, because the watch may lag behind the last patch.
        let absent = OWNED_CONDITIONS.iter().filter(|kind| owned_conditions(status).all(|ours| ours.type_ != **kind));
        conditions.extend(absent.map(|kind| json!({"type": kind, "$patch": "delete"})));
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_clears_all_of_ours_that_does_not_hold_and_nothing_else() {
        let ours = json!({"podIPs": [{"ip": "10.0.0.2"}], "conditions": [{"type": "Ready", "status": "True"}]});
        let delete = |kind| json!({"type": kind, "$patch": "delete"});
        let wanted = json!({
            "reason": null, "message": null, "resources": null, "allocatedResources": null,
            "initContainerStatuses": null, "containerStatuses": null, "ephemeralContainerStatuses": null,
            "podIPs": [{"ip": "10.0.0.2"}, {"$patch": "replace"}],
            "conditions": [
                {"type": "Ready", "status": "True", "reason": null, "message": null},
                delete("PodScheduled"), delete("PodReadyToStartContainers"), delete("Initialized"),
                delete("ContainersReady"), delete("PodResizePending"), delete("PodResizeInProgress"),
                delete("AllContainersRestarting"),
            ],
        });
        assert_eq!(patch_for(&serde_json::from_value(ours).unwrap()), wanted);
    }
}
