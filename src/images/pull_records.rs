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
const TEMP_EXTENSION: &str = "tmp";
/// Namespaces come and go, each with its copy of one Secret. Beyond this many, a further copy is not listed, and is
/// recognised by the hash of its credentials.
const MAX_SECRETS: usize = 100;

/// Names a Secret or a ServiceAccount.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Coordinates {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

/// A Secret that has pulled an image, with the hash of the credentials that it held then.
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
    /// The pull is anonymous, or uses credentials that every pod of the node gets.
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

    /// A Secret is allowed if it has pulled the image, even with credentials that were rotated since, or if it holds
    /// the same credentials as one that has.
    pub fn allows(&self, source: &CredentialSource) -> bool {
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
        let has_room = self.kubernetes_secrets.len() < MAX_SECRETS || !self.allows(&source);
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

/// An ImagePulledRecord. If it has no credentials, every pod has to pull the image with its own.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PulledRecord {
    /// The runtime's id of the image.
    pub image_ref: String,
    /// Who has pulled the image, keyed by repository.
    pub credential_mapping: BTreeMap<String, PullCredentials>,
}

/// An ImagePullIntent. It marks a pull that has begun, so that a crash does not make its image look preloaded.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct PullIntent {
    image: String,
}

/// The directories of the intents and of the pulled records. A file is named by the SHA-256 of its key.
#[derive(Clone)]
pub struct PullRecords {
    pulling: PathBuf,
    pulled: PathBuf,
}

impl PullRecords {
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

/// A damaged file reads as an empty one. Such a record allows nobody until the next pull rewrites it.
fn read<T: DeserializeOwned + Default>(file: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = if_present(std::fs::read(file)).on("read", file)? else { return Ok(None) };
    let mut json = serde_json::from_slice(&bytes).unwrap_or_default();
    keelet_model::document::drop_nulls(&mut json);
    Ok(Some(serde_json::from_value(json).unwrap_or_default()))
}

fn read_all<T: DeserializeOwned + Default>(dir: &Path) -> io::Result<Vec<T>> {
    let is_record = |name: &&String| name.starts_with(FILE_PREFIX) && !name.ends_with(TEMP_EXTENSION);
    files::names_in(dir)?.iter().filter(is_record).filter_map(|name| read(&dir.join(name)).transpose()).collect()
}

fn write(dir: &Path, key: &str, kind: &str, mut fields: Value) -> io::Result<()> {
    fields["apiVersion"] = API_VERSION.into();
    fields["kind"] = kind.into();
    let file = file_of(dir, key);
    // The kubelet skips unfinished files by this extension.
    let temp_file = file.with_added_extension(TEMP_EXTENSION);
    files::make_dirs(dir, 0o700)?;
    files::write(&temp_file, fields.to_string().as_bytes(), 0o600)?.sync_all().on("sync", &temp_file)?;
    files::rename_durably(&temp_file, &file)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn named(name: &str) -> Coordinates {
        Coordinates { uid: format!("{name}-uid"), namespace: "ns".into(), name: name.into() }
    }

    fn secret(name: &str, hash: &str) -> CredentialSource {
        CredentialSource::Secret(PullSecret { secret: named(name), credential_hash: hash.into() })
    }

    #[test]
    fn a_secret_is_known_by_its_name_or_its_credentials() {
        let mut known = PullCredentials::default();
        known.add(secret("a", "1"));
        known.add(CredentialSource::ServiceAccount(named("builder")));
        assert!(known.allows(&secret("a", "2")) && known.allows(&secret("b", "1")));
        assert!(known.allows(&CredentialSource::ServiceAccount(named("builder"))));
        for unknown in [secret("b", "2"), CredentialSource::ServiceAccount(named("a")), CredentialSource::Node] {
            assert!(!known.allows(&unknown), "{unknown:?}");
        }
        known.add(secret("a", "2"));
        assert!(!known.allows(&secret("b", "1")), "credentials that were rotated away no longer count");
        known.add(CredentialSource::Node);
        assert!(known.allows(&secret("b", "1")) && known.allows(&CredentialSource::Node));
    }

    #[test]
    fn copies_of_one_secret_do_not_grow_a_record_without_end() {
        let mut known = PullCredentials::default();
        (0..300).for_each(|index| known.add(secret(&index.to_string(), "same")));
        known.add(secret("other", "new"));
        assert_eq!(known.kubernetes_secrets.len(), MAX_SECRETS + 1);
    }

    #[test]
    fn the_kubelets_records_are_read_and_a_damaged_one_allows_nobody() {
        let dir = tempfile::tempdir().unwrap();
        let records = PullRecords::new(dir.path());
        assert_eq!(records.pulled("id").unwrap(), None);
        records.add_pulled("id", Some(("r/a".into(), secret("a", "1")))).unwrap();
        assert!(records.pulled("id").unwrap().unwrap().credential_mapping["r/a"].allows(&secret("a", "1")));

        let file = file_of(&records.pulled, "id");
        let mapping = json!({"r/a": {"kubernetesSecrets": null, "nodePodsAccessible": true}});
        std::fs::write(&file, json!({"imageRef": "id", "credentialMapping": mapping}).to_string()).unwrap();
        assert!(records.pulled("id").unwrap().unwrap().credential_mapping["r/a"].allows(&CredentialSource::Node));
        std::fs::write(&file, "{\"imageRef").unwrap();
        assert_eq!(records.pulled("id").unwrap(), Some(PulledRecord::default()));
    }

    /// Overwrites some bytes, each at a position that wraps around.
    fn mutated(mut bytes: Vec<u8>, edits: &[(usize, u8)]) -> Vec<u8> {
        let length = bytes.len();
        edits.iter().for_each(|(position, byte)| bytes[position % length] = *byte);
        bytes
    }

    fn sources() -> impl Strategy<Value = CredentialSource> {
        prop_oneof![
            ("[a-c]", "[1-3]").prop_map(|(name, hash)| secret(&name, &hash)),
            "[a-c]".prop_map(|name| CredentialSource::ServiceAccount(named(&name))),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(12),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_a_record_allows_who_has_pulled_and_nobody_else(
            pulls in vec(sources(), 1..12),
            image_ref in any::<String>(),
        ) {
            let mut known = PullCredentials::default();
            pulls.iter().for_each(|source| known.add(source.clone()));
            prop_assert!(pulls.iter().all(|source| known.allows(source)));
            let others = [secret("z", "9"), CredentialSource::ServiceAccount(named("z")), CredentialSource::Node];
            prop_assert!(!others.iter().any(|source| known.allows(source)));

            let record = PulledRecord { image_ref, credential_mapping: [("r/a".into(), known)].into() };
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, json!(record).to_string()).unwrap();
            prop_assert_eq!(read(file.path()).unwrap(), Some(record));
        }

        #[test]
        fn fuzz_a_damaged_record_neither_looks_preloaded_nor_opens_its_image(
            source in sources(),
            edits in vec((any::<usize>(), 0..128u8), 1..4),
            arbitrary in vec(any::<u8>(), 0..64),
        ) {
            let mut record = PulledRecord::default();
            record.credential_mapping.entry("r/a".into()).or_default().add(source);
            let file = tempfile::NamedTempFile::new().unwrap();
            for bytes in [mutated(json!(record).to_string().into(), &edits), arbitrary] {
                std::fs::write(&file, bytes).unwrap();
                let damaged: PulledRecord = read(file.path()).unwrap().expect("the file exists");
                for known in damaged.credential_mapping.values() {
                    prop_assert!(!known.allows(&CredentialSource::Node) && !known.allows(&secret("zzzz", "9999")));
                }
            }
        }
    }
}
