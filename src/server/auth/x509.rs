//! Users by their client certificates.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_config::Error;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::x509::AttributeTypeAndValue;

use super::User;
use crate::client::credentials;
use crate::server::reloaded::Reloaded;
use crate::transport::tls;
use crate::transport::tls::chain;
use crate::transport::tls::chain::Role;

pub struct Authorities(Reloaded<Arc<Verifier>, 1>);

struct Verifier {
    webpki: Arc<dyn ClientCertVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl Authorities {
    /// `None` if no file is named.
    pub fn load(path: &Path) -> Result<Option<Self>, Error> {
        (!path.as_os_str().is_empty()).then(|| Reloaded::new([path.to_owned()], verifier).map(Self)).transpose()
    }

    /// The common name is the user, and the organisations are the groups. `None` for an empty chain.
    pub(super) fn identify(&self, presented: &[CertificateDer]) -> Option<Result<User, String>> {
        let (own, intermediates) = presented.split_first()?;
        let verifier = self.0.get();
        let now = UnixTime::now();
        let go_accepts = || chain::is_trusted(&Vec::from_iter(presented), &verifier.roots, Role::Client, now);
        Some(match verifier.webpki.verify_client_cert(own, intermediates, now) {
            Err(refusal) if !go_accepts() => Err(refusal.to_string()),
            _ => subject_of(own),
        })
    }
}

fn verifier([path]: &[PathBuf; 1]) -> Result<Arc<Verifier>, Error> {
    let roots = credentials::certificates(path)?;
    let mut store = RootCertStore::empty();
    for certificate in &roots {
        store.add(certificate.clone()).map_err(|error| Error::new(path.display(), error))?;
    }
    let webpki = WebPkiClientVerifier::builder_with_provider(Arc::new(store), tls::provider()).build();
    Ok(Arc::new(Verifier { webpki: webpki.map_err(|error| Error::new(path.display(), error))?, roots }))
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
