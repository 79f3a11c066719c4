//! A set of registry credentials, and which of them match an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use keelet_host::if_present;
use keelet_model::{Pod, document};
use wildmatch::WildMatch;

use super::docker_config::{self, DockerConfigEntry, DockerConfigError, Format};
use super::pull_records::{Coordinates, CredentialSource, PullSecret};
use crate::client::objects::{self, Content, Kind, Reader};
use crate::problems::Problem;
use crate::runtime::cri::AuthConfig;

/// Docker's own key for Docker Hub.
const DOCKER_HUB: &str = "index.docker.io";

/// Why one of a pod's `imagePullSecrets` cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum PullSecretError {
    #[error(transparent)]
    Unreadable(#[from] objects::Error),
    #[error("its type is {0}, not kubernetes.io/dockerconfigjson")]
    WrongType(String),
    #[error(transparent)]
    Invalid(#[from] DockerConfigError),
}

/// Whose credentials are added to a keyring.
pub enum CredentialOwner {
    Node,
    Secret(Coordinates),
    ServiceAccount(Coordinates),
}

/// Credentials together with their source, which goes into the pull record of the image that they pull.
#[derive(Clone)]
pub struct TrackedCredentials {
    pub credentials: AuthConfig,
    pub source: CredentialSource,
}

/// Credentials with the pattern of the repositories that they are for, most specific first.
#[derive(Clone, Default)]
pub struct Keyring(Vec<(String, TrackedCredentials)>);

impl Keyring {
    /// Reads the first usable Docker config at one of the places where the kubelet looks. It blocks.
    pub fn of_node(root_dir: &Path) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let current = [root_dir.into(), PathBuf::new(), home.join(".docker"), "/.docker".into()]
            .map(|dir| (dir.join("config.json"), Format::Current));
        let legacy =
            [root_dir.into(), PathBuf::new(), home, "/".into()].map(|dir| (dir.join(".dockercfg"), Format::Legacy));
        for (path, format) in current.into_iter().chain(legacy) {
            let mut keyring = Self::default();
            let subject = path.display().to_string();
            let Some(bytes) = if_present(document::read_bytes(&path)).transpose() else {
                Problem::CredentialsUnusable.clear(&subject);
                continue;
            };
            let added = bytes
                .map_err(DockerConfigError::from)
                .and_then(|bytes| keyring.add_file(&bytes, format, &CredentialOwner::Node));
            Problem::CredentialsUnusable.set(&subject, added.as_ref().err());
            if added.is_ok() {
                return keyring;
            }
        }
        Self::default()
    }

    /// Reads a pod's pull secrets. It also returns the name of each that cannot be used, and why.
    pub async fn of_pod(pod: &Pod, secrets: &Reader) -> (Self, Vec<(String, PullSecretError)>) {
        let mut keyring = Self::default();
        let mut problems = Vec::new();
        for name in pod.spec.image_pull_secrets.iter().map(|secret| &secret.name) {
            if name.is_empty() {
                continue;
            }
            let content = secrets.get(Kind::Secret, name, false).await.map_err(PullSecretError::from);
            let added = content.and_then(|content| {
                let content = content.unwrap_or_default();
                let uid = content.uid.clone();
                keyring.add_secret(
                    &content,
                    Coordinates { uid, namespace: pod.meta.namespace.clone(), name: name.clone() },
                )
            });
            problems.extend(added.err().map(|problem| (name.clone(), problem)));
        }
        (keyring, problems)
    }

    fn add_secret(&mut self, secret: &Content, coordinates: Coordinates) -> Result<(), PullSecretError> {
        let (key, format) = match secret.secret_type.as_str() {
            "kubernetes.io/dockerconfigjson" => (".dockerconfigjson", Format::Current),
            "kubernetes.io/dockercfg" => (".dockercfg", Format::Legacy),
            other => return Err(PullSecretError::WrongType(other.into())),
        };
        Ok(self.add_file(
            secret.data.get(key).map_or(&[], Vec::as_slice),
            format,
            &CredentialOwner::Secret(coordinates),
        )?)
    }

    fn add_file(&mut self, bytes: &[u8], format: Format, owner: &CredentialOwner) -> Result<(), DockerConfigError> {
        self.add(docker_config::parse(bytes, format)?, owner)
    }

    /// Adds the entries of a Docker config or of a credential provider's response, which are keyed by registry.
    pub fn add(
        &mut self,
        entries: BTreeMap<String, DockerConfigEntry>,
        owner: &CredentialOwner,
    ) -> Result<(), DockerConfigError> {
        for (registry, mut entry) in entries {
            entry.decode_auth(&registry)?;
            let source = match owner {
                CredentialOwner::Node => CredentialSource::Node,
                CredentialOwner::ServiceAccount(account) => CredentialSource::ServiceAccount(account.clone()),
                CredentialOwner::Secret(secret) => {
                    CredentialSource::Secret(PullSecret { secret: secret.clone(), credential_hash: entry.hash() })
                }
            };
            let credentials = AuthConfig { username: entry.username, password: entry.password };
            self.0.push((pattern_of(&registry), TrackedCredentials { credentials, source }));
        }
        // Longer paths come before their prefixes, and names before wildcards.
        self.0.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(())
    }

    /// Returns the credentials that match a repository, in the order in which to try them.
    pub fn lookup(&self, repository: &str) -> Vec<TrackedCredentials> {
        let matching = |is_match: &dyn Fn(&str) -> bool| {
            self.0.iter().filter(|(pattern, _)| is_match(pattern)).map(|(_, found)| found.clone()).collect::<Vec<_>>()
        };
        let found = matching(&|pattern| matches(pattern, repository));
        if found.is_empty() && repository.starts_with("docker.io/") {
            matching(&|pattern| pattern == DOCKER_HUB)
        } else {
            found
        }
    }
}

