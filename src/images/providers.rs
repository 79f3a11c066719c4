//! Credential provider plugins: programs that are asked for a registry's login.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::future::join_all;
use keelet_config::{Error, GoDuration, Options};
use keelet_host::process::command;
use keelet_host::{files, lock};
use keelet_model::{Meta, NameValue, Pod, document};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use tracing::warn;

use super::keyring;
use super::keyring::{Keyring, Login, Owner, TrackedCredentials};
use super::records::Coordinates;
use crate::client::{ApiClient, tokens};

const TIMEOUT: Duration = Duration::from_secs(60);
const API_GROUP: &str = "credentialprovider.kubelet.k8s.io";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    default_cache_duration: GoDuration,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<NameValue>,
    token_attributes: Option<TokenAttributes>,
}

/// Present if the plugin is to get a token of the pod's service account.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenAttributes {
    service_account_token_audience: String,
    cache_type: CacheType,
    require_service_account: bool,
    #[serde(default)]
    required_service_account_annotation_keys: Vec<String>,
    #[serde(default)]
    optional_service_account_annotation_keys: Vec<String>,
}

/// Who may share the answer to a request with a token.
#[derive(PartialEq, Deserialize)]
enum CacheType {
    ServiceAccount,
    Token,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    cache_key_type: Scope,
    cache_duration: Option<GoDuration>,
    auth: Option<BTreeMap<String, Login>>,
}

/// For which images an answer holds.
#[derive(Clone, Copy, Deserialize)]
enum Scope {
    Image,
    Registry,
    Global,
}

impl Scope {
    fn key(self, repository: &str) -> &str {
        match self {
            Self::Image => repository,
            Self::Registry => repository.split('/').next().unwrap_or(repository),
            Self::Global => "",
        }
    }
}

struct Provider {
    settings: Settings,
    program: PathBuf,
    /// Keyed by identity and scope.
    answers: Mutex<HashMap<(String, String), (Keyring, Instant)>>,
    /// Keyed by identity and repository, so that a burst of pods asks once, and a slow answer holds up no other image.
    runs: Mutex<HashMap<(String, String), Weak<PluginRun>>>,
}

type PluginRun = OnceCell<Result<Keyring, String>>;

pub struct Providers {
    all: Vec<Provider>,
    api: ApiClient,
}

impl Providers {
    pub fn load(options: &Options, api: ApiClient) -> Result<Self, Error> {
        let mut all: Vec<Provider> = Vec::new();
        if let Some((config, bin_dir)) =
            options.image_credential_provider_config.as_ref().zip(options.image_credential_provider_bin_dir.as_ref())
        {
            for file in config_files(config).map_err(|error| Error::new(config.display(), error))? {
                for settings in read(&file).map_err(|problem| Error::new(file.display(), problem))? {
                    let provider = Provider::new(settings, bin_dir, &all)
                        .map_err(|problem| Error::new(file.display(), problem))?;
                    all.push(provider);
                }
            }
        }
        Ok(Self { all, api })
    }

    /// A plugin that fails gives nothing, and the pull is tried without it.
    pub async fn credentials(&self, pod: &Pod, repository: &str) -> Vec<TrackedCredentials> {
        let suits =
            |one: &&Provider| one.settings.match_images.iter().any(|pattern| keyring::matches(pattern, repository));
        let answers = self.all.iter().filter(suits).map(async |provider| {
            provider.keyring(&self.api, pod, repository).await.unwrap_or_else(|problem| {
                warn!(provider = provider.settings.name, %pod, repository, problem, "a credential provider failed");
                Keyring::default()
            })
        });
        let answers: Vec<_> = answers.collect();
        join_all(answers).await.iter().flat_map(|keyring| keyring.lookup(repository)).collect()
    }
}

fn config_files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let is_config = |name: &&String| [".json", ".yaml", ".yml"].iter().any(|ending| name.ends_with(ending));
    Ok(files::names_in(path)?.iter().filter(is_config).map(|name| path.join(name)).collect())
}

fn read(file: &Path) -> Result<Vec<Settings>, String> {
    #[derive(Deserialize)]
    struct Config {
        kind: String,
        providers: Vec<Settings>,
    }
    let document::Document { fields: json, warnings } =
        document::Document::read(file).map_err(|error| error.to_string())?;
    warnings.iter().for_each(|warning| warn!(file = %file.display(), "{warning}"));
    let (config, unknown) = document::interpret::<Config>(&json).map_err(|error| error.to_string())?;
    for field in unknown.iter().filter(|field| *field != "apiVersion") {
        warn!("{}: unknown field {field}", file.display());
    }
    (config.kind == "CredentialProviderConfig")
        .then_some(config.providers)
        .ok_or_else(|| "kind: must be CredentialProviderConfig".into())
}

