//! Decides when the node has to expand a volume, and keeps the claim's status in step with that.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::{AccessMode, PersistentVolumeClaim, PersistentVolumeSpec, Quantity};
use serde_json::{Value, json};

use super::error::Error;
use crate::client::{ApiClient, resource_path};

const STORAGE: &str = "storage";
const IN_PROGRESS: &str = "NodeResizeInProgress";
const CONDITIONS: [&str; 4] = ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];

/// An expansion that this node has yet to perform.
#[derive(Clone, Debug, PartialEq)]
pub struct Expansion {
    pub from: Quantity,
    pub to: Quantity,
    /// The API path of the claim's status. It is `None` if another node has already updated that status.
    status_path: Option<String>,
    resource_version: Option<u64>,
    /// Whether the controller keeps `allocatedResourceStatuses`, which older ones do not.
    is_tracked: bool,
    /// Whether the claim asks for another size by now. The controller takes that up only once this expansion has ended.
    is_superseded: bool,
}

impl Expansion {
    /// Returns the expansion that the claim asks for, if any. `known` is the claim's capacity when this node last
    /// looked.
    pub fn pending(
        claim: &PersistentVolumeClaim,
        volume: &PersistentVolumeSpec,
        known: Option<&Quantity>,
    ) -> Option<Self> {
        let meta = &claim.meta.common;
        let status = &claim.status;
        let current = status.capacity.get(STORAGE)?;
        let state = status.allocated_resource_statuses.get(STORAGE);
        let allocated = status.allocated_resources.get(STORAGE);
        let expansion = |to: &Quantity| Self {
            from: current.clone(),
            to: to.clone(),
            status_path: Some(
                resource_path::namespaced_object::<core_v1::PersistentVolumeClaim>(&meta.namespace, &meta.name)
                    + "/status",
            ),
            resource_version: meta.resource_version,
            is_tracked: state.is_some(),
            is_superseded: claim.spec.resources.requests.get(STORAGE).is_some_and(|size| size.value() != to.value()),
        };
        let volume_capacity = volume.capacity.get(STORAGE)?;
        match (state.map(String::as_str), allocated) {
            (Some("NodeResizePending" | IN_PROGRESS), _) => Some(expansion(allocated.unwrap_or(volume_capacity))),
            (Some(_), _) => None,
            (None, None) if volume_capacity.value() > current.value() => Some(expansion(volume_capacity)),
            (None, _) => {
                let is_on_many_nodes = volume.access_modes.contains(&AccessMode::ReadWriteMany)
                    && !meta.annotations.contains_key("volume.kubernetes.io/node-expansion-not-required");
                let known = known.filter(|known| is_on_many_nodes && known.value() < current.value())?;
                Some(Self { from: known.clone(), status_path: None, ..expansion(current) })
            }
        }
    }

    /// Runs `expand` between the two changes of the claim.
    pub async fn run_with_claim_status(
        &self,
        api: &ApiClient,
        expand: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let mut version = self.resource_version;
        let state = |state: Value| json!({"allocatedResourceStatuses": {STORAGE: state}});
        if self.is_tracked {
            version = self.patch(api, version, state(IN_PROGRESS.into())).await?;
        }
        let outcome = expand.await;
        let status = match &outcome {
            Ok(()) => {
                let deletions = CONDITIONS.map(|kind| json!({"type": kind, "$patch": "delete"}));
                json!({"capacity": {STORAGE: self.to}, "allocatedResourceStatuses": {STORAGE: null}, "conditions": deletions})
            }
            Err(Error::CsiCall(failure)) if failure.is_uncertain() => return outcome,
            Err(error) => {
                let can_never_succeed = matches!(error, Error::CsiCall(failure) if failure.is_infeasible());
                let is_infeasible = self.is_tracked && (can_never_succeed || self.is_superseded);
                let mut status = if is_infeasible { state("NodeResizeInfeasible".into()) } else { json!({}) };
                status["conditions"] = json!([{
                    "type": "NodeResizeError",
                    "status": "True",
                    "lastTransitionTime": format!("{:.0}", Timestamp::now()),
                    "message": error.to_string(),
                }]);
                status
            }
        };
        let stored = self.patch(api, version, status).await;
        outcome.and(stored.map(drop))
    }

    /// Patches the claim's status, but only if the claim still has the version that the decision rests on. Returns the
    /// new version.
    async fn patch(&self, api: &ApiClient, version: Option<u64>, status: Value) -> Result<Option<u64>, Error> {
        let Some(path) = &self.status_path else { return Ok(None) };
        let patch = json!({"metadata": {"resourceVersion": version.map(|it| it.to_string())}, "status": status});
        let claim: PersistentVolumeClaim =
            api.patch(path, &patch).await.map_err(|error| Error::Api("update the claim".into(), error))?;
        Ok(claim.meta.common.resource_version)
    }
}

#[cfg(test)]
mod tests {
    use keelet_model::document::parse;

    use super::*;

    #[test]
    fn a_volume_grows_when_its_claim_says_so() {
        let pending = |status: &str, mode: &str, known: Option<&str>| {
            let claim = serde_json::from_value(parse(format!("status: {{{status}}}").as_bytes()).unwrap()).unwrap();
            let volume = serde_json::from_value(json!({"accessModes": [mode], "capacity": {"storage": "3"}})).unwrap();
            let expansion = Expansion::pending(&claim, &volume, known.map(|size| size.parse().unwrap()).as_ref())?;
            Some((expansion.to.value(), expansion.status_path.is_some()))
        };
        let small = "capacity: {storage: '1'}";
        let grown = "capacity: {storage: '3'}";
        let once = "ReadWriteOnce";
        let tracked = |state| {
            format!("{small}, allocatedResources: {{storage: '2'}}, allocatedResourceStatuses: {{storage: {state}}}")
        };
        assert_eq!(pending(small, once, None), Some((3, true)));
        assert_eq!(pending(&tracked("NodeResizePending"), once, None), Some((2, true)));
        assert_eq!(pending(&tracked("ControllerResizeInProgress"), once, None), None);
        assert_eq!(pending(&tracked("NodeResizeInfeasible"), once, None), None);
        assert_eq!(pending(grown, once, Some("1")), None);
        assert_eq!(pending(grown, "ReadWriteMany", Some("1")), Some((3, false)));
        assert_eq!(pending(grown, "ReadWriteMany", None), None);
    }
}
