//! From flags and files to one [`Config`]: defaults, then `--config`, then its drop-ins, then flags.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use super::flags::{Flags, Setting};
use super::{Error, GoDuration, KubeletConfig, Paths, document, support, validate};
use crate::host::{files, machine};

pub const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
pub const KIND: &str = "KubeletConfiguration";

/// Fields for which `0`, `0s` or `""` is a value of its own. For all others it asks for the default.
const ZERO_IS_A_VALUE: &[&str] = &[
    "containerLogMaxFiles",
    "containerLogMaxWorkers",
    "containerLogMonitorInterval",
    "cpuCFSQuotaPeriod",
    "eventRecordQPS",
    "healthzPort",
    "imageGCHighThresholdPercent",
    "imageGCLowThresholdPercent",
    "iptablesDropBit",
    "iptablesMasqueradeBit",
    "kubeAPIQPS",
    "maxParallelImagePulls",
    "nodeStatusMaxImages",
    "oomScoreAdj",
    "podPidsLimit",
    "registryPullQPS",
    "resolvConf",
];

/// Fields whose relative paths start at the file that gives them.
const RELATIVE_TO_FILE: &[&str] = &[
    "/authentication/x509/clientCAFile",
    "/podLogsDir",
    "/resolvConf",
    "/staticPodPath",
    "/tlsCertFile",
    "/tlsPrivateKeyFile",
    "/volumePluginDir",
];

/// The settings that only flags can give.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Options {
    config: Option<PathBuf>,
    config_dir: Option<PathBuf>,
    hostname_override: Option<String>,
    root_dir: Option<PathBuf>,
    pub cert_dir: Option<PathBuf>,
    pub proxy_config: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    #[serde(deserialize_with = "comma_separated")]
    pub node_ip: Vec<IpAddr>,
    pub node_labels: BTreeMap<String, String>,
    pub cloud_provider: Option<CloudProvider>,
    pub image_credential_provider_config: Option<PathBuf>,
    pub image_credential_provider_bin_dir: Option<PathBuf>,
    pub experimental_allocatable_ignore_eviction: bool,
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
        let options = options(flags)?;
        let mut layers = Layers::new(options.config.is_some());
        for file in options.config.iter().chain(&drop_ins(options.config_dir.as_deref())?) {
            layers.add_file(file)?;
        }
        layers.derive_defaults();
        for setting in flags.fields()? {
            layers.add_flag(setting)?;
        }
        let (kubelet, mut warnings) = layers.finish()?;
        warnings.extend(flags.inert().map(|flag| format!("--{flag} has no effect on keelet")));

        let node_name = options.hostname_override.clone().unwrap_or_else(machine::hostname).trim().to_lowercase();
        validate::options(&options, &node_name)?;
        let root = options.root_dir.as_deref().unwrap_or(Path::new("/var/lib/kubelet"));
        let paths = Paths {
            root: std::path::absolute(root).map_err(|error| Error::new("--root-dir", error))?,
            pod_logs: kubelet.pod_logs_dir.clone(),
            container_logs: "/var/log/containers".into(),
        };
        Ok(Self { node_name, paths, options, kubelet, proxy_overlay: Value::Null, warnings })
    }
}

fn options(flags: &Flags) -> Result<Options, Error> {
    let given = flags.options()?.into_iter().filter(|setting| setting.value != "");
    match document::interpret(&given.map(|setting| (setting.flag, setting.value)).collect()) {
        Ok((options, _)) => Ok(options),
        Err(document::Error::Field { field, problem }) => Err(Error::new(format!("--{field}"), problem)),
        Err(other) => Err(Error::new("flags", other)),
    }
}

fn comma_separated<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpAddr>, D::Error> {
    let address =
        |text: &str| text.trim().parse().map_err(|_| de::Error::custom(format!("{text:?} is not an IP address")));
    String::deserialize(deserializer)?.split(',').map(address).collect()
}

/// The `*.conf` files in and below `dir`, in name order.
fn drop_ins(dir: Option<&Path>) -> Result<Vec<PathBuf>, Error> {
    let Some(dir) = dir else { return Ok(Vec::new()) };
    if !dir.is_dir() {
        return Err(Error::new("--config-dir", format!("{} is not a directory", dir.display())));
    }
    let mut found = Vec::new();
    for path in
        files::names_in(dir).map_err(|error| Error::new("--config-dir", error))?.iter().map(|name| dir.join(name))
    {
        if path.is_dir() && !path.is_symlink() {
            found.extend(drop_ins(Some(&path))?);
        } else if path.extension().is_some_and(|extension| extension == "conf") {
            found.push(path);
        }
    }
    Ok(found)
}

