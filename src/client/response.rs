//! Decodes the API server's responses: as JSON, or as protobuf metadata if the caller does not need the object.

use serde::de::DeserializeOwned;

use super::Error;
use super::protobuf::{self, PartialObject};

pub(super) const JSON: &str = "application/json";

pub(super) fn decode<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::Malformed(error.to_string()))
}

/// A type that a write can return.
pub trait FromResponse: Sized {
    /// The `Accept` header that asks for the encoding that [`Self::read`] understands.
    const ACCEPT: &str;

    fn read(body: &[u8]) -> Result<Self, Error>;
}

impl<T: DeserializeOwned> FromResponse for T {
    const ACCEPT: &str = JSON;

    fn read(body: &[u8]) -> Result<Self, Error> {
        decode(body)
    }
}

/// The response to a write whose result nobody reads. It spares the API server sending the whole object back.
#[derive(Debug, PartialEq)]
pub struct PartialObjectMetadata {
    /// The object's resource version, or `None` if the response had another form, as that of a deletion may.
    pub version: Option<u64>,
}

impl FromResponse for PartialObjectMetadata {
    /// JSON is accepted too, because an error's `Status` has no such form.
    const ACCEPT: &str =
        "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

    fn read(body: &[u8]) -> Result<Self, Error> {
        let object = protobuf::unwrap(body).and_then(|object| protobuf::decode::<PartialObject>(&object));
        Ok(Self { version: object.ok().and_then(|object| object.metadata.resource_version.parse().ok()) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::client::protobuf::samples::field;

    #[test]
    fn partial_metadata_has_the_version_if_the_reply_tells_it() {
        let whole = b"k8s\0\x0a\x03\x12\x01K\x12\x09\x0a\x07\x0a\x01p\x32\x0242\x1a\x00";
        assert_eq!(PartialObjectMetadata::read(whole), Ok(PartialObjectMetadata { version: Some(42) }));
        for other in [&whole[..14], b"{}", b""] {
            assert_eq!(PartialObjectMetadata::read(other), Ok(PartialObjectMetadata { version: None }));
        }
    }

    /// A response with this resource version, and with `other` in the neighbouring fields at each level.
    fn response(version: &str, other: &[u8]) -> Vec<u8> {
        let metadata = [field(5, other), field(6, version.as_bytes()), field(17, other)].concat();
        [b"k8s\0".to_vec(), field(1, other), field(2, &field(1, &metadata))].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_the_version_is_found_among_other_fields(version: u64, other in vec(any::<u8>(), 0..300)) {
            let body = response(&version.to_string(), &other);
            assert_eq!(PartialObjectMetadata::read(&body), Ok(PartialObjectMetadata { version: Some(version) }));
        }

        #[test]
        fn fuzz_a_truncated_response_has_no_version(version: u64, other: Vec<u8>, end: Index) {
            let body = response(&version.to_string(), &other);
            assert_eq!(PartialObjectMetadata::read(&body[..end.index(body.len())]), Ok(PartialObjectMetadata { version: None }));
        }

        /// The write has succeeded, so a body that cannot be read must not make it look failed.
        #[test]
        fn fuzz_no_body_is_an_error_or_invents_a_version(noise: Vec<u8>, edits in vec(any::<(Index, u8)>(), 1..4)) {
            let mut damaged = response("12345", b"name");
            for (index, byte) in edits {
                *index.get_mut(&mut damaged) = byte;
            }
            for body in [damaged, [b"k8s\0", &noise[..]].concat(), noise] {
                if let Some(version) = PartialObjectMetadata::read(&body).unwrap().version {
                    assert!(body.starts_with(b"k8s\0"));
                    assert!(String::from_utf8_lossy(&body).contains(&version.to_string()));
                }
            }
        }
    }
}
