//! Reads Docker's two file formats for registry credentials.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use keelet_model::document;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// The format of `config.json`, which has the entries under `auths`.
    Current,
    /// The format of `.dockercfg`, which has the entries at the top.
    Legacy,
}

/// Why a Docker config cannot be used. A parser's own message could quote a password, so no variant holds one.
#[derive(Debug, thiserror::Error)]
pub enum DockerConfigError {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("it is not a JSON object")]
    NotAnObject,
    #[error("it does not have the form of a Docker config")]
    WrongForm,
    #[error("the auth of {registry} is not username:password in base64")]
    InvalidAuth { registry: String },
}

/// The credentials for one registry. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DockerConfigEntry {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub password: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    email: String,
    /// `username:password` in base64. It takes precedence over those two fields.
    #[serde(skip_serializing)]
    auth: String,
}

impl DockerConfigEntry {
    /// Replaces the user name and the password with those in `auth`, if it is set.
    pub fn decode_auth(&mut self, registry: &str) -> Result<(), DockerConfigError> {
        if self.auth.is_empty() {
            return Ok(());
        }
        let encoded: String = self.auth.chars().filter(|c| !c.is_whitespace() && *c != '=').collect();
        let bytes = BASE64_STANDARD_NO_PAD.decode(encoded).unwrap_or_default();
        let text = String::from_utf8(bytes).unwrap_or_default();
        let (username, password) =
            text.split_once(':').ok_or_else(|| DockerConfigError::InvalidAuth { registry: registry.into() })?;
        self.username = username.into();
        self.password = password.into();
        Ok(())
    }

    /// The hash by which the kubelet's pull records know these credentials. It is taken of JSON as Go writes it.
    pub fn hash(&self) -> String {
        let mut json = serde_json::to_string(self).unwrap_or_default();
        for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
            json = json.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
        }
        hex::encode(digest(&SHA256, json.as_bytes()))
    }
}

/// Returns the entries of a config, keyed by registry as the file spells it.
pub fn parse(bytes: &[u8], format: Format) -> Result<BTreeMap<String, DockerConfigEntry>, DockerConfigError> {
    let json = document::text(bytes).ok().and_then(|text| text.parse::<Value>().ok());
    let mut json = json.filter(Value::is_object).ok_or(DockerConfigError::NotAnObject)?;
    document::drop_nulls(&mut json);
    let mut entries = match format {
        Format::Current => {
            lower_keys(&mut json);
            json["auths"].take()
        }
        Format::Legacy => json,
    };
    entries.as_object_mut().into_iter().flat_map(|entries| entries.values_mut()).for_each(lower_keys);
    let entries = Option::deserialize(entries).map_err(|_| DockerConfigError::WrongForm)?;
    Ok(entries.unwrap_or_default())
}

/// Go matches the names of fields without regard to case, so tools write `Username` and `Auths` too.
fn lower_keys(object: &mut Value) {
    if let Value::Object(fields) = object {
        *fields = std::mem::take(fields).into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_hashed_as_the_kubelet_hashes_it() {
        let entry =
            DockerConfigEntry { username: "u".into(), password: "a&b".into(), email: "e".into(), auth: "x".into() };
        let as_go_writes_it = br#"{"username":"u","password":"a\u0026b","email":"e"}"#;
        assert_eq!(entry.hash(), hex::encode(digest(&SHA256, as_go_writes_it)));
    }
}
