//! Runs credential provider plugins, which are programs that return a registry's credentials, and caches their
//! responses.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_config::{Config, Error, Feature, GoDuration};
use keelet_host::lock;
use keelet_host::process::command;
use keelet_model::{ObjectMeta, Pod, document};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::credential_provider_config::{CacheType, ProviderConfig, TokenAttributes, config_files, read};
use super::docker_config::{DockerConfigEntry, DockerConfigError};
use super::keyring::{self, CredentialOwner, Keyring, TrackedCredentials};
use super::pull_records::Coordinates;
use crate::client::{self, ApiClient, resource_path, tokens};
use crate::problems::Problem;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A CredentialProviderResponse.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    cache_key_type: CacheKeyType,
    cache_duration: Option<GoDuration>,
    auth: Option<BTreeMap<String, DockerConfigEntry>>,
}

/// The images for which a response holds.
#[derive(Clone, Copy, Deserialize)]
enum CacheKeyType {
    Image,
    Registry,
    Global,
}

impl CacheKeyType {
    fn key(self, repository: &str) -> &str {
        match self {
            Self::Image => repository,
            Self::Registry => repository.split('/').next().unwrap_or(repository),
            Self::Global => "",
        }
    }
}

struct Provider {
    settings: ProviderConfig,
    program: PathBuf,
    /// Responses with their expiry, keyed by the pod's identity and the cache key of the image.
    cache: Mutex<HashMap<(String, String), (Keyring, Instant)>>,
    /// Executions under way, keyed by the pod's identity and the repository. So a burst of pods runs the plugin once,
    /// and a slow response holds up no other image.
    runs: Mutex<HashMap<(String, String), Weak<PluginRun>>>,
}

/// One execution of a plugin, whose result all pods that wait for it share.
type PluginRun = OnceCell<Result<Keyring, Arc<ProviderError>>>;

