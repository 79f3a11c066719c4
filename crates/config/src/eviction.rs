//! Eviction signals and their thresholds.

use keelet_model::Quantity;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A measure of a resource that eviction thresholds apply to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(remote = "Self")]
pub enum EvictionSignal {
    #[serde(rename = "memory.available")]
    Memory,
    #[serde(rename = "allocatableMemory.available")]
    AllocatableMemory,
    #[serde(rename = "nodefs.available")]
    NodeFsBytes,
    #[serde(rename = "nodefs.inodesFree")]
    NodeFsInodes,
    #[serde(rename = "imagefs.available")]
    ImageFsBytes,
    #[serde(rename = "imagefs.inodesFree")]
    ImageFsInodes,
    #[serde(rename = "containerfs.available")]
    ContainerFsBytes,
    #[serde(rename = "containerfs.inodesFree")]
    ContainerFsInodes,
    #[serde(rename = "pid.available")]
    Pids,
}

impl EvictionSignal {
    /// Returns the name that the configuration uses, such as `memory.available`.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// This reads a string first, because the path in an error cannot show a map key that is read as an enum.
impl<'de> Deserialize<'de> for EvictionSignal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(de::value::StringDeserializer::new(String::deserialize(deserializer)?))
    }
}

impl Serialize for EvictionSignal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// An eviction threshold or a minimum reclaim, as a quantity or as a percentage of the capacity.
#[derive(Clone, Debug, PartialEq)]
pub enum Threshold {
    Amount(Quantity),
    Percent(f32),
}

impl Threshold {
    /// Returns how much of `capacity` has to stay free. `100%` turns a threshold off, as `0%` does.
    pub fn of(&self, capacity: i64) -> i64 {
        match self {
            Self::Amount(quantity) => quantity.value(),
            Self::Percent(100.0) => 0,
            // Upstream's share has single precision, which shows in the last digits of the Node's allocatable.
            Self::Percent(percent) => (capacity as f64 * f64::from(percent / 100.0)) as i64,
        }
    }
}

impl<'de> Deserialize<'de> for Threshold {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = keelet_model::quantity::scalar_text(deserializer)?;
        match text.strip_suffix('%').map(str::parse) {
            None => text.parse().map(Self::Amount).map_err(de::Error::custom),
            Some(Ok(percent @ 0.0..=100.0)) => Ok(Self::Percent(percent)),
            Some(_) => Err(de::Error::custom(format!("{text:?} is not a percentage from 0% to 100%"))),
        }
    }
}

impl Serialize for Threshold {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Amount(quantity) => quantity.serialize(serializer),
            Self::Percent(percent) => serializer.collect_str(&format_args!("{percent}%")),
        }
    }
}
