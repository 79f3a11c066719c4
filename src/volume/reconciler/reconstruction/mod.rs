//! Finds the node's volumes when keelet starts. It goes by their records, and for those without one by the kubelet's
//! paths and files.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelet_host::files::names_in;
use keelet_host::mounts::Mount;
use keelet_host::{IoContext, mounts};

use super::state::MountEvidence;
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name, grandchildren};
use crate::volume::plugins::registry::{RECONSTRUCTORS, VolumeSpecExt};
use crate::volume::pod_dirs::is_ephemeral;
use crate::volume::record;
use crate::volume::record::{PluginData, Record};
use crate::volume::spec::{PodVolume, VolumeSpec, escape_plugin_name};
use crate::volume::volumes_in_use::NodeVolumeStatus;

/// A volume that was found on the node.
pub struct ReconstructedVolume {
    pub spec: VolumeSpec,
    pub pod_volumes: BTreeMap<PodVolume, MountEvidence>,
    pub plugin_data: PluginData,
}

/// Everything that one scan of the node has found.
#[derive(Default)]
pub struct ScanResult {
    /// Keyed by the volume's key.
    pub volumes: BTreeMap<String, ReconstructedVolume>,
    /// Mounts of volumes that could not be identified.
    pub unidentified_mounts: Vec<PathBuf>,
    has_unnamed_dirs: bool,
}

impl ScanResult {
    /// Whether the scan has to be repeated with the Node's status, which has names that the paths do not show.
    pub fn needs_node_status(&self) -> bool {
        let is_in_doubt = |spec: &VolumeSpec| {
            spec.is_partial
                && spec.exclusive_pod_uid.is_none()
                && spec.plugin().properties().needs_node_status_to_reconstruct
        };
        self.has_unnamed_dirs
            || !self.unidentified_mounts.is_empty()
            || self.volumes.values().any(|one| is_in_doubt(&one.spec))
    }
}

/// Scans the root directory and the mount table. This blocks, but never looks into a mounted volume.
pub fn scan_node(root: &Path, flex_dir: &Path, node: &NodeVolumeStatus) -> io::Result<ScanResult> {
    let root = &std::fs::canonicalize(root).on("resolve", root)?;
    Scanner::new(root, flex_dir, &mounts::table()?, node).finish()
}

struct Scanner<'a> {
    node: NodeScan<'a>,
    scanned: ScanResult,
}

impl<'a> Scanner<'a> {
    fn new(root: &'a Path, flex_dir: &'a Path, mounts: &'a [Mount], status: &'a NodeVolumeStatus) -> Self {
        let mounts = mounts.iter().map(|mount| (mount.point.as_path(), mount)).collect();
        let listed = status.in_use.iter().chain(status.attached.keys()).map(String::as_str).collect();
        Self { node: NodeScan { root, flex_dir, mounts, listed }, scanned: ScanResult::default() }
    }

    fn finish(mut self) -> io::Result<ScanResult> {
        self.read_records()?;
        self.read_global_dirs()?;
        for pod in names_in(&self.node.root.join("pods"))? {
            self.read_pod(&pod)?;
        }
        let blocks: Vec<VolumeSpec> = self.specs().filter(|spec| spec.is_block).cloned().collect();
        blocks.iter().try_for_each(|spec| self.read_bind_files(spec))?;
        self.scanned.unidentified_mounts = self.unidentified_mounts();
        self.reserve_for_unidentified_mounts();
        Ok(self.scanned)
    }

    /// A pod's unidentified mount may belong to any volume of its plugin that has no record, so each of those is kept
    /// for that pod.
    fn reserve_for_unidentified_mounts(&mut self) {
        let pods = self.node.root.join("pods");
        for unidentified in
            self.scanned.unidentified_mounts.iter().filter_map(|point| point.strip_prefix(&pods).ok()?.to_str())
        {
            let [pod, _, plugin, name, ..] = unidentified.split('/').collect::<Vec<_>>()[..] else { continue };
            for ReconstructedVolume { spec, pod_volumes, .. } in self.scanned.volumes.values_mut() {
                if spec.is_partial
                    && spec.exclusive_pod_uid.is_none()
                    && escape_plugin_name(spec.plugin().name()) == plugin
                {
                    pod_volumes
                        .entry(PodVolume { pod: pod.into(), name: name.into() })
                        .or_insert(MountEvidence::NotMounted);
                }
            }
        }
    }

