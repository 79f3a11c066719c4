//! Verifies that a certificate chain leads to a trusted root, by the rules of Go's `crypto/x509`.
//!
//! webpki refuses two forms that Go accepts and installers make: a version 1 certificate, and one that is marked as
//! an authority's but is used by a peer. This judges what webpki has refused.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, PeerMisbehaved};
use webpki::RawPublicKeyEntity;
use x509_parser::extensions::ParsedExtension;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use super::provider;

/// Bounds the signatures that a peer can make keelet check.
const MAX_INTERMEDIATES: usize = 8;

/// The peer's side of the connection, which its certificates' extended key usage must allow.
#[derive(Clone, Copy)]
pub enum Role {
    Client,
    Server,
}

/// Whether `chain`, which starts with the peer's own certificate, leads to one of `roots`. It checks no host name.
pub fn is_trusted(chain: &[&CertificateDer], roots: &[CertificateDer], role: Role, now: UnixTime) -> bool {
    let usable = |der| parse(der).filter(|certificate| is_usable(certificate, role, now));
    let Some((leaf, intermediates)) = chain.split_first() else { return false };
    let Some(mut current) = usable(leaf) else { return false };
    if roots.contains(leaf) {
        return true;
    }
    let roots: Vec<_> = roots.iter().filter_map(usable).collect();
    let mut intermediates: Vec<_> =
        intermediates.iter().take(MAX_INTERMEDIATES).filter_map(|der| usable(der)).collect();
    // Version 1 cannot say that it is an authority, so only the trusted file can vouch for that.
    intermediates.retain(|other| other.version() == X509Version::V3);
    for below in 0.. {
        if roots.iter().any(|root| has_issued(root, &current, below)) {
            return true;
        }
        let Some(issuer) = intermediates.iter().position(|other| has_issued(other, &current, below)) else { break };
        current = intermediates.swap_remove(issuer);
    }
    false
}

/// Checks a TLS 1.2 peer's proof that it holds the key of its certificate, whatever that certificate's version.
pub fn verify_tls12_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let schemes = provider().signature_verification_algorithms.mapping;
    let offered = schemes.iter().find(|(scheme, _)| *scheme == signed.scheme);
    let (_, algorithms) = offered.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let certificate = parse(certificate).ok_or(CertificateError::BadEncoding)?;
    let is_valid = has_signed(&certificate, algorithms, message, signed.signature());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

/// Does the same as [`verify_tls12_signature`] for TLS 1.3.
pub fn verify_tls13_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = parse(certificate).ok_or(CertificateError::BadEncoding)?.tbs_certificate.subject_pki.raw.into();
    let algorithms = provider().signature_verification_algorithms;
    rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms)
}

fn parse<'a>(der: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    let (rest, certificate) = X509Certificate::from_der(der).ok()?;
    (rest.is_empty() && certificate.extensions_map().is_ok()).then_some(certificate)
}

/// Name constraints and unknown critical extensions are not weighed here, so they rule a certificate out.
fn is_usable(certificate: &X509Certificate, role: Role, now: UnixTime) -> bool {
    let validity = certificate.validity.not_before.timestamp()..=certificate.validity.not_after.timestamp();
    let permits = |extension: &x509_parser::extensions::X509Extension| match extension.parsed_extension() {
        ParsedExtension::ExtendedKeyUsage(uses) => match role {
            Role::Client => uses.any || uses.client_auth,
            Role::Server => uses.any || uses.server_auth,
        },
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_) => true,
        _ => !extension.critical,
    };
    i64::try_from(now.as_secs()).is_ok_and(|now| validity.contains(&now))
        && certificate.extensions().iter().all(permits)
}

