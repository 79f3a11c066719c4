//! Reads and writes kubeconfig files.

use std::io;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderMap, HeaderValue, Uri};
use hyper_rustls::ConfigBuilderExt;
use keelet_config::{Error, LineNumbers};
use keelet_host::files;
use keelet_model::document;
use rustls::client::WantsClientCert;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ConfigBuilder};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exec_plugin::ExecPlugin;
use super::identity;
use super::identity::Identity;
use crate::transport::tls;

/// The cluster and the user of a kubeconfig's current context.
#[derive(Clone)]
pub struct Kubeconfig {
    path: PathBuf,
    pub cluster: Cluster,
    pub user: User,
}

/// Where the API server is, and how to verify it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    server: String,
    tls_server_name: Option<String>,
    insecure_skip_tls_verify: Option<bool>,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    pub proxy_url: Option<String>,
    #[serde(skip_serializing)]
    extensions: Vec<NamedEntry>,
}

/// How to authenticate to the API server, and whom to impersonate.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    pub token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub token_file: Option<PathBuf>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub exec: Option<ExecPlugin>,
    r#as: Option<String>,
    as_uid: Option<String>,
    as_groups: Vec<String>,
    as_user_extra: Option<Value>,
    auth_provider: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct KubeconfigFile {
    current_context: String,
    contexts: Vec<NamedEntry>,
    clusters: Vec<NamedEntry>,
    users: Vec<NamedEntry>,
}

/// An entry of any of the file's lists.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct NamedEntry {
    name: String,
    context: Context,
    cluster: Cluster,
    user: User,
    extension: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: String,
    user: Option<String>,
}

