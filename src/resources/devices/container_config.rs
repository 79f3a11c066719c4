//! Adds what device plugins ask for to the CRI configuration of a container.

use std::collections::BTreeMap;

use super::checkpoint::DeviceAllocation;
use super::error::ContainerError;
use super::wire::ContainerAllocateResponse;
use crate::runtime::{cri, labels};

/// Adds the plugins' responses, and an annotation with the device ids, from which a lost checkpoint is rebuilt.
pub fn add_devices(
    config: &mut cri::ContainerConfig,
    allocated: Vec<(DeviceAllocation, ContainerAllocateResponse)>,
    runtime_ignores_cdi: bool,
) -> Result<(), ContainerError> {
    let ids: BTreeMap<_, _> =
        allocated.iter().map(|(allocation, _)| (&allocation.resource, allocation.ids())).collect();
    if !ids.is_empty() {
        config.annotations.insert(labels::DEVICES.into(), serde_json::json!(ids).to_string());
    }
    for (allocation, response) in allocated {
        if !response.cdi_devices.is_empty() && runtime_ignores_cdi {
            return Err(ContainerError::CdiUnsupported { resource: allocation.resource });
        }
        add_response(config, response);
    }
    Ok(())
}

/// The variables, annotations, mounts and devices that the container already has win over the plugin's.
fn add_response(config: &mut cri::ContainerConfig, response: ContainerAllocateResponse) {
    for (key, value) in response.envs {
        if config.envs.iter().all(|existing| existing.key != key) {
            config.envs.push(cri::KeyValue { key, value: value.into() });
        }
    }
    for (key, value) in response.annotations {
        config.annotations.entry(key).or_insert(value);
    }
    for mount in response.mounts {
        if config.mounts.iter().all(|existing| existing.container_path != mount.container_path) {
            let mount = cri::Mount {
                container_path: mount.container_path,
                host_path: mount.host_path,
                readonly: mount.read_only,
                ..Default::default()
            };
            // The mount of the termination message has to stay the last one, where the pod worker looks for it.
            config.mounts.insert(0, mount);
        }
    }
    for device in response.devices {
        if config.devices.iter().all(|existing| existing.container_path != device.container_path) {
            config.devices.push(cri::Device {
                container_path: device.container_path,
                host_path: device.host_path,
                permissions: device.permissions,
            });
        }
    }
    config.cdi_devices.extend(response.cdi_devices.into_iter().map(|device| cri::CdiDevice { name: device.name }));
}
