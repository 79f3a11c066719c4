//! Builds a valid [`ProxyConfig`] from a document and an overlay.

use std::path::Path;

use keelet_model::document;
use keelet_model::document::Document;
use serde_json::{Value, json};

use super::{DetectLocalMode, NodePortAddress, ProxyConfig};
use crate::{Config, Error, GoDuration, Options};

const HEADER: [(&str, &str); 2] =
    [("apiVersion", "kubeproxy.config.k8s.io/v1alpha1"), ("kind", "KubeProxyConfiguration")];

/// In these fields, `0` or `0s` is a value of its own. In all others it asks for the default.
const ZERO_IS_A_VALUE: &[&str] =
    &["masqueradeBit", "maxPerCore", "min", "tcpCloseWaitTimeout", "tcpEstablishedTimeout"];

/// The source of the KubeProxyConfiguration that `--proxy-config` names.
pub enum ProxySource {
    File {
        config: Box<ProxyConfig>,
        warnings: Vec<String>,
    },
    /// The configuration is in the ConfigMap `kube-system/kube-proxy`, and has to be read from the API server.
    Kubeadm,
}

impl Config {
    /// Returns `None` if Services are left to another program.
    pub fn proxy_source(&self) -> Result<Option<ProxySource>, Error> {
        let Some(path) = &self.options.proxy_config else { return Ok(None) };
        if path.as_os_str() == "kubeadm" {
            return Ok(Some(ProxySource::Kubeadm));
        }
        let (config, warnings) = ProxyConfig::from_file(path, &self.proxy_overlay)?;
        Ok(Some(ProxySource::File { config: config.into(), warnings }))
    }
}

impl Options {
    /// Says what is wrong with the file of `--proxy-config`, which can be told even if the rest is invalid.
    pub fn proxy_refusal(&self) -> Option<Error> {
        let path = self.proxy_config.as_ref().filter(|path| path.as_os_str() != "kubeadm")?;
        ProxyConfig::from_file(path, &Value::Null).err()
    }
}

impl ProxyConfig {
    pub fn from_file(path: &Path, overlay: &Value) -> Result<(Self, Vec<String>), Error> {
        let read = Document::read(path).and_then(|file| Self::from_document(file, overlay));
        let (config, warnings) = read.map_err(|error| Error::new(path.display(), error))?;
        Ok((config, warnings.iter().map(|warning| format!("{}: {warning}", path.display())).collect()))
    }

    pub fn from_document(file: Document, overlay: &Value) -> Result<(Self, Vec<String>), document::Error> {
        let (config, warnings) = Self::new(file.fields, overlay)?;
        Ok((config, [file.warnings, warnings].concat()))
    }

    /// Merges `overlay` into `file`, validates the result, and returns it with warnings. Only `file` needs a kind and
    /// an API version.
    pub fn new(mut file: Value, overlay: &Value) -> Result<(Self, Vec<String>), document::Error> {
        let invalid = |field: &str, problem| document::Error::Field { field: field.into(), problem };
        if !overlay.is_null() {
            document::merge(&mut file, overlay.clone());
        }
        for (key, wanted) in HEADER {
            let found = file.as_object_mut().and_then(|fields| fields.remove(key));
            if found.is_none_or(|found| found != wanted) {
                return Err(invalid(key, format!("must be {wanted}")));
            }
        }
        drop_unset(&mut file);
        let (config, unknown) = document::deserialize_with_unknown::<Self>(&file)?;
        if let [(field, problem), others @ ..] = &config.invalid_fields()[..] {
            let others: String = others.iter().map(|(field, problem)| format!(". Also, {field}: {problem}")).collect();
            return Err(invalid(field, format!("{problem}{others}")));
        }
        let unknown = unknown.iter().map(|field| format!("unknown field {field}"));
        let warnings =
            unknown.chain(config.ignored().map(|field| format!("{field} has no effect on keelet"))).collect();
        Ok((config, warnings))
    }

    /// Checks an overlay where the file below it is not known, as if that file held only defaults.
    pub fn check_overlay(overlay: &Value) -> Result<Vec<String>, document::Error> {
        let defaults = HEADER.into_iter().map(|(key, value)| (key, json!(value))).collect();
        Ok(Self::new(defaults, overlay)?.1)
    }

    fn invalid_fields(&self) -> Vec<(String, &'static str)> {
        let mode_settings = self.mode_settings();
        let addresses = &self.node_port_addresses;
        let detect = &self.detect_local;
        // These names go into rules and into the name of a kernel module.
        let is_name = |text: &str| {
            (1..16).contains(&text.len())
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_interface = |mode, name| self.detect_local_mode != mode || is_name(name);
        let bit = "must be from 0 to 31";
        let name = "must be 1 to 15 letters, digits, dots, dashes or underscores";

        #[rustfmt::skip]
        let rules = [
            ("featureGates.AllowServiceExternalIPs", self.feature_gates.get("AllowServiceExternalIPs") != Some(&false), "keelet always routes externalIPs; have the API server deny them, with DenyServiceExternalIPs"),
            ("iptables.masqueradeBit", self.iptables.masquerade_bit < 32, bit),
            ("nftables.masqueradeBit", self.nftables.masquerade_bit < 32, bit),
            ("ipvs.scheduler", is_name(&self.ipvs.scheduler), name),
            (&format!("{}.minSyncPeriod", self.mode.name()), mode_settings.min_sync_period <= mode_settings.sync_period, "must not exceed syncPeriod"),
            ("nodePortAddresses", addresses.len() == 1 || !addresses.contains(&NodePortAddress::Primary), "must be either primary or CIDRs"),
            ("detectLocal.bridgeInterface", is_interface(DetectLocalMode::BridgeInterface, &detect.bridge_interface), name),
            ("detectLocal.interfaceNamePrefix", is_interface(DetectLocalMode::InterfaceNamePrefix, &detect.interface_name_prefix), name),
        ];
        rules.into_iter().filter(|(_, holds, _)| !holds).map(|(field, _, problem)| (field.into(), problem)).collect()
    }

    fn ignored(&self) -> impl Iterator<Item = &'static str> {
        let given = [
            ("enableProfiling", self.enable_profiling),
            ("featureGates", !self.feature_gates.is_empty()),
            ("hostnameOverride", !self.hostname_override.is_empty()),
        ];
        given.into_iter().filter_map(|(field, is_given)| is_given.then_some(field))
    }
}

/// Removes unset fields. kubeadm writes every field, and those without a value as `null`, `""`, `0` or `0s`.
fn drop_unset(section: &mut Value) {
    let Value::Object(fields) = section else { return };
    fields.retain(|key, value| {
        drop_unset(value);
        let is_zero = *value == 0 || value.as_str().is_some_and(|text| text.parse() == Ok(GoDuration::default()));
        !value.is_null() && *value != "" && (!is_zero || ZERO_IS_A_VALUE.contains(&key.as_str()))
    });
}
