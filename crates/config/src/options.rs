//! The settings that have a flag, but no field in the KubeletConfiguration.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use keelet_model::{document, names};
use serde::{Deserialize, Deserializer, de};

use crate::flags::Flags;
use crate::{Error, GoDuration, Paths};

/// The settings that only flags can give. Each field has the name of its flag.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Options {
    pub(crate) config: Option<PathBuf>,
    pub(crate) config_dir: Option<PathBuf>,
    pub(crate) hostname_override: Option<String>,
    pub(crate) root_dir: Option<PathBuf>,
    pub(crate) cert_dir: Option<PathBuf>,
    pub(crate) emulated_version: Option<String>,
    pub proxy_config: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    pub dynamic_config_dir: Option<PathBuf>,
    pub config_trial_duration: Option<GoDuration>,
    pub lock_file: Option<PathBuf>,
    pub exit_on_lock_contention: bool,
    #[serde(deserialize_with = "comma_separated")]
    pub node_ip: Vec<IpAddr>,
    pub node_labels: BTreeMap<String, String>,
    pub cloud_provider: Option<CloudProvider>,
    pub image_credential_provider_config: Option<PathBuf>,
    pub image_credential_provider_bin_dir: Option<PathBuf>,
    pub experimental_allocatable_ignore_eviction: bool,
    pub containerized: bool,
    pub offline_start: bool,
}

/// The values of `--cloud-provider`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CloudProvider {
    External,
}

impl Options {
    pub(crate) fn root_dir(&self) -> &Path {
        self.root_dir.as_deref().unwrap_or(Path::new(Paths::DEFAULT_ROOT))
    }

    /// Reads the options. A flag with an empty value counts as not given.
    pub fn of(flags: &Flags) -> Result<Self, Error> {
        let given = flags.options()?.into_iter().filter(|setting| setting.value != "");
        match document::deserialize(&given.map(|setting| (setting.flag, setting.value)).collect()) {
            Ok(options) => Ok(options),
            Err(document::Error::Field { field, problem }) => Err(Error::new(format!("--{field}"), problem)),
            Err(other) => Err(Error::new("flags", other)),
        }
    }
}

fn comma_separated<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpAddr>, D::Error> {
    let address = |text: &str| {
        names::ip_address(text.trim()).ok_or_else(|| de::Error::custom(format!("{text:?} is not an IP address")))
    };
    String::deserialize(deserializer)?.split(',').map(address).collect()
}
