//! Dynamic resource allocation. The scheduler has chosen the devices of a ResourceClaim. The node has their drivers
//! prepare them before the first pod's sandbox is made, and unprepare them after the last pod has ended.
//!
//! [`manager`] does that with the claims in [`state`]. [`drivers`] knows which drivers have registered, and follows each
//! one's connection and [`health`]. [`resource_slices`] withdraws the devices of a driver that stays away.

mod checkpoint;
mod claim_locks;
mod drivers;
mod error;
mod health;
mod manager;
mod metrics;
mod plugin_client;
mod resource_claim;
mod resource_slices;
mod state;
mod wire;

pub use self::checkpoint::ClaimInfo;
pub use self::manager::DraManager;
pub use self::state::DraState;
