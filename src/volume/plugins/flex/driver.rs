//! Finding and calling FlexVolume drivers. A driver is initialised on first use, and again when its file has changed.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelet_host::process::tool::Tool;
use keelet_host::{if_present, lock};
use serde_json::Value;

use crate::volume::Error;
use crate::volume::plugins::points;
use crate::volume::spec::escaped;

pub const QUERY_DEADLINE: Duration = Duration::from_secs(120);

pub struct Drivers {
    dir: PathBuf,
    /// Each has a lock of its own, so that one that hangs in `init` holds up no other.
    loaded: Mutex<HashMap<String, Arc<Slot>>>,
}

type Slot = tokio::sync::Mutex<Option<Arc<Driver>>>;

pub struct Driver {
    pub path: PathBuf,
    pub abilities: Abilities,
    name: String,
    /// The file's inode, and the time of its last change.
    version: (u64, i64, i64),
    unsupported: Mutex<BTreeSet<&'static str>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Abilities {
    pub attach: bool,
    pub relabel: bool,
    pub metrics: bool,
    pub fs_group: bool,
    pub resize: bool,
}

/// A driver's answer. As in Go, the case of its keys does not matter.
pub struct Reply(Value);

impl Drivers {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, loaded: Mutex::default() }
    }

    pub async fn load(&self, name: &str) -> Result<Arc<Driver>, Error> {
        let path = self.dir.join(escaped(name)).join(name.rsplit('/').next().unwrap_or(name));
        let Some(file) = points::at(&path, |path| if_present(path.metadata())).await? else {
            return Err(Error::Invalid(format!("FlexVolume driver {name} is not installed at {}", path.display())));
        };
        let version = (file.ino(), file.ctime(), file.ctime_nsec());
        let slot = lock(&self.loaded).entry(name.into()).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(driver) = slot.as_ref().filter(|driver| driver.version == version) {
            return Ok(driver.clone());
        }
        let driver =
            Driver { path, name: name.into(), version, abilities: Abilities::default(), unsupported: Mutex::default() };
        let reply = driver.call(Tool::new(&driver.path).killed_after(QUERY_DEADLINE), "init", &[]).await?;
        let reply = reply.ok_or_else(|| Error::Invalid(format!("FlexVolume driver {name} does not support init")))?;
        Ok(slot.insert(Arc::new(Driver { abilities: reply.abilities(), ..driver })).clone())
    }
}

impl Driver {
    /// `tool` runs this driver. `None` means "Not supported", which is remembered.
    pub async fn call(&self, tool: Tool, action: &'static str, arguments: &[&str]) -> Result<Option<Reply>, Error> {
        if lock(&self.unsupported).contains(action) {
            return Ok(None);
        }
        let outcome = tool.arg(action).args(arguments).outcome().await?;
        let output = [&*outcome.stdout, &outcome.stderr].concat();
        let reply = Reply(serde_json::from_str(output.trim_start_matches('\u{feff}')).unwrap_or_default());
        let problem = match (reply.text("status").as_str(), outcome.code) {
            ("Success", Some(0)) => return Ok(Some(reply)),
            ("Not supported", _) => {
                lock(&self.unsupported).insert(action);
                return Ok(None);
            }
            ("Success", _) => "reported Success, but did not exit with 0".into(),
            ("", _) => format!("printed no JSON object with a status: {:?}", outcome.quote(&output)),
            _ => format!("failed: {}", outcome.quote(&reply.text("message"))),
        };
        Err(Error::Invalid(format!("{action} of FlexVolume driver {} {problem}", self.name)))
    }
}

impl Reply {
    pub fn text(&self, key: &str) -> String {
        field(&self.0, key).as_str().unwrap_or_default().into()
    }

    pub fn is_true(&self, key: &str) -> bool {
        *field(&self.0, key) == true
    }

    fn abilities(&self) -> Abilities {
        let has = |key, default| field(field(&self.0, "capabilities"), key).as_bool().unwrap_or(default);
        Abilities {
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
