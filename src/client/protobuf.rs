//! The API server's protobuf encoding: the envelope around an object, watch events, and lists that are read as they arrive.

use bytes::{Buf, BytesMut};
use keelet_model::Node;
use keelet_model::schema::{ProtobufError, json_from_protobuf};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::value::RawValue;

use super::error::Error;

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
/// etcd stores 1.5 MiB at most by default. A greater length than this is taken for damage, and is not waited for.
const MAX_OBJECT_BYTES: usize = 64 << 20;
/// The number of the envelope's field `raw`, of a list's `metadata`, and of its `items`.
const RAW: u32 = 2;
const METADATA: u32 = 1;
const ITEMS: u32 = 2;

/// A type that a reflector can ask for in protobuf.
pub trait FromProtobuf: Sized {
    /// The kind, by which the schema knows it.
    const KIND: &str;

    /// `object` has no envelope.
    fn from_protobuf(object: &[u8]) -> Result<Self, Error>;
}

impl FromProtobuf for Node {
    const KIND: &str = "Node";

    fn from_protobuf(object: &[u8]) -> Result<Self, Error> {
        serde_json::from_value(json_from_protobuf(Self::KIND, object)?).map_err(malformed)
    }
}

/// Returns an object of this kind as the API server would have sent it in JSON.
pub fn to_json(kind: &'static str, object: &[u8]) -> Result<Box<RawValue>, Error> {
    serde_json::value::to_raw_value(&json_from_protobuf(kind, object)?).map_err(malformed)
}

impl From<ProtobufError> for Error {
    fn from(error: ProtobufError) -> Self {
        match error {
            ProtobufError::Damaged(_) => malformed(error),
            ProtobufError::UnknownInPodSpec { .. } => Self::NeedsJson(error.to_string()),
        }
    }
}

/// The `runtime.Unknown` that wraps an object, after the magic bytes.
#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

/// Any object, of which only the metadata is read.
#[derive(Message)]
pub struct PartialObject {
    #[prost(message, required, tag = "1")]
    pub metadata: ObjectMeta,
}

#[derive(Message)]
pub struct ObjectMeta {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
}

#[derive(Message, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMeta {
    #[prost(string, tag = "2")]
    pub resource_version: String,
    #[prost(string, tag = "3")]
    pub r#continue: String,
}

#[derive(Message)]
pub(super) struct WatchEvent {
    #[prost(string, tag = "1")]
    pub r#type: String,
    #[prost(message, required, tag = "2")]
    pub object: RawExtension,
}

#[derive(Message)]
pub(super) struct RawExtension {
    /// An object in its envelope.
    #[prost(bytes, tag = "1")]
    pub raw: Vec<u8>,
}

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Error> {
    M::decode(bytes).map_err(malformed)
}

/// Takes an object out of its envelope.
pub(super) fn unwrap(wrapped: &[u8]) -> Result<Vec<u8>, Error> {
    Ok(decode::<Envelope>(wrapped.strip_prefix(MAGIC).ok_or_else(|| malformed("it is not protobuf"))?)?.raw)
}

/// Splits the next event off a watch's stream, if all of it has arrived. Each has its length before it.
pub(super) fn next_frame(unread: &mut BytesMut) -> Result<Option<BytesMut>, Error> {
    let Some((length, rest)) = unread.split_first_chunk() else { return Ok(None) };
    let length = checked_length(u32::from_be_bytes(*length).into())?;
    if rest.len() < length {
        return Ok(None);
    }
    unread.advance(size_of::<u32>());
    Ok(Some(unread.split_to(length)))
}

/// Reads a list piece by piece, so that only its current item is in memory in the API server's form.
#[derive(Default)]
pub(super) struct ListDecoder {
    unread: BytesMut,
    has_seen_magic: bool,
    /// The bytes of the list that have not been read. This is `None` while the envelope's earlier fields are.
    left: Option<u64>,
    metadata: Option<ListMeta>,
}

impl ListDecoder {
    /// Calls `on_item` for each item that these bytes complete.
    pub fn push(&mut self, bytes: &[u8], mut on_item: impl FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
        self.unread.extend_from_slice(bytes);
        if !self.has_seen_magic {
            if self.unread.len() < MAGIC.len() {
                return Ok(());
            }
            if self.unread.split_to(MAGIC.len()) != MAGIC {
                return Err(malformed("it is not protobuf"));
            }
            self.has_seen_magic = true;
        }
        while self.left != Some(0) {
            let Some(FieldHeader { number, length, size }) = FieldHeader::read(&self.unread)? else { break };
            if self.left.is_none() && number == RAW {
                self.unread.advance(size);
                self.left = Some(length);
                continue;
            }
            let end = size + checked_length(length)?;
            let Some(content) = self.unread.get(size..end) else { break };
            if let Some(left) = &mut self.left {
                *left = left.checked_sub(end as u64).ok_or_else(|| malformed("an item ends after its list"))?;
                match number {
                    METADATA => self.metadata = Some(decode(content)?),
                    ITEMS => on_item(content)?,
                    _ => {}
                }
            }
            self.unread.advance(end);
        }
        Ok(())
    }

