//! The node's part in growing a volume, and the claim's status that goes with it.

use jiff::Timestamp;
use keelet_model::{AccessMode, Claim, PersistentVolumeSpec, Quantity};
use serde_json::{Value, json};

use super::Error;
use crate::client::ApiClient;

const STORAGE: &str = "storage";
const IN_PROGRESS: &str = "NodeResizeInProgress";
const CONDITIONS: [&str; 4] = ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];

#[derive(Clone, Debug, PartialEq)]
pub struct Growth {
    pub from: Quantity,
    pub to: Quantity,
    /// `None` if another node has already finished the claim's status.
    status_path: Option<String>,
    resource_version: Option<u64>,
    /// Whether the controller keeps `allocatedResourceStatuses`, which older ones do not.
    is_tracked: bool,
}

impl Growth {
    /// `known` is the claim's capacity when this node last looked.
    pub fn due(claim: &Claim, volume: &PersistentVolumeSpec, known: Option<&Quantity>) -> Option<Self> {
        let meta = &claim.meta.common;
        let status = &claim.status;
        let current = status.capacity.get(STORAGE)?;
        let state = status.allocated_resource_statuses.get(STORAGE);
        let allocated = status.allocated_resources.get(STORAGE);
        let growth = |to: &Quantity| Self {
            from: current.clone(),
            to: to.clone(),
            status_path: Some(format!(
                "/api/v1/namespaces/{}/persistentvolumeclaims/{}/status",
                meta.namespace, meta.name
            )),
            resource_version: meta.resource_version,
            is_tracked: state.is_some(),
        };
        let offered = volume.capacity.get(STORAGE)?;
        match (state.map(String::as_str), allocated) {
            (Some("NodeResizePending" | IN_PROGRESS), _) => Some(growth(allocated.unwrap_or(offered))),
            (Some(_), _) => None,
            (None, None) if offered.value() > current.value() => Some(growth(offered)),
            (None, _) => {
                let is_on_many_nodes = volume.access_modes.contains(&AccessMode::ReadWriteMany)
                    && !meta.annotations.contains_key("volume.kubernetes.io/node-expansion-not-required");
                let known = known.filter(|known| is_on_many_nodes && known.value() < current.value())?;
                Some(Self { from: known.clone(), status_path: None, ..growth(current) })
            }
        }
    }

    /// Runs `grow` between the two changes of the claim.
    pub async fn carry_out(&self, api: &ApiClient, grow: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        let mut version = self.resource_version;
        let state = |state: Value| json!({"allocatedResourceStatuses": {STORAGE: state}});
        if self.is_tracked {
            version = self.patch(api, version, state(IN_PROGRESS.into())).await?;
        }
        let outcome = grow.await;
        let status = match &outcome {
            Ok(()) => {
                let gone = CONDITIONS.map(|kind| json!({"type": kind, "$patch": "delete"}));
                json!({"capacity": {STORAGE: self.to}, "allocatedResourceStatuses": {STORAGE: null}, "conditions": gone})
            }
            Err(Error::Csi(failure)) if failure.is_uncertain() => return outcome,
            Err(error) => {
                let is_infeasible = self.is_tracked && matches!(error, Error::Csi(failure) if failure.is_infeasible());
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

    /// Changes only the version of the claim that the decision rests on. Returns the new one.
    async fn patch(&self, api: &ApiClient, version: Option<u64>, status: Value) -> Result<Option<u64>, Error> {
        let Some(path) = &self.status_path else { return Ok(None) };
        let patch = json!({"metadata": {"resourceVersion": version.map(|it| it.to_string())}, "status": status});
        let claim: Claim =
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
        let due = |status: &str, mode: &str, known: Option<&str>| {
            let claim = serde_json::from_value(parse(format!("status: {{{status}}}").as_bytes()).unwrap()).unwrap();
            let volume = serde_json::from_value(json!({"accessModes": [mode], "capacity": {"storage": "3"}})).unwrap();
            let growth = Growth::due(&claim, &volume, known.map(|size| size.parse().unwrap()).as_ref())?;
            Some((growth.to.value(), growth.status_path.is_some()))
        };
        let small = "capacity: {storage: '1'}";
        let grown = "capacity: {storage: '3'}";
        let once = "ReadWriteOnce";
        let tracked = |state| {
            format!("{small}, allocatedResources: {{storage: '2'}}, allocatedResourceStatuses: {{storage: {state}}}")
        };
        assert_eq!(due(small, once, None), Some((3, true)));
        assert_eq!(due(&tracked("NodeResizePending"), once, None), Some((2, true)));
        assert_eq!(due(&tracked("ControllerResizeInProgress"), once, None), None);
        assert_eq!(due(&tracked("NodeResizeInfeasible"), once, None), None);
        assert_eq!(due(grown, once, Some("1")), None);
        assert_eq!(due(grown, "ReadWriteMany", Some("1")), Some((3, false)));
        assert_eq!(due(grown, "ReadWriteMany", None), None);
    }
}
