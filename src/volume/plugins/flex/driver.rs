//! Finds and calls FlexVolume drivers. A driver is initialised on first use, and again when its file has changed.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelet_host::process::tool::Tool;
use keelet_host::{if_present, lock};
use serde_json::Value;

use super::error::{CallProblem, FlexError};
use crate::volume::error::Error;
use crate::volume::plugins::util::mount_util;
use crate::volume::spec::escape_plugin_name;

pub const QUERY_DEADLINE: Duration = Duration::from_secs(120);

/// The drivers in the volume plugin directory.
pub struct FlexDrivers {
    dir: PathBuf,
    /// Keyed by driver name. Each driver has a lock of its own, so that one that hangs in `init` holds up no other.
    loaded: Mutex<HashMap<String, Arc<DriverSlot>>>,
}

type DriverSlot = tokio::sync::Mutex<Option<Arc<FlexDriver>>>;

/// A driver that has been initialised.
pub struct FlexDriver {
    pub path: PathBuf,
    pub capabilities: FlexCapabilities,
    name: String,
    /// The file's inode, and the time of its last change.
    version: (u64, i64, i64),
    unsupported: Mutex<BTreeSet<&'static str>>,
}

/// What a driver has said of itself in its reply to `init`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FlexCapabilities {
    pub attach: bool,
    pub relabel: bool,
    pub metrics: bool,
    pub fs_group: bool,
    pub resize: bool,
}

/// A driver's reply. As in the kubelet, the case of its keys does not matter.
pub struct DriverStatus(Value);

impl FlexDrivers {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, loaded: Mutex::default() }
    }

    pub async fn load(&self, name: &str) -> Result<Arc<FlexDriver>, Error> {
        let path = self.dir.join(escape_plugin_name(name)).join(name.rsplit('/').next().unwrap_or(name));
        let Some(file) = mount_util::with_path(&path, |path| if_present(path.metadata())).await? else {
            return Err(FlexError::NotInstalled { driver: name.into(), path }.into());
        };
        let version = (file.ino(), file.ctime(), file.ctime_nsec());
        let slot = lock(&self.loaded).entry(name.into()).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(driver) = slot.as_ref().filter(|driver| driver.version == version) {
            return Ok(driver.clone());
        }
        let driver = FlexDriver {
            path,
            name: name.into(),
            version,
            capabilities: FlexCapabilities::default(),
            unsupported: Mutex::default(),
        };
        let reply = driver.call(Tool::new(&driver.path).killed_after(QUERY_DEADLINE), "init", &[]).await?;
        let reply = reply.ok_or_else(|| FlexError::NoInit { driver: name.into() })?;
        Ok(slot.insert(Arc::new(FlexDriver { capabilities: reply.capabilities(), ..driver })).clone())
    }
}

impl FlexDriver {
    /// Calls the driver through `tool`. Returns `None` if the driver says "Not supported", and then never makes that
    /// call again.
    pub async fn call(
        &self,
        tool: Tool,
        action: &'static str,
        arguments: &[&str],
    ) -> Result<Option<DriverStatus>, Error> {
        if lock(&self.unsupported).contains(action) {
            return Ok(None);
        }
        let outcome = tool.arg(action).args(arguments).outcome().await?;
        let output = [&*outcome.stdout, &outcome.stderr].concat();
        let reply = DriverStatus(serde_json::from_str(output.trim_start_matches('\u{feff}')).unwrap_or_default());
        let problem = match (reply.text("status").as_str(), outcome.code) {
            ("Success", Some(0)) => return Ok(Some(reply)),
            ("Not supported", _) => {
                lock(&self.unsupported).insert(action);
                return Ok(None);
            }
            ("Success", _) => CallProblem::ExitCode,
            ("", _) => CallProblem::NoStatus(outcome.excerpt(&output)),
            _ => CallProblem::Failed(outcome.excerpt(&reply.text("message"))),
        };
        Err(FlexError::Call { action, driver: self.name.clone(), problem }.into())
    }
}

impl DriverStatus {
    pub fn text(&self, key: &str) -> String {
        field(&self.0, key).as_str().unwrap_or_default().into()
    }

    pub fn is_true(&self, key: &str) -> bool {
        *field(&self.0, key) == true
    }

    fn capabilities(&self) -> FlexCapabilities {
        let has = |key, default| field(field(&self.0, "capabilities"), key).as_bool().unwrap_or(default);
        FlexCapabilities {
            attach: has("attach", true),
            relabel: has("selinuxRelabel", true),
            metrics: has("supportsMetrics", false),
            fs_group: has("fsGroup", true),
            resize: has("requiresFSResize", true),
        }
    }
}

fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    let found = object.as_object().into_iter().flatten().find(|(name, _)| name.eq_ignore_ascii_case(key));
    found.map_or(&Value::Null, |(_, value)| value)
}
