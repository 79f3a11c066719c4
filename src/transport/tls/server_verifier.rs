//! Verifies the certificates of TLS servers.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{VerifierBuilderError, WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::chain::Role;
use super::{chain, provider};

/// Accepts a server whose certificate chains to one of the roots, by webpki's rules or else by Go's.
#[derive(Debug)]
pub struct RootVerifier {
    webpki: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl RootVerifier {
    pub fn new(roots: Vec<CertificateDer<'static>>) -> Result<Self, VerifierBuilderError> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.clone());
        let webpki = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build()?;
        Ok(Self { webpki, roots })
    }
}

impl ServerCertVerifier for RootVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.webpki.verify_server_cert(leaf, intermediates, name, ocsp, now).or_else(|error| {
            let presented: Vec<_> = [leaf].into_iter().chain(intermediates).collect();
            if !chain::is_trusted(&presented, &self.roots, Role::Server, now) {
                return Err(error);
            }
            verify_server_name(&leaf.try_into()?, name).map(|()| ServerCertVerified::assertion())
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

/// Accepts every server.
#[derive(Debug)]
pub struct InsecureVerifier;

impl ServerCertVerifier for InsecureVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_may_be_its_own_authority_but_only_for_its_own_name() {
        let mut fields = rcgen::CertificateParams::new(["api".to_owned()]).unwrap();
        fields.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let [leaf, other] = [(); 2].map(|()| fields.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap());
        let verifier = RootVerifier::new(vec![leaf.der().clone()]).unwrap();
        let passes = |shown: &rcgen::Certificate, name: &str| {
            verifier.verify_server_cert(shown.der(), &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
        };
        assert_eq!([passes(&leaf, "api"), passes(&leaf, "www"), passes(&other, "api")], [true, false, false]);
    }
}
