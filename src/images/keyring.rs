//! Registry credentials in Docker's two file formats, and which of them suit an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use keelet_host::if_present;
use keelet_model::{Pod, Reference, document};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;
use wildmatch::WildMatch;

use super::records::{Coordinates, CredentialSource, PullSecret};
use crate::client::objects::{Content, Kind, Reader};
use crate::runtime::wire::AuthConfig;

/// Docker's own key for Docker Hub.
const DOCKER_HUB: &str = "index.docker.io";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Login {
    #[serde(skip_serializing_if = "String::is_empty")]
    username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub password: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    email: String,
    /// `username:password` in base64. It beats the two.
    #[serde(skip_serializing)]
    auth: String,
}

impl Login {
    /// The hash by which the kubelet's pull records know a login. It is taken of JSON as Go writes it.
    fn hash(&self) -> String {
        let mut json = serde_json::to_string(self).unwrap_or_default();
        for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
            json = json.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
        }
        hex::encode(digest(&SHA256, json.as_bytes()))
    }
}

/// Whose logins a keyring is given.
pub enum Owner {
    Node,
    Secret(Coordinates),
    ServiceAccount(Coordinates),
}

#[derive(Clone)]
pub struct TrackedCredentials {
    pub credentials: AuthConfig,
    pub source: CredentialSource,
}

#[derive(Clone, Copy)]
enum Format {
    /// `config.json`, with the logins under `auths`.
    Current,
    /// `.dockercfg`
    Legacy,
}

#[derive(Clone, Default)]
pub struct Keyring(Vec<(String, TrackedCredentials)>);

