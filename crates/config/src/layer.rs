//! One layer of the KubeletConfiguration: a file, a flag, or a key of a ConfigMap.

use std::path::Path;

use keelet_model::document::Document;
use keelet_model::{document, names};
use serde_json::{Value, json};

use crate::{Error, GoDuration, KubeletConfig, LineNumbers};

pub const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
pub const KIND: &str = "KubeletConfiguration";

/// A layer is read once more for each field of the wrong type, so no more than this many are named.
const MAX_ERRORS: usize = 20;

/// In these fields, `0`, `0s` or `""` is a value of its own. In all others it asks for the default.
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

/// A relative path in these fields starts at the directory of the file that gives it.
const RELATIVE_TO_FILE: &[&str] = &[
    "/authentication/x509/clientCAFile",
    "/podLogsDir",
    "/resolvConf",
    "/staticPodPath",
    "/tlsCertFile",
    "/tlsPrivateKeyFile",
    "/volumePluginDir",
];

/// The fields that one file, flag or key of a ConfigMap gives, with their line numbers.
pub struct Layer {
    pub origin: String,
    /// A null field unsets what lower layers gave.
    pub fields: Value,
    pub lines: LineNumbers,
    pub warnings: Vec<Error>,
}

impl Layer {
    /// Parses a KubeletConfiguration. `origin` names it in errors and warnings.
    pub fn parse(origin: String, bytes: &[u8]) -> Result<Self, Error> {
        let Document { fields, warnings } =
            Document::parse_with_nulls(bytes).map_err(|error| Error::new(&origin, error))?;
        let warnings = warnings.iter().map(|warning| Error::new(&origin, warning)).collect();
        let mut layer = Self { origin, fields, lines: LineNumbers::of(bytes), warnings };
        for (key, wanted) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            let found = layer.fields.as_object_mut().and_then(|fields| fields.remove(key));
            if found.is_none_or(|found| found != wanted) {
                return Err(layer.field_error(key, &format!("must be {wanted}")));
            }
        }
        // YAML reads a single CPU as a number. As a number, CPU 0 would be taken for an unset field.
        if let Some(cpus @ Value::Number(_)) = layer.fields.get_mut("reservedSystemCPUs") {
            *cpus = cpus.to_string().into();
        }
        nullify_zeros(&mut layer.fields, &json!(KubeletConfig::default()));
        Ok(layer)
    }

    /// Reads a file, and makes its relative paths absolute.
    pub fn read(path: &Path) -> Result<Self, Error> {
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

    fn field_error(&self, field: &str, problem: &str) -> Error {
        self.lines.field_error(&self.origin, field, problem)
    }

    /// As upstream does, this skips an entry that is not an IP address, and reads leading zeros as decimal.
    pub fn drop_invalid_cluster_dns(&mut self) {
        let Some(given) = self.fields["clusterDNS"].as_array().cloned() else { return };
        let mut servers = Vec::new();
        for (index, entry) in given.iter().enumerate() {
            match entry.as_str().and_then(names::ip_address) {
                Some(ip) => servers.push(ip),
                None => self
                    .warnings
                    .push(self.field_error(&format!("clusterDNS[{index}]"), "is no IP address, and is skipped")),
            }
        }
        self.fields["clusterDNS"] = json!(servers);
    }

    /// Takes out each known field that has the wrong type, so that the rest can be checked, and returns its error. Each
    /// unknown field gets a warning.
    pub fn remove_invalid_fields(&mut self) -> Vec<Error> {
        let mut errors = Vec::new();
        loop {
            let mut given = self.fields.clone();
            document::drop_nulls(&mut given);
            let error = match document::deserialize_with_unknown::<KubeletConfig>(&given) {
                Ok((_, unknown)) => {
                    let warnings: Vec<_> =
                        unknown.iter().map(|field| self.field_error(field, "unknown field")).collect();
                    self.warnings.extend(warnings);
                    return errors;
                }
                Err(error) => error,
            };
            let is_removed =
                matches!(&error, document::Error::Field { field, .. } if remove_field(&mut self.fields, field));
            errors.push(self.lines.document_error(&self.origin, error));
            if !is_removed || errors.len() == MAX_ERRORS {
                self.fields = json!({});
            }
        }
    }
}

/// Removes the field at a dotted path, or the list or the map that it is in. Returns whether there was one.
fn remove_field(section: &mut Value, path: &str) -> bool {
    let Some(fields) = section.as_object_mut() else { return false };
    let leads_there =
        |key: &&String| path.strip_prefix(*key).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']));
    let Some(key) = fields.keys().find(leads_there).cloned() else { return false };
    let is_removed_inside =
        path[key.len()..].strip_prefix('.').is_some_and(|rest| remove_field(&mut fields[&key], rest));
    is_removed_inside || fields.remove(&key).is_some()
}

/// Sets to null each known field whose zero value asks for the default. Maps with user-chosen keys stay as they are.
fn nullify_zeros(section: &mut Value, defaults: &Value) {
    for (key, value) in section.as_object_mut().into_iter().flatten() {
        let Some(default) = defaults.get(key).filter(|_| key != "evictionHard") else { continue };
        nullify_zeros(value, default);
        let is_zero_duration =
            |text: &str| text.ends_with(['s', 'm', 'h']) && text.parse() == Ok(GoDuration::default());
        let is_zero = *value == 0 || *value == "" || value.as_str().is_some_and(is_zero_duration);
        let is_a_value = ZERO_IS_A_VALUE.contains(&key.as_str()) && (*value != "" || key == "resolvConf");
        if is_zero && !is_a_value {
            *value = Value::Null;
        }
    }
}

/// Replaces negative durations with `0s`. Zero asks for the default, so a file says "off" with a negative duration.
pub fn zero_negative_durations(section: &mut Value, defaults: &Value) {
    let is_duration = |text: &str| text.ends_with('s') && text.parse::<GoDuration>().is_ok();
    for (key, value) in section.as_object_mut().into_iter().flatten() {
        zero_negative_durations(value, &defaults[key]);
        let magnitude = value.as_str().and_then(|text| text.strip_prefix('-')?.parse::<GoDuration>().ok());
        if magnitude.is_some() && defaults[key].as_str().is_some_and(is_duration) {
            *value = "0s".into();
        }
    }
}
