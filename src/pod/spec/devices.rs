//! What device plugins add to a container.

use std::collections::BTreeMap;

use super::Error;
use super::container::Recipe;
use crate::runtime::{labels, wire};

/// The container's own variables and annotations win over a plugin's.
pub async fn add(recipe: &Recipe<'_>, config: &mut wire::ContainerConfig) -> Result<(), Error> {
    let prepared =
        recipe.cancel.run_until_cancelled(recipe.generator.devices.prepare(recipe.pod, recipe.container)).await;
    let prepared = prepared.unwrap_or_else(|| Err("the start was called off".into())).map_err(Error::Invalid)?;
    let held: BTreeMap<_, _> = prepared.iter().map(|(grant, _)| (&grant.resource, grant.ids())).collect();
    config
        .annotations
        .extend((!held.is_empty()).then(|| (labels::DEVICES.into(), serde_json::json!(held).to_string())));
    for (grant, allocation) in prepared {
        if !allocation.cdi_devices.is_empty() && recipe.generator.runtime_health.borrow().ignores_cdi {
            let remedy = "use containerd 1.7.2 or later with enable_cdi";
            return Err(Error::Invalid(format!(
                "{} comes as a CDI device, which the runtime would ignore; {remedy}",
                grant.resource
            )));
        }
        for (name, value) in allocation.environment {
            if config.envs.iter().all(|own| own.key != name) {
                config.envs.push(wire::KeyValue { key: name, value: value.into() });
            }
        }
        for (key, value) in allocation.annotations {
            config.annotations.entry(key).or_insert(value);
        }
        for mount in allocation.mounts {
            if config.mounts.iter().all(|own| own.container_path != mount.container_path) {
                let container_path = mount.container_path;
                let host_path = mount.host_path;
                let read_only = mount.read_only;
                // The last mount is the termination message's.
                config
                    .mounts
                    .insert(0, wire::Mount { container_path, host_path, readonly: read_only, ..Default::default() });
            }
        }
        for node in allocation.nodes {
            if config.devices.iter().all(|own| own.container_path != node.container_path) {
                config.devices.push(wire::Device {
                    container_path: node.container_path,
                    host_path: node.host_path,
                    permissions: node.permissions,
                });
            }
        }
        config
            .cdi_devices
            .extend(allocation.cdi_devices.into_iter().map(|device| wire::CdiDevice { name: device.name }));
    }
    Ok(())
}
