//! Calls a driver for one volume, and builds the arguments of those calls.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::process::tool::{Tool, ToolLockFile};
use keelet_model::FlexVolumeSource;

use super::driver::{DriverStatus, FlexDriver};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;

/// Calls one driver under one volume's tool lock.
pub struct DriverCalls {
    pub driver: Arc<FlexDriver>,
    tool_lock: ToolLockFile,
    /// These texts are removed from whatever the driver prints.
    pub secrets: Vec<String>,
}

impl DriverCalls {
    pub async fn new(context: &VolumeContext, source: &FlexVolumeSource) -> Result<Self, Error> {
        Ok(Self {
            driver: context.host.flex_drivers.load(&source.driver).await?,
            tool_lock: context.tool_lock.clone(),
            secrets: Vec::new(),
        })
    }

    fn tool(&self) -> Tool {
        self.tool_lock.tool(&self.driver.path).redacting(self.secrets.clone())
    }

    /// Makes a call that has no deadline. The driver is never killed, since it may be in the middle of a mkfs.
    pub async fn call(&self, action: &'static str, arguments: &[&str]) -> Result<Option<DriverStatus>, Error> {
        self.driver.call(self.tool(), action, arguments).await
    }

    pub async fn query(
        &self,
        action: &'static str,
        arguments: &[&str],
        deadline: Duration,
    ) -> Result<Option<DriverStatus>, Error> {
        self.driver.call(self.tool().killed_after(deadline), action, arguments).await
    }
}

/// Returns the JSON argument of a call. The keys of `extra` get the prefix `kubernetes.io/`. The volume's own options
/// override all others.
pub fn json_options(
    source: &FlexVolumeSource,
    request: &MountRequest,
    extra: impl IntoIterator<Item = (String, String)>,
) -> String {
    let common = [
        ("fsType", source.fs_type.as_str()),
        ("readwrite", if request.read_only { "ro" } else { "rw" }),
        ("pvOrVolumeName", &request.spec.name),
    ];
    let standard = common.into_iter().map(|(key, value)| (key.into(), value.into())).chain(extra);
    let all: BTreeMap<_, _> =
        standard.map(|(key, value)| (format!("kubernetes.io/{key}"), value)).chain(source.options.clone()).collect();
    serde_json::json!(all).to_string()
}

pub fn path_argument(path: &Path) -> String {
    path.display().to_string()
}
