//! The annotations that every source adds to its pods.

use jiff::Timestamp;
use keelet_model::{CONFIG_SEEN_ANNOTATION, CONFIG_SOURCE_ANNOTATION, PodSource, document};
use serde_json::{Value, json};

/// Notes on a pod which source it came from and when it was first seen. Its sandbox gets these annotations too.
pub fn annotate_source(pod: &mut Value, source: PodSource, seen: Timestamp) {
    let annotations = json!({CONFIG_SOURCE_ANNOTATION: source.name(), CONFIG_SEEN_ANNOTATION: format!("{seen:.9}")});
    document::merge(pod, json!({"metadata": {"annotations": annotations}}));
}
