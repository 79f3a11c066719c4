//! One occurrence of an event, as the recorder hands it to the correlator and the sink.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

/// The object that an event is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectReference {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub field_path: String,
}

/// An event that has yet to be correlated and sent.
#[derive(Clone, Debug)]
pub struct Event {
    pub component: &'static str,
    pub involved_object: Arc<ObjectReference>,
    /// Either `Normal` or `Warning`.
    pub event_type: &'static str,
    pub reason: String,
    pub message: String,
    pub time: Timestamp,
}
