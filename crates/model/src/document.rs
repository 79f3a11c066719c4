//! Reads YAML and JSON documents that people write: configuration files and pod manifests.
//!
//! The kubelet reads these files with Go's YAML library, so a file that it accepts must mean the same here.

use std::fs::File;
use std::io;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// The limit on a document's size, both before and after its aliases are expanded.
pub const MAX_BYTES: usize = 10 << 20;
const MAX_DEPTH: usize = 64;

/// The reason why a document cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is larger than 10 MiB")]
    TooLarge,
    #[error("with its aliases expanded, it is larger than 10 MiB or has more than 250,000 values")]
    ExpandsTooFar,
    #[error("it nests more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("it is empty")]
    Empty,
    #[error("it is not a mapping of fields")]
    NotAMapping,
    #[error("{0}")]
    Syntax(String),
    #[error("{field}: {problem}")]
    Field { field: String, problem: String },
}

/// The first document of a file, which has to be a mapping.
pub struct Document {
    pub fields: Value,
    /// Describes content that was ignored. As in Go, the last value of a repeated key wins, and further documents are
    /// not read.
    pub warnings: Vec<String>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_bytes(path)?)
    }

    /// Parses a document and drops its null fields.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut document = Self::parse_with_nulls(bytes)?;
        drop_nulls(&mut document.fields);
        Ok(document)
    }

    /// Parses a document and keeps its null fields, with which a drop-in file unsets a field.
    pub fn parse_with_nulls(bytes: &[u8]) -> Result<Self, Error> {
        let (mut fields, rest): (Value, _) = first_document(bytes, DuplicateKeyPolicy::LastWins)?;
        if !fields.is_object() {
            return Err(rest.and_then(Result::err).unwrap_or(Error::NotAMapping));
        }
        round_whole_numbers(&mut fields);
        let repeated = first_document::<Value>(bytes, DuplicateKeyPolicy::Error).err();
        let repeated = repeated.map(|error| format!("{error}; the last value counts"));
        let more = rest.map(|rest| match rest {
            Ok(()) => "it holds several YAML documents, and only the first counts".into(),
            Err(error) => format!("{error}; only the YAML document before that counts"),
        });
        Ok(Self { fields, warnings: repeated.into_iter().chain(more).collect() })
    }
}

/// Reads at most one byte more than [`MAX_BYTES`], which is enough for the parser to reject a larger file.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Parses a document and discards the warnings. Use it for text that a program has written.
pub fn parse(bytes: &[u8]) -> Result<Value, Error> {
    Ok(Document::parse(bytes)?.fields)
}

/// What follows the first document: nothing (`None`), another document (`Ok`), or invalid text (`Err`).
type TrailingContent = Option<Result<(), Error>>;

/// Deserializes the first document within the limits on size and depth, and reports what follows it.
pub fn first_document<T: DeserializeOwned>(
    bytes: &[u8],
    keys: DuplicateKeyPolicy,
) -> Result<(T, TrailingContent), Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let text = text(bytes)?;
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: keys,
        budget: serde_saphyr::budget! { max_total_scalar_bytes: MAX_BYTES, max_depth: MAX_DEPTH },
    };
    let mut reader = text.as_bytes();
    let mut documents = serde_saphyr::read_with_options(&mut reader, options)
        .map(|document| document.map_err(|error| note_no_break_space(classify_yaml_error(error), &text)));
    let first = documents.next().ok_or(Error::Empty)??;
    Ok((first, documents.next().map(|second| second.map(drop))))
}

/// Decodes UTF-8, or the encoding that a byte order mark announces.
pub fn text(bytes: &[u8]) -> io::Result<String> {
    io::read_to_string(encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes))
}

fn classify_yaml_error(error: serde_saphyr::Error) -> Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    use serde_saphyr::budget::BudgetBreach::Depth;
    match error {
        AliasError { error, .. } => classify_yaml_error(*error),
        Budget { breach: Depth { .. }, .. } => Error::TooDeep,
        serde_saphyr::Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => Error::TooDeep,
        Budget { .. } | AliasReplayLimitExceeded { .. } => Error::ExpandsTooFar,
        other => Error::Syntax(other.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
    }
}

/// Adds a hint to a syntax error if the text has a no-break space. Text copied from a web page often has one, and it
/// looks like a plain space.
fn note_no_break_space(error: Error, text: &str) -> Error {
    match (error, text.lines().position(|line| line.contains('\u{a0}'))) {
        (Error::Syntax(cause), Some(index)) => {
            Error::Syntax(format!("{cause}; line {} has a no-break space, which YAML takes for a letter", index + 1))
        }
        (error, _) => error,
    }
}

/// Templates write a million as `1e+06`, and Go's YAML reader makes an integer of that.
fn round_whole_numbers(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(round_whole_numbers),
        Value::Array(items) => items.iter_mut().for_each(round_whole_numbers),
        _ => {
            if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15) {
                *value = (whole as i64).into();
            }
        }
    }
}

/// Removes null fields at every depth, because Go treats a null field as a missing one.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Deserializes a document, and ignores the fields that `T` does not have.
pub fn deserialize<T: DeserializeOwned>(document: &Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(document).map_err(field_error)
}

/// Deserializes a document, and also returns the paths of the fields that `T` does not have.
pub fn deserialize_with_unknown<T: DeserializeOwned>(document: &Value) -> Result<(T, Vec<String>), Error> {
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path| unknown.push(path.to_string().replace("?.", ""));
    let typed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(document, &mut note));
    Ok((typed.map_err(field_error)?, unknown))
}