/// Strips the scheme and the API version that `docker login` records with a registry.
fn pattern_of(registry: &str) -> String {
    let bare = registry.trim_start_matches("https://").trim_start_matches("http://");
    let (host, path) = bare.split_once('/').unwrap_or((bare, ""));
    match path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path) {
        "" => host.into(),
        path => format!("{host}/{path}"),
    }
}

/// A wildcard stands for one part of the host name. The port has to be equal, and the path a prefix.
pub fn matches(pattern: &str, repository: &str) -> bool {
    fn split(text: &str) -> (Vec<&str>, &str, &str) {
        let (authority, path) = text.split_once('/').unwrap_or((text, ""));
        let (host, port) =
            authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((authority, ""));
        (host.split('.').collect(), port, path)
    }
    let (wanted, wanted_port, prefix) = split(pattern);
    let (labels, port, path) = split(repository);
    wanted_port == port
        && path.starts_with(prefix)
        && wanted.len() == labels.len()
        && wanted.iter().zip(labels).all(|(wanted, label)| WildMatch::new(wanted).matches(label))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_most_specific_entry_comes_first() {
        let config = r#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOnA6cQ=="},
            "*.example.com": {"username": "wild"}, "r.example.com/team": {"username": "team"},
            "http://r.example.com/v2/": {"username": "host"}, "r.example.com:5000": {"username": "port"}}}"#;
        let mut keyring = Keyring::default();
        keyring.add_file(config.as_bytes(), Format::Current, &CredentialOwner::Node).unwrap();
        let users = |repository| {
            keyring.lookup(repository).into_iter().map(|found| found.credentials.username).collect::<Vec<_>>()
        };
        assert_eq!(users("r.example.com/team/app"), ["team", "host", "wild"]);
        assert_eq!(users("r.example.com:5000/app"), ["port"]);
        assert_eq!(users("a.b.example.com/app"), [""; 0]);
        assert_eq!(keyring.lookup("docker.io/library/busybox")[0].credentials.password, "p:q");
    }

    #[test]
    fn configs_are_read_as_go_reads_them() {
        let forms = [
            r#"{"Auths": {"R.example": {"Username": "u", "PASSWORD": "p/😀", "Email": null}}, "HttpHeaders": {}}"#,
            r#"{"auths": {"R.example": {"username": "x", "username": "u", "password": "p\/\ud83d\ude00"}}}"#,
            r#"{"auths": {"other": null, "R.example": {"Auth": "dTpw\nL/CfmIA="}}}"#,
        ];
        for config in forms {
            let mut keyring = Keyring::default();
            keyring.add_file(config.as_bytes(), Format::Current, &CredentialOwner::Node).unwrap();
            let found = keyring.lookup("R.example/app").remove(0).credentials;
            assert_eq!(found, AuthConfig { username: "u".into(), password: "p/😀".into() }, "{config}");
        }
    }

    #[test]
    fn a_bad_config_does_not_show_its_content() {
        for config in [r#"{"r": "hunter2"}"#, r#"{"r": {"auth": "hunter2"}}"#, "{hunter2"] {
            assert!(
                !Keyring::default()
                    .add_file(config.as_bytes(), Format::Legacy, &CredentialOwner::Node)
                    .unwrap_err()
                    .to_string()
                    .contains("hunter2")
            );
        }
    }

    /// Overwrites some bytes, each at a position that wraps around.
    fn mutated(mut bytes: Vec<u8>, edits: &[(usize, u8)]) -> Vec<u8> {
        let length = bytes.len();
        edits.iter().for_each(|(position, byte)| bytes[position % length] = *byte);
        bytes
    }

    fn config(format: Format, entry: Value) -> Vec<u8> {
        let entries = json!({"https://r.example/v2/": entry});
        match format {
            Format::Current => json!({"auths": entries}).to_string().into(),
            Format::Legacy => entries.to_string().into(),
        }
    }

    fn formats() -> impl Strategy<Value = Format> {
        prop_oneof![Just(Format::Current), Just(Format::Legacy)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(12),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_credentials_reach_their_registry_and_no_other(
            format in formats(),
            username in "[^:]{0,8}",
            password in any::<String>(),
        ) {
            let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
            for entry in [json!({"username": username, "password": password}), json!({"auth": auth})] {
                let mut keyring = Keyring::default();
                keyring.add_file(&config(format, entry), format, &CredentialOwner::Node).unwrap();
                let found = keyring.lookup("r.example/app").remove(0).credentials;
                prop_assert_eq!((&found.username, &found.password), (&username, &password));
                for other in ["r.example.org/app", "r.example:5000/app", "docker.io/r.example/app"] {
                    prop_assert!(keyring.lookup(other).is_empty());
                }
            }
        }

        #[test]
        fn fuzz_a_damaged_config_never_shows_its_password(
            format in formats(),
            edits in vec((any::<usize>(), 0..128u8), 1..4),
            arbitrary in vec(any::<u8>(), 0..64),
        ) {
            let plain = config(format, json!({"username": "u", "password": "hunter2"}));
            let not_base64 = config(format, json!({"auth": "hunter2"}));
            for bytes in [mutated(plain, &edits), mutated(not_base64, &edits), arbitrary] {
                let mut keyring = Keyring::default();
                match keyring.add_file(&bytes, format, &CredentialOwner::Node) {
                    Ok(()) => prop_assert!(keyring.lookup("r.example/app").len() <= 1),
                    Err(error) => prop_assert!(!error.to_string().contains("hunter2"), "{error}"),
                }
            }
        }
    }
}