impl Kubeconfig {
    /// Reads the kubeconfig itself, but none of the files that it points to.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let origin = path.display().to_string();
        let bytes = document::read_bytes(path).map_err(|error| Error::new(&origin, error))?;
        let invalid = |error| LineNumbers::of(&bytes).document_error(&origin, error);
        let document::Document { mut fields, warnings } = document::Document::parse(&bytes).map_err(invalid)?;
        warnings.iter().for_each(|warning| tracing::warn!("{origin}: {warning}"));
        drop_empty_strings(&mut fields);
        let (cluster, user) = document::deserialize(&fields).and_then(KubeconfigFile::current).map_err(invalid)?;
        let path = std::path::absolute(path).map_err(|error| Error::new(&origin, error))?;
        let mut kubeconfig = Self { path, cluster, user };
        kubeconfig.resolve_relative_paths();
        if kubeconfig.server()?.scheme_str() == Some("http") {
            // Like upstream, keelet sends no secret over plain HTTP.
            kubeconfig.user = User::default();
        }
        Ok(kubeconfig)
    }

    /// Relative paths start at the kubeconfig's directory. A plugin's command without a slash is left for `PATH`.
    fn resolve_relative_paths(&mut self) {
        let dir = self.path.with_file_name("");
        let User { client_certificate, client_key, token_file, exec, .. } = &mut self.user;
        let command = exec.as_mut().map(|plugin| &mut plugin.command).filter(|path| path.components().count() > 1);
        let files = [&mut self.cluster.certificate_authority, client_certificate, client_key, token_file];
        files.into_iter().flatten().chain(command).for_each(|path| *path = dir.join(&path));
    }

    /// A kubeconfig to be saved at `path`, for the same cluster and a user whose certificate and key are in the file
    /// `pem`.
    pub fn for_certificate(&self, path: &Path, pem: &Path) -> Self {
        let user = User { client_certificate: Some(pem.into()), client_key: Some(pem.into()), ..User::default() };
        Self { path: path.into(), cluster: self.cluster.clone(), user }
    }

    /// Writes a kubeconfig that [`Self::for_certificate`] has made, with upstream's names for its entries.
    pub fn save(&self) -> io::Result<()> {
        let user = json!({"client-certificate": self.user.client_certificate, "client-key": self.user.client_key});
        let context = json!({"cluster": "default-cluster", "user": "default-auth", "namespace": "default"});
        let mut file = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "default-context",
            "contexts": [{"name": "default-context", "context": context}],
            "clusters": [{"name": "default-cluster", "cluster": self.cluster}],
            "users": [{"name": "default-auth", "user": user}],
        });
        document::drop_nulls(&mut file);
        let path = std::path::absolute(&self.path)?;
        files::make_parent_dirs(&path, 0o755)?;
        files::write_durably(&path, format!("{file:#}\n").as_bytes(), 0o600)
    }

    fn field_error(&self, field: &str, problem: impl std::fmt::Display) -> Error {
        Error::new(self.path.display(), format!("{field}: {problem}"))
    }

    pub fn server(&self) -> Result<Uri, Error> {
        let text = self.cluster.server.trim();
        let url = if text.contains("://") { text.parse::<Uri>() } else { format!("https://{text}").parse() };
        let url = url.ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        url.ok_or_else(|| self.field_error("server", format!("{text:?} is not a URL such as https://192.0.2.1:6443")))
    }

    pub fn server_name(&self) -> Result<Option<ServerName<'static>>, Error> {
        let name = self.cluster.tls_server_name.clone().map(ServerName::try_from);
        name.transpose().map_err(|error| self.field_error("tls-server-name", error))
    }

    /// A TLS configuration that trusts the cluster's authorities, or else the system's.
    pub fn tls_config(&self) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
        let field_error = |problem: String| self.field_error("certificate-authority", problem);
        let is_insecure = self.cluster.insecure_skip_tls_verify == Some(true);
        match self.ca_bundle()? {
            Some(_) if is_insecure => Err(field_error("cannot go together with insecure-skip-tls-verify".into())),
            Some(pem) => {
                let roots = identity::chain(&pem).map_err(|error| field_error(error.to_string()))?;
                tls::trusting(roots).map_err(|error| field_error(error.to_string()))
            }
            None if is_insecure || self.server()?.scheme_str() == Some("http") => Ok(tls::trusting_any_server()),
            None => {
                tls::client().with_native_roots().map_err(|error| field_error(format!("none is given, and {error}")))
            }
        }
    }

    fn ca_bundle(&self) -> Result<Option<Vec<u8>>, Error> {
        self.pem("certificate-authority", &self.cluster.certificate_authority_data, &self.cluster.certificate_authority)
    }

    /// The user's certificate followed by its key, as PEM.
    pub fn certificate_pem(&self) -> Result<Option<Vec<u8>>, Error> {
        let certificate =
            self.pem("client-certificate", &self.user.client_certificate_data, &self.user.client_certificate)?;
        let key = self.pem("client-key", &self.user.client_key_data, &self.user.client_key)?;
        Ok(certificate.map(|certificate| [certificate, key.unwrap_or_default()].join(&b'\n')))
    }

    pub fn identity(&self) -> Result<Option<Identity>, Error> {
        let identity = self.certificate_pem()?.map(|pem| Identity::from_pem(&pem, &pem));
        identity.transpose().map_err(|problem| self.field_error("client-certificate", problem))
    }

    /// The content of a field that can be given inline, in base64, or as a file. The inline form wins.
    fn pem(&self, field: &str, inline: &Option<String>, file: &Option<PathBuf>) -> Result<Option<Vec<u8>>, Error> {
        let Some(text) = inline else {
            return file.as_deref().map(identity::read_pem).transpose().map_err(|error| self.field_error(field, error));
        };
        let decoded = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
        decoded.map(Some).map_err(|_| self.field_error(&format!("{field}-data"), "is not base64"))
    }

    /// The `Impersonate-*` headers that every request carries.
    pub fn impersonation(&self) -> Result<HeaderMap, Error> {
        let User { r#as, as_uid, as_groups, .. } = &self.user;
        let given = [
            ("impersonate-user", r#as.as_slice()),
            ("impersonate-uid", as_uid.as_slice()),
            ("impersonate-group", as_groups),
        ];
        let mut headers = HeaderMap::new();
        for (name, texts) in given {
            for text in texts {
                headers.append(name, HeaderValue::from_str(text).map_err(|error| self.field_error("as", error))?);
            }
        }
        Ok(headers)
    }

    /// The `spec.cluster` of the ExecCredential that a plugin is given.
    pub fn cluster_info(&self) -> Result<Value, Error> {
        let ca_bundle = self.ca_bundle()?.map(|pem| BASE64_STANDARD.encode(pem));
        let inline =
            Cluster { certificate_authority: None, certificate_authority_data: ca_bundle, ..self.cluster.clone() };
        let for_plugins = self.cluster.extensions.iter().find(|one| one.name == "client.authentication.k8s.io/exec");
        let mut info = json!(inline);
        info["config"] = json!(for_plugins.map(|one| &one.extension));
        Ok(info)
    }
}

impl User {
    pub fn has_certificate(&self) -> bool {
        self.client_certificate.is_some() || self.has_inline_certificate()
    }

    pub fn has_inline_certificate(&self) -> bool {
        self.client_certificate_data.is_some()
    }
}

impl KubeconfigFile {
    fn current(self) -> Result<(Cluster, User), document::Error> {
        let invalid = |field: String, problem: String| document::Error::Field { field, problem };
        let find = |list: Vec<NamedEntry>, field: &str, name: &str| {
            let found = list.into_iter().enumerate().find(|(_, entry)| entry.name == name);
            found.ok_or_else(|| invalid(field.into(), format!("none is named {name:?}")))
        };
        if self.current_context.is_empty() {
            return Err(invalid("current-context".into(), "must name one of the contexts".into()));
        }
        let context = find(self.contexts, "contexts", &self.current_context)?.1.context;
        let cluster = find(self.clusters, "clusters", &context.cluster)?.1.cluster;
        let named = context.user.map(|name| find(self.users, "users", &name)).transpose()?;
        let (index, NamedEntry { user, .. }) = named.unwrap_or_default();
        for (field, given) in [("auth-provider", &user.auth_provider), ("as-user-extra", &user.as_user_extra)] {
            if given.as_ref().is_some_and(|given| *given != json!({})) {
                let problem = "keelet does not support this; use a certificate, a token or an exec plugin";
                return Err(invalid(format!("users[{index}].user.{field}"), problem.into()));
            }
        }
        Ok((cluster, user))
    }
}

/// Removes the fields that hold an empty string, which Go cannot tell from missing ones.
fn drop_empty_strings(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| *field != "");
            fields.values_mut().for_each(drop_empty_strings);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_empty_strings),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(cluster: &str, user: &str) -> Result<Kubeconfig, Error> {
        let text = format!(
            "\u{feff}current-context: c\r\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\r\n\
             clusters: [{{name: other}}, {{name: k, cluster: {{{cluster}}}}}]\r\nusers: [{{name: u, user: {{{user}}}}}]\r\n"
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Kubeconfig::read(file.path())
    }

    #[test]
    fn paths_start_at_the_file_and_empty_fields_are_not_given() {
        let found = read("server: 'api:6443/x', proxy-url: ''", "token: '', tokenFile: t, client-key: /k").unwrap();
        assert_eq!(found.server().unwrap(), "https://api:6443/x");
        assert_eq!((found.cluster.proxy_url, found.user.token), (None, None));
        assert_eq!(found.user.token_file, Some(found.path.with_file_name("t")));
        assert_eq!(found.user.client_key, Some("/k".into()));
    }

    #[test]
    fn no_secret_goes_to_a_plain_server() {
        assert_eq!(read("server: 'http://api'", "token: secret").unwrap().user.token, None);
    }

    #[test]
    fn refusals_name_the_field() {
        for (cluster, user, wanted) in [
            ("", "", "server: \"\" is not a URL"),
            ("server: [a]", "", "line 3: clusters[1].cluster.server: invalid type"),
            ("server: a", "auth-provider: {name: oidc}", "line 4: users[0].user.auth-provider: keelet does not"),
            ("server: a", "exec: {command: c, apiVersion: v1}", "line 4: users[0].user.exec.apiVersion: unknown"),
            ("server: a", "exec: {interactiveMode: Always}", "line 4: users[0].user.exec.interactiveMode: unknown"),
        ] {
            let refusal = read(cluster, user).err().unwrap().to_string();
            assert!(refusal.contains(wanted), "{refusal}");
        }
    }
}
