//! Node selectors, node affinity and tolerations, which say on which nodes a pod may run.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Taint;

/// A pod's `affinity`. A node checks only the required node affinity; the rest is for the scheduler.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: NodeAffinity,
}

impl Affinity {
    pub(crate) fn matches(&self, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.node_affinity.required.as_ref().is_none_or(|selector| selector.matches(node_name, labels))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

/// Selects nodes for a pod or a PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

impl NodeSelector {
    /// Replaces each label for which `new_name` gives another.
    pub(crate) fn rename_labels(&mut self, new_name: impl Fn(&str) -> Option<&'static str>) {
        for requirement in self.node_selector_terms.iter_mut().flat_map(|term| &mut term.match_expressions) {
            if let Some(name) = new_name(&requirement.key) {
                requirement.key = name.into();
            }
        }
    }

    /// Whether all requirements of at least one term hold. An empty term matches no node.
    pub fn matches(&self, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.node_selector_terms.iter().any(|term| {
            *term != NodeSelectorTerm::default()
                && term
                    .match_expressions
                    .iter()
                    .all(|requirement| requirement.matches(labels.get(&requirement.key).map(String::as_str)))
                && term
                    .match_fields
                    .iter()
                    .all(|requirement| requirement.matches((requirement.key == "metadata.name").then_some(node_name)))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<NodeSelectorRequirement>,
    match_fields: Vec<NodeSelectorRequirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeSelectorRequirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl NodeSelectorRequirement {
    fn matches(&self, value: Option<&str>) -> bool {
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

impl Toleration {
    pub(crate) fn tolerates(&self, taint: &Taint) -> bool {
        ["", taint.effect.name()].contains(&self.effect.as_str())
            && ["", &taint.key].contains(&self.key.as_str())
            && match self.operator.as_str() {
                "Exists" => true,
                "" | "Equal" => self.value == taint.value,
                _ => false,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pod;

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
            Pod::sample(&format!("affinity: {{nodeAffinity: {affinity}}}")).matches_node("node", &labels)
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
