//! Has a driver make and remove the global mount, and each pod's mount.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelet_host::block::devices;
use keelet_model::FlexVolumeSource;
use tonic::async_trait;

use super::calls::{DriverCalls, json_options, path_argument};
use super::driver::QUERY_DEADLINE;
use super::error::FlexError;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::interface::{DeviceMounter, Mounter};
use crate::volume::plugins::util::{filesystem, mount_util};
use crate::volume::spec::PodVolume;

const ATTACH_DEADLINE: Duration = Duration::from_secs(600);

#[async_trait]
impl DeviceMounter for FlexVolumeSource {
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        let calls = DriverCalls::new(context, self).await?;
        let options = json_options(self, request, []);
        let dir = context.global_dir();
        // Like the kubelet, keelet ignores the name and heeds only a failure, because the controller has to arrive at
        // the same name.
        calls.query("getvolumename", &[&options], QUERY_DEADLINE).await?;
        if let Some(reply) =
            calls.query("waitforattach", &[&path_argument(&context.device), &options], ATTACH_DEADLINE).await?
        {
            context.device = reply.text("device").into();
        }
        if mount_util::mount_at(&dir).await?.is_some() {
            return Ok(());
        }
        mount_util::make_dir(&dir).await?;
        match calls.call("mountdevice", &[&path_argument(&dir), &path_argument(&context.device), &options]).await? {
            None if context.device.is_absolute() => filesystem::format_and_mount(context, &self.fs_type, request).await,
            _ => Ok(()),
        }
    }

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        let dir = context.global_dir();
        if mount_util::mount_at(&dir).await?.is_some() {
            mount_util::ensure_sole_mount(context.root(), &dir).await?;
            unmount_with_driver(context, self, "unmountdevice", &dir).await?;
        }
        mount_util::remove_empty(&dir).await?;
        // A mount in another namespace is not in the host's mount table, but keeps the device busy.
        Ok(mount_util::with_path(&context.device, devices::ensure_idle).await?)
    }
}

#[async_trait]
impl Mounter for FlexVolumeSource {
    async fn set_up(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
        let calls = DriverCalls::new(context, self).await?;
        let dir = context.pod_path(&request.pod_volume());
        let capabilities = calls.driver.capabilities;
        if mount_util::mount_at(&dir).await?.is_none() {
            let is_new = !mount_util::exists(&dir).await?;
            if let Err(error) = mount(context, calls, self, request).await {
                // Without the directory, the driver is not asked to unmount what it never mounted.
                if is_new {
                    drop(mount_util::remove_empty(&dir).await);
                }
                return Err(error);
            }
        }
        let metrics_provider = if capabilities.metrics { MetricsProvider::StatFs } else { MetricsProvider::None };
        Ok(MountAttributes {
            applies_fs_group: capabilities.fs_group,
            allows_relabel: capabilities.relabel,
            metrics_provider,
        })
    }

    async fn tear_down(&self, context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
        let dir = &context.pod_path(pod_volume);
        if mount_util::exists(dir).await? { unmount_with_driver(context, self, "unmount", dir).await } else { Ok(()) }
    }
}

async fn mount(
    context: &VolumeContext,
    mut calls: DriverCalls,
    source: &FlexVolumeSource,
    request: &MountRequest,
) -> Result<(), Error> {
    let secret = context.host.secret(source.secret_ref.as_ref(), request).await?;
    let pod = &request.pod;
    if let Some(reference) = source.secret_ref.as_ref().filter(|_| secret.secret_type != source.driver) {
        return Err(FlexError::SecretType { secret: reference.name.clone(), driver: source.driver.clone() }.into());
    }
    let encoded = secret.data.iter().map(|(key, value)| (format!("secret/{key}"), BASE64_STANDARD.encode(value)));
    let plain = secret.data.values().map(|value| String::from_utf8_lossy(value).trim().to_owned());
    calls.secrets = encoded.clone().map(|(_, value)| value).chain(plain).collect();
    let of_pod = [
        ("pod.name", Some(pod.meta.name.clone())),
        ("pod.namespace", Some(pod.meta.namespace.clone())),
        ("pod.uid", Some(pod.meta.uid.clone())),
        ("serviceAccount.name", Some(pod.spec.service_account_name.clone())),
        ("mounterArgs.FsGroup", pod.spec.security_context.fs_group.map(|group| group.to_string())),
    ];
    let of_pod = of_pod.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
    let options = json_options(source, request, of_pod.chain(encoded));
    let dir = context.pod_path(&request.pod_volume());
    mount_util::make_dir(&dir).await?;
    match calls.call("mount", &[&path_argument(&dir), &options]).await? {
        Some(_) => Ok(()),
        None => filesystem::bind_for_pod(context, request).await.map(drop),
    }
}

async fn unmount_with_driver(
    context: &VolumeContext,
    source: &FlexVolumeSource,
    action: &'static str,
    dir: &Path,
) -> Result<(), Error> {
    if DriverCalls::new(context, source).await?.call(action, &[&path_argument(dir)]).await?.is_none() {
        mount_util::unmount(dir).await?;
    }
    Ok(mount_util::remove_empty(dir).await?)
}