    /// Fails unless the list was whole, since the objects that are missing would count as deleted.
    pub fn finish(self) -> Result<ListMeta, Error> {
        self.metadata.filter(|_| self.left == Some(0)).ok_or_else(|| malformed("the list is cut short"))
    }
}

/// The start of a field of an envelope or of a list. All of those have a length.
struct FieldHeader {
    number: u32,
    length: u64,
    /// The bytes of the header itself.
    size: usize,
}

impl FieldHeader {
    /// Returns `None` if the header has not arrived whole.
    fn read(bytes: &[u8]) -> Result<Option<Self>, Error> {
        // A header is two varints of up to 10 bytes, and only the last byte of each is below 128.
        if bytes.len() < 20 && bytes.iter().filter(|byte| **byte < 0x80).count() < 2 {
            return Ok(None);
        }
        let mut rest = bytes;
        let (number, WireType::LengthDelimited) = decode_key(&mut rest).map_err(malformed)? else {
            return Err(malformed("a field of the list has no length"));
        };
        let length = decode_varint(&mut rest).map_err(malformed)?;
        Ok(Some(Self { number, length, size: bytes.len() - rest.len() }))
    }
}

fn checked_length(length: u64) -> Result<usize, Error> {
    let fitting = usize::try_from(length).ok().filter(|length| *length <= MAX_OBJECT_BYTES);
    fitting.ok_or_else(|| malformed(format!("an object has {length} bytes, and the limit is {MAX_OBJECT_BYTES}")))
}

fn malformed(problem: impl ToString) -> Error {
    Error::Malformed(problem.to_string())
}

/// Builders of the API server's responses.
#[cfg(test)]
pub(super) mod samples {
    /// Encodes a field that has a length.
    pub fn field(number: u32, content: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &content.to_vec(), &mut bytes);
        bytes
    }

    pub fn wrapped(object: &[u8]) -> Vec<u8> {
        [super::MAGIC, &field(1, b"\x12\x01K"), &field(2, object), &field(3, b""), &field(4, b"")].concat()
    }

    pub fn list(version: &str, items: &[Vec<u8>]) -> Vec<u8> {
        let items = items.iter().flat_map(|item| field(2, item));
        wrapped(&field(1, &field(2, version.as_bytes())).into_iter().chain(items).collect::<Vec<_>>())
    }

    pub fn frame(event_type: &str, object: &[u8]) -> Vec<u8> {
        let event = [field(1, event_type.as_bytes()), field(2, &field(1, &wrapped(object)))].concat();
        [&(event.len() as u32).to_be_bytes(), &event[..]].concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::samples::*;
    use super::*;

    fn read_list(bytes: &[u8], piece: usize) -> Result<(String, Vec<Vec<u8>>), Error> {
        let mut decoder = ListDecoder::default();
        let mut items = Vec::new();
        for piece in bytes.chunks(piece) {
            decoder.push(piece, |item| {
                items.push(item.to_vec());
                Ok(())
            })?;
        }
        Ok((decoder.finish()?.resource_version, items))
    }

    #[test]
    fn a_length_past_the_limit_is_refused_at_once() {
        assert!(next_frame(&mut BytesMut::from(&b"{\"ty"[..])).is_err());
        let endless = [MAGIC, b"\x12\xff\xff\xff\xff\x0f\x12\xff\xff\xff\x7f"].concat();
        assert!(ListDecoder::default().push(&endless, |_| Ok(())).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_list_reads_the_same_in_any_pieces_and_never_in_part(
            items in vec(vec(any::<u8>(), 0..300), 0..8),
            piece in 1..400usize,
            end: Index,
        ) {
            let bytes = list("42", &items);
            prop_assert_eq!(read_list(&bytes, piece), Ok(("42".into(), items)));
            // The envelope ends with two empty fields, which nothing depends on.
            prop_assert!(read_list(&bytes[..end.index(bytes.len() - 4)], piece).is_err());
        }

        #[test]
        fn fuzz_a_damaged_list_reads_the_same_in_any_pieces(
            items in vec(vec(any::<u8>(), 0..20), 0..4),
            edits in vec(any::<(Index, u8)>(), 1..4),
        ) {
            let mut bytes = list("42", &items);
            edits.into_iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = byte);
            prop_assert_eq!(read_list(&bytes, 1).ok(), read_list(&bytes, bytes.len()).ok());
        }

        #[test]
        fn fuzz_events_are_found_in_any_pieces(objects in vec(vec(any::<u8>(), 0..300), 0..8), piece in 1..400usize) {
            let bytes: Vec<u8> = objects.iter().flat_map(|object| frame("ADDED", object)).collect();
            let mut unread = BytesMut::new();
            let mut found = Vec::new();
            for piece in bytes.chunks(piece) {
                unread.extend_from_slice(piece);
                while let Some(event) = next_frame(&mut unread).unwrap() {
                    found.push(unwrap(&decode::<WatchEvent>(&event).unwrap().object.raw).unwrap());
                }
            }
            prop_assert_eq!(found, objects);
        }
    }
}
