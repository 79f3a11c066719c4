//! From a volume in a pod's spec, through its claim and its driver, to a request.

use std::sync::Arc;

use http::StatusCode;
use keelet_model::names::is_dns_subdomain;
use keelet_model::{
    AccessMode, Claim, CsiDriver, HostPath, PersistentSource, PersistentVolume, Pod, Quantity, Storage, Volume,
    VolumeSource,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::expansion::Growth;
use super::node_affinity::NodeAffinity;
use super::plugins::Plugins;
use super::spec::{Request, Spec};
use super::{Error, plugins, selinux};
use crate::client;
use crate::client::events::EventRecorder;
use crate::client::{ApiClient, lag};

const OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

pub struct Resolved {
    pub target: Target,
    /// For this volume of the pod. Another may give the same claim to other containers, writable.
    pub read_only: bool,
    pub claim: Option<String>,
    pub group: Option<u32>,
    pub capacity: Option<Quantity>,
    pub node_affinity: Option<NodeAffinity>,
}

pub enum Target {
    HostPath(HostPath),
    Managed(Box<Request>),
}

pub struct Resolver<'a> {
    pub plugins: &'a Plugins,
    pub pod: &'a Arc<Pod>,
    pub events: &'a EventRecorder,
    pub volume: &'a Volume,
    /// The claim's capacity, as far as this node has grown the volume.
    pub known_capacity: Option<&'a Quantity>,
}

impl Resolver<'_> {
    pub async fn inline(&self, storage: &Storage) -> Result<Resolved, Error> {
        self.check_mode(false)?;
        let mut request = self.request(Spec::new(&self.volume.name, storage.clone()));
        if let Storage::Csi(csi) = &mut request.spec.storage {
            csi.volume_handle = plugins::csi::inline_handle(&self.pod.meta.uid, &self.volume.name);
            request.spec.sole_pod = Some(self.pod.meta.uid.clone());
        }
        let target = self.complete(request).await?;
        let read_only = storage.is_read_only();
        Ok(Resolved { target, read_only, claim: None, group: None, capacity: None, node_affinity: None })
    }

    /// `name` is the claim's.
    pub async fn claimed(&self, name: &str, read_only: bool) -> Result<Resolved, Error> {
        let (claim, PersistentVolume { meta, spec: volume }) = self.bound_pair(name).await?;
        let is_block = volume.volume_mode == "Block";
        self.check_mode(is_block)?;
        let source =
            volume.source().map_err(|error| Error::Invalid(format!("PersistentVolume {}: {error}", meta.name)))?;
        let target = match source {
            PersistentSource::Unsupported(kind) => return Err(Error::Unsupported(kind)),
            PersistentSource::HostPath(_) if is_block => return Err(Error::Unsupported("raw block hostPath".into())),
            PersistentSource::HostPath(path) => Target::HostPath(path),
            PersistentSource::Storage(storage) => {
                let mut request = self.request(Spec { is_block, ..Spec::new(&meta.name, *storage) });
                let options = meta.annotations.get(OPTIONS_ANNOTATION).map(std::slice::from_ref);
                request.mount_options = options.unwrap_or(&volume.mount_options).to_vec();
                let is_writer = |other: &Volume| matches!(&other.source, VolumeSource::Claim(it) if it.claim_name == name && !it.read_only);
                request.is_asked_read_only = read_only && !self.pod.spec.volumes.iter().any(is_writer);
                request.read_only |= request.is_asked_read_only;
                request.read_only |= request.mount_options.iter().flat_map(|it| it.split(',')).any(|it| it == "ro");
                request.growth = Growth::due(&claim, &volume, self.known_capacity);
                request.access_modes = volume.access_modes;
                self.complete(request).await?
            }
        };
        let group = meta.annotations.get(GROUP_ANNOTATION).and_then(|group| group.parse().ok());
        let capacity = claim.status.capacity.get("storage").cloned();
        let node_affinity = volume.node_affinity.required.map(|required| NodeAffinity { volume: meta.name, required });
        Ok(Resolved { target, read_only, claim: Some(name.into()), group, capacity, node_affinity })
    }

    async fn bound_pair(&self, name: &str) -> Result<(Claim, PersistentVolume), Error> {
        let meta = &self.pod.meta;
        let refuse = |problem: &str| Err(Error::Invalid(format!("claim {}/{name} {problem}", meta.namespace)));
        if !is_dns_subdomain(name) {
            return refuse("has no valid name");
        }
        let claim = self.read::<Claim>(&claim_path(self.pod, name)).await;
        let claim = claim.map_err(|error| Error::Api(format!("read claim {name}"), error))?;
        let is_protected = claim.meta.finalizers.iter().any(|finalizer| finalizer == "kubernetes.io/pvc-protection");
        let is_own = claim.meta.owner_references.iter().any(|owner| owner.controller && owner.uid == meta.uid);
        if claim.meta.common.deletion_timestamp.is_some() && !is_protected {
            return refuse("is being deleted");
        } else if self.volume.source == VolumeSource::Ephemeral && !is_own {
            return refuse("was not created for this pod; delete it, or rename the pod or its volume");
        } else if claim.status.phase != "Bound" || !is_dns_subdomain(&claim.spec.volume_name) {
            return refuse("is not bound");
        }
        let name = &claim.spec.volume_name;
        let volume = self.read::<PersistentVolume>(&volume_path(name)).await;
        let volume = volume.map_err(|error| Error::Api(format!("read PersistentVolume {name}"), error))?;
        if volume.spec.claim_ref.uid != claim.meta.common.uid {
            return refuse(&format!("names PersistentVolume {name}, which is bound to another claim"));
        }
        Ok((claim, volume))
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, client::Error> {
        let api = &self.plugins.api;
        let json: Box<RawValue> = api.remembered(&self.pod.meta.uid, path, get(api, path)).await?;
        serde_json::from_str(json.get()).map_err(|error| client::Error::Malformed(error.to_string()))
    }

    fn check_mode(&self, is_block: bool) -> Result<(), Error> {
        let name = &self.volume.name;
        let misuse = self.pod.containers().find_map(|(_, container)| match is_block {
            true => container.volume_mounts.iter().any(|it| it.name == *name).then_some(("Block", "volumeMounts")),
            false => {
                container.volume_devices.iter().any(|it| it.name == *name).then_some(("Filesystem", "volumeDevices"))
            }
        });
        misuse.map_or(Ok(()), |(mode, list)| Err(Error::Invalid(format!("it has volumeMode {mode}, but is in {list}"))))
    }

    fn request(&self, spec: Spec) -> Request {
        Request {
            read_only: spec.storage.is_read_only(),
            is_asked_read_only: spec.storage.is_read_only(),
            spec,
            pod: self.pod.clone(),
            events: self.events.clone(),
            mount_options: Vec::new(),
            access_modes: Vec::new(),
            csi_driver: CsiDriver::default(),
            growth: None,
        }
    }

    /// Adds what depends on the driver and on the node.
    async fn complete(&self, mut request: Request) -> Result<Target, Error> {
        plugins::check(&request)?;
        let sole_pod = Some(self.pod.meta.uid.clone());
        let takes_label = match &request.spec.storage {
            Storage::Rbd(_) | Storage::Iscsi(_) => true,
            Storage::Local(_) => false,
            Storage::Nfs(_) => {
                request.spec.sole_pod = sole_pod;
                request.growth = None;
                false
            }
            Storage::Flex(flex) => {
                let abilities = self.plugins.flex.load(&flex.driver).await?.abilities;
                request.spec.is_attachable = abilities.attach;
                request.spec.sole_pod = sole_pod.filter(|_| !abilities.attach);
                request.growth = request.growth.filter(|_| abilities.resize);
                false
            }
            Storage::Csi(csi) => {
                let is_inline = request.spec.sole_pod.is_some();
                request.csi_driver = csi_driver(self, &csi.driver, is_inline).await?;
                request.spec.is_attachable = !is_inline && request.csi_driver.attach_required != Some(false);
                request.csi_driver.se_linux_mount
            }
        };
        let is_for_all_modes = self.plugins.config.kubelet.feature_gates.get("SELinuxMount") == Some(&true);
        let is_eligible = request.access_modes == [AccessMode::ReadWriteOncePod]
            || (is_for_all_modes && !request.access_modes.is_empty());
        if self.plugins.selinux && takes_label && is_eligible && !request.spec.is_block {
            request.spec.label = selinux::mount_label(self.pod, &self.volume.name).await?;
        }
        Ok(Target::Managed(Box::new(request)))
    }
}

