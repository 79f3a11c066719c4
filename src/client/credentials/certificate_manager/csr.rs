//! Gets a certificate from the cluster through a CertificateSigningRequest.

use std::io;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use keelet_host::blocking;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::info;

use super::store::Store;
use crate::client::credentials::identity::{Identity, PemError};
use crate::client::reflector::Reflector;
use crate::client::{self, ApiClient, resource_path};
use crate::flow_control::BackOff;

const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The back-off between requests. It is slow, because each failed request may leave an object behind.
pub const BACK_OFF: BackOff = BackOff::new(Duration::from_secs(1), Duration::from_secs(32));

/// Why no certificate was issued.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Generate(#[from] rcgen::Error),
    #[error(transparent)]
    Create(#[from] client::Error),
    #[error("the CertificateSigningRequest {name} {reason}")]
    NotIssued { name: String, reason: NotIssued },
    #[error(transparent)]
    Decode(#[from] base64::DecodeError),
    #[error(transparent)]
    InvalidCertificate(#[from] PemError),
    #[error(transparent)]
    Save(#[from] io::Error),
}

/// How a CertificateSigningRequest ended without a certificate.
#[derive(Debug, thiserror::Error)]
pub enum NotIssued {
    #[error("was not approved and signed within 15 minutes")]
    TimedOut,
    #[error("was deleted")]
    Deleted,
    /// It has the condition `Denied` or `Failed`.
    #[error("is marked {}: {}", .0["type"], .0["message"])]
    Rejected(Value),
}

/// What a certificate is for, which decides its signer and its key usage.
pub enum Purpose {
    Client,
    /// A serving certificate for these DNS names and IP addresses.
    Serving(Vec<String>),
}

/// Generates a key, waits for its certificate, and saves both in the store.
pub async fn issue(api: &ApiClient, node_name: &str, purpose: Purpose, store: &Store) -> Result<Identity, Error> {
    let (signer, usage, hosts) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth", Vec::new()),
        Purpose::Serving(hosts) => ("kubernetes.io/kubelet-serving", "server auth", hosts),
    };
    let key = KeyPair::generate()?;
    let mut subject = CertificateParams::new(hosts)?;
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    subject.distinguished_name.push(DnType::CommonName, format!("system:node:{node_name}"));
    let request = BASE64_STANDARD.encode(subject.serialize_request(&key)?.pem()?);
    let spec = json!({"request": request, "signerName": signer, "usages": ["digital signature", usage]});
    let collection = resource_path::collection::<CertificateSigningRequest>();
    let created: Value = api.create(&collection, &json!({"metadata": {"generateName": "csr-"}, "spec": spec})).await?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();

    info!(request = name, signer, "waiting for a certificate request to be approved");
    let outcome = timeout(APPROVAL_TIMEOUT, wait_for_certificate(api, &collection, name)).await;
    let outcome = outcome.unwrap_or(Err(NotIssued::TimedOut));
    let certificate = outcome.map_err(|reason| Error::NotIssued { name: name.into(), reason })?;
    let pem = [BASE64_STANDARD.decode(certificate)?, key.serialize_pem().into()].concat();
    let identity = Identity::from_pem(&pem, &pem)?;
    let store = store.clone();
    blocking(move || store.save(&pem)).await?;
    info!(signer, expires = %identity.not_after, "got a certificate");
    Ok(identity)
}

/// Returns the request's `status.certificate`, which is in base64.
async fn wait_for_certificate(api: &ApiClient, collection: &str, name: &str) -> Result<String, NotIssued> {
    let mut reflector = Reflector::<Value>::new(api.clone(), collection, &format!("metadata.name={name}"));
    loop {
        let request = reflector.next().await.into_only_object();
        let status = &request.ok_or(NotIssued::Deleted)?["status"];
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        if let Some(end) = conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed") {
            return Err(NotIssued::Rejected(end.clone()));
        }
        if let Some(certificate) = status["certificate"].as_str() {
            return Ok(certificate.into());
        }
    }
}
