//! Which servers a TLS client trusts.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{VerifierBuilderError, WantsClientCert, WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::chain::Role;
use super::{chain, client, provider};

type Builder = ConfigBuilder<ClientConfig, WantsClientCert>;

pub fn trusting(roots: Vec<CertificateDer<'static>>) -> Result<Builder, VerifierBuilderError> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.clone());
    let webpki = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build()?;
    Ok(client().dangerous().with_custom_certificate_verifier(Arc::new(IssuedBy { webpki, roots })))
}

pub fn trusting_any_server() -> Builder {
    client().dangerous().with_custom_certificate_verifier(Arc::new(AnyServer))
}

#[derive(Debug)]
struct IssuedBy {
    webpki: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for IssuedBy {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.webpki.verify_server_cert(own, others, name, ocsp, now).or_else(|refusal| {
            let presented: Vec<_> = [own].into_iter().chain(others).collect();
            if !chain::is_trusted(&presented, &self.roots, Role::Server, now) {
                return Err(refusal);
            }
            verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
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

#[derive(Debug)]
pub struct AnyServer;

impl ServerCertVerifier for AnyServer {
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
        let [own, other] = [(); 2].map(|()| fields.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap());
        let mut store = RootCertStore::empty();
        store.add(own.der().clone()).unwrap();
        let webpki = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build().unwrap();
        let verifier = IssuedBy { webpki, roots: vec![own.der().clone()] };
        let passes = |shown: &rcgen::Certificate, name: &str| {
            verifier.verify_server_cert(shown.der(), &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
        };
        assert_eq!([passes(&own, "api"), passes(&own, "www"), passes(&other, "api")], [true, false, false]);
    }
}
