//! Users by their client certificates.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::x509::AttributeTypeAndValue;

use super::User;
use crate::cluster::credentials;
use crate::config::Error;
use crate::host::crypto;
use crate::server::reloaded::Reloaded;

pub struct Authorities(Reloaded<Arc<dyn ClientCertVerifier>, 1>);

impl Authorities {
    /// `None` if no file is named.
    pub fn load(path: &Path) -> Result<Option<Self>, Error> {
        (!path.as_os_str().is_empty()).then(|| Reloaded::new([path.to_owned()], verifier).map(Self)).transpose()
    }

    /// The common name is the user, and the organisations are the groups. `None` for an empty chain.
    pub(super) fn identify(&self, chain: &[CertificateDer]) -> Option<Result<User, String>> {
        let (own, intermediates) = chain.split_first()?;
        let verified = self.0.get().verify_client_cert(own, intermediates, UnixTime::now());
        Some(verified.map_err(|error| error.to_string()).and_then(|_| subject_of(own)))
    }
}

fn verifier([path]: &[PathBuf; 1]) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in credentials::certificates(path)? {
        roots.add(certificate).map_err(|error| Error::new(path.display(), error))?;
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), crypto::provider());
    verifier.build().map_err(|error| Error::new(path.display(), error))
}

fn subject_of(certificate: &CertificateDer) -> Result<User, String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|error| error.to_string())?;
    let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
    let username = parsed.subject().iter_common_name().last().and_then(text).filter(|name| !name.is_empty());
    Ok(User {
        username: username.ok_or("the certificate has no common name")?,
        groups: parsed.subject().iter_organization().filter_map(text).collect(),
        ..User::default()
    })
}
