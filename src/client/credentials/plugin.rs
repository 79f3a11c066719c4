//! Exec credential plugins: programs that a kubeconfig names, and that print a token or a certificate.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::process::command;
use keelet_model::document;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;

use super::{Credential, Identity, Kubeconfig, authorization};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plugin {
    pub command: PathBuf,
    api_version: Version,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<Variable>,
    #[serde(default)]
    provide_cluster_info: bool,
    install_hint: Option<String>,
    #[serde(rename = "interactiveMode")]
    _interactive_mode: Option<WithoutTerminal>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Version {
    #[serde(rename = "client.authentication.k8s.io/v1")]
    V1,
    #[serde(rename = "client.authentication.k8s.io/v1beta1")]
    V1Beta1,
}

/// The values of `interactiveMode` that a daemon can serve.
#[derive(Clone, Deserialize)]
enum WithoutTerminal {
    Never,
    IfAvailable,
}

#[derive(Clone, Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    api_version: Version,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    token: String,
    client_certificate_data: String,
    client_key_data: String,
    expiration_timestamp: Option<Timestamp>,
}

impl Plugin {
    pub async fn run(&self, kubeconfig: &Kubeconfig) -> io::Result<Credential> {
        let cluster =
            self.provide_cluster_info.then(|| kubeconfig.cluster_info()).transpose().map_err(io::Error::other)?;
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
        self.interpret(&output).map_err(unusable)
    }

    fn interpret(&self, output: &[u8]) -> Result<Credential, String> {
        // The parser's own message could quote the secret.
        let reply = document::parse(output).and_then(|reply| document::interpret::<Reply>(&reply));
        let (Reply { api_version, status }, _) =
            reply.map_err(|_| "it did not print an ExecCredential with a status")?;
        let Status { token, client_certificate_data: certificate, client_key_data: key, expiration_timestamp } = status;
        if api_version != self.api_version {
            return Err("it answered in another apiVersion than the kubeconfig names".into());
        } else if token.is_empty() && certificate.is_empty() {
            return Err("it gave neither a token nor a certificate".into());
        }
        let authorization =
            (!token.is_empty()).then(|| authorization("Bearer", &token).map_err(|error| error.to_string()));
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
        let plugin: Plugin = serde_json::from_value(json!({"command": "c", "apiVersion": version})).unwrap();
        for (reply, wanted) in [
            (json!({"apiVersion": version, "status": "secret"}), "it did not print an ExecCredential with a status"),
            (json!({"apiVersion": version, "status": {}}), "it gave neither a token nor a certificate"),
            (json!({"apiVersion": version, "status": {"token": "a\r\nb: c"}}), "the token holds a character"),
            (json!({"apiVersion": format!("{version}beta1"), "status": {"token": "t"}}), "it answered in another"),
        ] {
            let refusal = plugin.interpret(reply.to_string().as_bytes()).err().unwrap();
            assert!(refusal.starts_with(wanted), "{refusal}");
        }
    }
}
