//! Compares two configurations, field by field.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use crate::Config;

/// A field whose value differs. One that is not set is null.
#[derive(Debug, Serialize)]
pub struct FieldChange {
    pub field: String,
    pub from: Value,
    pub to: Value,
}

impl Config {
    /// Lists what a restart on `next` would change. A ConfigMap's settings for the proxier begin with `proxy.`.
    pub fn changes_to(&self, next: &Self) -> Vec<FieldChange> {
        let [before, after] = [self, next].map(|config| {
            let mut fields = config.for_display();
            fields["emulatedVersion"] = config.release().to_string().into();
            fields["proxy"] = if config.proxy_overlay.is_null() { json!({}) } else { config.proxy_overlay.clone() };
            fields
        });
        let changes = differences(&before, &after, &["proxy.apiVersion", "proxy.kind"]).into_iter();
        changes.map(|(field, (from, to))| FieldChange { field, from: from.clone(), to: to.clone() }).collect()
    }
}

/// Returns the dotted paths at which two documents differ, with both values. Those in or below `except` are left out.
pub(crate) fn differences<'a>(
    before: &'a Value,
    after: &'a Value,
    except: &[&str],
) -> BTreeMap<String, (&'a Value, &'a Value)> {
    let mut found = BTreeMap::new();
    let mut pending = vec![(String::new(), before, after)];
    while let Some((path, before, after)) = pending.pop() {
        if before == after || except.contains(&path.as_str()) {
            continue;
        }
        let keys = before.as_object().into_iter().chain(after.as_object()).flat_map(|fields| fields.keys());
        let keys: BTreeSet<&String> = keys.collect();
        let dot = if path.is_empty() { "" } else { "." };
        pending.extend(keys.iter().map(|&key| (format!("{path}{dot}{key}"), &before[key], &after[key])));
        if keys.is_empty() {
            found.insert(path, (before, after));
        }
    }
    found
}
