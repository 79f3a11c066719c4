//! What the sources send to the pod manager.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelet_model::{Pod, PodSource};

/// A change in the pods of one source.
pub enum Update {
    /// All pods of a source. The pods that `unreadable` names, by UID or by file, are neither started nor stopped.
    All { source: PodSource, pods: Vec<Arc<Pod>>, unreadable: BTreeSet<String> },
    /// The API server's pods as the offline cache has them. A pod that must not start until the server answers comes
    /// with the reason.
    Cached(Vec<(Arc<Pod>, Option<String>)>),
    /// A pod was added or changed in the API server. It comes only after that source's first `All`.
    Applied(Arc<Pod>),
    /// The pod with this UID was deleted from the API server. It comes only after that source's first `All`.
    Deleted(String),
}