fn field_error(error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    Error::Field { field: error.path().to_string(), problem: error.into_inner().to_string() }
}

/// Merges `overlay` into `base`. Mappings merge key by key, and any other value is replaced.
pub fn merge(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            overlay.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, overlay) => *base = overlay,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn error_text(text: &str) -> String {
        parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = "name: é\nmode: 420\nscript: |\n  a\n  b\n";
        let wanted = json!({"name": "é", "mode": 420, "script": "a\nb\n"});
        let marked = format!("\u{feff}{clean}");
        let forms = [
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            clean.replace('\n', "\r\n").into(),
            format!("# note\n---\n{clean}unset:\n---\n# nothing more\n").into(),
            clean.replace("420", "0644 # octal").into(),
            clean.replace("420", "0o644").into(),
            clean.replace("420", "4.2e+02").into(),
            format!("{wanted:#}").replace("  ", "\t").into(),
        ];
        for form in forms {
            assert_eq!(parse(&form).unwrap(), wanted, "{}", String::from_utf8_lossy(&form));
        }
    }

    #[test]
    fn ambiguous_files_name_the_cause() {
        assert_eq!(error_text("# only a comment\n"), "it is empty");
        assert!(error_text("a:\u{a0}1\nb: 2\n").contains("line 1 has a no-break space"));
        assert!(error_text("a: [1\n").contains("line"));
        assert_eq!(error_text("just words"), "it is not a mapping of fields");
    }

    #[test]
    fn repeated_keys_and_extra_documents_are_read_as_in_go_with_a_warning() {
        for (text, warning) in [
            ("a: 1\nb: {}\na: 2\n", "line 3"),
            (r#"{"a": 1, "b": {}, "a": 2}"#, "the last value counts"),
            ("a: 2\nb: {c: 1}\nb: {}\n", "line 3"),
            ("a: 2\nb: {}\n---\na: 3\n", "several YAML documents"),
            ("a: 2\nb: {}\n---\na: [\n", "only the YAML document before that"),
            (" a: 2\n b: {}\nc: 3\n", "line 3"),
        ] {
            let Document { fields, warnings } = Document::parse(text.as_bytes()).unwrap();
            assert_eq!(fields, json!({"a": 2, "b": {}}), "{text}");
            assert!(matches!(&warnings[..], [one] if one.contains(warning)), "{warnings:?}");
        }
        assert_eq!(Document::parse(b"---\na: 1\n---\n# no more\n").unwrap().warnings, [""; 0]);
    }

    #[test]
    fn size_and_nesting_are_bounded() {
        assert_eq!(error_text(&" ".repeat(MAX_BYTES + 1)), "it is larger than 10 MiB");
        let aliased = format!("a: &a {}\nb: [{}]\n", "x".repeat(1 << 20), ["*a"; 11].join(","));
        assert!(error_text(&aliased).contains("10 MiB"), "{}", error_text(&aliased));
        let level = |n: usize| format!("l{}: &l{} [{}]\n", n + 1, n + 1, vec![format!("*l{n}"); 9].join(","));
        let laughs = format!("l0: &l0 x\n{}", (0..12).map(level).collect::<String>());
        assert!(error_text(&laughs).contains("aliases"), "{}", error_text(&laughs));
        let nested = format!("a: {}", "[".repeat(100_000));
        assert!(error_text(&nested).contains("nest"), "{}", error_text(&nested));
    }

    /// Generates mappings of the values that a manifest holds.
    fn mappings() -> impl Strategy<Value = Value> {
        let scalar = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            "[ -~\n\té]{0,12}".prop_map(Value::from),
        ];
        let mapping_of =
            |value| prop::collection::btree_map("[a-zA-Z./-]{1,6}", value, 0..4).prop_map(Value::from_iter);
        let value = scalar.prop_recursive(3, 16, 4, move |inner| {
            prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from), mapping_of(inner)]
        });
        mapping_of(value.boxed())
    }

    fn has_null_field(value: &Value) -> bool {
        match value {
            Value::Object(fields) => fields.values().any(|field| field.is_null() || has_null_field(field)),
            Value::Array(items) => items.iter().any(has_null_field),
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_json_documents_read_back(fields in mappings()) {
            for text in [format!("{fields}"), format!("{fields:#}")] {
                let document = Document::parse(text.as_bytes()).unwrap();
                prop_assert_eq!(&document.fields, &fields);
                prop_assert_eq!(document.warnings, [""; 0]);
            }
        }

        #[test]
        fn fuzz_a_damaged_document_is_a_mapping_or_an_error(
            start in 0..90usize,
            length in prop_oneof![0..4usize, 0..200usize],
            noise in prop_oneof![
                prop::collection::vec(any::<u8>(), 0..40),
                r#"[-\[\]{}:,&*!|>#?'"~ \na1]{0,6}"#.prop_map(String::into_bytes),
            ],
        ) {
            let mut bytes = b"kind: Pod\nbase: &a {mode: 0644, unset: null}\nlist:\n- *a\n- <<: *a\n  text: |\n    x\n\
                size: 1e+06\n---\nmore: 'y'\n".to_vec();
            bytes.splice(start..bytes.len().min(start + length), noise);
            if let Ok(document) = Document::parse(&bytes) {
                prop_assert!(document.fields.is_object() && !has_null_field(&document.fields));
            }
        }
    }
}
