//! Turns a volume in a pod's spec into a request, by reading its claim and its PersistentVolume and asking its plugin.

use std::sync::Arc;

use keelet_config::Feature;
use keelet_model::names::is_dns_subdomain;
use keelet_model::{
    AccessMode, CsiDriverSpec, HostPathVolumeSource, InTreeVolume, PersistentVolume, PersistentVolumeClaim,
    PersistentVolumeSource, PluginVolumeSource, Pod, Quantity, Volume, VolumeSource,
};

use super::api_objects::{claim_path, volume_path};
use super::error::Error;
use super::expansion::Expansion;
use super::mount_request::MountRequest;
use super::node_affinity::NodeAffinity;
use super::plugins::host::VolumeHost;
use super::plugins::registry::{VolumeSpecExt, find_plugin};
use super::spec::VolumeSpec;
use super::{api_objects, selinux};
use crate::client::events::EventRecorder;

const OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

/// Everything that has been learned of one volume of a pod.
pub struct Resolved {
    pub resolved_source: ResolvedSource,
    /// This applies to this volume of the pod alone. Another of its volumes may give the same claim to other
    /// containers, writable.
    pub read_only: bool,
    pub claim: Option<String>,
    pub group: Option<u32>,
    pub capacity: Option<Quantity>,
    pub node_affinity: Option<NodeAffinity>,
}

/// What has to be set up for a volume.
pub enum ResolvedSource {
    HostPath(HostPathVolumeSource),
    Plugin(Box<MountRequest>),
}

impl ResolvedSource {
    pub fn request(&self) -> Option<&MountRequest> {
        match self {
            Self::HostPath(_) => None,
            Self::Plugin(request) => Some(request),
        }
    }
}

/// Resolves one volume of a pod.
pub struct Resolver<'a> {
    pub host: &'a VolumeHost,
    pub pod: &'a Arc<Pod>,
    pub events: &'a EventRecorder,
    pub volume: &'a Volume,
    /// The claim's capacity, as far as this node has expanded the volume.
    pub known_capacity: Option<&'a Quantity>,
}

