//! The claims that pods of this node use, and the health of their devices. It does no I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ResourceHealth, ResourceStatus};
use keelet_model::{Container, Pod};

use super::checkpoint::{ClaimInfo, DraCheckpoint, Empty};
use super::error::Error;

/// A claim's namespace and name.
pub type ClaimKey = (String, String);

/// The last reports of one driver, keyed by pool name and device name.
pub type HealthReports = BTreeMap<(String, String), HealthReport>;

#[derive(Clone, PartialEq)]
pub struct HealthReport {
    /// `Healthy`, `Unhealthy` or `Unknown`.
    pub health: &'static str,
    pub message: Option<String>,
}

#[derive(Default)]
pub struct DraState {
    pub(super) claims: BTreeMap<ClaimKey, ClaimInfo>,
    /// Keyed by driver name.
    pub(super) health: BTreeMap<String, HealthReports>,
}

impl ClaimInfo {
    pub(super) fn key(&self) -> ClaimKey {
        (self.namespace.clone(), self.name.clone())
    }
}

impl DraState {
    /// Returns the claim of this name, if the pod is recorded as one of its users.
    pub fn claim_of(&self, pod: &Pod, name: &str) -> Option<&ClaimInfo> {
        let claim = self.claims.get(&(pod.meta.namespace.clone(), name.into()))?;
        claim.pod_uids.contains_key(&pod.meta.uid).then_some(claim)
    }

    pub(super) fn claims_used_by<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = &'a ClaimInfo> {
        self.claims.values().filter(move |claim| claim.pod_uids.contains_key(uid))
    }

    /// Records a pod as a user of the claim.
    pub(super) fn add_user(&mut self, claim: &ClaimInfo, uid: &str) -> Result<(), Error> {
        let known = self.claims.entry(claim.key()).or_insert_with(|| claim.clone());
        if known.uid != claim.uid {
            return Err(Error::NameInUse { name: claim.name.clone(), uid: known.uid.clone() });
        }
        known.pod_uids.insert(uid.into(), Empty {});
        Ok(())
    }

    /// Takes the pod off those of `keys` that others still use. Returns the rest, which have to be unprepared.
    pub(super) fn remove_user(&mut self, keys: &[ClaimKey], uid: &str) -> Vec<ClaimInfo> {
        let mut last_used = Vec::new();
        for claim in
            self.claims.values_mut().filter(|claim| keys.contains(&claim.key()) && claim.pod_uids.contains_key(uid))
        {
            if claim.pod_uids.len() > 1 {
                claim.pod_uids.remove(uid);
            } else {
                // A call that fails may still have undone some of it, so a pod that comes meanwhile must prepare again.
                claim.is_prepared = false;
                last_used.push(claim.clone());
            }
        }
        last_used
    }

    /// Counts the claims of each driver, and all of them under `<any>`.
    pub(super) fn claims_in_use(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::from([("<any>".to_owned(), 0)]);
        for claim in self.claims.values().filter(|claim| claim.is_prepared) {
            for driver in claim.drivers.keys().map(String::as_str).chain(["<any>"]) {
                *counts.entry(driver.into()).or_default() += 1;
            }
        }
        counts
    }

    /// Returns the entries of a container's `allocatedResourcesStatus` that its claims give.
    pub fn health_of(&self, pod: &Pod, container: &Container) -> Vec<ResourceStatus> {
        let mut statuses = Vec::new();
        for used in pod.claims_of(container) {
            let Some((entry, claim)) = used.entry.zip(self.claim_of(pod, used.claim_name)) else { continue };
            // The API server wants each id once, and a device that several requests share is listed for each.
            let mut resources = BTreeMap::new();
            for (driver, device) in claim.devices_for(used.request) {
                let place = (device.pool_name.clone(), device.device_name.clone());
                let report = self.health.get(driver).and_then(|reports| reports.get(&place));
                let id = device
                    .cdi_device_ids
                    .first()
                    .cloned()
                    .unwrap_or_else(|| format!("{driver}/{}/{}", place.0, place.1));
                let health = ResourceHealth {
                    resource_id: id.clone(),
                    health: Some(report.map_or("Unknown", |report| report.health).into()),
                    message: report.and_then(|report| report.message.clone()),
                };
                resources.insert(id, health);
            }
            if !resources.is_empty() {
                let name = format!("claim:{}/{}", entry.name, entry.request).trim_end_matches('/').into();
                statuses.push(ResourceStatus { name, resources: Some(resources.into_values().collect()) });
            }
        }
        statuses
    }

    /// Renders the checkpoint.
    pub(super) fn to_json(&self) -> String {
        serde_json::json!(DraCheckpoint::new(self.claims.values().collect())).to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn claim(uid: &str) -> ClaimInfo {
        let device = |name, requests| json!({"PoolName": "p", "DeviceName": name, "RequestNames": requests, "CDIDeviceIDs": null});
        let devices = [device("one", json!(["a"])), device("two", json!(["b"])), device("common", json!(null))];
        let drivers = json!({"d": {"Devices": devices}, "slow": {"Devices": null}});
        serde_json::from_value(
            json!({"ClaimUID": uid, "ClaimName": "c", "Namespace": "n", "PodUIDs": {}, "DriverState": drivers}),
        )
        .unwrap()
    }

    #[test]
    fn only_its_last_user_unprepares_a_claim_and_its_name_is_taken_until_then() {
        let mut state = DraState::default();
        let keys = [claim("old").key()];
        ["first", "second"].iter().for_each(|pod| state.add_user(&claim("old"), pod).unwrap());
        let refusal = state.add_user(&claim("new"), "third").unwrap_err().to_string();
        assert!(refusal.contains("same name c and different UID old still exists"), "{refusal}");
        assert_eq!(["first", "first", "third", "second"].map(|pod| state.remove_user(&keys, pod).len()), [0, 0, 0, 1]);
        assert_eq!(state.claims_used_by("second").count(), 1, "it stays recorded until the driver has answered");
    }

    #[test]
    fn a_request_gets_its_own_devices_and_those_of_no_request() {
        let claim = claim("u");
        let names = |request| Vec::from_iter(claim.devices_for(request).map(|(_, device)| &device.device_name[..]));
        assert_eq!([names("b"), names("")], [vec!["two", "common"], vec!["one", "two", "common"]]);
    }

    #[test]
    fn the_checkpoint_gives_the_claims_back_unless_it_is_damaged() {
        let mut state = DraState::default();
        state.add_user(&claim("u"), "pod").unwrap();
        let read = |text: &str| serde_json::from_str::<DraCheckpoint>(text).unwrap().claims();
        assert_eq!(read(&state.to_json()), Some(state.claims.values().cloned().collect()));
        assert_eq!(read(&state.to_json().replace("two", "owt")), None);
    }
}