/// Why a plugin has given no credentials.
#[derive(Debug, thiserror::Error)]
enum ProviderError {
    #[error(transparent)]
    Api(#[from] client::Error),
    #[error(transparent)]
    Exec(#[from] std::io::Error),
    #[error("its output is not a CredentialProviderResponse of {api_version}")]
    InvalidResponse { api_version: String },
    #[error("it returned the pod's token as a password, which needs cacheType: Token")]
    TokenAsPassword,
    #[error(transparent)]
    InvalidEntry(#[from] DockerConfigError),
}

/// All plugins that the node is configured with.
pub struct CredentialProviders {
    providers: Vec<Provider>,
    api: ApiClient,
}

impl CredentialProviders {
    pub fn load(config: &Config, api: ApiClient) -> Result<Self, Error> {
        let options = &config.options;
        let allows_tokens = config.is_enabled(Feature::KubeletServiceAccountTokenForCredentialProviders);
        let mut providers: Vec<Provider> = Vec::new();
        if let Some((config, bin_dir)) =
            options.image_credential_provider_config.as_ref().zip(options.image_credential_provider_bin_dir.as_ref())
        {
            for file in config_files(config).map_err(|error| Error::new(config.display(), error))? {
                for settings in read(&file).map_err(|problem| Error::new(file.display(), problem))? {
                    if settings.token_attributes.is_some() && !allows_tokens {
                        let problem =
                            "tokenAttributes needs the feature gate KubeletServiceAccountTokenForCredentialProviders";
                        return Err(Error::new(file.display(), problem));
                    }
                    let is_name_taken = providers.iter().any(|other| other.settings.name == settings.name);
                    let program =
                        settings.validate(bin_dir, is_name_taken).map_err(|error| Error::new(file.display(), error))?;
                    providers.push(Provider { settings, program, cache: Mutex::default(), runs: Mutex::default() });
                }
            }
        }
        Ok(Self { providers, api })
    }

    /// Asks every plugin that matches the repository. One that fails is logged, and the pull is tried without it.
    pub async fn credentials(&self, pod: &Pod, repository: &str) -> Vec<TrackedCredentials> {
        let is_match = |provider: &&Provider| {
            provider.settings.match_images.iter().any(|pattern| keyring::matches(pattern, repository))
        };
        let lookups = self.providers.iter().filter(is_match).map(async |provider| {
            let keyring = provider.keyring(&self.api, pod, repository).await;
            let failure = keyring.as_ref().err().map(|error| format!("for {repository} of the pod {pod}: {error}"));
            Problem::CredentialsUnusable.set(&format!("credential provider {}", provider.settings.name), failure);
            keyring.unwrap_or_default()
        });
        let lookups: Vec<_> = lookups.collect();
        join_all(lookups).await.iter().flat_map(|keyring| keyring.lookup(repository)).collect()
    }
}

impl Provider {
    async fn keyring(&self, api: &ApiClient, pod: &Pod, repository: &str) -> Result<Keyring, Arc<ProviderError>> {
        let mut request =
            json!({"apiVersion": self.settings.api_version, "kind": "CredentialProviderRequest", "image": repository});
        let mut identity = String::new();
        let mut owner = CredentialOwner::Node;
        let attributes = self.settings.token_attributes.as_ref();
        let attributes =
            attributes.filter(|wanted| wanted.require_service_account || !pod.spec.service_account_name.is_empty());
        if let Some(attributes) = attributes {
            let Some((account, annotations)) = attributes.account_of(api, pod).await.map_err(ProviderError::Api)?
            else {
                return Ok(Keyring::default());
            };
            let owner_uid = if attributes.cache_type == CacheType::Token { &pod.meta.uid } else { &account.uid };
            identity = format!("{owner_uid} {annotations}");
            request["serviceAccountAnnotations"] = annotations;
            owner = CredentialOwner::ServiceAccount(account);
        }

        let key = |key_type: CacheKeyType| (identity.clone(), key_type.key(repository).to_owned());
        if let Some(keyring) = self.cached([CacheKeyType::Image, CacheKeyType::Registry, CacheKeyType::Global].map(key))
        {
            return Ok(keyring);
        }
        let run_plugin = async {
            if let Some(attributes) = attributes {
                let token = tokens::request(api, pod, &attributes.service_account_token_audience, None).await;
                request["serviceAccountToken"] = token?.value.into();
            }
            let response = self.exec(&request).await?;
            let entries = response.auth.unwrap_or_default();
            let shares_a_pods_token = attributes.is_some_and(|attributes| attributes.cache_type != CacheType::Token)
                && entries.values().any(|entry| request["serviceAccountToken"] == entry.password);
            if shares_a_pods_token {
                return Err(ProviderError::TokenAsPassword);
            }
            let mut keyring = Keyring::default();
            keyring.add(entries, &owner)?;
            let expiry = Instant::now() + response.cache_duration.unwrap_or(self.settings.default_cache_duration).0;
            lock(&self.cache).insert(key(response.cache_key_type), (keyring.clone(), expiry));
            Ok(keyring)
        };
        self.shared_run(key(CacheKeyType::Image)).get_or_init(|| run_plugin.map_err(Arc::new)).await.clone()
    }

    fn cached(&self, keys: [(String, String); 3]) -> Option<Keyring> {
        let mut cache = lock(&self.cache);
        cache.retain(|_, (_, expiry)| *expiry > Instant::now());
        keys.iter().find_map(|key| cache.get(key)).map(|(keyring, _)| keyring.clone())
    }

    /// Returns the execution that is under way for this key, or else a new one.
    fn shared_run(&self, key: (String, String)) -> Arc<PluginRun> {
        let mut runs = lock(&self.runs);
        runs.retain(|_, run| run.strong_count() > 0);
        let run = runs.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        runs.insert(key, Arc::downgrade(&run));
        run
    }

    async fn exec(&self, request: &Value) -> Result<Response, ProviderError> {
        let mut plugin = Command::new(&self.program);
        plugin
            .args(&self.settings.args)
            .envs(self.settings.env.iter().map(|variable| (&variable.name, &variable.value)));
        let output = command::query(&mut plugin, format!("{request}\n").as_bytes(), TIMEOUT).await?;
        // The parser's message could quote a password.
        let response = document::parse(&output)
            .ok()
            .and_then(|json| Response::deserialize(json).ok())
            .filter(|response| response.api_version == self.settings.api_version);
        response.ok_or_else(|| ProviderError::InvalidResponse { api_version: self.settings.api_version.clone() })
    }
}

impl TokenAttributes {
    /// Returns the pod's service account and the annotations to pass on, or `None` if the plugin is not for this pod.
    async fn account_of(&self, api: &ApiClient, pod: &Pod) -> Result<Option<(Coordinates, Value)>, client::Error> {
        #[derive(Deserialize)]
        struct Account {
            metadata: ObjectMeta,
        }
        if pod.spec.service_account_name.is_empty() {
            return Ok(None);
        }
        let path = resource_path::namespaced_object::<core_v1::ServiceAccount>(
            &pod.meta.namespace,
            &pod.spec.service_account_name,
        );
        let ObjectMeta { uid, namespace, name, mut annotations, .. } = api.get::<Account>(&path).await?.metadata;
        let required = &self.required_service_account_annotation_keys;
        annotations
            .retain(|key, _| required.contains(key) || self.optional_service_account_annotation_keys.contains(key));
        Ok(required
            .iter()
            .all(|key| annotations.contains_key(key))
            .then(|| (Coordinates { uid, namespace, name }, json!(annotations))))
    }
}
