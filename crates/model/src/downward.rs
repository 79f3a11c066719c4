//! The downward API: facts about a pod, as text for its own containers.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Amounts, CPU, Container, HUGE_PAGES, Pod, Quantity};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldRef {
    pub field_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceFieldRef {
    container_name: String,
    resource: String,
    divisor: Option<Quantity>,
}

impl FieldRef {
    /// Every field but the addresses in the status.
    pub fn resolve(&self, pod: &Pod) -> Result<String, String> {
        let entry = |map: &BTreeMap<String, String>, key: &str| map.get(key).cloned().unwrap_or_default();
        let subscript = self.field_path.strip_suffix("']").and_then(|path| path.split_once("['"));
        Ok(match (self.field_path.as_str(), subscript) {
            ("metadata.name", _) => pod.meta.name.clone(),
            ("metadata.namespace", _) => pod.meta.namespace.clone(),
            ("metadata.uid", _) => pod.meta.uid.clone(),
            ("metadata.labels", _) => listing(&pod.meta.labels),
            ("metadata.annotations", _) => listing(&pod.meta.annotations),
            ("spec.nodeName", _) => pod.spec.node_name.clone(),
            ("spec.serviceAccountName", _) => pod.spec.service_account_name.clone(),
            (_, Some(("metadata.labels", key))) => entry(&pod.meta.labels, key),
            (_, Some(("metadata.annotations", key))) => entry(&pod.meta.annotations, key),
            (other, _) => return Err(format!("unsupported fieldPath: {other}")),
        })
    }
}

impl ResourceFieldRef {
    /// A missing limit reads as the pod's or the node's `allocatable`, but as 0 for huge pages, of which a container
    /// gets only what it asks for. `own` is meant if no container is named.
    pub fn resolve(&self, pod: &Pod, own: Option<&Container>, allocatable: &Amounts) -> Result<String, String> {
        let named = pod.container(&self.container_name).map(|(_, container)| container);
        let container = named.or(own.filter(|_| self.container_name.is_empty()));
        let container = container.ok_or_else(|| format!("container {:?} not found", self.container_name))?;
        let (name, amount) = match self.resource.split_once('.') {
            Some(("requests", name)) => (name, container.resources.requested().get(name)),
            Some(("limits", name)) if name.starts_with(HUGE_PAGES) => (name, container.resources.limited().get(name)),
            Some(("limits", name)) => (name, pod.limit_of(container, name).unwrap_or(allocatable.get(name))),
            _ => return Err(format!("unsupported container resource: {}", self.resource)),
        };
        let divisor = self.divisor.clone().filter(|divisor| divisor.milli() > 0).unwrap_or(Quantity::from_count(1));
        let divisor = if name == CPU { divisor.milli() } else { divisor.value() };
        Ok(amount.unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
    }
}

/// Lines of `key="value"`, quoted as Go quotes strings, since that is what readers unquote.
fn listing(map: &BTreeMap<String, String>) -> String {
    let escape = |c: char| match ("\x07\x08\x0c\n\r\t\x0b\"\\".find(c), u32::from(c)) {
        (Some(index), _) => format!("\\{}", &"abfnrtv\"\\"[index..=index]),
        (None, code @ (..0x20 | 0x7f)) => format!("\\x{code:02x}"),
        (None, code) if c.is_control() || (c.is_whitespace() && c != ' ') => format!("\\u{code:04x}"),
        _ => c.to_string(),
    };
    let lines: Vec<String> =
        map.iter().map(|(key, value)| format!("{key}=\"{}\"", String::from_iter(value.chars().map(escape)))).collect();
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_are_listed_with_go_quoting() {
        let map = BTreeMap::from([("b".into(), "é\"\n\\\x01\u{a0}'".into()), ("a".into(), String::new())]);
        assert_eq!(listing(&map), "a=\"\"\nb=\"é\\\"\\n\\\\\\x01\\u00a0'\"");
    }

    #[test]
    fn an_unset_huge_page_limit_is_zero() {
        let pod = Pod::sample("containers: [{name: a}, {name: b, resources: {limits: {hugepages-2Mi: 4Mi}}}]");
        let limits = ["a", "b"].map(|name| {
            let resource = "limits.hugepages-2Mi".into();
            let field = ResourceFieldRef { container_name: name.into(), resource, divisor: None };
            field.resolve(&pod, None, &Amounts([("hugepages-2Mi".into(), 1 << 30)].into())).unwrap()
        });
        assert_eq!(limits, ["0", "4194304"]);
    }

    #[test]
    fn resources_round_up_and_fall_back_to_the_node() {
        let pod = Pod::sample("containers: [{name: c, resources: {requests: {cpu: 10m}, limits: {memory: 65Mi}}}]");
        let resolve = |resource: &str, divisor: &str| {
            let field = ResourceFieldRef {
                container_name: "c".into(),
                resource: resource.into(),
                divisor: divisor.parse().ok(),
            };
            field.resolve(&pod, None, &Amounts([(CPU.into(), 3500)].into())).unwrap()
        };
        let values =
            [("requests.cpu", "0"), ("limits.cpu", "1m"), ("limits.memory", "1Mi"), ("requests.memory", "1Gi")];
        assert_eq!(values.map(|(resource, divisor)| resolve(resource, divisor)), ["1", "3500", "65", "1"]);
    }
}
