//! The PersistentVolumeClaim object.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{ObjectMeta, ObjectReference, ResourceList, ResourceRequirements};

/// The fields of a claim that a node needs in order to find and expand its volume.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolumeClaim {
    #[serde(rename = "metadata")]
    pub meta: PersistentVolumeClaimMeta,
    pub spec: PersistentVolumeClaimSpec,
    pub status: PersistentVolumeClaimStatus,
}

/// A claim's `metadata`, with two fields that keelet needs of no other kind.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimMeta {
    #[serde(flatten)]
    pub common: ObjectMeta,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<ObjectReference>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimSpec {
    pub volume_name: String,
    pub resources: ResourceRequirements,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimStatus {
    pub phase: String,
    pub capacity: ResourceList,
    pub allocated_resources: ResourceList,
    pub allocated_resource_statuses: BTreeMap<String, String>,
}
