//! The container runtime: its client, its health, its containers' exits and their logs.

mod client;
mod detached_connection;
pub mod exits;
mod health;
pub mod labels;
pub mod logs;
mod metrics;
mod relists;
pub mod rotated;

pub use self::client::{Error, ImageStore, Runtime, unary, with_retries};
pub use self::health::{Features, Health};
pub use self::relists::RELIST_THRESHOLD;

/// The messages of `proto/cri.proto`.
#[expect(clippy::enum_variant_names, reason = "the names are the protocol's")]
pub mod wire {
    use std::fmt;

    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));

    impl FilesystemUsage {
        pub fn used(&self) -> keelet_host::files::disk_usage::Used {
            let [bytes, inodes] = [self.used_bytes, self.inodes_used].map(|number| number.unwrap_or_default().value);
            keelet_host::files::disk_usage::Used { bytes, inodes }
        }
    }

    impl fmt::Debug for AuthConfig {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("AuthConfig").finish_non_exhaustive()
        }
    }

    impl fmt::Debug for KeyValue {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("KeyValue").field("key", &self.key).finish_non_exhaustive()
        }
    }
}
