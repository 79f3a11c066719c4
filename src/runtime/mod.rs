//! The container runtime: its client, its health, its containers' exits and their logs.

mod client;
mod detached_connection;
pub mod exits;
mod health;
pub mod labels;
mod log_format;
pub mod logs;
mod metrics;
mod pleg_health;
pub mod rotated_logs;

pub use self::client::{Error, ImageFsInfo, Runtime, with_retries};
pub use self::health::{Features, Health};
pub use self::pleg_health::RELIST_THRESHOLD;

/// The messages and the generated clients of CRI.
#[expect(clippy::enum_variant_names, reason = "the names are the protocol's")]
pub mod cri {
    use std::fmt;

    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));

    impl FilesystemUsage {
        pub fn used(&self) -> keelet_host::files::disk_usage::UsedSpace {
            let [bytes, inodes] = [self.used_bytes, self.inodes_used].map(|number| number.unwrap_or_default().value);
            keelet_host::files::disk_usage::UsedSpace { bytes, inodes }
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
