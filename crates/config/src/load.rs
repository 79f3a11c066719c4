//! Builds the [`Config`] from defaults, then `--config`, then its drop-in files, and then the flags.

use std::path::Path;

use keelet_host::machine;
use serde_json::Value;

use crate::flags::Flags;
use crate::layers::Layers;
use crate::{Emulation, Error, Feature, KubeletConfig, Options, Paths, Release, feature_gates, release, validate};

/// All of keelet's configuration, defaulted and validated.
#[derive(Debug)]
pub struct Config {
    pub node_name: String,
    pub paths: Paths,
    pub options: Options,
    pub kubelet: KubeletConfig,
    pub emulation: Emulation,
    /// A ConfigMap's changes to the KubeProxyConfiguration, or `Null` if there are none.
    pub proxy_overlay: Value,
    /// The caller logs these, because logging is not set up until the configuration is loaded.
    pub warnings: Vec<String>,
    /// Those of `warnings` that a ConfigMap has brought.
    pub overlay_warnings: Vec<String>,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self, Error> {
        let options = Options::of(flags)?;
        let layers = Layers::from_files(&options)?;
        Self::assemble(options, layers, flags, None)
    }

    /// Adds the flags to `layers`, and validates the result. `release` is the one that a ConfigMap asks for.
    pub(super) fn assemble(
        options: Options,
        mut layers: Layers,
        flags: &Flags,
        release: Option<Release>,
    ) -> Result<Self, Error> {
        layers.derive_defaults();
        for setting in flags.fields() {
            match setting {
                Ok(setting) => layers.add_flag(setting),
                Err(error) => layers.refusals.push(error),
            }
        }
        layers.default_to_parallel_pulls();
        let mut warnings = Vec::new();
        let node_name = options.hostname_override.clone().unwrap_or_else(machine::hostname).trim().to_lowercase();
        layers.refusals.extend(validate::options(&options, &node_name));
        let emulation = Emulation::load(&options, release, &mut warnings)
            .map_err(|error| layers.refusals.drain(..).fold(error, Error::and))?;
        let kubelet = layers.finish(emulation.release(), &mut warnings)?;
        warnings.extend(flags.ignored().map(|flag| ignored_flag_warning(flag, emulation.release())));

        let certificates = options.cert_dir.as_deref().unwrap_or(Path::new("/var/lib/kubelet/pki"));
        let paths = Paths {
            root: std::path::absolute(options.root_dir()).map_err(|error| Error::new("--root-dir", error))?,
            certificates: std::path::absolute(certificates).map_err(|error| Error::new("--cert-dir", error))?,
            pod_logs: kubelet.pod_logs_dir.clone(),
            container_logs: "/var/log/containers".into(),
        };
        Ok(Self {
            node_name,
            paths,
            options,
            kubelet,
            emulation,
            proxy_overlay: Value::Null,
            warnings,
            overlay_warnings: Vec::new(),
        })
    }

    /// Whether the gate is on. One that the release does not have yet is off, unless it is given.
    pub fn is_enabled(&self, feature: Feature) -> bool {
        feature_gates::is_enabled(&self.kubelet.feature_gates, self.release(), feature)
    }

    /// Whether the operator has turned the gate off. A pod's field is obeyed unless that is so, also in a release that
    /// has it off by default, because the scheduler sends such pods to every node once the API server admits them.
    pub fn is_turned_off(&self, feature: Feature) -> bool {
        feature_gates::is_turned_off(&self.kubelet.feature_gates, self.release(), feature)
    }
}

fn ignored_flag_warning(flag: &str, release: Release) -> String {
    if release::rows("flag").any(|row| row.name == flag && row.cell(release).is_none()) {
        format!("--{flag} has no effect on keelet, and the kubelet of {release} does not start with it")
    } else {
        format!("--{flag} has no effect on keelet")
    }
}