impl Keyring {
    /// From the first Docker config at one of the places where the kubelet looks. Blocks.
    pub fn of_node(root_dir: &Path) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let current = [root_dir.into(), PathBuf::new(), home.join(".docker"), "/.docker".into()]
            .map(|dir| (dir.join("config.json"), Format::Current));
        let legacy =
            [root_dir.into(), PathBuf::new(), home, "/".into()].map(|dir| (dir.join(".dockercfg"), Format::Legacy));
        for (path, format) in current.into_iter().chain(legacy) {
            let mut keyring = Self::default();
            let Some(bytes) = if_present(document::read_bytes(&path)).transpose() else { continue };
            match bytes
                .map_err(|error| error.to_string())
                .and_then(|bytes| keyring.add_file(&bytes, format, &Owner::Node))
            {
                Ok(()) => return keyring,
                Err(problem) => warn!(path = %path.display(), problem, "cannot use a Docker config"),
            }
        }
        Self::default()
    }

    /// From a pod's pull secrets. Also gives the name of each that cannot be used, and why.
    pub async fn of_pod(pod: &Pod, secrets: &Reader) -> (Self, Vec<(String, String)>) {
        let mut keyring = Self::default();
        let mut problems = Vec::new();
        for Reference { name, .. } in &pod.spec.image_pull_secrets {
            if name.is_empty() {
                continue;
            }
            let content = secrets.get(Kind::Secret, name, false).await.map_err(|error| error.to_string());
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

    fn add_secret(&mut self, secret: &Content, coordinates: Coordinates) -> Result<(), String> {
        let (key, format) = match secret.secret_type.as_str() {
            "kubernetes.io/dockerconfigjson" => (".dockerconfigjson", Format::Current),
            "kubernetes.io/dockercfg" => (".dockercfg", Format::Legacy),
            other => return Err(format!("its type is {other}, not kubernetes.io/dockerconfigjson")),
        };
        self.add_file(secret.data.get(key).map_or(&[], Vec::as_slice), format, &Owner::Secret(coordinates))
    }

    /// A parser's own message could quote a password, so none is passed on.
    fn add_file(&mut self, bytes: &[u8], format: Format, owner: &Owner) -> Result<(), String> {
        let json = document::text(bytes).ok().and_then(|text| text.parse::<Value>().ok());
        let mut json = json.filter(Value::is_object).ok_or("it is not a JSON object")?;
        document::drop_nulls(&mut json);
        let mut logins = match format {
            Format::Current => {
                lower_keys(&mut json);
                json["auths"].take()
            }
            Format::Legacy => json,
        };
        logins.as_object_mut().into_iter().flat_map(|logins| logins.values_mut()).for_each(lower_keys);
        let logins = Option::deserialize(logins).map_err(|_| "it does not have the form of a Docker config")?;
        self.add(logins.unwrap_or_default(), owner)
    }

    pub fn add(&mut self, logins: BTreeMap<String, Login>, owner: &Owner) -> Result<(), String> {
        for (location, mut login) in logins {
            let auth = &login.auth;
            if !auth.is_empty() {
                let packed: String = auth.chars().filter(|c| !c.is_whitespace() && *c != '=').collect();
                let text = BASE64_STANDARD_NO_PAD
                    .decode(packed)
                    .ok()
                    .and_then(|bytes| String::from_utf8(bytes).ok())
                    .unwrap_or_default();
                let (user, secret) = text
                    .split_once(':')
                    .ok_or_else(|| format!("the auth of {location} is not username:password in base64"))?;
                login.username = user.into();
                login.password = secret.into();
            }
            let source = match owner {
                Owner::Node => CredentialSource::Node,
                Owner::ServiceAccount(account) => CredentialSource::ServiceAccount(account.clone()),
                Owner::Secret(secret) => {
                    CredentialSource::Secret(PullSecret { secret: secret.clone(), credential_hash: login.hash() })
                }
            };
            let credentials = AuthConfig { username: login.username, password: login.password };
            self.0.push((pattern_of(&location), TrackedCredentials { credentials, source }));
        }
        // Longer paths come before their prefixes, and names before wildcards.
        self.0.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(())
    }

    pub fn lookup(&self, repository: &str) -> Vec<TrackedCredentials> {
        let those = |suits: &dyn Fn(&str) -> bool| {
            self.0.iter().filter(|(pattern, _)| suits(pattern)).map(|(_, found)| found.clone()).collect::<Vec<_>>()
        };
        let found = those(&|pattern| matches(pattern, repository));
        if found.is_empty() && repository.starts_with("docker.io/") {
            those(&|pattern| pattern == DOCKER_HUB)
        } else {
            found
        }
    }
}

/// Go matches the names of fields without regard to case, so tools write `Username` and `Auths` too.
fn lower_keys(object: &mut Value) {
    if let Value::Object(fields) = object {
        *fields = std::mem::take(fields).into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    }
}

/// Without the scheme and the API version that `docker login` records.
fn pattern_of(location: &str) -> String {
    let bare = location.trim_start_matches("https://").trim_start_matches("http://");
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
    use super::*;

    #[test]
    fn the_most_specific_login_comes_first() {
        let config = r#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOnA6cQ=="},
            "*.example.com": {"username": "wild"}, "r.example.com/team": {"username": "team"},
            "http://r.example.com/v2/": {"username": "host"}, "r.example.com:5000": {"username": "port"}}}"#;
        let mut keyring = Keyring::default();
        keyring.add_file(config.as_bytes(), Format::Current, &Owner::Node).unwrap();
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
            keyring.add_file(config.as_bytes(), Format::Current, &Owner::Node).unwrap();
            let found = keyring.lookup("R.example/app").remove(0).credentials;
            assert_eq!(found, AuthConfig { username: "u".into(), password: "p/😀".into() }, "{config}");
        }
    }

    #[test]
    fn a_login_is_hashed_as_the_kubelet_hashes_it() {
        let login = Login { username: "u".into(), password: "a&b".into(), email: "e".into(), auth: "x".into() };
        let as_go_writes_it = br#"{"username":"u","password":"a\u0026b","email":"e"}"#;
        assert_eq!(login.hash(), hex::encode(digest(&SHA256, as_go_writes_it)));
    }

    #[test]
    fn a_bad_config_does_not_show_its_content() {
        for config in [r#"{"r": "hunter2"}"#, r#"{"r": {"auth": "hunter2"}}"#, "{hunter2"] {
            assert!(
                !Keyring::default()
                    .add_file(config.as_bytes(), Format::Legacy, &Owner::Node)
                    .unwrap_err()
                    .contains("hunter2")
            );
        }
    }
}
