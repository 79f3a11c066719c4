//! Turns an object in the API server's protobuf into what the API server would have sent in JSON.

use jiff::Timestamp;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::{Map, Value};

use super::{Field, INLINE, element_type, protobuf_fields};

/// Why an object in protobuf has no JSON.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ProtobufError {
    #[error("the protobuf of a {0} is damaged")]
    Damaged(&'static str),
    /// Protobuf gives neither the field's name nor whether it is in use, so the pod has to be read in JSON.
    #[error("a pod's spec has the unknown field number {number} in {object}")]
    UnknownInPodSpec { object: &'static str, number: u32 },
}

/// The content of one field. The API's types have no floats and no numbers of a fixed size.
#[derive(Clone, Copy)]
enum Wire<'a> {
    Number(i64),
    Bytes(&'a [u8]),
}

/// Converts an object of this kind, without its envelope. The result lacks `managedFields`, which a node has no use
/// for, and unknown fields outside a pod's spec.
pub fn json_from_protobuf(kind: &'static str, object: &[u8]) -> Result<Value, ProtobufError> {
    read_object(kind, object, false).map(Value::Object)
}

fn read_object(object: &'static str, bytes: &[u8], is_in_spec: bool) -> Result<Map<String, Value>, ProtobufError> {
    let is_in_spec = is_in_spec || object == "PodSpec";
    let known: Vec<Field> = protobuf_fields(object).collect();
    let mut json = Map::new();
    for (number, content) in split(bytes).ok_or(ProtobufError::Damaged(object))? {
        let Some(&Field { name, of, is_shown_when_zero, .. }) = known.iter().find(|field| field.number == Some(number))
        else {
            if is_in_spec {
                return Err(ProtobufError::UnknownInPodSpec { object, number });
            }
            continue;
        };
        let read = |content| read_value(element_type(of), content, is_in_spec);
        match (of.as_bytes(), content) {
            _ if name == "managedFields" => {}
            (_, Wire::Bytes(bytes)) if name == INLINE => json.append(&mut read_object(of, bytes, is_in_spec)?),
            ([b'[', ..], _) => {
                if let Value::Array(items) = json.entry(name).or_insert(Value::Array(Vec::new())) {
                    items.push(read(content)?);
                }
            }
            ([b'{', ..], Wire::Bytes(entry)) => {
                let Some([Some(Wire::Bytes(key)), value]) = numbered(entry) else {
                    return Err(ProtobufError::Damaged(object));
                };
                json.entry(name).or_insert(Value::Null)[&*String::from_utf8_lossy(key)] =
                    read(value.unwrap_or(Wire::Bytes(b"")))?;
            }
            _ => {
                let value = read(content)?;
                let is_zero = value == 0 || value == false || value == "";
                if !value.is_null() && (!is_zero || is_shown_when_zero || of == "int-or-string") {
                    json.insert(name.into(), value);
                }
            }
        }
    }
    Ok(json)
}

/// A time that is not set gives null.
fn read_value(of: &'static str, content: Wire, is_in_spec: bool) -> Result<Value, ProtobufError> {
    let damaged = || ProtobufError::Damaged(of);
    let text = |bytes| Value::from(String::from_utf8_lossy(bytes));
    Ok(match (of, content) {
        ("bool", Wire::Number(number)) => (number != 0).into(),
        ("int32" | "int64", Wire::Number(number)) => number.into(),
        ("bool" | "int32" | "int64", _) | (_, Wire::Number(_)) => return Err(damaged()),
        ("string", Wire::Bytes(bytes)) => text(bytes),
        ("time", Wire::Bytes(bytes)) => match numbered(bytes).ok_or_else(damaged)? {
            [Some(Wire::Number(seconds))] => Timestamp::from_second(seconds).map_err(|_| damaged())?.to_string().into(),
            _ => Value::Null,
        },
        ("quantity", Wire::Bytes(bytes)) => match numbered(bytes) {
            Some([Some(Wire::Bytes(quantity))]) => text(quantity),
            _ => return Err(damaged()),
        },
        ("int-or-string", Wire::Bytes(bytes)) => match numbered(bytes) {
            Some([Some(Wire::Number(1)), _, Some(Wire::Bytes(name))]) => text(name),
            Some([_, Some(Wire::Number(number)), _]) => number.into(),
            _ => return Err(damaged()),
        },
        (_, Wire::Bytes(bytes)) => read_object(of, bytes, is_in_spec)?.into(),
    })
}

/// Returns the fields 1 to `N` of a message, or `None` if it is damaged.
fn numbered<const N: usize>(message: &[u8]) -> Option<[Option<Wire<'_>>; N]> {
    let fields = split(message)?;
    Some(std::array::from_fn(|index| {
        fields.iter().find(|(number, _)| *number as usize == index + 1).map(|(_, content)| *content)
    }))
}

/// Returns each field of a message with its number, or `None` if the message is damaged.
fn split(mut message: &[u8]) -> Option<Vec<(u32, Wire<'_>)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message).ok()?;
        let length = match wire_type {
            WireType::Varint => {
                fields.push((number, Wire::Number(decode_varint(&mut message).ok()?.cast_signed())));
                continue;
            }
            WireType::LengthDelimited => decode_varint(&mut message).ok()?.try_into().ok()?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        fields.push((number, Wire::Bytes(message.split_off(..length)?)));
    }
    Some(fields)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn field(number: u32, content: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &content.to_vec(), &mut bytes);
        bytes
    }

    /// A pod with a label, an empty `generateName`, `priority: -1`, `hostNetwork: false`, and `extra` in the
    /// `securityContext`.
    fn pod(extra: &[u8]) -> Vec<u8> {
        let metadata = [field(2, b""), field(11, &[field(1, b"a"), field(2, b"")].concat()), field(99, b"later")];
        let numbers = b"\xc8\x01\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x58\x00";
        let security_context = field(14, &[b"\x10\x00", extra].concat());
        [field(1, &metadata.concat()), field(2, &[numbers, &security_context[..]].concat())].concat()
    }

    #[test]
    fn a_zero_is_kept_only_where_json_has_it() {
        let wanted =
            json!({"metadata": {"labels": {"a": ""}}, "spec": {"priority": -1, "securityContext": {"runAsUser": 0}}});
        assert_eq!(json_from_protobuf("Pod", &pod(b"")), Ok(wanted));
    }

    #[test]
    fn an_unknown_field_in_a_pods_spec_is_noticed_even_if_it_is_false() {
        let unknown = ProtobufError::UnknownInPodSpec { object: "PodSecurityContext", number: 40 };
        assert_eq!(json_from_protobuf("Pod", &pod(b"\xc0\x02\x00")), Err(unknown));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_damaged_pod_gives_an_error_or_known_fields(edits in vec(any::<(Index, u8)>(), 1..4)) {
            let mut bytes = pod(b"");
            edits.into_iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = byte);
            if let Ok(json) = json_from_protobuf("Pod", &bytes) {
                prop_assert_eq!(crate::schema::unknown_fields(&json).unwrap_or_default(), [""; 0]);
            }
        }
    }
}
