//! Reads certificates and private keys from PEM, and computes when a certificate is due for rotation.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Error;
use keelet_model::document;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;
use x509_parser::nom;
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate, X509Error};

use crate::transport::tls;

/// Why PEM text does not give a usable certificate or key.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error(transparent)]
    Malformed(#[from] pem::Error),
    #[error("there is no PEM certificate")]
    NoCertificate,
    #[error("there is no unencrypted PEM private key")]
    NoPrivateKey,
    #[error(transparent)]
    UnsupportedKey(#[from] rustls::Error),
    #[error("bad certificate: {0}")]
    BadCertificate(nom::Err<X509Error>),
    #[error("the private key does not go with the certificate")]
    KeyMismatch,
}

/// A certificate chain with its private key. Two are equal if their chains are.
#[derive(Clone, Debug)]
pub struct Identity {
    pub pair: Arc<CertifiedKey>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The DNS names and IP addresses among its subject alternative names.
    pub hosts: Vec<String>,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.pair.cert == other.pair.cert
    }
}

impl Identity {
    pub fn read(certificate: &Path, key: &Path) -> Result<Self, Error> {
        Self::from_pem(&read_pem(certificate)?, &read_pem(key)?).map_err(|problem| match certificate == key {
            true => Error::new(key.display(), problem),
            false => Error::new(format!("{} and {}", certificate.display(), key.display()), problem),
        })
    }

    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, PemError> {
        let chain = chain(certificate)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| PemError::NoPrivateKey)?;
        let key = tls::provider().key_provider.load_private_key(key)?;
        let (_, leaf) = X509Certificate::from_der(&chain[0]).map_err(PemError::BadCertificate)?;
        // rustls has this check too, but not for the version 1 certificates that OpenSSL makes and Go accepts.
        if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
            return Err(PemError::KeyMismatch);
        }
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let not_before = time(leaf.validity.not_before);
        let not_after = time(leaf.validity.not_after);
        let names = leaf.subject_alternative_name().ok().flatten();
        let hosts = names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect();
        Ok(Self { pair: Arc::new(CertifiedKey::new(chain, key)), not_before, not_after, hosts })
    }

    /// Returns `None` once the certificate has expired.
    pub fn time_left(&self, now: Timestamp) -> Option<Duration> {
        self.not_after.duration_since(now).try_into().ok()
    }

    /// The time until 70% to 90% of the lifetime has passed, as `jitter` goes from 0 to 1. The jitter keeps a cluster's
    /// nodes from rotating all at once.
    pub fn time_until_renewal(&self, jitter: f64, now: Timestamp) -> Duration {
        let lifetime = self.not_after.duration_since(self.not_before);
        (lifetime.mul_f64(0.7 + 0.2 * jitter) - now.duration_since(self.not_before)).try_into().unwrap_or_default()
    }
}

fn host(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.into()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(std::net::Ipv4Addr::new(a, b, c, d).to_string()),
        GeneralName::IPAddress(bytes) => Some(std::net::Ipv6Addr::from_octets(bytes.try_into().ok()?).to_string()),
        _ => None,
    }
}

/// Reads the certificates in a PEM file, and fails if there is none.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    chain(&read_pem(path)?).map_err(|problem| Error::new(path.display(), problem))
}

pub(super) fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    Some(found).filter(|all| !all.is_empty()).ok_or(PemError::NoCertificate)
}

pub(super) fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let text = document::read_bytes(path).and_then(|bytes| document::text(&bytes));
    text.map(String::into_bytes).map_err(|error| Error::new(path.display(), error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (String, String) {
        let mut subject = rcgen::CertificateParams::new(["n", "192.0.2.1", "fd00::1"].map(String::from)).unwrap();
        subject.not_before = rcgen::date_time_ymd(2030, 1, 1);
        subject.not_after = rcgen::date_time_ymd(2030, 1, 11);
        let key = rcgen::KeyPair::generate().unwrap();
        (subject.self_signed(&key).unwrap().pem(), key.serialize_pem())
    }

    #[test]
    fn renewal_falls_between_70_and_90_percent_of_the_life() {
        let (certificate, key) = sample();
        let identity = Identity::from_pem(certificate.as_bytes(), key.as_bytes()).unwrap();
        assert_eq!(identity.hosts, ["n", "192.0.2.1", "fd00::1"]);
        let day = |number: u32| format!("2030-01-{number:02}T00:00:00Z").parse().unwrap();
        let days_to_wait =
            |jitter, today| (identity.time_until_renewal(jitter, day(today)).as_secs_f64() / 86400.0).round();
        assert_eq!(
            [days_to_wait(0.0, 1), days_to_wait(1.0, 1), days_to_wait(0.5, 7), days_to_wait(1.0, 20)],
            [7., 9., 2., 0.]
        );
        assert_eq!([10, 12].map(|today| identity.time_left(day(today)).is_some()), [true, false]);
    }

    #[test]
    fn a_foreign_key_is_refused() {
        let refusal = Identity::from_pem(sample().0.as_bytes(), sample().1.as_bytes()).unwrap_err();
        assert_eq!(refusal.to_string(), "the private key does not go with the certificate");
    }
}
