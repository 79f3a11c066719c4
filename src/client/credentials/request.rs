//! Asking the cluster for a certificate, through a CertificateSigningRequest.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelet_host::blocking;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use tokio::time::timeout;
use tower::BoxError;
use tracing::info;

use super::Identity;
use super::store::Store;
use crate::client::ApiClient;
use crate::client::watch::{Change, Watch};
use crate::flow_control::BackOff;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Between requests that fail, each of which may leave an object behind.
pub const BACK_OFF: BackOff = BackOff::new(Duration::from_secs(1), Duration::from_secs(32));

pub enum Purpose {
    Client,
    /// Under these DNS names and addresses.
    Serving(Vec<String>),
}

/// Makes a key, has it signed, and stores the two.
pub async fn issue(api: &ApiClient, node_name: &str, purpose: Purpose, store: &Store) -> Result<Identity, BoxError> {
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
    let created: Value = api.create(REQUESTS, &json!({"metadata": {"generateName": "csr-"}, "spec": spec})).await?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();

    info!(request = name, signer, "waiting for a certificate request to be approved");
    let outcome = timeout(APPROVAL_TIMEOUT, certificate_of(api, name)).await;
    let outcome = outcome.unwrap_or_else(|_| Err("was not approved and signed within 15 minutes".into()));
    let certificate = outcome.map_err(|problem| format!("the CertificateSigningRequest {name} {problem}"))?;
    let pem = [BASE64_STANDARD.decode(certificate)?, key.serialize_pem().into()].concat();
    let identity = Identity::from_pem(&pem, &pem)?;
    let store = store.clone();
    blocking(move || store.save(&pem)).await?;
    info!(signer, expires = %identity.not_after, "got a certificate");
    Ok(identity)
}

async fn certificate_of(api: &ApiClient, name: &str) -> Result<String, String> {
    let mut watch = Watch::<Value>::new(api.clone(), REQUESTS, &format!("metadata.name={name}"));
    loop {
        let request = match watch.next().await {
            Change::Listed(mut all) => all.pop(),
            Change::Applied(request) => Some(request),
            Change::Deleted(_) => None,
        };
        let status = &request.ok_or("was deleted")?["status"];
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        if let Some(end) = conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed") {
            return Err(format!("is marked {}: {}", end["type"], end["message"]));
        }
        if let Some(certificate) = status["certificate"].as_str() {
            return Ok(certificate.into());
        }
    }
}
