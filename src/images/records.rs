//! The files that say which credentials have pulled an image. They are the kubelet's, in `ROOT/image_manager`.
//!
//! All functions that take a path block.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keelet_host::{IoContext, files, if_present};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Kubernetes 1.34 reads only this version, and later releases convert it.
const API_VERSION: &str = "kubelet.config.k8s.io/v1alpha1";
const FILE_PREFIX: &str = "sha256-";
const DRAFT_EXTENSION: &str = "tmp";
/// Namespaces come and go, each with its copy of one Secret. Beyond this many, the copies are known by their hash.
const MAX_SECRETS: usize = 100;

/// Names a Secret or a ServiceAccount.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Coordinates {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PullSecret {
    #[serde(flatten)]
    pub secret: Coordinates,
    pub credential_hash: String,
}

/// Whose credentials a pull uses.
#[derive(Clone, Debug, PartialEq)]
pub enum CredentialSource {
    /// None, or those that every pod of the node gets.
    Node,
    Secret(PullSecret),
    ServiceAccount(Coordinates),
}

/// Who has pulled an image from one repository.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PullCredentials {
    kubernetes_secrets: Vec<PullSecret>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kubernetes_service_accounts: Vec<Coordinates>,
    node_pods_accessible: bool,
}

impl PullCredentials {
    pub fn has_service_accounts(&self) -> bool {
        !self.kubernetes_service_accounts.is_empty()
    }

    /// A Secret counts if it is one that has pulled the image, even after its rotation, or holds the same login.
    pub fn admits(&self, source: &CredentialSource) -> bool {
        self.node_pods_accessible
            || match source {
                CredentialSource::Node => false,
                CredentialSource::ServiceAccount(account) => self.kubernetes_service_accounts.contains(account),
                CredentialSource::Secret(given) => self
                    .kubernetes_secrets
                    .iter()
                    .any(|known| known.secret == given.secret || known.credential_hash == given.credential_hash),
            }
    }

    fn add(&mut self, source: CredentialSource) {
        let has_room = self.kubernetes_secrets.len() < MAX_SECRETS || !self.admits(&source);
        match source {
            _ if self.node_pods_accessible => {}
            CredentialSource::Node => *self = Self { node_pods_accessible: true, ..Self::default() },
            CredentialSource::ServiceAccount(account) => {
                if !self.kubernetes_service_accounts.contains(&account) {
                    self.kubernetes_service_accounts.push(account);
                }
            }
            CredentialSource::Secret(given) => {
                match self.kubernetes_secrets.iter_mut().find(|known| known.secret == given.secret) {
                    Some(known) => *known = given,
                    None if has_room => self.kubernetes_secrets.push(given),
                    None => {}
                }
            }
        }
    }
}

/// An ImagePulledRecord. One without credentials makes every pod prove its own.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PulledRecord {
    /// The runtime's id of the image.
    pub image_ref: String,
    /// Keyed by repository.
    pub credential_mapping: BTreeMap<String, PullCredentials>,
}

/// An ImagePullIntent. It marks a pull that has begun, so that a crash does not make its image look preloaded.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct PullIntent {
    image: String,
}

#[derive(Clone)]
pub struct Records {
    pulling: PathBuf,
    pulled: PathBuf,
}

impl Records {
    pub fn new(root_dir: &Path) -> Self {
        let dir = root_dir.join("image_manager");
        Self { pulling: dir.join("pulling"), pulled: dir.join("pulled") }
    }

    /// The image names of all pulls that have begun and not ended.
    pub fn intents(&self) -> io::Result<Vec<String>> {
        Ok(read_all::<PullIntent>(&self.pulling)?.into_iter().map(|intent| intent.image).collect())
    }

    pub fn write_intent(&self, image: &str) -> io::Result<()> {
        write(&self.pulling, image, "ImagePullIntent", json!(PullIntent { image: image.into() }))
    }

    pub fn remove_intent(&self, image: &str) -> io::Result<()> {
        files::remove_file(&file_of(&self.pulling, image))
    }

    /// The ids of the images that have a record.
    pub fn pulled_images(&self) -> io::Result<Vec<String>> {
        Ok(read_all::<PulledRecord>(&self.pulled)?.into_iter().map(|record| record.image_ref).collect())
    }

    pub fn pulled(&self, image_id: &str) -> io::Result<Option<PulledRecord>> {
        read(&file_of(&self.pulled, image_id))
    }

