//! What a request takes from the API server's reply, and the form in which it asks for that.

use prost::Message;
use serde::de::DeserializeOwned;

use super::api::{Error, JSON, decode};

pub trait Reply: Sized {
    const ACCEPT: &str;

    fn read(body: &[u8]) -> Result<Self, Error>;
}

impl<T: DeserializeOwned> Reply for T {
    const ACCEPT: &str = JSON;

    fn read(body: &[u8]) -> Result<Self, Error> {
        decode(body)
    }
}

/// For a write whose result nobody reads. It spares the API server sending the object back.
#[derive(Debug, PartialEq)]
pub struct Receipt {
    /// `None` if the reply had another form, as that of a deletion may.
    pub version: Option<u64>,
}

impl Reply for Receipt {
    /// A refusal has no such form, so it comes as JSON.
    const ACCEPT: &str =
        "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

    fn read(body: &[u8]) -> Result<Self, Error> {
        let version = || Envelope::decode(body.strip_prefix(b"k8s\0")?).ok()?.object?.metadata?.version.parse().ok();
        Ok(Self { version: version() })
    }
}

#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "2")]
    object: Option<Object>,
}

#[derive(Message)]
struct Object {
    #[prost(message, tag = "1")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "6")]
    version: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_has_the_version_if_the_reply_tells_it() {
        let whole = b"k8s\0\x0a\x03\x12\x01K\x12\x09\x0a\x07\x0a\x01p\x32\x0242\x1a\x00";
        assert_eq!(Receipt::read(whole), Ok(Receipt { version: Some(42) }));
        for other in [&whole[..14], b"{}", b""] {
            assert_eq!(Receipt::read(other), Ok(Receipt { version: None }));
        }
    }
}
