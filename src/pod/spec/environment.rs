//! Generates a container's environment variables, and expands references of the form `$(NAME)`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use keelet_host::mounts::namespace::on_host;
use keelet_model::{EnvFromSource, EnvVarSource, FileKeySelector, KeySelector, Pod};

use super::container_inputs::ContainerInputs;
use super::{Error, env_file};
use crate::client::objects::{Kind, Reader};

/// Environment variables by name. The values are bytes, because a Secret's values are.
pub type Variables = BTreeMap<String, Vec<u8>>;

/// Collects the variables of Services, then `envFrom`, then `env`. A later one overrides an earlier one, and can refer
/// to it.
pub async fn of_container(inputs: &ContainerInputs<'_>) -> Result<Variables, Error> {
    let ContainerInputs { generator, pod, container, objects, .. } = inputs;
    let linked_namespace = (pod.spec.enable_service_links != Some(false)).then_some(pod.meta.namespace.as_str());
    let mut variables: Variables =
        generator.services.variables(linked_namespace).into_iter().map(|(name, value)| (name, value.into())).collect();

    for from in &container.env_from {
        for (kind, reference) in [(Kind::ConfigMap, &from.config_map_ref), (Kind::Secret, &from.secret_ref)] {
            let Some(reference) = reference else { continue };
            let content = objects.get(kind, &reference.name, reference.optional).await?.unwrap_or_default();
            variables.extend(content.data.iter().map(|(key, value)| (format!("{}{key}", from.prefix), value.clone())));
        }
    }
    for variable in &container.env {
        let value = match variable.value_from.as_deref().filter(|_| variable.value.is_empty()) {
            None => Some(expand(&variable.value, |name| lookup(&variables, name)).into()),
            Some(source) => resolve(inputs, source).await?,
        };
        variables.extend(value.map(|value| (variable.name.clone(), value)));
    }
    // A NUL byte is refused here, because the runtime's error would quote the value, which may be a secret.
    match variables.iter().find(|(_, value)| value.contains(&0)) {
        Some((name, _)) => Err(Error::NulInVariable(name.clone())),
        None => Ok(variables),
    }
}

/// Watches the ConfigMaps and Secrets that the pod's containers need, so that a container can restart while the API
/// server is unreachable.
pub fn follow_references(pod: &Pod, objects: &Reader) {
    for secret in pod.spec.image_pull_secrets.iter().filter(|secret| !secret.name.is_empty()) {
        objects.prefetch(Kind::Secret, &secret.name);
    }
    for (_, container) in pod.containers() {
        for EnvFromSource { config_map_ref, secret_ref, .. } in &container.env_from {
            config_map_ref.iter().for_each(|map| objects.prefetch(Kind::ConfigMap, &map.name));
            secret_ref.iter().for_each(|secret| objects.prefetch(Kind::Secret, &secret.name));
        }
        for source in container.env.iter().filter_map(|variable| variable.value_from.as_deref()) {
            match source {
                EnvVarSource::ConfigMapKey(key) => objects.prefetch(Kind::ConfigMap, &key.name),
                EnvVarSource::SecretKey(key) => objects.prefetch(Kind::Secret, &key.name),
                _ => {}
            }
        }
    }
}

/// Resolves a `valueFrom`. Returns `None` for an optional key that is missing.
async fn resolve(inputs: &ContainerInputs<'_>, source: &EnvVarSource) -> Result<Option<Vec<u8>>, Error> {
    let list =
        |ips: &[IpAddr], limit: usize| ips.iter().take(limit).map(ToString::to_string).collect::<Vec<_>>().join(",");
    let text = match source {
        EnvVarSource::ConfigMapKey(key) => return key_value(inputs, Kind::ConfigMap, key).await,
        EnvVarSource::SecretKey(key) => return key_value(inputs, Kind::Secret, key).await,
        EnvVarSource::Resource(field) => {
            field.resolve(inputs.pod, Some(inputs.container), &inputs.generator.node.borrow().allocatable)?
        }
        EnvVarSource::Field(field) => match field.field_path.as_str() {
            "status.podIP" => list(inputs.pod_ips, 1),
            "status.podIPs" => list(inputs.pod_ips, 2),
            "status.hostIP" => list(&inputs.generator.node.borrow().ips, 1),
            "status.hostIPs" => list(&inputs.generator.node.borrow().ips, 2),
            _ => field.resolve(inputs.pod)?,
        },
        EnvVarSource::FileKey(file) => return file_value(inputs, file).await,
    };
    Ok(Some(text.into()))
}

async fn file_value(inputs: &ContainerInputs<'_>, selector: &FileKeySelector) -> Result<Option<Vec<u8>>, Error> {
    let FileKeySelector { volume_name: volume, path, key, optional } = selector.clone();
    let dir = inputs.volumes.get(&volume).map(|mounted| mounted.path.clone());
    let file = selector.clone();
    match on_host(move || {
        std::io::Result::Ok(dir.map_or(Ok(None), |dir| env_file::read(&dir, file.path.as_ref(), &file.key)))
    })
    .await?
    {
        Ok(None) if !optional => Err(Error::MissingFileKey { key, path, volume }),
        Ok(value) => Ok(value.map(String::into_bytes)),
        Err(cause) => Err(Error::EnvFile { path, volume, cause }),
    }
}

async fn key_value(
    inputs: &ContainerInputs<'_>,
    kind: Kind,
    KeySelector { name, key, optional }: &KeySelector,
) -> Result<Option<Vec<u8>>, Error> {
    match inputs.objects.get(kind, name, *optional).await?.and_then(|content| content.data.get(key).cloned()) {
        None if !optional => Err(Error::MissingKey {
            key: key.clone(),
            kind,
            namespace: inputs.pod.meta.namespace.clone(),
            name: name.clone(),
        }),
        value => Ok(value),
    }
}

/// Returns a variable's value as text, for use with [`expand`].
pub fn lookup(variables: &Variables, name: &str) -> Option<String> {
    variables.get(name).map(|value| String::from_utf8_lossy(value).into_owned())
}

/// Replaces `$(NAME)` and turns `$$` into `$`. An unknown name stays as written.
pub fn expand(mut word: &str, mut lookup: impl FnMut(&str) -> Option<String>) -> String {
    let mut expanded = String::new();
    while let Some((before, after)) = word.split_once('$') {
        expanded.push_str(before);
        word = match after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            Some((name, rest)) => {
                expanded.push_str(&lookup(name).unwrap_or_else(|| format!("$({name})")));
                rest
            }
            None => {
                expanded.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    expanded + word
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn expansion_is_one_pass() {
        let lookup = |name: &str| (name == "A").then(|| "$(A)é".to_owned());
        let cases = [
            ("x$(A)$(A)", "x$(A)é$(A)é"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$$(A)é"),
            ("$(B) $A $", "$(B) $A $"),
            ("$(A $$", "$(A $"),
            ("$($(A))", "$($(A))"),
        ];
        for (word, wanted) in cases {
            assert_eq!(expand(word, lookup), wanted, "{word}");
        }
    }
}
