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
pub mod wire {
    use std::fmt;

    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));

    impl DiskUsage {
        pub fn used(&self) -> keelet_host::files::disk_usage::Used {
            let [bytes, inodes] = [self.bytes, self.inodes].map(|number| number.unwrap_or_default().value);
            keelet_host::files::disk_usage::Used { bytes, inodes }
        }
    }

    impl fmt::Debug for Credentials {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("Credentials").finish_non_exhaustive()
        }
    }

    impl fmt::Debug for Variable {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("Variable").field("name", &self.name).finish_non_exhaustive()
        }
    }
}