    fn specs(&self) -> impl Iterator<Item = &VolumeSpec> {
        self.scanned.volumes.values().map(|found| &found.spec)
    }

    fn read_records(&mut self) -> io::Result<()> {
        for path in children(&record::dir(self.node.root))? {
            if path.extension().is_some_and(|extension| extension == "json")
                && let Some(Record { spec, pod_volumes, plugin_data }) = record::load(&path)?
            {
                let key = spec.key();
                self.scanned
                    .volumes
                    .insert(key.clone(), ReconstructedVolume { spec, pod_volumes: BTreeMap::new(), plugin_data });
                pod_volumes.into_iter().for_each(|pod_volume| self.add_pod_volume(&key, pod_volume));
            }
        }
        Ok(())
    }

    fn read_global_dirs(&mut self) -> io::Result<()> {
        for plugin in RECONSTRUCTORS {
            for found in (plugin.find_global_dirs)(&self.node)? {
                match found {
                    GlobalDir::Volume(dir, spec) => self.add_dir(&dir, *spec),
                    GlobalDir::Unnamed => self.scanned.has_unnamed_dirs = true,
                }
            }
        }
        Ok(())
    }

    /// Adds the volume of a global directory, unless a record has already accounted for that directory.
    fn add_dir(&mut self, dir: &Path, spec: VolumeSpec) {
        let is_known =
            self.specs().any(|spec| spec.exclusive_pod_uid.is_none() && spec.global_dir(self.node.root) == dir);
        if is_known || spec.global_dir(self.node.root) != dir {
            return;
        }
        // A record that names another directory is from before the kubelet ran this node for a while.
        self.scanned.volumes.remove(&spec.key());
        self.add(VolumeSpec {
            selinux_label: self.node.mounts.get(dir).and_then(|mount| selinux_label_of(mount)),
            ..spec
        });
    }

    fn add(&mut self, spec: VolumeSpec) -> String {
        let key = spec.key();
        let spec = VolumeSpec { is_partial: true, ..spec };
        let new = || ReconstructedVolume { spec, pod_volumes: BTreeMap::new(), plugin_data: PluginData::default() };
        self.scanned.volumes.entry(key.clone()).or_insert_with(new);
        key
    }

    fn add_pod_volume(&mut self, key: &str, pod_volume: PodVolume) {
        let Some(ReconstructedVolume { spec, pod_volumes, .. }) = self.scanned.volumes.get_mut(key) else { return };
        let mount = spec.paths(self.node.root).mount_point(&pod_volume);
        let may_serve_without_mount = spec.plugin().properties().may_serve_without_mount;
        let found = if matches!(spec.paths(self.node.root).pod_plugin_dir(&pod_volume.pod).try_exists(), Ok(false)) {
            MountEvidence::Orphaned
        } else if may_serve_without_mount || self.node.mounts.contains_key(mount.as_path()) {
            MountEvidence::MaybeInUse
        } else {
            MountEvidence::NotMounted
        };
        pod_volumes.insert(pod_volume, found);
    }

    fn read_pod(&mut self, pod: &str) -> io::Result<()> {
        let plugins = children(&self.node.root.join("pods").join(pod).join("volumes"))?;
        for dir in grandchildren(plugins.iter().filter(|dir| !is_ephemeral(file_name(dir))))? {
            let plugin = dir.parent().map_or("", file_name);
            let pod_volume = PodVolume { pod: pod.into(), name: file_name(&dir).into() };
            let is_known = self.scanned.volumes.values().any(|found| {
                found.pod_volumes.contains_key(&pod_volume)
                    && !found.spec.is_block
                    && escape_plugin_name(found.spec.plugin().name()) == plugin
            });
            if !is_known && let Some(spec) = self.identify(&dir, plugin, &pod_volume) {
                let key = self.add(spec);
                self.add_pod_volume(&key, pod_volume);
            }
        }
        Ok(())
    }

