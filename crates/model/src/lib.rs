//! Compact models of the API objects that a node reads, with the API server's defaults built in.
//!
//! A model holds only the fields that keelet acts on, which keeps a pod small in memory. Data types are apart from the
//! functions that span several of them, such as those in `pod_resources.rs` and `downward_api.rs`.

mod container;
mod csi_driver;
mod csi_migration;
pub mod document;
mod downward_api;
mod duration;
mod effective_security_context;
mod env;
mod meta;
mod name_value;
pub mod names;
mod node;
mod persistent_volume;
mod persistent_volume_claim;
mod plugin_volume_source;
mod pod;
mod pod_decoding;
mod pod_resources;
mod pod_status;
mod probe;
mod qos;
pub mod quantity;
mod references;
mod resource_claims;
mod resources;
mod restart_rules;
mod scheduling;
pub mod schema;
mod security_context;
mod taint;
mod unknown_content;
mod volume;

pub use self::container::*;
pub use self::csi_driver::*;
pub use self::csi_migration::*;
pub use self::downward_api::DownwardApiError;
pub use self::duration::*;
pub use self::env::*;
pub use self::meta::*;
pub use self::name_value::*;
pub use self::node::*;
pub use self::persistent_volume::*;
pub use self::persistent_volume_claim::*;
pub use self::plugin_volume_source::*;
pub use self::pod::*;
pub use self::pod_status::*;
pub use self::probe::*;
pub use self::qos::*;
pub use self::quantity::{ParseQuantityError, Quantity};
pub use self::references::*;
pub use self::resource_claims::*;
pub use self::resources::*;
pub use self::restart_rules::*;
pub use self::scheduling::*;
pub use self::security_context::*;
pub use self::taint::*;
pub use self::unknown_content::*;
pub use self::volume::*;
