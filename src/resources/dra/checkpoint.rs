//! The format of `dra_manager_state`, which is the kubelet's.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

/// The list of claims is a JSON text inside the JSON, so that its checksum does not depend on who has written it.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct DraCheckpoint {
    data: String,
    checksum: u32,
}

/// A claim that is prepared, or that a driver may have begun to prepare.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ClaimInfo {
    #[serde(rename = "ClaimUID")]
    pub uid: String,
    #[serde(rename = "ClaimName")]
    pub name: String,
    pub namespace: String,
    /// The pods that use it. Go writes a set as a map to empty objects.
    #[serde(rename = "PodUIDs", deserialize_with = "or_empty")]
    pub pod_uids: BTreeMap<String, Empty>,
    /// Keyed by driver name.
    #[serde(rename = "DriverState", deserialize_with = "or_empty")]
    pub drivers: BTreeMap<String, DriverState>,
    /// Whether this process has had it prepared. After a restart, the next sandbox asks again, since a reboot undoes it.
    #[serde(skip)]
    pub is_prepared: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Empty {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct DriverState {
    #[serde(deserialize_with = "or_empty")]
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Device {
    pub pool_name: String,
    pub device_name: String,
    #[serde(rename = "ShareID")]
    pub share_id: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    pub request_names: Vec<String>,
    #[serde(rename = "CDIDeviceIDs", deserialize_with = "or_empty")]
    pub cdi_device_ids: Vec<String>,
}

/// Go writes an empty list or map as null.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

impl ClaimInfo {
    /// Returns the devices of one request, or of all if `request` is empty, each with its driver's name.
    pub fn devices_for<'a>(&'a self, request: &'a str) -> impl Iterator<Item = (&'a String, &'a Device)> {
        let all =
            self.drivers.iter().flat_map(|(driver, state)| state.devices.iter().map(move |device| (driver, device)));
        all.filter(move |(_, device)| {
            request.is_empty()
                || device.request_names.is_empty()
                || device.request_names.iter().any(|name| name == request)
        })
    }
}

impl DraCheckpoint {
    pub fn new(claims: Vec<&ClaimInfo>) -> Self {
        let data = json!({"kind": "DRACheckpoint", "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1", "ClaimInfoStateList": claims});
        let data = data.to_string();
        Self { checksum: crc32(&data), data }
    }

    /// Returns `None` if the file is damaged.
    pub fn claims(&self) -> Option<Vec<ClaimInfo>> {
        #[derive(Deserialize)]
        struct Data {
            #[serde(rename = "ClaimInfoStateList", deserialize_with = "or_empty")]
            claims: Vec<ClaimInfo>,
        }
        let data: Data = serde_json::from_str(&self.data).ok().filter(|_| crc32(&self.data) == self.checksum)?;
        Some(data.claims)
    }
}

fn crc32(text: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(text.as_bytes());
    crc.sum()
}
