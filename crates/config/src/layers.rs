//! The KubeletConfiguration as a stack of layers, each of which remembers what it gave and on which line.

use std::path::{Path, PathBuf};

use keelet_host::files;
use keelet_model::document::Document;
use keelet_model::{document, names};
use serde_json::{Value, json};

use crate::flags::Setting;
use crate::lines::Lines;
use crate::{Error, GoDuration, KubeletConfig, Signal, gates, support, validate};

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

/// One file, flag or key of a ConfigMap.
pub struct Layer {
    origin: String,
    /// A null takes back what lower layers gave.
    fields: Value,
    lines: Lines,
    warnings: Vec<Error>,
}

impl Layer {
    pub fn parse(origin: String, bytes: &[u8]) -> Result<Self, Error> {
        let Document { fields, warnings } =
            Document::parse_with_nulls(bytes).map_err(|error| Error::new(&origin, error))?;
        let warnings = warnings.iter().map(|warning| Error::new(&origin, warning)).collect();
        let mut layer = Self { origin, fields, lines: Lines::of(bytes), warnings };
        for (key, wanted) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            if layer.fields.as_object_mut().and_then(|fields| fields.remove(key)).is_none_or(|found| found != wanted) {
                return Err(layer.blame(key, &format!("must be {wanted}")));
            }
        }
        // A single CPU is a number to YAML, and CPU 0 must not be taken for "none".
        if let Some(cpus @ Value::Number(_)) = layer.fields.get_mut("reservedSystemCPUs") {
            *cpus = cpus.to_string().into();
        }
        nullify_zeros(&mut layer.fields, &json!(KubeletConfig::default()));
        Ok(layer)
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = |error| Error::new(path.display(), error);
        let mut layer = Self::parse(path.display().to_string(), &document::read_bytes(path).map_err(unreadable)?)?;
        let dir = std::path::absolute(path).map_err(unreadable)?.with_file_name("");
        for pointer in RELATIVE_TO_FILE {
            if let Some(Value::String(text)) = layer.fields.pointer_mut(pointer)
                && !text.is_empty()
            {
                *text = dir.join(&text).display().to_string();
            }
        }
        Ok(layer)
    }

    fn blame(&self, field: &str, problem: &str) -> Error {
        self.lines.blame(&self.origin, field, problem)
    }

    /// As upstream, this skips an entry that is no address, and reads zeros before a number as decimal.
    fn sift_cluster_dns(&mut self) {
        let Some(given) = self.fields["clusterDNS"].as_array().cloned() else { return };
        let mut servers = Vec::new();
        for (index, entry) in given.iter().enumerate() {
            match entry.as_str().and_then(names::ip_address) {
                Some(ip) => servers.push(ip),
                None => {
                    self.warnings.push(self.blame(&format!("clusterDNS[{index}]"), "is no IP address, and is skipped"))
                }
            }
        }
        self.fields["clusterDNS"] = json!(servers);
    }

    /// Fails if a field has the wrong type. Otherwise, it objects to each field that is not known.
    fn unknown_fields(&self) -> Result<Vec<Error>, Error> {
        let mut given = self.fields.clone();
        document::drop_nulls(&mut given);
        let (_, unknown) =
            document::interpret::<KubeletConfig>(&given).map_err(|error| self.lines.place(&self.origin, error))?;
        Ok(unknown.iter().map(|field| self.blame(field, "unknown field")).collect())
    }
}

pub struct Layers {
    given: Value,
    stack: Vec<Layer>,
    defaults: Value,
    has_main_file: bool,
    warnings: Vec<Error>,
}

