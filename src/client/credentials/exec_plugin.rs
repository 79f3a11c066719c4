//! Exec credential plugins: programs that a kubeconfig names, and that print a token or a certificate.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::process::command;
use keelet_model::document;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Command;

use super::credential::{Credential, authorization};
use super::identity::{Identity, PemError};

const TIMEOUT: Duration = Duration::from_secs(60);

/// The `exec` section of a kubeconfig's user.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecPlugin {
    pub command: PathBuf,
    api_version: ApiVersion,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<EnvVar>,
    #[serde(default)]
    pub provide_cluster_info: bool,
    install_hint: Option<String>,
    #[serde(rename = "interactiveMode")]
    _interactive_mode: Option<InteractiveMode>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum ApiVersion {
    #[serde(rename = "client.authentication.k8s.io/v1")]
    V1,
    #[serde(rename = "client.authentication.k8s.io/v1beta1")]
    V1Beta1,
}

/// The values of `interactiveMode` that a daemon can serve.
#[derive(Clone, Deserialize)]
enum InteractiveMode {
    Never,
    IfAvailable,
}

#[derive(Clone, Deserialize)]
struct EnvVar {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: ApiVersion,
    status: ExecCredentialStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: String,
    client_certificate_data: String,
    client_key_data: String,
    expiration_timestamp: Option<Timestamp>,
}

/// Why a plugin's output is unusable. No variant quotes the output, which may hold a secret.
#[derive(Debug, thiserror::Error)]
enum OutputError {
    #[error("it did not print an ExecCredential with a status")]
    Malformed,
    #[error("it answered in another apiVersion than the kubeconfig names")]
    WrongApiVersion,
    #[error("it gave neither a token nor a certificate")]
    Empty,
    #[error(transparent)]
    InvalidToken(#[from] io::Error),
    #[error(transparent)]
    InvalidCertificate(#[from] PemError),
}

impl ExecPlugin {
    /// Runs the plugin. The caller passes `cluster` if `provideClusterInfo` is set.
    pub async fn run(&self, cluster: Option<Value>) -> io::Result<Credential> {
        let spec = json!({"interactive": false, "cluster": cluster});
        let mut request = json!({"apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec});
        document::drop_nulls(&mut request);
        let mut program = Command::new(&self.command);
        program.args(&self.args).envs(self.env.iter().map(|one| (&one.name, &one.value)));
        program.env("KUBERNETES_EXEC_INFO", request.to_string());
        let output = command::query(&mut program, b"", TIMEOUT).await.map_err(|error| match &self.install_hint {
            Some(hint) if error.kind() == io::ErrorKind::NotFound => io::Error::other(format!("{error}; {hint}")),
            _ => error,
        })?;
        let unusable =
            |problem| io::Error::other(format!("the credential plugin {}: {problem}", self.command.display()));
        self.parse_output(&output).map_err(unusable)
    }

    fn parse_output(&self, output: &[u8]) -> Result<Credential, OutputError> {
        // The parser's own message could quote the secret.
        let reply = document::parse(output).and_then(|reply| document::deserialize::<ExecCredential>(&reply));
        let ExecCredential { api_version, status } = reply.map_err(|_| OutputError::Malformed)?;
        let ExecCredentialStatus {
            token,
            client_certificate_data: certificate,
            client_key_data: key,
            expiration_timestamp,
        } = status;
        if api_version != self.api_version {
            return Err(OutputError::WrongApiVersion);
        } else if token.is_empty() && certificate.is_empty() {
            return Err(OutputError::Empty);
        }
        let authorization = (!token.is_empty()).then(|| authorization("Bearer", &token));
        let identity = (!certificate.is_empty()).then(|| Identity::from_pem(certificate.as_bytes(), key.as_bytes()));
        Ok(Credential {
            authorization: authorization.transpose()?,
            identity: identity.transpose()?,
            expiry: expiration_timestamp,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_useless_reply_is_named_but_not_quoted() {
        let version = "client.authentication.k8s.io/v1";
        let plugin: ExecPlugin = serde_json::from_value(json!({"command": "c", "apiVersion": version})).unwrap();
        for (reply, wanted) in [
            (json!({"apiVersion": version, "status": "secret"}), "it did not print an ExecCredential with a status"),
            (json!({"apiVersion": version, "status": {}}), "it gave neither a token nor a certificate"),
            (json!({"apiVersion": version, "status": {"token": "a\r\nb: c"}}), "the token holds a character"),
            (json!({"apiVersion": format!("{version}beta1"), "status": {"token": "t"}}), "it answered in another"),
        ] {
            let refusal = plugin.parse_output(reply.to_string().as_bytes()).err().unwrap().to_string();
            assert!(refusal.starts_with(wanted), "{refusal}");
        }
    }
}
