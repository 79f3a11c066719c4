//! From flags and files to one [`Config`]: defaults, then `--config`, then its drop-ins, then flags.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use keelet_host::machine;
use keelet_model::{document, names};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use crate::flags::Flags;
use crate::layers::Layers;
use crate::{Error, GoDuration, KubeletConfig, Paths, validate};

/// The settings that only flags can give.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Options {
    config: Option<PathBuf>,
    config_dir: Option<PathBuf>,
    hostname_override: Option<String>,
    root_dir: Option<PathBuf>,
    cert_dir: Option<PathBuf>,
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

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CloudProvider {
    External,
}

#[derive(Debug)]
pub struct Config {
    pub node_name: String,
    pub paths: Paths,
    pub options: Options,
    pub kubelet: KubeletConfig,
    /// Laid over the KubeProxyConfiguration. `Null` if there is nothing to lay.
    pub proxy_overlay: Value,
    /// To be logged once logging is set up.
    pub warnings: Vec<String>,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self, Error> {
        let options = Options::of(flags)?;
        let layers = options.files()?;
        Self::assemble(options, layers, flags)
    }

    /// Lays the flags over `layers`, and validates the whole.
    pub(super) fn assemble(options: Options, mut layers: Layers, flags: &Flags) -> Result<Self, Error> {
        layers.derive_defaults();
        for setting in flags.fields()? {
            layers.add_flag(setting)?;
        }
        let (kubelet, mut warnings) = layers.finish()?;
        warnings.extend(flags.inert().map(|flag| format!("--{flag} has no effect on keelet")));

        let node_name = options.hostname_override.clone().unwrap_or_else(machine::hostname).trim().to_lowercase();
        validate::options(&options, &node_name)?;
        let root = options.root_dir.as_deref().unwrap_or(Path::new(Paths::DEFAULT_ROOT));
        let certificates = options.cert_dir.as_deref().unwrap_or(Path::new("/var/lib/kubelet/pki"));
        let paths = Paths {
            root: std::path::absolute(root).map_err(|error| Error::new("--root-dir", error))?,
            certificates: std::path::absolute(certificates).map_err(|error| Error::new("--cert-dir", error))?,
            pod_logs: kubelet.pod_logs_dir.clone(),
            container_logs: "/var/log/containers".into(),
        };
        Ok(Self { node_name, paths, options, kubelet, proxy_overlay: Value::Null, warnings })
    }
}

impl Options {
    pub fn of(flags: &Flags) -> Result<Self, Error> {
        let given = flags.options()?.into_iter().filter(|setting| setting.value != "");
        match document::interpret(&given.map(|setting| (setting.flag, setting.value)).collect()) {
            Ok((options, _)) => Ok(options),
            Err(document::Error::Field { field, problem }) => Err(Error::new(format!("--{field}"), problem)),
            Err(other) => Err(Error::new("flags", other)),
        }
    }

    pub(super) fn files(&self) -> Result<Layers, Error> {
        Layers::of_files(self.config.as_deref(), self.config_dir.as_deref(), self.kubeconfig.is_some())
    }
}

fn comma_separated<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpAddr>, D::Error> {
    let address = |text: &str| {
        names::ip_address(text.trim()).ok_or_else(|| de::Error::custom(format!("{text:?} is not an IP address")))
    };
    String::deserialize(deserializer)?.split(',').map(address).collect()
}
