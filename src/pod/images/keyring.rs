//! Registry credentials in Docker's two file formats, and which of them suit an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;
use tracing::warn;
use wildmatch::WildMatch;

use crate::cluster::objects::Content;
use crate::config::document;
use crate::cri::wire::Credentials;
use crate::host::if_present;

/// Docker's own key for Docker Hub.
const DOCKER_HUB: &str = "index.docker.io";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Login {
    username: String,
    pub password: String,
    /// `username:password` in base64. It beats the two.
    auth: String,
}

#[derive(Clone, Copy)]
enum Format {
    /// `config.json`, with the logins under `auths`.
    Current,
    /// `.dockercfg`
    Legacy,
}

#[derive(Clone, Default)]
pub struct Keyring(Vec<(String, Credentials)>);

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
            match bytes.map_err(|error| error.to_string()).and_then(|bytes| keyring.add_file(&bytes, format)) {
                Ok(()) => return keyring,
                Err(problem) => warn!(path = %path.display(), problem, "cannot use a Docker config"),
            }
        }
        Self::default()
    }

    pub fn add_secret(&mut self, secret: &Content) -> Result<(), String> {
        let (key, format) = match secret.secret_type.as_str() {
            "kubernetes.io/dockerconfigjson" => (".dockerconfigjson", Format::Current),
            "kubernetes.io/dockercfg" => (".dockercfg", Format::Legacy),
            other => return Err(format!("its type is {other}, not kubernetes.io/dockerconfigjson")),
        };
        self.add_file(secret.data.get(key).map_or(&[], Vec::as_slice), format)
    }

    /// A parser's own message could quote a password, so none is passed on.
    fn add_file(&mut self, bytes: &[u8], format: Format) -> Result<(), String> {
        let mut json = document::parse(bytes).map_err(|_| "it is not a JSON object")?;
        let logins = match format {
            Format::Current => json["auths"].take(),
            Format::Legacy => json,
        };
        let logins = Option::deserialize(logins).map_err(|_| "it does not have the form of a Docker config")?;
        self.add(logins.unwrap_or_default())
    }

    pub fn add(&mut self, logins: BTreeMap<String, Login>) -> Result<(), String> {
        for (location, Login { mut username, mut password, auth }) in logins {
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
                (username, password) = (user.into(), secret.into());
            }
            self.0.push((pattern_of(&location), Credentials { username, password }));
        }
        // Longer paths come before their prefixes, and names before wildcards.
        self.0.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(())
    }

    pub fn lookup(&self, repository: &str) -> Vec<Credentials> {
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
    let ((wanted, wanted_port, prefix), (labels, port, path)) = (split(pattern), split(repository));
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
        keyring.add_file(config.as_bytes(), Format::Current).unwrap();
        let users = |repository| keyring.lookup(repository).into_iter().map(|found| found.username).collect::<Vec<_>>();
        assert_eq!(users("r.example.com/team/app"), ["team", "host", "wild"]);
        assert_eq!(users("r.example.com:5000/app"), ["port"]);
        assert_eq!(users("a.b.example.com/app"), [""; 0]);
        assert_eq!(keyring.lookup("docker.io/library/busybox")[0].password, "p:q");
    }

    #[test]
    fn a_bad_config_does_not_show_its_content() {
        for config in [r#"{"r": "hunter2"}"#, r#"{"r": {"auth": "hunter2"}}"#, "{hunter2"] {
            assert!(!Keyring::default().add_file(config.as_bytes(), Format::Legacy).unwrap_err().contains("hunter2"));
        }
    }
}