impl Provider {
    fn new(settings: Settings, bin_dir: &Path, others: &[Self]) -> Result<Self, String> {
        let name = &settings.name;
        let program = bin_dir.join(&settings.name);
        let is_known_version = ["v1", "v1beta1", "v1alpha1"]
            .iter()
            .any(|version| settings.api_version == format!("{API_GROUP}/{version}"));
        let problem = if name.contains('/') || others.iter().any(|other| other.settings.name == *name) {
            "name: must be a file name, and used once".into()
        } else if !is_known_version {
            format!("apiVersion: must be {API_GROUP}/v1")
        } else if settings.match_images.is_empty() {
            "matchImages: must not be empty".into()
        } else if !program.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0) {
            format!("{} is not an executable file", program.display())
        } else {
            return Ok(Self { settings, program, answers: Mutex::default(), runs: Mutex::default() });
        };
        Err(format!("provider {name:?}: {problem}"))
    }

    async fn keyring(&self, api: &ApiClient, pod: &Pod, repository: &str) -> Result<Keyring, String> {
        let mut request =
            json!({"apiVersion": self.settings.api_version, "kind": "CredentialProviderRequest", "image": repository});
        let mut identity = String::new();
        let mut owner = Owner::Node;
        let attributes = self.settings.token_attributes.as_ref();
        let attributes =
            attributes.filter(|wanted| wanted.require_service_account || !pod.spec.service_account_name.is_empty());
        if let Some(attributes) = attributes {
            let Some((account, annotations)) = attributes.account_of(api, pod).await? else {
                return Ok(Keyring::default());
            };
            let holder = if attributes.cache_type == CacheType::Token { &pod.meta.uid } else { &account.uid };
            identity = format!("{holder} {annotations}");
            request["serviceAccountAnnotations"] = annotations;
            owner = Owner::ServiceAccount(account);
        }

        let key = |scope: Scope| (identity.clone(), scope.key(repository).to_owned());
        if let Some(keyring) = self.cached([Scope::Image, Scope::Registry, Scope::Global].map(key)) {
            return Ok(keyring);
        }
        let run_plugin = async {
            if let Some(attributes) = attributes {
                let token = tokens::request(api, pod, &attributes.service_account_token_audience, None).await;
                request["serviceAccountToken"] = token.map_err(|error| error.to_string())?.value.into();
            }
            let response = self.ask(&request).await?;
            let logins = response.auth.unwrap_or_default();
            let shares_a_pods_token = attributes.is_some_and(|attributes| attributes.cache_type != CacheType::Token)
                && logins.values().any(|login| request["serviceAccountToken"] == login.password);
            if shares_a_pods_token {
                return Err("it returned the pod's token as a password, which needs cacheType: Token".into());
            }
            let mut keyring = Keyring::default();
            keyring.add(logins, &owner)?;
            let expiry = Instant::now() + response.cache_duration.unwrap_or(self.settings.default_cache_duration).0;
            lock(&self.answers).insert(key(response.cache_key_type), (keyring.clone(), expiry));
            Ok(keyring)
        };
        self.shared_run(key(Scope::Image)).get_or_init(|| run_plugin).await.clone()
    }

    fn cached(&self, keys: [(String, String); 3]) -> Option<Keyring> {
        let mut answers = lock(&self.answers);
        answers.retain(|_, (_, expiry)| *expiry > Instant::now());
        keys.iter().find_map(|key| answers.get(key)).map(|(keyring, _)| keyring.clone())
    }

    /// The run that is under way for this key, or else a new one.
    fn shared_run(&self, key: (String, String)) -> Arc<PluginRun> {
        let mut runs = lock(&self.runs);
        runs.retain(|_, run| run.strong_count() > 0);
        let run = runs.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        runs.insert(key, Arc::downgrade(&run));
        run
    }

    async fn ask(&self, request: &Value) -> Result<Response, String> {
        let mut plugin = Command::new(&self.program);
        plugin
            .args(&self.settings.args)
            .envs(self.settings.env.iter().map(|variable| (&variable.name, &variable.value)));
        let output = command::query(&mut plugin, format!("{request}\n").as_bytes(), TIMEOUT)
            .await
            .map_err(|error| error.to_string())?;
        // The parser's message could quote a password.
        let response = document::parse(&output)
            .ok()
            .and_then(|json| Response::deserialize(json).ok())
            .filter(|response| response.api_version == self.settings.api_version);
        response
            .ok_or_else(|| format!("its output is not a CredentialProviderResponse of {}", self.settings.api_version))
    }
}

impl TokenAttributes {
    /// The pod's service account, and the annotations to pass on. `None` if the plugin is not for this pod.
    async fn account_of(&self, api: &ApiClient, pod: &Pod) -> Result<Option<(Coordinates, Value)>, String> {
        #[derive(Deserialize)]
        struct Account {
            metadata: Meta,
        }
        if pod.spec.service_account_name.is_empty() {
            return Ok(None);
        }
        let path =
            format!("/api/v1/namespaces/{}/serviceaccounts/{}", pod.meta.namespace, pod.spec.service_account_name);
        let Meta { uid, namespace, name, mut annotations, .. } =
            api.get::<Account>(&path).await.map_err(|error| error.to_string())?.metadata;
        let required = &self.required_service_account_annotation_keys;
        annotations
            .retain(|key, _| required.contains(key) || self.optional_service_account_annotation_keys.contains(key));
        Ok(required
            .iter()
            .all(|key| annotations.contains_key(key))
            .then(|| (Coordinates { uid, namespace, name }, json!(annotations))))
    }
}
