//! Authentication by client certificate, against the CA bundle in `authentication.x509.clientCAFile`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_config::Error;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::error::X509Error;
use x509_parser::x509::AttributeTypeAndValue;

use super::user::UserInfo;
use crate::client::credentials;
use crate::server::file_reloader::FileReloader;
use crate::transport::tls;
use crate::transport::tls::chain;
use crate::transport::tls::chain::Role;

/// Why a client certificate names no user.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error(transparent)]
    Untrusted(rustls::Error),
    #[error(transparent)]
    Malformed(#[from] x509_parser::nom::Err<X509Error>),
    #[error("the certificate has no common name")]
    NoCommonName,
}

/// Verifies client certificates. The CA bundle is loaded again when its file changes.
pub struct X509Authenticator(FileReloader<Arc<Verifier>, 1>);

struct Verifier {
    webpki: Arc<dyn ClientCertVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl X509Authenticator {
    /// Returns `None` if no file is named.
    pub fn load(path: &Path) -> Result<Option<Self>, Error> {
        (!path.as_os_str().is_empty())
            .then(|| FileReloader::new([path.to_owned()], load_verifier).map(Self))
            .transpose()
    }

    /// The common name is the user, and the organisations are the groups. Returns `None` for an empty chain.
    pub fn authenticate(&self, presented: &[CertificateDer]) -> Option<Result<UserInfo, CertificateError>> {
        let (leaf, intermediates) = presented.split_first()?;
        let verifier = self.0.get();
        let now = UnixTime::now();
        // webpki refuses some chains that the kubelet accepts, so those are verified again by the rules of Go.
        let go_accepts = || chain::is_trusted(&Vec::from_iter(presented), &verifier.roots, Role::Client, now);
        Some(match verifier.webpki.verify_client_cert(leaf, intermediates, now) {
            Err(error) if !go_accepts() => Err(CertificateError::Untrusted(error)),
            _ => user_of(leaf),
        })
    }
}

fn load_verifier([path]: &[PathBuf; 1]) -> Result<Arc<Verifier>, Error> {
    let roots = credentials::certificates(path)?;
    let mut store = RootCertStore::empty();
    for certificate in &roots {
        store.add(certificate.clone()).map_err(|error| Error::new(path.display(), error))?;
    }
    let webpki = WebPkiClientVerifier::builder_with_provider(Arc::new(store), tls::provider()).build();
    Ok(Arc::new(Verifier { webpki: webpki.map_err(|error| Error::new(path.display(), error))?, roots }))
}

fn user_of(certificate: &CertificateDer) -> Result<UserInfo, CertificateError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
    let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
    let username = parsed.subject().iter_common_name().last().and_then(text).filter(|name| !name.is_empty());
    Ok(UserInfo {
        username: username.ok_or(CertificateError::NoCommonName)?,
        groups: parsed.subject().iter_organization().filter_map(text).collect(),
        ..UserInfo::default()
    })
}
