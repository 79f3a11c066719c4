//! The API's schema of the kinds that a node watches, which has many more fields than the models.
//!
//! It is the table in `table.txt`. Generated types for it would add a megabyte to keelet's memory.

mod check;
mod protobuf;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub(crate) use self::check::unknown_fields;
pub use self::protobuf::{ProtobufError, json_from_protobuf};

const TABLE: &str = include_str!("table.txt");
/// The name of a field whose own fields stand directly in its parent's JSON.
const INLINE: &str = "...";

/// One field of a type, as the table's header describes it.
#[derive(Clone, Copy)]
struct Field {
    /// `apiVersion` and `kind` have none, because protobuf has them in the envelope.
    number: Option<u32>,
    name: &'static str,
    of: &'static str,
    is_shown_when_zero: bool,
}

/// Returns the fields of a type as protobuf has them. Anything but an object type has none.
fn protobuf_fields(object: &str) -> impl Iterator<Item = Field> + use<> {
    static ENTRIES: LazyLock<BTreeMap<&str, &str>> = LazyLock::new(|| {
        let mut rest = TABLE;
        let entries = std::iter::from_fn(|| {
            let (end, _) = rest.match_indices('\n').find(|(end, _)| !rest[end + 1..].starts_with(' '))?;
            let entry;
            (entry, rest) = rest.split_at(end + 1);
            Some(entry)
        });
        entries.filter_map(|entry| entry.split_once(' ')).collect()
    });

    ENTRIES.get(object).copied().unwrap_or_default().split_ascii_whitespace().map(|text| {
        let (number, rest) = text.split_once('=').unwrap_or(("", text));
        let rest = rest.trim_end_matches('!');
        let (name, of) = rest.split_once(':').unwrap_or((rest, "string"));
        Field { number: number.parse().ok(), name, of, is_shown_when_zero: text.ends_with('!') }
    })
}

/// Returns the name and the type of each field that an object type has in JSON.
fn json_fields(object: &str) -> Vec<(&'static str, &'static str)> {
    let mut fields = Vec::new();
    for Field { name, of, .. } in protobuf_fields(object) {
        if name == INLINE {
            fields.extend(json_fields(of));
        } else {
            fields.push((name, of));
        }
    }
    fields
}

/// Returns `T` of `[T]` or of `{T}`.
fn element_type(of: &str) -> &str {
    of.trim_matches(['[', ']', '{', '}'])
}
