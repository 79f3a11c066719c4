//! YAML and JSON documents as people save them: configuration files and pod manifests.

use std::fs::File;
use std::io;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub const MAX_BYTES: usize = 10 << 20;
const MAX_DEPTH: usize = 64;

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

/// The first mapping in a file.
pub struct Document {
    pub fields: Value,
    /// What the file says in vain. As in Go, the last of a repeated key wins, and further documents are not read.
    pub warnings: Vec<String>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_bytes(path)?)
    }

    /// Without its null fields.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut document = Self::parse_with_nulls(bytes)?;
        drop_nulls(&mut document.fields);
        Ok(document)
    }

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

/// Reads one byte more than [`parse`] accepts, and no further.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// For text that a program has written, where nobody would read a warning.
pub fn parse(bytes: &[u8]) -> Result<Value, Error> {
    Ok(Document::parse(bytes)?.fields)
}

/// What follows the first document, if anything does: another one, or text that cannot be read.
type Rest = Option<Result<(), Error>>;

pub fn first_document<T: DeserializeOwned>(bytes: &[u8], keys: DuplicateKeyPolicy) -> Result<(T, Rest), Error> {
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
        .map(|document| document.map_err(|error| blame_spaces(explain(error), &text)));
    let first = documents.next().ok_or(Error::Empty)??;
    Ok((first, documents.next().map(|second| second.map(drop))))
}

/// UTF-8, or what a byte order mark announces.
pub fn text(bytes: &[u8]) -> io::Result<String> {
    io::read_to_string(encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes))
}

fn explain(error: serde_saphyr::Error) -> Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    use serde_saphyr::budget::BudgetBreach::Depth;
    match error {
        AliasError { error, .. } => explain(*error),
        Budget { breach: Depth { .. }, .. } => Error::TooDeep,
        serde_saphyr::Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => Error::TooDeep,
        Budget { .. } | AliasReplayLimitExceeded { .. } => Error::ExpandsTooFar,
        other => Error::Syntax(other.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
    }
}

/// Text that was copied from a web page can look right, and not be.
fn blame_spaces(error: Error, text: &str) -> Error {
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

/// Go reads `null` as "not given".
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

/// A typed view of a document, and the fields that the type does not know.
pub fn interpret<T: DeserializeOwned>(document: &Value) -> Result<(T, Vec<String>), Error> {
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path| unknown.push(path.to_string().replace("?.", ""));
    let typed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(document, &mut note))
        .map_err(|error| Error::Field { field: error.path().to_string(), problem: error.into_inner().to_string() })?;
    Ok((typed, unknown))
}

/// Lays `over` on `base`. Mappings merge, and everything else is replaced.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, over) => *base = over,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(text: &str) -> String {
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
        assert_eq!(refusal("# only a comment\n"), "it is empty");
        assert!(refusal("a:\u{a0}1\nb: 2\n").contains("line 1 has a no-break space"));
        assert!(refusal("a: [1\n").contains("line"));
        assert_eq!(refusal("just words"), "it is not a mapping of fields");
    }

    #[test]
    fn what_go_overlooks_is_read_as_it_does_and_named() {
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
        assert_eq!(refusal(&" ".repeat(MAX_BYTES + 1)), "it is larger than 10 MiB");
        let aliased = format!("a: &a {}\nb: [{}]\n", "x".repeat(1 << 20), ["*a"; 11].join(","));
        assert!(refusal(&aliased).contains("10 MiB"), "{}", refusal(&aliased));
        let level = |n: usize| format!("l{}: &l{} [{}]\n", n + 1, n + 1, vec![format!("*l{n}"); 9].join(","));
        let laughs = format!("l0: &l0 x\n{}", (0..12).map(level).collect::<String>());
        assert!(refusal(&laughs).contains("aliases"), "{}", refusal(&laughs));
        let nested = format!("a: {}", "[".repeat(100_000));
        assert!(refusal(&nested).contains("nest"), "{}", refusal(&nested));
    }
}