    /// Asks the plugins which volume a directory in a pod belongs to.
    fn identify(&self, dir: &Path, plugin_dir: &str, pod_volume: &PodVolume) -> Option<VolumeSpec> {
        let name = plugin_dir.replace('~', "/");
        match RECONSTRUCTORS.iter().find_map(|plugin| (plugin.identify_pod_dir)(&self.node, &name, dir, pod_volume))? {
            PodDirOwner::Volume(spec) => Some(spec),
            PodDirOwner::SourceOfBind(mount_point) => self.source_of_bind(&mount_point, &name),
            PodDirOwner::SharedIfKnown(spec) => match self.scanned.volumes.get(&spec.key()) {
                Some(shared) => Some(shared.spec.clone()),
                None => Some(VolumeSpec::for_one_pod(pod_volume, spec.storage)),
            },
        }
    }

    /// Returns the volume whose global mount shows the same files as the mount on `dir`, if there is exactly one.
    fn source_of_bind(&self, dir: &Path, plugin: &str) -> Option<VolumeSpec> {
        let bound = self.node.mounts.get(dir)?;
        let mut sources = self.specs().filter(|spec| {
            let source = self.node.mounts.get(spec.global_dir(self.node.root).as_path());
            spec.plugin().name() == plugin
                && source.is_some_and(|it| it.device == bound.device && bound.root.starts_with(&it.root))
        });
        sources.next().filter(|_| sources.next().is_none()).cloned()
    }

    /// Finds the pods that have a raw device. Each has a bind file named by its UID, and a link named by the volume.
    fn read_bind_files(&mut self, spec: &VolumeSpec) -> io::Result<()> {
        let dir = spec.global_dir(self.node.root);
        let key = spec.key();
        let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.rdev()).filter(|number| *number != 0);
        for pod in names_in(&dir)?.into_iter().filter(|name| !name.contains(".json")) {
            if self
                .scanned
                .volumes
                .get(&key)
                .is_some_and(|found| found.pod_volumes.keys().any(|pod_volume| pod_volume.pod == pod))
            {
                continue;
            }
            let bound_device = device(&dir.join(&pod));
            let links = children(&spec.paths(self.node.root).pod_plugin_dir(&pod))?;
            let link = links.iter().find(|link| bound_device.is_some() && device(link) == bound_device);
            self.add_pod_volume(
                &key,
                PodVolume { name: link.map_or(spec.name.as_str(), |link| file_name(link)).into(), pod },
            );
        }
        Ok(())
    }

    fn unidentified_mounts(&self) -> Vec<PathBuf> {
        let pods = self.node.root.join("pods");
        let plugins = self.node.root.join("plugins/kubernetes.io");
        let mut known = vec![plugins.join("csi/volumeDevices/staging"), plugins.join("csi/volumeDevices/publish")];
        for ReconstructedVolume { spec, pod_volumes, .. } in self.scanned.volumes.values() {
            known.push(spec.global_dir(self.node.root));
            known.extend(
                pod_volumes.keys().map(|pod_volume| {
                    spec.paths(self.node.root).pod_plugin_dir(&pod_volume.pod).join(&pod_volume.name)
                }),
            );
        }
        let is_of_a_volume = |point: &Path| match point.strip_prefix(&pods).map(|rest| rest.iter().collect::<Vec<_>>())
        {
            Ok(parts) => {
                matches!(parts[..], [_, dir, plugin, _, ..] if dir == "volumes" && !is_ephemeral(&plugin.to_string_lossy()))
            }
            Err(_) => point.strip_prefix(&plugins).is_ok_and(|rest| rest.iter().count() > 2),
        };
        let points = self.node.mounts.keys().filter(|point| is_of_a_volume(point));
        points.filter(|point| !known.iter().any(|dir| point.starts_with(dir))).map(PathBuf::from).collect()
    }
}

fn selinux_label_of(mount: &Mount) -> Option<String> {
    let rest = format!(",{}", mount.fs_options).split_once(",context=")?.1.to_owned();
    rest.strip_prefix('"').map_or(rest.split(',').next(), |quoted| quoted.split('"').next()).map(String::from)
}

#[cfg(test)]
mod tests;