impl Resolver<'_> {
    pub async fn inline(&self, storage: &PluginVolumeSource) -> Result<Resolved, Error> {
        self.check_mode(false)?;
        let mut request = self.request(VolumeSpec::new(&self.volume.name, storage.clone()));
        find_plugin(storage).adapt_inline_spec(&mut request.spec, &self.pod.meta.uid);
        let resolved_source = self.complete(request).await?;
        let read_only = storage.is_read_only();
        Ok(Resolved { resolved_source, read_only, claim: None, group: None, capacity: None, node_affinity: None })
    }

    /// One of the old cloud kinds is attached and staged like a PersistentVolume, although the pod describes it.
    pub async fn in_tree(&self, volume: &InTreeVolume) -> Result<Resolved, Error> {
        self.check_mode(false)?;
        let inline = volume.translate_inline(&self.volume.name, &self.pod.meta.namespace);
        let inline = inline.map_err(|error| Error::Invalid(error.to_string()))?;
        if inline.name.trim_matches('.').is_empty() || inline.name.len() > 255 {
            return Err(Error::Invalid(format!("{:.60} cannot be a directory's name", inline.name)));
        }
        let read_only = inline.source.read_only;
        let mut request = self.request(VolumeSpec::new(&inline.name, PluginVolumeSource::Csi(inline.source)));
        request.access_modes = vec![inline.access_mode];
        let resolved_source = self.complete(request).await?;
        Ok(Resolved { resolved_source, read_only, claim: None, group: None, capacity: None, node_affinity: None })
    }

    /// Resolves the volume through the claim of this name.
    pub async fn claim(&self, name: &str, read_only: bool) -> Result<Resolved, Error> {
        let (claim, PersistentVolume { meta, spec: volume }) = self.read_bound_claim(name).await?;
        let is_block = volume.volume_mode == "Block";
        self.check_mode(is_block)?;
        let source =
            volume.source().map_err(|error| Error::Invalid(format!("PersistentVolume {}: {error}", meta.name)))?;
        let resolved_source = match source {
            PersistentVolumeSource::Unsupported(kind) => return Err(Error::Unsupported(kind)),
            PersistentVolumeSource::HostPath(_) if is_block => {
                return Err(Error::Unsupported("raw block hostPath".into()));
            }
            PersistentVolumeSource::HostPath(path) => ResolvedSource::HostPath(path),
            PersistentVolumeSource::Plugin(storage) => {
                let mut request = self.request(VolumeSpec { is_block, ..VolumeSpec::new(&meta.name, *storage) });
                let options = meta.annotations.get(OPTIONS_ANNOTATION).map(std::slice::from_ref);
                request.mount_options = options.unwrap_or(&volume.mount_options).to_vec();
                let is_writer = |other: &Volume| matches!(&other.source, VolumeSource::Claim(it) if it.claim_name == name && !it.read_only);
                request.is_read_only_in_pod = read_only && !self.pod.spec.volumes.iter().any(is_writer);
                request.read_only |= request.is_read_only_in_pod;
                request.read_only |= request.mount_options.iter().flat_map(|it| it.split(',')).any(|it| it == "ro");
                request.expansion = Expansion::pending(&claim, &volume, self.known_capacity);
                request.access_modes = volume.access_modes;
                self.complete(request).await?
            }
        };
        let group = meta.annotations.get(GROUP_ANNOTATION).and_then(|group| group.parse().ok());
        let capacity = claim.status.capacity.get("storage").cloned();
        let node_affinity = volume.node_affinity.required.map(|required| NodeAffinity { volume: meta.name, required });
        Ok(Resolved { resolved_source, read_only, claim: Some(name.into()), group, capacity, node_affinity })
    }

    async fn read_bound_claim(&self, name: &str) -> Result<(PersistentVolumeClaim, PersistentVolume), Error> {
        let meta = &self.pod.meta;
        let refuse = |problem: &str| Err(Error::Invalid(format!("claim {}/{name} {problem}", meta.namespace)));
        if !is_dns_subdomain(name) {
            return refuse("has no valid name");
        }
        let claim =
            api_objects::get_for_pod::<PersistentVolumeClaim>(&self.host.api, self.pod, &claim_path(self.pod, name))
                .await;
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
        let volume = api_objects::get_for_pod::<PersistentVolume>(&self.host.api, self.pod, &volume_path(name)).await;
        let volume = volume.map_err(|error| Error::Api(format!("read PersistentVolume {name}"), error))?;
        if volume.spec.claim_ref.uid != claim.meta.common.uid {
            return refuse(&format!("names PersistentVolume {name}, which is bound to another claim"));
        }
        Ok((claim, volume))
    }

    fn check_mode(&self, is_block: bool) -> Result<(), Error> {
        let name = &self.volume.name;
        let misuse = self.pod.containers().find_map(|(_, container)| match is_block {
            true => container.volume_mounts.iter().any(|it| it.name == *name).then_some(("Block", "volumeMounts")),
            false => {
                container.volume_devices.iter().any(|it| it.name == *name).then_some(("Filesystem", "volumeDevices"))
            }
        });
        misuse.map_or(Ok(()), |(mode, list)| {
            Err(Error::Invalid(format!("it has volumeMode {mode}, but is specified in {list}")))
        })
    }

    fn request(&self, spec: VolumeSpec) -> MountRequest {
        MountRequest {
            read_only: spec.storage.is_read_only(),
            is_read_only_in_pod: spec.storage.is_read_only(),
            spec,
            pod: self.pod.clone(),
            events: self.events.clone(),
            mount_options: Vec::new(),
            access_modes: Vec::new(),
            csi_driver: CsiDriverSpec::default(),
            expansion: None,
        }
    }

    /// Validates a request, and adds what depends on the plugin and on the node.
    async fn complete(&self, mut request: MountRequest) -> Result<ResolvedSource, Error> {
        validate(&request)?;
        let storage = request.spec.storage.clone();
        let plugin = find_plugin(&storage);
        plugin.complete_request(self.host, &mut request).await?;
        let is_for_all_modes = self.host.config.is_enabled(Feature::SELinuxMount);
        let is_eligible = request.access_modes == [AccessMode::ReadWriteOncePod]
            || (is_for_all_modes && !request.access_modes.is_empty());
        if self.host.has_selinux && plugin.supports_selinux_mount(&request) && is_eligible && !request.spec.is_block {
            request.spec.selinux_label = selinux::mount_label(self.pod, &self.volume.name).await?;
        }
        Ok(ResolvedSource::Plugin(Box::new(request)))
    }
}

/// Refuses a request that its plugin cannot serve, before anything is done with it.
fn validate(request: &MountRequest) -> Result<(), Error> {
    let spec = &request.spec;
    let plugin = spec.plugin();
    plugin.validate()?;
    if spec.is_block && plugin.block_mapper().is_none() {
        return Err(Error::Invalid(format!("{} has no volumeMode Block", plugin.name())));
    }
    if plugin.properties().rejects_mount_options && !request.mount_options.is_empty() {
        return Err(Error::Invalid(format!("{} takes no mountOptions; use the volume's options", plugin.name())));
    }
    match plugin.global_dir(spec, "".as_ref()).iter().find(|name| name.len() > 255) {
        Some(name) => {
            Err(Error::Invalid(format!("{:.60}… is too long for a directory's name", name.to_string_lossy())))
        }
        None => Ok(()),
    }
}