    /// Records that the node has pulled an image and, if it is known, from which repository and for whom.
    pub fn add_pulled(&self, image_id: &str, by: Option<(String, CredentialSource)>) -> io::Result<()> {
        let old = self.pulled(image_id)?;
        let mut record = PulledRecord { image_ref: image_id.into(), ..old.clone().unwrap_or_default() };
        if let Some((repository, source)) = by {
            record.credential_mapping.entry(repository).or_default().add(source);
        }
        if old.as_ref() == Some(&record) {
            return Ok(());
        }
        let mut fields = json!(record);
        fields["lastUpdatedTime"] = format!("{:.0}", Timestamp::now()).into();
        write(&self.pulled, image_id, "ImagePulledRecord", fields)
    }

    pub fn remove_pulled(&self, image_id: &str) -> io::Result<()> {
        files::remove_file(&file_of(&self.pulled, image_id))
    }
}

fn file_of(dir: &Path, key: &str) -> PathBuf {
    dir.join(format!("{FILE_PREFIX}{}", hex::encode(digest(&SHA256, key.as_bytes()))))
}

/// A damaged file reads as an empty one. For a record, that admits nobody until the next pull rewrites it.
fn read<T: DeserializeOwned + Default>(file: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = if_present(std::fs::read(file)).on("read", file)? else { return Ok(None) };
    let mut json = serde_json::from_slice(&bytes).unwrap_or_default();
    keelet_model::document::drop_nulls(&mut json);
    Ok(Some(serde_json::from_value(json).unwrap_or_default()))
}

fn read_all<T: DeserializeOwned + Default>(dir: &Path) -> io::Result<Vec<T>> {
    let is_record = |name: &&String| name.starts_with(FILE_PREFIX) && !name.ends_with(DRAFT_EXTENSION);
    files::names_in(dir)?.iter().filter(is_record).filter_map(|name| read(&dir.join(name)).transpose()).collect()
}

fn write(dir: &Path, key: &str, kind: &str, mut fields: Value) -> io::Result<()> {
    fields["apiVersion"] = API_VERSION.into();
    fields["kind"] = kind.into();
    let file = file_of(dir, key);
    // The kubelet skips drafts by this extension.
    let draft = file.with_added_extension(DRAFT_EXTENSION);
    files::make_dirs(dir, 0o700)?;
    files::write(&draft, fields.to_string().as_bytes(), 0o600)?.sync_all().on("sync", &draft)?;
    files::rename_durably(&draft, &file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> Coordinates {
        Coordinates { uid: format!("{name}-uid"), namespace: "ns".into(), name: name.into() }
    }

    fn secret(name: &str, hash: &str) -> CredentialSource {
        CredentialSource::Secret(PullSecret { secret: named(name), credential_hash: hash.into() })
    }

    #[test]
    fn a_secret_is_known_by_its_name_or_its_login() {
        let mut known = PullCredentials::default();
        known.add(secret("a", "1"));
        known.add(CredentialSource::ServiceAccount(named("builder")));
        assert!(known.admits(&secret("a", "2")) && known.admits(&secret("b", "1")));
        assert!(known.admits(&CredentialSource::ServiceAccount(named("builder"))));
        for stranger in [secret("b", "2"), CredentialSource::ServiceAccount(named("a")), CredentialSource::Node] {
            assert!(!known.admits(&stranger), "{stranger:?}");
        }
        known.add(secret("a", "2"));
        assert!(!known.admits(&secret("b", "1")), "a login that was rotated away no longer counts");
        known.add(CredentialSource::Node);
        assert!(known.admits(&secret("b", "1")) && known.admits(&CredentialSource::Node));
    }

    #[test]
    fn copies_of_one_login_do_not_grow_a_record_without_end() {
        let mut known = PullCredentials::default();
        (0..300).for_each(|index| known.add(secret(&index.to_string(), "same")));
        known.add(secret("other", "new"));
        assert_eq!(known.kubernetes_secrets.len(), MAX_SECRETS + 1);
    }

    #[test]
    fn the_kubelets_records_are_read_and_a_damaged_one_admits_nobody() {
        let dir = tempfile::tempdir().unwrap();
        let records = Records::new(dir.path());
        assert_eq!(records.pulled("id").unwrap(), None);
        records.add_pulled("id", Some(("r/a".into(), secret("a", "1")))).unwrap();
        assert!(records.pulled("id").unwrap().unwrap().credential_mapping["r/a"].admits(&secret("a", "1")));

        let file = file_of(&records.pulled, "id");
        let mapping = json!({"r/a": {"kubernetesSecrets": null, "nodePodsAccessible": true}});
        std::fs::write(&file, json!({"imageRef": "id", "credentialMapping": mapping}).to_string()).unwrap();
        assert!(records.pulled("id").unwrap().unwrap().credential_mapping["r/a"].admits(&CredentialSource::Node));
        std::fs::write(&file, "{\"imageRef").unwrap();
        assert_eq!(records.pulled("id").unwrap(), Some(PulledRecord::default()));
    }
}
