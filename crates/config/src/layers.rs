//! Merges files, a ConfigMap and flags into one KubeletConfiguration, and finds the layer that gave an invalid field.

use std::path::{Path, PathBuf};

use keelet_host::files;
use keelet_model::document;
use serde_json::{Value, json};

use crate::flags::FlagValue;
use crate::layer::{Layer, zero_negative_durations};
use crate::{
    Error, EvictionSignal, KubeletConfig, LineNumbers, Options, Release, feature_gates, unsupported_fields, validate,
};

/// A stack of layers, in which a later layer overrides the earlier ones.
pub struct Layers {
    merged_fields: Value,
    /// The single layers are kept so that an error can name the one that gave a field.
    stack: Vec<Layer>,
    defaults: Value,
    has_main_file: bool,
    warnings: Vec<Error>,
    /// They are gathered, so that one run names all that has to change.
    pub refusals: Vec<Error>,
}

impl Layers {
    /// Reads `--config`, and then the drop-in files of `--config-dir`.
    pub fn from_files(options: &Options) -> Result<Self, Error> {
        let main = options.config.as_deref();
        let has_cluster = options.kubeconfig.is_some();
        // A standalone node has no API server to review tokens and access, so only a client certificate lets anyone in.
        let standalone =
            json!({"authentication": {"webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"}});
        let mut layers = Self {
            merged_fields: if main.is_some() || has_cluster { json!({}) } else { standalone },
            stack: Vec::new(),
            defaults: json!(KubeletConfig::default()),
            has_main_file: main.is_some(),
            warnings: Vec::new(),
            refusals: Vec::new(),
        };
        if let Some(file) = main {
            layers.add(Layer::read(file)?);
        }
        layers.apply_main_file_defaults();
        for file in drop_ins(options.config_dir.as_deref())? {
            layers.add(Layer::read(&file)?);
        }
        Ok(layers)
    }

    /// Sets the defaults that depend on the main file alone. Higher layers then merge with them.
    fn apply_main_file_defaults(&mut self) {
        let mut defaults = json!({});
        if let Some(period) = self.merged_fields.get("nodeStatusUpdateFrequency") {
            defaults["nodeStatusReportFrequency"] = period.clone();
        }
        // Upstream's default thresholds come only with a main file.
        if self.has_main_file && self.merged_fields.get("evictionHard").is_none() {
            defaults["evictionHard"] = self.defaults["evictionHard"].clone();
        }
        self.merge_under(defaults);
    }

    /// Sets the defaults that depend on other fields. Call it before the flags are added, which must not affect them.
    pub fn derive_defaults(&mut self) {
        let mut derived = json!({"evictionHard": {}});
        if self.merged_fields["maxParallelImagePulls"].as_u64() > Some(1) {
            derived["serializeImagePulls"] = false.into();
        }
        if self.merged_fields["mergeDefaultEvictionSettings"] == true {
            derived["evictionHard"] = self.defaults["evictionHard"].clone();
        }
        self.merge_under(derived);
    }

    /// Lets a few images be pulled at once, unless a layer says anything about that. Call it after the flags are added.
    pub fn default_to_parallel_pulls(&mut self) {
        if ["serializeImagePulls", "maxParallelImagePulls"].iter().all(|field| self.merged_fields[field].is_null()) {
            self.merge_under(json!({"serializeImagePulls": false, "maxParallelImagePulls": 5}));
        }
    }

    /// Adds fields that apply only where no layer has given them.
    fn merge_under(&mut self, mut below: Value) {
        document::merge(&mut below, self.merged_fields.take());
        self.merged_fields = below;
    }

    pub fn add_flag(&mut self, FlagValue { flag, path, value }: FlagValue) {
        // A flag replaces the file's map. Only feature gates merge with it.
        if path != "featureGates"
            && let Some(fields) = self.merged_fields.as_object_mut()
        {
            fields.remove(path);
        }
        let fields = path.rsplit('.').fold(value, |inner, key| json!({key: inner}));
        self.add(Layer { origin: format!("--{flag}"), fields, lines: LineNumbers::default(), warnings: Vec::new() });
    }

    /// Adds a layer, and treats its warnings, such as those about unknown fields, as errors.
    pub fn add_strictly(&mut self, layer: Layer) {
        let earlier = self.warnings.len();
        self.add(layer);
        self.refusals.extend(self.warnings.drain(earlier..));
    }

    fn add(&mut self, mut layer: Layer) {
        layer.drop_invalid_cluster_dns();
        zero_negative_durations(&mut layer.fields, &self.defaults);
        self.refusals.extend(layer.remove_invalid_fields());
        self.warnings.append(&mut layer.warnings);
        document::merge(&mut self.merged_fields, layer.fields.clone());
        document::drop_nulls(&mut self.merged_fields);
        self.stack.push(layer);
    }

