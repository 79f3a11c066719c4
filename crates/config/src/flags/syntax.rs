//! Parses the text of a flag as the kubelet's flag library does.

use Syntax::{Bool, FeatureGates, Headers, List, MemoryReservations, Number, Pairs, Taints, Text};
use clap::{Arg, ArgAction};
use serde_json::{Map, Value, json};

/// The reason why a flag's text is not a value of its syntax.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SyntaxError {
    #[error("{item:?} is not of the form key{separator}value")]
    Pair { item: String, separator: char },
    #[error("{0:?} is not a whole number")]
    Number(String),
    #[error("{0:?} is neither true nor false")]
    Bool(String),
    #[error("{0:?} is not of the form key=value:effect")]
    Taint(String),
    #[error("{0:?} is not of the form 0:memory=1Gi,hugepages-2Mi=1Gi")]
    MemoryReservation(String),
}

/// The form of a flag's text. If a flag is repeated, the last value wins unless the variant says otherwise.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Text,
    Number,
    Bool,
    /// The form is `a,b`. A repeated flag adds to the list.
    List,
    /// The form is `key=value,…`, with this separator in place of `=`. Repeated flags merge.
    Pairs(char),
    /// The form is `Name=true,…`. Repeated flags merge.
    FeatureGates,
    /// The form is `name:value,…`. A name may have several values, and repeated flags merge.
    Headers,
    /// The form is `key=value:effect,…`.
    Taints,
    /// The form is `node:name=size,…;…`. A repeated flag adds to the list.
    MemoryReservations,
}

impl Syntax {
    /// Declares a flag. As in the kubelet, underscores may replace the dashes in its name.
    pub(super) fn argument(self, flag: &'static str) -> Arg {
        let underscored = flag.contains('-').then(|| flag.replace('-', "_"));
        let argument = Arg::new(flag).long(flag).aliases(underscored).short((flag == "v").then_some('v'));
        let argument = argument.action(ArgAction::Append);
        match self {
            Bool => argument.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
            _ => argument.value_name("VALUE").allow_hyphen_values(true),
        }
    }

    /// Parses a flag that was given once for each of `texts`.
    pub(super) fn parse(self, texts: &[&str]) -> Result<Value, SyntaxError> {
        let last = texts.last().copied().unwrap_or_default();
        let pairs = |separator: char| {
            items(texts).map(move |item| match item.split_once(separator) {
                Some((key, value)) => Ok((key.trim().to_owned(), value.trim())),
                None => Err(SyntaxError::Pair { item: item.into(), separator }),
            })
        };
        Ok(match self {
            Text => last.into(),
            Number => last.parse::<i64>().map_err(|_| SyntaxError::Number(last.into()))?.into(),
            Bool => parse_bool(last)?.into(),
            List => items(texts).collect(),
            Pairs(separator) => pairs(separator).collect::<Result<_, _>>()?,
            FeatureGates => pairs('=')
                .map(|pair| pair.and_then(|(gate, on)| Ok((gate, parse_bool(on)?))))
                .collect::<Result<_, _>>()?,
            Taints => items(&[last]).map(parse_taint).collect::<Result<_, _>>()?,
            MemoryReservations => {
                let items = texts.iter().flat_map(|text| text.split(';')).filter(|item| !item.trim().is_empty());
                items.map(parse_memory_reservation).collect::<Result<_, _>>()?
            }
            Headers => {
                let mut headers = Map::new();
                for (name, value) in pairs(':').collect::<Result<Vec<_>, _>>()? {
                    if let Value::Array(values) = headers.entry(name).or_insert(json!([])) {
                        values.push(value.into());
                    }
                }
                headers.into()
            }
        })
    }
}

fn items<'a>(texts: &[&'a str]) -> impl Iterator<Item = &'a str> {
    texts.iter().flat_map(|text| text.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

pub(crate) fn parse_bool(text: &str) -> Result<bool, SyntaxError> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(SyntaxError::Bool(text.into())),
    }
}

fn parse_taint(text: &str) -> Result<Value, SyntaxError> {
    let (pair, effect) = text.split_once(':').ok_or_else(|| SyntaxError::Taint(text.into()))?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Ok(json!({"key": key, "value": value, "effect": effect}))
}

fn parse_memory_reservation(text: &str) -> Result<Value, SyntaxError> {
    let parts = text.split_once(':').and_then(|(node, limits)| Some((node.trim().parse::<u32>().ok()?, limits)));
    let (node, limits) = parts.ok_or_else(|| SyntaxError::MemoryReservation(text.into()))?;
    Ok(json!({"numaNode": node, "limits": Pairs('=').parse(&[limits])?}))
}
