//! The credential with which one request authenticates.

use std::io;

use http::HeaderValue;
use jiff::Timestamp;

use super::Identity;

/// An `Authorization` header, a client certificate, both or neither.
#[derive(Clone, Default, PartialEq)]
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    /// When to get a new one. `None` means never.
    pub(super) expiry: Option<Timestamp>,
}

/// Builds an `Authorization` header that is marked as sensitive, so that it is never printed.
pub(super) fn authorization(scheme: &str, secret: &str) -> io::Result<HeaderValue> {
    let mut value = HeaderValue::from_str(&format!("{scheme} {}", secret.trim()))
        .map_err(|_| io::Error::other("the token holds a character that a header cannot"))?;
    value.set_sensitive(true);
    Ok(value)
}
