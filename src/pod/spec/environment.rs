//! A container's environment, and `$(NAME)` in its words.

use std::collections::BTreeMap;
use std::net::IpAddr;

use keelet_model::{EnvFrom, EnvSource, KeyRef, Pod};

use super::Error;
use super::container::Recipe;
use crate::client::objects::{Kind, Reader};

/// Values are bytes, because a Secret's are.
pub type Variables = BTreeMap<String, Vec<u8>>;

/// Services come first, then `envFrom`, then `env`. The later wins, and sees the earlier.
pub async fn of(recipe: &Recipe<'_>) -> Result<Variables, Error> {
    let Recipe { generator, pod, container, objects, .. } = recipe;
    let linked = (pod.spec.enable_service_links != Some(false)).then_some(pod.meta.namespace.as_str());
    let mut variables: Variables =
        generator.services.variables(linked).into_iter().map(|(name, value)| (name, value.into())).collect();

    for from in &container.env_from {
        for (kind, reference) in [(Kind::ConfigMap, &from.config_map_ref), (Kind::Secret, &from.secret_ref)] {
            let Some(reference) = reference else { continue };
            let content = objects.get(kind, &reference.name, reference.optional).await?.unwrap_or_default();
            variables.extend(content.data.iter().map(|(key, value)| (format!("{}{key}", from.prefix), value.clone())));
        }
    }
    for variable in &container.env {
        let value = match variable.value_from.as_deref().filter(|_| variable.value.is_empty()) {
            None => Some(expand(&variable.value, |name| text(&variables, name)).into()),
            Some(source) => resolve(recipe, source).await?,
        };
        variables.extend(value.map(|value| (variable.name.clone(), value)));
    }
    // The runtime's own complaint would quote the value.
    match variables.iter().find(|(_, value)| value.contains(&0)) {
        Some((name, _)) => Err(Error::Invalid(format!("the environment variable {name} holds a NUL byte"))),
        None => Ok(variables),
    }
}

/// Watches all that the pod's containers are made from, so that one can restart while the API server is away.
pub fn follow_references(pod: &Pod, objects: &Reader) {
    for secret in pod.spec.image_pull_secrets.iter().filter(|secret| !secret.name.is_empty()) {
        objects.follow(Kind::Secret, &secret.name);
    }
    for (_, container) in pod.containers() {
        for EnvFrom { config_map_ref, secret_ref, .. } in &container.env_from {
            config_map_ref.iter().for_each(|map| objects.follow(Kind::ConfigMap, &map.name));
            secret_ref.iter().for_each(|secret| objects.follow(Kind::Secret, &secret.name));
        }
        for source in container.env.iter().filter_map(|variable| variable.value_from.as_deref()) {
            match source {
                EnvSource::ConfigMapKey(key) => objects.follow(Kind::ConfigMap, &key.name),
                EnvSource::SecretKey(key) => objects.follow(Kind::Secret, &key.name),
                _ => {}
            }
        }
    }
}

/// `None` for an optional key that is missing.
async fn resolve(recipe: &Recipe<'_>, source: &EnvSource) -> Result<Option<Vec<u8>>, Error> {
    let list =
        |ips: &[IpAddr], most: usize| Ok(ips.iter().take(most).map(ToString::to_string).collect::<Vec<_>>().join(","));
    let text = match source {
        EnvSource::ConfigMapKey(key) => return value_of(recipe, Kind::ConfigMap, key).await,
        EnvSource::SecretKey(key) => return value_of(recipe, Kind::Secret, key).await,
        EnvSource::Resource(field) => {
            field.resolve(recipe.pod, Some(recipe.container), &recipe.generator.node.borrow().allocatable)
        }
        EnvSource::Field(field) => match field.field_path.as_str() {
            "status.podIP" => list(recipe.pod_ips, 1),
            "status.podIPs" => list(recipe.pod_ips, 2),
            "status.hostIP" => list(&recipe.generator.node.borrow().ips, 1),
            "status.hostIPs" => list(&recipe.generator.node.borrow().ips, 2),
            _ => field.resolve(recipe.pod),
        },
        EnvSource::FileKey(_) => Err("keelet does not support fileKeyRef".into()),
    };
    Ok(Some(text.map_err(Error::Invalid)?.into()))
}

async fn value_of(
    recipe: &Recipe<'_>,
    kind: Kind,
    KeyRef { name, key, optional }: &KeyRef,
) -> Result<Option<Vec<u8>>, Error> {
    match recipe.objects.get(kind, name, *optional).await?.and_then(|content| content.data.get(key).cloned()) {
        None if !optional => {
            Err(Error::Invalid(format!("couldn't find key {key} in {kind:?} {}/{name}", recipe.pod.meta.namespace)))
        }
        value => Ok(value),
    }
}

pub fn text(variables: &Variables, name: &str) -> Option<String> {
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