/// What has been given so far, and by whom.
struct Layers {
    given: Value,
    origins: Vec<(String, Value)>,
    defaults: Value,
    warnings: Vec<String>,
}

impl Layers {
    fn new(has_file: bool) -> Self {
        // Upstream keeps these open defaults for nodes that are configured by flags alone.
        let flags_only = json!({
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        });
        let given = if has_file { json!({}) } else { flags_only };
        Self { given, origins: Vec::new(), defaults: json!(KubeletConfig::default()), warnings: Vec::new() }
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Error> {
        let invalid = |problem: String| Error::new(path.display(), problem);
        let mut file = document::read(path).map_err(|error| invalid(error.to_string()))?;
        for (key, wanted) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            if file.as_object_mut().and_then(|fields| fields.remove(key)).is_none_or(|found| found != wanted) {
                return Err(invalid(format!("{key}: must be {wanted}")));
            }
        }
        drop_zeros(&mut file, &self.defaults);
        let absolute = std::path::absolute(path).map_err(|error| invalid(error.to_string()))?;
        for pointer in RELATIVE_TO_FILE {
            if let Some(Value::String(text)) = file.pointer_mut(pointer)
                && !text.is_empty()
            {
                *text = absolute.with_file_name("").join(&text).display().to_string();
            }
        }
        self.add(path.display().to_string(), file)
    }

    /// Defaults that depend on what the files say.
    fn derive_defaults(&mut self) {
        let mut derived = json!({});
        if let Some(period) = self.given.get("nodeStatusUpdateFrequency") {
            derived["nodeStatusReportFrequency"] = period.clone();
        }
        if self.given["maxParallelImagePulls"].as_u64() > Some(1) {
            derived["serializeImagePulls"] = false.into();
        }
        if self.given["mergeDefaultEvictionSettings"] == true {
            derived["evictionHard"] = self.defaults["evictionHard"].clone();
        }
        document::merge(&mut derived, self.given.take());
        self.given = derived;
    }

    fn add_flag(&mut self, Setting { flag, path, value }: Setting) -> Result<(), Error> {
        // A flag replaces the file's map. Only feature gates merge with it.
        if path != "featureGates"
            && let Some(fields) = self.given.as_object_mut()
        {
            fields.remove(path);
        }
        self.add(format!("--{flag}"), path.rsplit('.').fold(value, |inner, key| json!({key: inner})))
    }

    fn add(&mut self, origin: String, layer: Value) -> Result<(), Error> {
        let (_, unknown) = document::interpret::<KubeletConfig>(&layer).map_err(|error| Error::new(&origin, error))?;
        self.warnings.extend(unknown.iter().map(|field| format!("{origin}: unknown field {field}")));
        document::merge(&mut self.given, layer.clone());
        self.origins.push((origin, layer));
        Ok(())
    }

    fn finish(mut self) -> Result<(KubeletConfig, Vec<String>), Error> {
        let (kubelet, _) = document::interpret(&self.given).map_err(|error| Error::new("configuration", error))?;
        let blame = |field: &str, problem: &str| {
            let setter = self.origins.iter().rfind(|(_, layer)| layer.pointer(&pointer(field)).is_some());
            let origin = setter.or(self.origins.first()).map_or("configuration", |(origin, _)| origin);
            Error::new(origin, format!("{field}: {problem}"))
        };
        if let Some((field, problem)) = validate::kubelet(&kubelet) {
            return Err(blame(field, &problem));
        }
        let effective = json!(kubelet);
        let changed = |field: &&str| effective.pointer(&pointer(field)) != self.defaults.pointer(&pointer(field));
        if let Some(field) = support::REFUSED.iter().copied().find(changed) {
            return Err(blame(field, "keelet does not support this setting; remove it"));
        }
        let inert = support::INERT.iter().copied().filter(changed);
        self.warnings.extend(inert.map(|field| blame(field, "has no effect on keelet").to_string()));
        Ok((kubelet, self.warnings))
    }
}

fn pointer(dotted: &str) -> String {
    format!("/{}", dotted.replace('.', "/"))
}

/// Removes the known fields whose zero value asks for the default. Maps of the user's own keys stay whole.
fn drop_zeros(section: &mut Value, defaults: &Value) {
    let Value::Object(fields) = section else { return };
    fields.retain(|key, value| {
        let Some(default) = defaults.get(key).filter(|_| key != "evictionHard") else { return true };
        drop_zeros(value, default);
        let is_no_time = |text: &str| text.ends_with(['s', 'm', 'h']) && text.parse() == Ok(GoDuration::default());
        let is_zero = *value == 0 || *value == "" || value.as_str().is_some_and(is_no_time);
        !is_zero || (ZERO_IS_A_VALUE.contains(&key.as_str()) && (*value != "" || key == "resolvConf"))
    });
}
