//! The downward API, which gives a pod's fields and resources to its containers as text.

use std::collections::BTreeMap;

use crate::{
    CPU, Container, HUGE_PAGES_PREFIX, ObjectFieldSelector, Pod, Quantity, ResourceAmounts, ResourceFieldSelector,
};

/// The reason why a selector of the downward API has no value.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DownwardApiError {
    #[error("unsupported fieldPath: {0}")]
    UnsupportedField(String),
    #[error("container {0:?} not found")]
    ContainerNotFound(String),
    #[error("unsupported container resource: {0}")]
    UnsupportedResource(String),
}

impl ObjectFieldSelector {
    /// Returns the field's value. The caller has to resolve the IP addresses under `status` itself.
    pub fn resolve(&self, pod: &Pod) -> Result<String, DownwardApiError> {
        let entry = |map: &BTreeMap<String, String>, key: &str| map.get(key).cloned().unwrap_or_default();
        let subscript = self.field_path.strip_suffix("']").and_then(|path| path.split_once("['"));
        Ok(match (self.field_path.as_str(), subscript) {
            ("metadata.name", _) => pod.meta.name.clone(),
            ("metadata.namespace", _) => pod.meta.namespace.clone(),
            ("metadata.uid", _) => pod.meta.uid.clone(),
            ("metadata.labels", _) => format_map(&pod.meta.labels),
            ("metadata.annotations", _) => format_map(&pod.meta.annotations),
            ("spec.nodeName", _) => pod.spec.node_name.clone(),
            ("spec.serviceAccountName", _) => pod.spec.service_account_name.clone(),
            (_, Some(("metadata.labels", key))) => entry(&pod.meta.labels, key),
            (_, Some(("metadata.annotations", key))) => entry(&pod.meta.annotations, key),
            (other, _) => return Err(DownwardApiError::UnsupportedField(other.into())),
        })
    }
}

impl ResourceFieldSelector {
    /// Returns the request or limit, divided by the divisor and rounded up. `default_container` applies if the selector
    /// names no container.
    ///
    /// A missing limit falls back to the pod's limit, and then to the node's `allocatable`. For huge pages it is 0,
    /// because a container gets only those that it asks for.
    pub fn resolve(
        &self,
        pod: &Pod,
        default_container: Option<&Container>,
        allocatable: &ResourceAmounts,
    ) -> Result<String, DownwardApiError> {
        let named = pod.container(&self.container_name).map(|(_, container)| container);
        let container = named.or(default_container.filter(|_| self.container_name.is_empty()));
        let container = container.ok_or_else(|| DownwardApiError::ContainerNotFound(self.container_name.clone()))?;
        let (name, amount) = match self.resource.split_once('.') {
            Some(("requests", name)) => (name, container.resources.requested().get(name)),
            Some(("limits", name)) if name.starts_with(HUGE_PAGES_PREFIX) => {
                (name, container.resources.limited().get(name))
            }
            Some(("limits", name)) => (name, pod.container_limit(container, name).unwrap_or(allocatable.get(name))),
            _ => return Err(DownwardApiError::UnsupportedResource(self.resource.clone())),
        };
        let divisor = self.divisor.clone().filter(|divisor| divisor.milli() > 0).unwrap_or(Quantity::from_count(1));
        let divisor = if name == CPU { divisor.milli() } else { divisor.value() };
        Ok(amount.unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
    }
}

/// Formats lines of `key="value"`. Values are quoted as Go quotes strings, because readers unquote them that way.
fn format_map(map: &BTreeMap<String, String>) -> String {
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
        assert_eq!(format_map(&map), "a=\"\"\nb=\"é\\\"\\n\\\\\\x01\\u00a0'\"");
    }

    #[test]
    fn an_unset_huge_page_limit_is_zero() {
        let pod = Pod::sample("containers: [{name: a}, {name: b, resources: {limits: {hugepages-2Mi: 4Mi}}}]");
        let limits = ["a", "b"].map(|name| {
            let resource = "limits.hugepages-2Mi".into();
            let field = ResourceFieldSelector { container_name: name.into(), resource, divisor: None };
            field.resolve(&pod, None, &ResourceAmounts([("hugepages-2Mi".into(), 1 << 30)].into())).unwrap()
        });
        assert_eq!(limits, ["0", "4194304"]);
    }

    #[test]
    fn resources_round_up_and_fall_back_to_the_node() {
        let pod = Pod::sample("containers: [{name: c, resources: {requests: {cpu: 10m}, limits: {memory: 65Mi}}}]");
        let resolve = |resource: &str, divisor: &str| {
            let field = ResourceFieldSelector {
                container_name: "c".into(),
                resource: resource.into(),
                divisor: divisor.parse().ok(),
            };
            field.resolve(&pod, None, &ResourceAmounts([(CPU.into(), 3500)].into())).unwrap()
        };
        let values =
            [("requests.cpu", "0"), ("limits.cpu", "1m"), ("limits.memory", "1Mi"), ("requests.memory", "1Gi")];
        assert_eq!(values.map(|(resource, divisor)| resolve(resource, divisor)), ["1", "3500", "65", "1"]);
    }
}