    /// Returns the merged configuration without validating it.
    pub fn merged(&self) -> Result<KubeletConfig, Error> {
        Ok(document::deserialize_with_unknown(&self.merged_fields)
            .map_err(|error| Error::new("configuration", error))?
            .0)
    }

    /// Validates the merged configuration, and adds what is questionable in it to `warnings`.
    pub fn finish(mut self, release: Release, warnings: &mut Vec<String>) -> Result<KubeletConfig, Error> {
        let mut refusals = std::mem::take(&mut self.refusals);
        let kubelet = self.merged()?;
        refusals.extend(validate::kubelet(&kubelet).iter().map(|(field, problem)| self.field_error(field, problem)));
        let effective = json!(kubelet);
        let changed = |field: &&str| effective.pointer(&pointer(field)) != self.defaults.pointer(&pointer(field));
        let unsupported = unsupported_fields::REFUSED.iter().copied().filter(changed);
        refusals.extend(
            unsupported.map(|field| self.field_error(field, "keelet does not support this setting; remove it")),
        );
        let mut ignored: Vec<String> =
            unsupported_fields::IGNORED.iter().copied().filter(changed).map(Into::into).collect();
        match feature_gates::ignored(&kubelet.feature_gates, release) {
            Ok(gates) => ignored.extend(gates.iter().map(|gate| format!("featureGates.{gate}"))),
            Err(gates) => refusals.extend(
                gates.iter().map(|(gate, error)| self.field_error(&format!("featureGates.{gate}"), &error.to_string())),
            ),
        }
        Error::any_of(refusals)?;
        let ignored = ignored.iter().map(|field| self.field_error(field, "has no effect on keelet"));
        let gaps = [self.missing_thresholds_warning(&kubelet), self.closed_api_warning()].into_iter().flatten();
        let own = ignored.chain(gaps).map(|warning| warning.to_string());
        warnings.extend(self.warnings.iter().map(Error::to_string).chain(own));
        Ok(kubelet)
    }

    /// Warns of eviction signals without a threshold, since whoever sets one threshold rarely means to drop the others.
    fn missing_thresholds_warning(&self, kubelet: &KubeletConfig) -> Option<Error> {
        let defaults = KubeletConfig::default().eviction_hard.into_keys();
        let missing: Vec<_> =
            defaults.filter(|signal| !kubelet.eviction_hard.contains_key(signal)).map(EvictionSignal::name).collect();
        let remedy = "set mergeDefaultEvictionSettings: true, or give them, as 0% if that is meant";
        let problem = format!("nothing is evicted for {}; {remedy}", missing.join(", "));
        (!missing.is_empty()).then(|| self.field_error("evictionHard", &problem))
    }

    /// Warns if the kubelet would have let anyone use the node's API with these settings, since keelet does not.
    fn closed_api_warning(&self) -> Option<Error> {
        let is_given = |field| self.stack.iter().any(|layer| layer.fields.pointer(&pointer(field)).is_some());
        let is_decided =
            self.has_main_file || ["authentication.anonymous.enabled", "authorization.mode"].map(is_given) == [true; 2];
        let problem = "the kubelet lets anyone use the node's API, and keelet does not: each client, the API server too, \
            needs a token or a certificate from --client-ca-file; set --anonymous-auth and --authorization-mode";
        (!is_decided).then(|| Error::new("without --config", problem))
    }

    /// Builds an error whose origin is the highest layer that gives the field, or another field that `problem` names.
    fn field_error(&self, field: &str, problem: &str) -> Error {
        let candidates = || std::iter::once(field).chain(problem.split([' ', ':', ';', ',']));
        let setting_origin = self.stack.iter().rev().find_map(|layer| {
            let given = candidates().find(|candidate| layer.fields.pointer(&pointer(candidate)).is_some())?;
            Some(layer.lines.origin_of(&layer.origin, given))
        });
        let origin = setting_origin.or_else(|| Some(self.stack.first()?.origin.clone()));
        Error::new(origin.as_deref().unwrap_or("configuration"), format!("{field}: {problem}"))
    }
}

/// Converts a dotted path to a JSON pointer.
pub fn pointer(dotted: &str) -> String {
    format!("/{}", dotted.replace('.', "/"))
}

/// Lists the `*.conf` files in and below `dir`, in name order.
fn drop_ins(dir: Option<&Path>) -> Result<Vec<PathBuf>, Error> {
    let Some(dir) = dir else { return Ok(Vec::new()) };
    if !dir.is_dir() {
        return Err(Error::new("--config-dir", format!("{} is not a directory", dir.display())));
    }
    let names = files::names_in(dir).map_err(|error| Error::new("--config-dir", error))?;
    let mut found = Vec::new();
    for path in names.iter().map(|name| dir.join(name)) {
        if path.is_dir() && !path.is_symlink() {
            found.extend(drop_ins(Some(&path))?);
        } else if path.extension().is_some_and(|extension| extension == "conf") {
            found.push(path);
        }
    }
    Ok(found)
}
