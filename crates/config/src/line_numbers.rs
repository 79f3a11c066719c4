//! Finds the line of each field in a YAML or JSON document, for error messages.

use std::collections::BTreeMap;
use std::fmt;

use keelet_model::document;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use crate::Error;

/// Line numbers, keyed by paths such as `.authorization.mode` and `.clusterDNS[1]`.
#[derive(Default)]
pub struct LineNumbers(BTreeMap<String, u64>);

impl LineNumbers {
    /// A document that cannot be parsed has no line numbers.
    pub fn of(bytes: &[u8]) -> Self {
        document::first_document(bytes, DuplicateKeyPolicy::LastWins).map(|(lines, _)| lines).unwrap_or_default()
    }

    /// Appends to `origin` the line of the field, or else that of the nearest section around it.
    pub fn origin_of(&self, origin: &str, field: &str) -> String {
        let mut paths = std::iter::successors(Some(field), |path| Some(path.rsplit_once(['.', '['])?.0));
        match paths.find_map(|path| self.0.get(&format!(".{path}"))) {
            Some(line) => format!("{origin}, line {line}"),
            None => origin.into(),
        }
    }

    /// Builds an error that names the field and its line.
    pub fn field_error(&self, origin: &str, field: &str, problem: &str) -> Error {
        Error::new(self.origin_of(origin, field), format!("{field}: {problem}"))
    }

    /// Converts a document's error, and adds the line if the error names a field.
    pub fn document_error(&self, origin: &str, error: document::Error) -> Error {
        match error {
            document::Error::Field { field, problem } => self.field_error(origin, &field, &problem),
            other => Error::new(origin, other),
        }
    }

    fn nest(&mut self, step: String, line: u64, inner: Self) {
        // The limits bound memory: no real field has a long name, and the path of each child would repeat it.
        if step.len() <= 256 {
            self.0.extend(inner.0.into_iter().map(|(path, line)| (format!("{step}{path}"), line)).take(1000));
            self.0.insert(step, line);
        }
    }
}

impl<'de> Deserialize<'de> for LineNumbers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars_have_no_fields {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for LineNumbers {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = map.next_entry::<Spanned<String>, Self>()? {
            self.nest(format!(".{}", key.value), key.referenced.line(), inner);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        for index in 0.. {
            let Some(item) = items.next_element::<Spanned<Self>>()? else { break };
            self.nest(format!("[{index}]"), item.referenced.line(), item.value);
        }
        Ok(self)
    }

    scalars_have_no_fields!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}
