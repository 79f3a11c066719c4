//! The four AES-CBC suites of TLS 1.2 that Go's clients offer (RFC 5246, 6.2.3.2). rustls has none.
//!
//! The padding is not checked in constant time. So they are only for peers whose certificates are not checked either.

use std::sync::LazyLock;

use aws_lc_rs::cipher::{
    AES_128, AES_256, Algorithm, DecryptingKey, DecryptionContext, EncryptingKey, UnboundCipherKey,
};
use aws_lc_rs::hmac;
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::aws_lc_rs::cipher_suite::{
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
};
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, KeyBlockShape, MessageDecrypter, MessageEncrypter,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls12AeadAlgorithm, UnsupportedOperationError,
    make_tls12_aad,
};
use rustls::{CipherSuite, ConnectionTrafficSecrets, Error, SupportedCipherSuite, Tls12CipherSuite};

const BLOCK_BYTES: usize = 16;
const MAC_BYTES: usize = 20;

/// The suites, to be offered after those of rustls.
pub fn suites() -> impl Iterator<Item = SupportedCipherSuite> {
    static AES_128_CBC: Cbc = Cbc { aes: &AES_128, key_len: 16 };
    static AES_256_CBC: Cbc = Cbc { aes: &AES_256, key_len: 32 };
    static SUITES: LazyLock<Vec<Tls12CipherSuite>> = LazyLock::new(|| {
        let ecdsa = TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256;
        let rsa = TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256;
        let suites = [
            derive_suite(ecdsa, CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA, &AES_128_CBC),
            derive_suite(rsa, CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA, &AES_128_CBC),
            derive_suite(ecdsa, CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA, &AES_256_CBC),
            derive_suite(rsa, CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA, &AES_256_CBC),
        ];
        suites.into_iter().flatten().collect()
    });
    SUITES.iter().map(SupportedCipherSuite::Tls12)
}

/// Makes a suite that has the handshake of `model` and a CBC cipher.
fn derive_suite(model: SupportedCipherSuite, suite: CipherSuite, cipher: &'static Cbc) -> Option<Tls12CipherSuite> {
    let SupportedCipherSuite::Tls12(model) = model else { return None };
    Some(Tls12CipherSuite { common: CipherSuiteCommon { suite, ..model.common }, aead_alg: cipher, ..*model })
}

struct Cbc {
    aes: &'static Algorithm,
    key_len: usize,
}

/// The keys for one direction.
struct Keys {
    mac: hmac::Key,
    aes: &'static Algorithm,
    secret: Vec<u8>,
}

impl Cbc {
    fn keys(&self, mac: &AeadKey, secret: &[u8]) -> Box<Keys> {
        let mac = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, mac.as_ref());
        Box::new(Keys { mac, aes: self.aes, secret: secret.into() })
    }
}

impl Tls12AeadAlgorithm for Cbc {
    /// rustls cuts the key block into two keys and then two IVs. Here, it holds two MAC keys and then two AES keys.
    fn key_block_shape(&self) -> KeyBlockShape {
        KeyBlockShape { enc_key_len: MAC_BYTES, fixed_iv_len: self.key_len, explicit_nonce_len: 0 }
    }

    fn encrypter(&self, mac: AeadKey, secret: &[u8], _: &[u8]) -> Box<dyn MessageEncrypter> {
        self.keys(&mac, secret)
    }

    fn decrypter(&self, mac: AeadKey, secret: &[u8]) -> Box<dyn MessageDecrypter> {
        self.keys(&mac, secret)
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: &[u8],
        _: &[u8],
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

impl MessageEncrypter for Keys {
    fn encrypt(&mut self, message: OutboundPlainMessage, sequence: u64) -> Result<OutboundOpaqueMessage, Error> {
        let mut body = message.payload.to_vec();
        let header = make_tls12_aad(sequence, message.typ, message.version, body.len());
        body.extend(hmac::sign(&self.mac, &[&header[..], &body].concat()).as_ref());
        let padding = BLOCK_BYTES - body.len() % BLOCK_BYTES;
        body.resize(body.len() + padding, padding as u8 - 1);

        let key = UnboundCipherKey::new(self.aes, &self.secret).and_then(EncryptingKey::cbc);
        let context = key.and_then(|key| key.encrypt(&mut body)).map_err(|_| Error::EncryptError)?;
        let mut record = PrefixedPayload::with_capacity(BLOCK_BYTES + body.len());
        record.extend_from_slice((&context).try_into().map_err(|_| Error::EncryptError)?);
        record.extend_from_slice(&body);
        Ok(OutboundOpaqueMessage::new(message.typ, message.version, record))
    }

    fn encrypted_payload_len(&self, length: usize) -> usize {
        BLOCK_BYTES + (length + MAC_BYTES + 1).next_multiple_of(BLOCK_BYTES)
    }
}

impl MessageDecrypter for Keys {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let length = self.open(&mut message, sequence).ok_or(Error::DecryptError)?;
        message.payload.copy_within(BLOCK_BYTES..BLOCK_BYTES + length, 0);
        message.payload.truncate(length);
        Ok(message.into_plain_message())
    }
}

impl Keys {
    /// Decrypts a record where it is, and returns the length of the text that follows its IV.
    fn open(&self, message: &mut InboundOpaqueMessage, sequence: u64) -> Option<usize> {
        let (iv, body) = message.payload.split_first_chunk_mut::<BLOCK_BYTES>()?;
        let key = UnboundCipherKey::new(self.aes, &self.secret).and_then(DecryptingKey::cbc).ok()?;
        let (padding, body) = key.decrypt(body, DecryptionContext::Iv128((*iv).into())).ok()?.split_last()?;
        let (text, rest) = body.split_at(body.len().checked_sub(MAC_BYTES + usize::from(*padding))?);
        let header = make_tls12_aad(sequence, message.typ, message.version, text.len());
        hmac::verify(&self.mac, &[&header[..], text].concat(), &rest[..MAC_BYTES]).ok()?;
        rest[MAC_BYTES..].iter().all(|byte| byte == padding).then_some(text.len())
    }
}