async fn csi_driver(resolver: &Resolver<'_>, name: &str, is_inline: bool) -> Result<CsiDriver, Error> {
    #[derive(Deserialize)]
    struct Object {
        spec: CsiDriver,
    }

    let driver = match resolver.read::<Object>(&format!("/apis/storage.k8s.io/v1/csidrivers/{name}")).await {
        Ok(object) => object.spec,
        Err(error) if error.is(StatusCode::NOT_FOUND) => {
            CsiDriver { volume_lifecycle_modes: vec!["Persistent".into()], ..CsiDriver::default() }
        }
        Err(error) => return Err(Error::Api(format!("read CSIDriver {name}"), error)),
    };
    let mode = if is_inline { "Ephemeral" } else { "Persistent" };
    match driver.volume_lifecycle_modes.iter().any(|listed| listed == mode) {
        true => Ok(driver),
        false => Err(Error::Invalid(format!("it needs a CSIDriver {name} with {mode} among its volumeLifecycleModes"))),
    }
}

pub fn claim_path(pod: &Pod, name: &str) -> String {
    format!("/api/v1/namespaces/{}/persistentvolumeclaims/{name}", pod.meta.namespace)
}

pub fn volume_path(name: &str) -> String {
    format!("/api/v1/persistentvolumes/{name}")
}

/// Allows for the node authorizer, which may not yet know of a new pod.
pub async fn get<T: DeserializeOwned>(api: &ApiClient, path: &str) -> Result<T, client::Error> {
    lag::outwait(&[StatusCode::FORBIDDEN], || api.get(path)).await
}
