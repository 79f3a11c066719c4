//! The device manager: the devices that plugins advertise, and their allocation to containers.
//!
//! Admission only counts devices, or reserves some on a NUMA node. They are chosen when a container is created, so a plugin that is slow, or
//! not yet back after a reboot, makes its pods wait instead of fail.

mod alignment;
mod checkpoint;
mod container_config;
mod error;
mod manager;
mod plugin_client;
mod registration;
mod state;
mod wire;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use self::manager::DeviceManager;
pub use self::state::{DeviceCount, DeviceState};
use crate::runtime::Runtime;

/// Plugins have this path built in, whatever `--root-dir` is.
const DEVICE_PLUGIN_DIR: &str = "/var/lib/kubelet/device-plugins";

impl DeviceManager {
    /// Restores the allocations, and then lets plugins register.
    pub async fn start(runtime: &Runtime) -> io::Result<Arc<Self>> {
        let manager = Self::load(Path::new(DEVICE_PLUGIN_DIR), runtime).await?;
        registration::serve(DEVICE_PLUGIN_DIR, manager.clone())?;
        Ok(manager)
    }
}
