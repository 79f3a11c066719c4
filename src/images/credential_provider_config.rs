//! Reads and validates the CredentialProviderConfig files of `--image-credential-provider-config`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use keelet_config::GoDuration;
use keelet_host::files;
use keelet_model::{NameValue, document};
use serde::Deserialize;
use tracing::warn;

const API_GROUP: &str = "credentialprovider.kubelet.k8s.io";

/// One entry of `providers`. Its `expecting` is the name that a parse error shows.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "struct Settings")]
pub struct ProviderConfig {
    pub name: String,
    pub api_version: String,
    pub match_images: Vec<String>,
    pub default_cache_duration: GoDuration,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<NameValue>,
    pub token_attributes: Option<TokenAttributes>,
}

/// Settings for a plugin that is to get a token of the pod's service account.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenAttributes {
    pub service_account_token_audience: String,
    pub cache_type: CacheType,
    pub require_service_account: bool,
    #[serde(default)]
    pub required_service_account_annotation_keys: Vec<String>,
    #[serde(default)]
    pub optional_service_account_annotation_keys: Vec<String>,
}

/// Whether a response to a request with a token is cached for the whole service account or for one pod.
#[derive(PartialEq, Deserialize)]
pub enum CacheType {
    ServiceAccount,
    Token,
}

/// Why a file is not a usable CredentialProviderConfig.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Document(#[from] document::Error),
    #[error("kind: must be CredentialProviderConfig")]
    WrongKind,
    #[error("provider {0:?}: name: must be a file name, and used once")]
    InvalidName(String),
    #[error("provider {0:?}: apiVersion: must be {API_GROUP}/v1")]
    UnknownVersion(String),
    #[error("provider {0:?}: matchImages: must not be empty")]
    NoMatchImages(String),
    #[error("provider {name:?}: {} is not an executable file", program.display())]
    NotExecutable { name: String, program: PathBuf },
}

/// The files that `path` stands for, which is one file or a directory of them.
pub fn config_files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let is_config = |name: &&String| [".json", ".yaml", ".yml"].iter().any(|extension| name.ends_with(extension));
    Ok(files::names_in(path)?.iter().filter(is_config).map(|name| path.join(name)).collect())
}

/// Returns the providers that one file lists. An unknown field is only logged.
pub fn read(file: &Path) -> Result<Vec<ProviderConfig>, ConfigError> {
    #[derive(Deserialize)]
    struct Config {
        kind: String,
        providers: Vec<ProviderConfig>,
    }
    let document::Document { fields: json, warnings } = document::Document::read(file)?;
    warnings.iter().for_each(|warning| warn!(file = %file.display(), "{warning}"));
    let (config, unknown) = document::deserialize_with_unknown::<Config>(&json)?;
    for field in unknown.iter().filter(|field| *field != "apiVersion") {
        warn!("{}: unknown field {field}", file.display());
    }
    (config.kind == "CredentialProviderConfig").then_some(config.providers).ok_or(ConfigError::WrongKind)
}

impl ProviderConfig {
    /// Checks the provider, and returns the path of its program.
    pub fn validate(&self, bin_dir: &Path, is_name_taken: bool) -> Result<PathBuf, ConfigError> {
        let name = self.name.clone();
        let program = bin_dir.join(&name);
        let is_known_version =
            ["v1", "v1beta1", "v1alpha1"].iter().any(|version| self.api_version == format!("{API_GROUP}/{version}"));
        if name.contains('/') || is_name_taken {
            Err(ConfigError::InvalidName(name))
        } else if !is_known_version {
            Err(ConfigError::UnknownVersion(name))
        } else if self.match_images.is_empty() {
            Err(ConfigError::NoMatchImages(name))
        } else if !program.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0) {
            Err(ConfigError::NotExecutable { name, program })
        } else {
            Ok(program)
        }
    }
}