/// Whether `issuer` has signed `subject`, and was allowed to. `below` counts the authorities between the issuer and the
/// peer.
fn has_issued(issuer: &X509Certificate, subject: &X509Certificate, below: u32) -> bool {
    let is_authority = match issuer.basic_constraints() {
        Ok(Some(limits)) => limits.value.ca && limits.value.path_len_constraint.is_none_or(|most| below <= most),
        Ok(None) => issuer.version() == X509Version::V1,
        Err(_) => false,
    };
    let may_sign = issuer.key_usage().is_ok_and(|uses| uses.is_none_or(|uses| uses.value.key_cert_sign()));
    let algorithms = provider().signature_verification_algorithms.all;
    issuer.subject().as_raw() == subject.issuer().as_raw()
        && is_authority
        && may_sign
        && has_signed(issuer, algorithms, subject.tbs_certificate.as_ref(), &subject.signature_value.data)
}

fn has_signed(
    signer: &X509Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DnType, ExtendedKeyUsagePurpose,
        GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
    };

    use super::*;

    type Certificate = CertifiedIssuer<'static, KeyPair>;
    type Change = fn(&mut CertificateParams);

    /// Every party is marked as an authority, unless `change` says otherwise.
    fn certificate(name: &str, issuer: Option<&Certificate>, change: Change) -> Certificate {
        let mut fields = CertificateParams::default();
        let key = KeyPair::generate().unwrap();
        fields.distinguished_name.push(DnType::CommonName, name);
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut fields);
        match issuer {
            Some(issuer) => Certificate::signed_by(fields, key, issuer).unwrap(),
            None => Certificate::self_signed(fields, key).unwrap(),
        }
    }

    fn passes(chain: &[&Certificate], root: &Certificate) -> bool {
        let chain: Vec<_> = chain.iter().map(|certificate| certificate.der()).collect();
        is_trusted(&chain, &[root.der().clone()], Role::Client, UnixTime::now())
    }

    fn passes_with([of_root, of_middle, of_peer]: [Change; 3]) -> bool {
        let root = certificate("root", None, of_root);
        let middle = certificate("middle", Some(&root), of_middle);
        passes(&[&certificate("peer", Some(&middle), of_peer), &middle], &root)
    }

    const UNCHANGED: Change = |_| ();

    #[test]
    fn a_chain_needs_every_link_and_the_real_authority() {
        let same_name_root = certificate("root", None, UNCHANGED);
        let root = certificate("root", None, UNCHANGED);
        let middle = certificate("middle", Some(&root), UNCHANGED);
        let peer = certificate("peer", Some(&middle), UNCHANGED);
        assert!(passes(&[&peer, &same_name_root, &middle], &root));
        assert!(passes(&[&root], &root));
        assert!(!passes(&[&peer], &root));
        assert!(!passes(&[&peer, &middle, &root], &same_name_root));
        assert!(!passes(&[&same_name_root, &same_name_root], &root));
    }

    #[test]
    fn a_flaw_in_any_link_refuses_the_chain() {
        let anywhere: [Change; 5] = [
            |fields| fields.not_after = rcgen::date_time_ymd(2001, 1, 1),
            |fields| fields.not_before = rcgen::date_time_ymd(3001, 1, 1),
            |fields| fields.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth],
            |fields| {
                let permitted_subtrees = vec![GeneralSubtree::DnsName("example".into())];
                fields.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
            },
            |fields| {
                fields.custom_extensions = vec![CustomExtension::from_oid_content(&[2, 999, 1], vec![5, 0])];
                fields.custom_extensions[0].set_criticality(true);
            },
        ];
        let in_an_issuer: [Change; 3] = [
            |fields| fields.is_ca = IsCa::NoCa,
            |fields| fields.is_ca = IsCa::ExplicitNoCa,
            |fields| fields.key_usages = vec![KeyUsagePurpose::DigitalSignature],
        ];
        let only_peers: Change = |fields| fields.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        assert!(passes_with([UNCHANGED, only_peers, UNCHANGED]));
        for (flaws, links) in [(&anywhere[..], 0..3), (&in_an_issuer, 0..2), (&[only_peers], 0..1)] {
            for ((index, flaw), link) in
                flaws.iter().enumerate().flat_map(|flaw| links.clone().map(move |link| (flaw, link)))
            {
                let mut changes = [UNCHANGED; 3];
                changes[link] = *flaw;
                assert!(!passes_with(changes), "flaw {index} of {} in link {link}", flaws.len());
            }
        }
    }
}