impl Layers {
    /// From `--config` and `--config-dir`.
    pub fn of_files(main: Option<&Path>, drop_in_dir: Option<&Path>, has_cluster: bool) -> Result<Self, Error> {
        // There is nobody to ask about tokens and rights, so only a client certificate lets anyone in.
        let standalone =
            json!({"authentication": {"webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}});
        let mut layers = Self {
            given: if main.is_some() || has_cluster { json!({}) } else { standalone },
            stack: Vec::new(),
            defaults: json!(KubeletConfig::default()),
            has_main_file: main.is_some(),
            warnings: Vec::new(),
        };
        if let Some(file) = main {
            layers.add(Layer::read(file)?)?;
        }
        layers.settle_main_file();
        for file in drop_ins(drop_in_dir)? {
            layers.add(Layer::read(&file)?)?;
        }
        Ok(layers)
    }

    /// Defaults that the main file decides, and that higher layers then merge with.
    fn settle_main_file(&mut self) {
        let mut settled = json!({});
        if let Some(period) = self.given.get("nodeStatusUpdateFrequency") {
            settled["nodeStatusReportFrequency"] = period.clone();
        }
        // Upstream's default thresholds come only with a main file.
        if self.has_main_file && self.given.get("evictionHard").is_none() {
            settled["evictionHard"] = self.defaults["evictionHard"].clone();
        }
        self.fill_in(settled);
    }

    /// Defaults that depend on what all but the flags say.
    pub fn derive_defaults(&mut self) {
        let mut derived = json!({"evictionHard": {}});
        if self.given["maxParallelImagePulls"].as_u64() > Some(1) {
            derived["serializeImagePulls"] = false.into();
        }
        if self.given["mergeDefaultEvictionSettings"] == true {
            derived["evictionHard"] = self.defaults["evictionHard"].clone();
        }
        self.fill_in(derived);
    }

    fn fill_in(&mut self, mut below: Value) {
        document::merge(&mut below, self.given.take());
        self.given = below;
    }

    pub fn add_flag(&mut self, Setting { flag, path, value }: Setting) -> Result<(), Error> {
        // A flag replaces the file's map. Only feature gates merge with it.
        if path != "featureGates"
            && let Some(fields) = self.given.as_object_mut()
        {
            fields.remove(path);
        }
        let fields = path.rsplit('.').fold(value, |inner, key| json!({key: inner}));
        self.add(Layer { origin: format!("--{flag}"), fields, lines: Lines::default(), warnings: Vec::new() })
    }

    /// Adds a layer in which a warning, such as of an unknown field, is an error.
    pub fn add_strictly(&mut self, layer: Layer) -> Result<(), Error> {
        let earlier = self.warnings.len();
        self.add(layer)?;
        self.warnings.drain(earlier..).next().map_or(Ok(()), Err)
    }

    fn add(&mut self, mut layer: Layer) -> Result<(), Error> {
        layer.sift_cluster_dns();
        lift_negative_durations(&mut layer.fields, &self.defaults);
        self.warnings.extend(layer.unknown_fields()?);
        self.warnings.append(&mut layer.warnings);
        document::merge(&mut self.given, layer.fields.clone());
        document::drop_nulls(&mut self.given);
        self.stack.push(layer);
        Ok(())
    }

    /// What the layers add up to, valid or not.
    pub fn sum(&self) -> Result<KubeletConfig, Error> {
        Ok(document::interpret(&self.given).map_err(|error| Error::new("configuration", error))?.0)
    }

    /// The valid sum, and the warnings.
    pub fn finish(self) -> Result<(KubeletConfig, Vec<String>), Error> {
        let kubelet = self.sum()?;
        if let Some((field, problem)) = validate::kubelet(&kubelet) {
            return Err(self.blame(field, &problem));
        }
        let effective = json!(kubelet);
        let changed = |field: &&str| effective.pointer(&pointer(field)) != self.defaults.pointer(&pointer(field));
        if let Some(field) = support::REFUSED.iter().copied().find(changed) {
            return Err(self.blame(field, "keelet does not support this setting; remove it"));
        }
        let mut inert: Vec<String> = support::INERT.iter().copied().filter(changed).map(Into::into).collect();
        for (gate, &is_on) in &kubelet.feature_gates {
            let field = format!("featureGates.{gate}");
            if !gates::is_honoured(gate, is_on).map_err(|problem| self.blame(&field, problem))? {
                inert.push(field);
            }
        }
        let inert = inert.iter().map(|field| self.blame(field, "has no effect on keelet"));
        let gaps = [self.missing_thresholds(&kubelet), self.closed_api()].into_iter().flatten();
        let own = inert.chain(gaps).map(|warning| warning.to_string());
        Ok((kubelet, self.warnings.iter().map(Error::to_string).chain(own).collect()))
    }

    /// Whoever sets one threshold rarely means to drop the others.
    fn missing_thresholds(&self, kubelet: &KubeletConfig) -> Option<Error> {
        let defaults = KubeletConfig::default().eviction_hard.into_keys();
        let missing: Vec<_> =
            defaults.filter(|signal| !kubelet.eviction_hard.contains_key(signal)).map(Signal::name).collect();
        let remedy = "set mergeDefaultEvictionSettings: true, or give them, as 0% if that is meant";
        let problem = format!("nothing is evicted for {}; {remedy}", missing.join(", "));
        (!missing.is_empty()).then(|| self.blame("evictionHard", &problem))
    }

    /// For a node whose API the kubelet would have left open.
    fn closed_api(&self) -> Option<Error> {
        let is_given = |field| self.stack.iter().any(|layer| layer.fields.pointer(&pointer(field)).is_some());
        let is_decided =
            self.has_main_file || ["authentication.anonymous.enabled", "authorization.mode"].map(is_given) == [true; 2];
        let problem = "the kubelet lets anyone use the node's API, and keelet does not: each client, the API server too, \
            needs a token or a certificate from --client-ca-file; set --anonymous-auth and --authorization-mode";
        (!is_decided).then(|| Error::new("without --config", problem))
    }

    /// Points at the highest layer that gives the field, or another field that the problem mentions.
    fn blame(&self, field: &str, problem: &str) -> Error {
        let suspects = || std::iter::once(field).chain(problem.split([' ', ':', ';', ',']));
        let culprit = self.stack.iter().rev().find_map(|layer| {
            let given = suspects().find(|suspect| layer.fields.pointer(&pointer(suspect)).is_some())?;
            Some(layer.lines.origin_of(&layer.origin, given))
        });
        let origin = culprit.or_else(|| Some(self.stack.first()?.origin.clone()));
        Error::new(origin.as_deref().unwrap_or("configuration"), format!("{field}: {problem}"))
    }
}

pub fn pointer(dotted: &str) -> String {
    format!("/{}", dotted.replace('.', "/"))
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

/// Makes null of the known fields whose zero value asks for the default. Maps of the user's own keys stay whole.
fn nullify_zeros(section: &mut Value, defaults: &Value) {
    for (key, value) in section.as_object_mut().into_iter().flatten() {
        let Some(default) = defaults.get(key).filter(|_| key != "evictionHard") else { continue };
        nullify_zeros(value, default);
        let is_no_time = |text: &str| text.ends_with(['s', 'm', 'h']) && text.parse() == Ok(GoDuration::default());
        let is_zero = *value == 0 || *value == "" || value.as_str().is_some_and(is_no_time);
        let is_a_value = ZERO_IS_A_VALUE.contains(&key.as_str()) && (*value != "" || key == "resolvConf");
        if is_zero && !is_a_value {
            *value = Value::Null;
        }
    }
}

/// Zero asks for the default, so a negative duration is how a file says "off" or "at once".
fn lift_negative_durations(section: &mut Value, defaults: &Value) {
    let is_duration = |text: &str| text.ends_with('s') && text.parse::<GoDuration>().is_ok();
    for (key, value) in section.as_object_mut().into_iter().flatten() {
        lift_negative_durations(value, &defaults[key]);
        let magnitude = value.as_str().and_then(|text| text.strip_prefix('-')?.parse::<GoDuration>().ok());
        if magnitude.is_some() && defaults[key].as_str().is_some_and(is_duration) {
            *value = "0s".into();
        }
    }
}
