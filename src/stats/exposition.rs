//! Writes Prometheus text for values that are read at each scrape. A registry would keep every label of every sample in
//! memory.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use jiff::Timestamp;

/// A response in the Prometheus text format, while it is being built.
#[derive(Default)]
pub struct Exposition {
    /// The lines of each metric, which the format requires to be adjacent.
    samples: BTreeMap<&'static str, String>,
    /// The timestamp that follows each value, or an empty string.
    time: String,
}

/// A list of `name="value"` pairs that are already escaped.
#[derive(Clone, Default)]
pub struct Labels(String);

impl Labels {
    pub fn of<const N: usize>(pairs: [(&str, &str); N]) -> Self {
        pairs.into_iter().fold(Self::default(), |labels, (name, value)| labels.and(name, value))
    }

    /// Returns these labels and one more.
    pub fn and(&self, name: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self(format!("{}{}{name}=\"{value}\"", self.0, if self.0.is_empty() { "" } else { "," }))
    }
}

impl Exposition {
    pub fn with_timestamp(time: Timestamp) -> Self {
        Self { time: format!(" {}", time.as_millisecond()), ..Self::default() }
    }

    /// Adds a sample. A value that could not be measured is left out.
    pub fn add(&mut self, name: &'static str, Labels(labels): &Labels, value: Option<impl Display>) {
        let Some(value) = value else { return };
        let [open, close] = if labels.is_empty() { ["", ""] } else { ["{", "}"] };
        writeln!(self.samples.entry(name).or_default(), "{name}{open}{labels}{close} {value}{}", self.time).ok();
    }

    /// Returns the text. Each metric's type is inferred from its name.
    pub fn finish(self) -> String {
        let family = |(name, samples): (&str, String)| {
            let is_counter = (name.ends_with("_total") && !name.ends_with("inodes_total")) || name.ends_with("failcnt");
            format!("# TYPE {name} {}\n{samples}", if is_counter { "counter" } else { "gauge" })
        };
        self.samples.into_iter().map(family).collect()
    }
}

pub fn seconds(nanos: i64) -> f64 {
    nanos as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_grouped_and_a_label_stays_text() {
        let mut text = Exposition::default();
        text.add("b_total", &Labels::of([("image", "x\"} 1\nevil{a=\\")]), Some(1));
        text.add("a", &Labels::default(), Some(0.5));
        text.add("b_total", &Labels::of([("k", "v")]).and("l", "w"), Some(2));
        text.add("c", &Labels::default(), None::<i64>);
        let counter = r#"b_total{image="x\"} 1\nevil{a=\\"} 1"#;
        assert_eq!(
            text.finish(),
            format!("# TYPE a gauge\na 0.5\n# TYPE b_total counter\n{counter}\nb_total{{k=\"v\",l=\"w\"}} 2\n")
        );
    }
}
