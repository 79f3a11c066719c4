//! Writes Prometheus text for values that are read at each scrape. A registry would keep every label of every sample in
//! memory.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Arc;

use jiff::Timestamp;

/// A response in the Prometheus text format, while it is being built.
#[derive(Default)]
pub struct Exposition {
    /// The format requires the samples of one metric to be adjacent.
    families: BTreeMap<&'static str, Family>,
    /// The timestamp that follows each value, or an empty string.
    time: String,
}

/// The samples of one metric. Labels are most of the text, so they are shared until a line is written.
#[derive(Default)]
struct Family {
    labels: Vec<Labels>,
    /// One line for each of `labels`.
    values: String,
}

/// A list of `name="value"` pairs that are already escaped.
#[derive(Clone, Default)]
pub struct Labels(Arc<str>);

impl Labels {
    pub fn of<const N: usize>(pairs: [(&str, &str); N]) -> Self {
        Self::default().extended(&pairs)
    }

    /// Returns these labels and one more.
    pub fn and(&self, name: &str, value: &str) -> Self {
        self.extended(&[(name, value)])
    }

    fn extended(&self, pairs: &[(&str, &str)]) -> Self {
        let added: usize = pairs.iter().map(|(name, value)| name.len() + value.len() + r#",="""#.len()).sum();
        let text = String::with_capacity(self.0.len() + added) + &self.0;
        Self(pairs.iter().copied().fold(text, with_label).into())
    }
}

fn with_label(mut text: String, (name, value): (&str, &str)) -> String {
    text.extend([if text.is_empty() { "" } else { "," }, name, "=\""]);
    if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
        text += &value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    } else {
        text += value;
    }
    text + "\""
}

impl Exposition {
    pub fn with_timestamp(time: Timestamp) -> Self {
        Self { time: format!(" {}", time.as_millisecond()), ..Self::default() }
    }

    /// Adds a sample. A value that could not be measured is left out.
    pub fn add(&mut self, name: &'static str, labels: &Labels, value: Option<impl Display>) {
        let Some(value) = value else { return };
        let family = self.families.entry(name).or_default();
        family.labels.push(labels.clone());
        writeln!(family.values, "{value}").ok();
    }

    pub fn append(&mut self, other: Self) {
        for (name, Family { labels, values }) in other.families {
            let family = self.families.entry(name).or_default();
            family.labels.extend(labels);
            family.values += &values;
        }
    }

    /// Returns the text, one metric at a time. Each metric's type is inferred from its name.
    pub fn into_parts(self) -> impl Iterator<Item = String> + Send {
        self.families.into_iter().map(move |(name, Family { labels, values })| {
            let is_counter = (name.ends_with("_total") && !name.ends_with("inodes_total")) || name.ends_with("failcnt");
            let mut text = format!("# TYPE {name} {}\n", if is_counter { "counter" } else { "gauge" });
            let fixed_length = name.len() + "{} ".len() + self.time.len();
            text.reserve(values.len() + labels.iter().map(|labels| fixed_length + labels.0.len()).sum::<usize>());
            for (Labels(labels), value) in labels.iter().zip(values.lines()) {
                let [open, close] = if labels.is_empty() { ["", " "] } else { ["{", "} "] };
                text.extend([name, open, labels, close, value, &self.time, "\n"]);
            }
            text
        })
    }

    pub fn finish(self) -> String {
        self.into_parts().collect()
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
        let mut more = Exposition::default();
        more.add("b_total", &Labels::of([("k", "v")]).and("l", "w"), Some(2));
        text.append(more);
        text.add("c", &Labels::default(), None::<i64>);
        let counter = r#"b_total{image="x\"} 1\nevil{a=\\"} 1"#;
        assert_eq!(
            text.finish(),
            format!("# TYPE a gauge\na 0.5\n# TYPE b_total counter\n{counter}\nb_total{{k=\"v\",l=\"w\"}} 2\n")
        );
    }
}
