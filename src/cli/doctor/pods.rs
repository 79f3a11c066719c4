//! Checks the node's pods, for those that keelet would refuse and those that the kubelet could not take back.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::{PersistentVolumeSource, PluginVolumeSource, Pod, PodStatusExt, VolumeProjection, VolumeSource};
use serde_json::Value;

use super::{Doctor, Level};
use crate::client::{ApiClient, resource_path};
use crate::pod;
use crate::runtime::{Health, Runtime};
use crate::volume::backing_storage::{BackingStorage, ObjectSource};

const MOVE_REMEDY: &str = "move the pod to another node first";
const DELETE_REMEDY: &str = "delete the pod before going back to the kubelet";

impl Doctor {
    /// Checks the static pods and, if there is an API server, the pods that are bound to this node.
    pub async fn check_pods(&mut self, api: Option<&ApiClient>, runtime: &Runtime, health: &Health) {
        let mut pods = self.static_pods(runtime).await;
        if let Some(api) = api {
            pods.extend(self.bound_pods(api).await);
        }
        self.findings.add_ok("pods", format!("checked {}", pods.len()));
        let api = api.cloned().unwrap_or_else(ApiClient::standalone);
        self.check_images(&pods, &api).await;
        for pod in pods {
            if let Some(failure) = pod::permanent_rejection(&pod, &self.config, &self.machine, health) {
                self.findings.add(Level::Blocker, "pods", format!("{pod}: {}", failure.message), MOVE_REMEDY);
            }
            for unknown in pod.unknown.iter().filter(|unknown| !unknown.prevents_start()) {
                let problem = format!("{pod}: keelet does not act on the {unknown}");
                self.findings.add(Level::Warning, "pods", problem, "if the pod needs it, move the pod to another node");
            }
            if let Some(kind) = unsupported_projection(&pod) {
                self.findings.add(
                    Level::Blocker,
                    "pods",
                    format!("{pod}: keelet does not support {kind}"),
                    MOVE_REMEDY,
                );
            }
            for backing in BackingStorage::all_of(&pod, ObjectSource::Live(&api)).await {
                if backing.excludes(&api, &self.config.node_name).await {
                    let problem = format!("volume {} of {pod}: its nodeAffinity excludes this node", backing.volume);
                    let remedy = "label the node, or move the pod: the volume will not be mounted here again";
                    self.findings.add(Level::Warning, "volumes", problem, remedy);
                }
                self.check_volume(&format!("volume {} of {pod}", backing.volume), backing.source).await;
            }
        }
    }

    async fn static_pods(&mut self, runtime: &Runtime) -> Vec<Arc<Pod>> {
        let read = pod::read_static_pods(&self.config);
        let (pods, problems) =
            self.findings.ok_or_blocker(read, "static pods", "correct staticPodPath").unwrap_or_default();
        for problem in problems {
            self.findings.add(Level::Warning, "static pods", problem, "correct the file, or move it away");
        }
        // A sandbox under the UID that keelet derives is one that keelet has started.
        for pod in pods.iter().filter(|pod| pod.has_derived_uid) {
            if runtime.list_sandboxes(Some(&pod.meta.uid)).await.is_ok_and(|found| !found.is_empty()) {
                let problem = format!("the kubelet would restart {pod}, which keelet started without a metadata.uid");
                let remedy = format!("add `uid: {}` to its manifest's metadata", pod.meta.uid);
                self.findings.add(Level::OneWay, "static pods", problem, remedy);
            }
        }
        pods
    }

    async fn bound_pods(&mut self, api: &ApiClient) -> Vec<Arc<Pod>> {
        let list = api
            .get::<Value>(&format!(
                "{}?fieldSelector=spec.nodeName={}",
                resource_path::collection::<core_v1::Pod>(),
                self.config.node_name
            ))
            .await;
        let list = self.findings.ok_or_blocker(list, "pods", "check the node's credentials").unwrap_or_default();
        let mut pods = Vec::new();
        for json in list["items"].as_array().into_iter().flatten() {
            let name = ["namespace", "name"].map(|key| json["metadata"][key].as_str().unwrap_or_default()).join("/");
            let pod = Pod::from_api(json.clone()).map_err(|error| format!("{name}: {error}"));
            let pod = self.findings.ok_or_blocker(pod, "pods", MOVE_REMEDY);
            pods.extend(pod.filter(|pod| pod.mirror_of().is_none() && !pod.status.is_terminal()).map(Arc::new));
        }
        pods
    }

    async fn check_volume(&mut self, volume: &str, source: Option<PersistentVolumeSource>) {
        let storage = match source {
            Some(PersistentVolumeSource::Plugin(storage)) => *storage,
            Some(PersistentVolumeSource::HostPath(_)) => return,
            Some(PersistentVolumeSource::Unsupported(kind)) => {
                let problem = format!("{volume}: keelet does not support {kind} volumes");
                return self.findings.add(Level::Blocker, "volumes", problem, MOVE_REMEDY);
            }
            None => {
                let problem = format!("{volume}: its claim is missing or unbound, so it was not checked");
                return self.findings.add(Level::Warning, "volumes", problem, "run this again once it is bound");
            }
        };
        match storage {
            PluginVolumeSource::Rbd(_) => {
                self.require("RBD", &["rbd", "rados", "ceph", "blkid"], &[("rbd", "/sys/bus/rbd")]).await;
                self.findings.add(
                    Level::OneWay,
                    "volumes",
                    format!("{volume}: the kubelet has no RBD plugin"),
                    DELETE_REMEDY,
                );
            }
            PluginVolumeSource::Iscsi(source) => {
                if source.portals.iter().any(|portal| *portal != source.target_portal) {
                    self.require("iSCSI with several portals", &["multipathd"], &[]).await;
                }
                self.require("iSCSI", &["iscsiadm", "blkid"], &[("iscsi_tcp", "/sys/module/iscsi_tcp")]).await;
            }
            PluginVolumeSource::Fc(_) => self.require("Fibre Channel", &["blkid"], &[]).await,
            PluginVolumeSource::Nfs(_) => self.require("NFS", &["mount.nfs"], &[("nfs", "/sys/module/nfs")]).await,
            PluginVolumeSource::Flex(_) if self.config.options.containerized => {
                let problem = format!("{volume}: the kubelet cannot run a Flex driver from a container");
                self.findings.add(Level::OneWay, "volumes", problem, DELETE_REMEDY);
            }
            PluginVolumeSource::Flex(_) | PluginVolumeSource::Csi(_) | PluginVolumeSource::Local(_) => {}
        }
    }
}

fn unsupported_projection(pod: &Pod) -> Option<&'static str> {
    let mut sources = pod.spec.volumes.iter().flat_map(|volume| match &volume.source {
        VolumeSource::Projected(files) => &files.sources[..],
        _ => &[],
    });
    sources.find_map(|source| match source {
        VolumeProjection::ClusterTrustBundle(_) => Some("clusterTrustBundle"),
        VolumeProjection::PodCertificate(_) => Some("podCertificate"),
        _ => None,
    })
}
