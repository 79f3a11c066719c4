//! Why an image cannot be mapped, or cannot be mounted writable.

use std::io;

use crate::volume::error::Error;

/// A blocklist entry lasts ten years. Ceph's default is an hour, after which a node that returns could write again.
pub const BLOCKLIST_SECONDS: u64 = 10 * 365 * 24 * 3600;

/// A problem with an image, its key or its other writers.
#[derive(Debug, thiserror::Error)]
pub enum RbdError {
    #[error("secret {secret:?} must hold what `ceph auth get-key` prints as its key")]
    NoKey { secret: String },
    #[error("cannot open {image}: {cause}{remedy}")]
    Open { image: String, cause: io::Error, remedy: String },
    #[error("an image of this name from another Ceph cluster is mapped on this node, until its pods have gone")]
    OtherCluster,
    #[error("rbd map succeeded, but the kernel does not list {image}")]
    NotMapped { image: String },
    #[error("{image} is still being used by {watcher}, so it is not mounted writable")]
    Watched { image: String, watcher: String },
    #[error(
        "this node's mapping of {image} has lost its watch, and may have been fenced; \
         if that lasts, delete the pods that use it, and it is mapped anew"
    )]
    WatchLost { image: String },
    #[error("another node took {image} while this one was mapping it")]
    TakenByOtherNode { image: String },
    #[error(
        "cannot record this node as the writer of {image}: {cause}; \
         the key of client.{user} must be allowed to write, or the volume must be readOnly"
    )]
    RecordHolder { image: String, user: String, cause: io::Error },
    #[error(
        "{address} may still write to {image}, and cannot be blocklisted: {cause}; give client.{user} the capability \
         mon 'profile rbd', or run `ceph osd blocklist add {address} {BLOCKLIST_SECONDS}`"
    )]
    Blocklist { image: String, address: String, user: String, cause: io::Error },
    #[error(
        "node {node} may still write to {image}, and blocklisting it would also fail {other}, which it is using; \
         drain it, or if `rbd device list` there lacks {image}, run `{removal}`"
    )]
    SharedClient { image: String, node: String, other: String, removal: String },
}

impl From<RbdError> for Error {
    fn from(error: RbdError) -> Self {
        Self::Plugin(Box::new(error))
    }
}
