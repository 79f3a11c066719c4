//! Whether a pod's selectors and tolerations suit a node.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Pod, Taint};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

impl NodeSelector {
    pub fn matches(&self, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.node_selector_terms.iter().any(|term| {
            *term != Term::default()
                && term.match_expressions.iter().all(|one| one.holds_for(labels.get(&one.key).map(String::as_str)))
                && term.match_fields.iter().all(|one| one.holds_for((one.key == "metadata.name").then_some(node_name)))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Requirement {
    fn holds_for(&self, value: Option<&str>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse::<i64>().ok()?));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

impl Pod {
    pub fn selects(&self, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
        let required = self.spec.affinity.node_affinity.required.as_ref();
        self.spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && required.is_none_or(|selector| selector.matches(node_name, labels))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.spec.tolerations.iter().any(|toleration| {
            ["", taint.effect.name()].contains(&toleration.effect.as_str())
                && ["", &taint.key].contains(&toleration.key.as_str())
                && match toleration.operator.as_str() {
                    "Exists" => true,
                    "" | "Equal" => toleration.value == taint.value,
                    _ => false,
                }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_operator_tolerates_nothing() {
        let taint = Taint { key: "k".into(), value: "5".into(), effect: crate::TaintEffect::NoExecute };
        let tolerates = |operator| {
            Pod::sample(&format!("tolerations: [{{key: k, value: '5', operator: '{operator}'}}]")).tolerates(&taint)
        };
        assert_eq!(["", "Equal", "Exists", "Gt"].map(tolerates), [true, true, true, false]);
    }

    #[test]
    fn one_whole_term_has_to_match() {
        let selects = |terms: &str| {
            let affinity =
                format!("{{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: {terms}}}}}");
            let labels = BTreeMap::from([("zone".into(), "a".into()), ("size".into(), "8".into())]);
            Pod::sample(&format!("affinity: {{nodeAffinity: {affinity}}}")).selects("node", &labels)
        };
        assert!(selects(
            "[{}, {matchExpressions: [{key: size, operator: Gt, values: ['4']}, {key: gpu, operator: NotIn}]}]"
        ));
        assert!(selects("[{matchFields: [{key: metadata.name, operator: In, values: [node]}]}]"));
        assert!(!selects(
            "[{matchExpressions: [{key: zone, operator: In, values: [a]}, {key: gpu, operator: Exists}]}]"
        ));
        assert!(!selects("[{}]") && !selects("[]"));
    }
}
