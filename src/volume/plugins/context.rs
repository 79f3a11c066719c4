//! What the operations on one volume share: its paths, its record on disk, and what earlier operations have learned.

use std::any::Any;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_host::blocking;
use keelet_host::process::tool::ToolLockFile;

use super::host::VolumeHost;
use super::paths::VolumePaths;
use super::util::mount_util;
use crate::volume::record;
use crate::volume::record::{PluginData, Record};
use crate::volume::spec::{PodVolume, VolumeSpec};

/// The state of one volume that is handed to each call of its plugin.
pub struct VolumeContext {
    pub host: Arc<VolumeHost>,
    /// Each tool holds this lock while it runs, so that the next keelet can wait for it.
    pub tool_lock: ToolLockFile,
    /// The device that attaching or mounting has found. It is empty if there is none, or if none is known.
    pub device: PathBuf,
    pub record: Record,
    /// The size in bytes to which this node has expanded the volume.
    pub expanded_to: i64,
    paths: VolumePaths,
    plugin_state: Option<Box<dyn Any + Send + Sync>>,
}

impl VolumeContext {
    /// `key` and `paths` have to be those of `spec`.
    pub fn new(
        host: Arc<VolumeHost>,
        key: &str,
        paths: VolumePaths,
        spec: VolumeSpec,
        plugin_data: PluginData,
    ) -> Self {
        Self {
            tool_lock: ToolLockFile(record::path(&host.config.paths.root, key, "lease")),
            host,
            device: PathBuf::new(),
            record: Record { spec, pod_volumes: BTreeSet::new(), plugin_data },
            expanded_to: 0,
            paths,
            plugin_state: None,
        }
    }

    pub fn root(&self) -> &Path {
        &self.host.config.paths.root
    }

    pub fn global_dir(&self) -> PathBuf {
        self.paths.global_dir.clone()
    }

    pub fn pod_path(&self, pod_volume: &PodVolume) -> PathBuf {
        self.paths.pod_path(pod_volume)
    }

    /// Returns the path of one of the volume's files in `keelet/volumes/`.
    pub(super) fn record_path(&self, extension: &str) -> PathBuf {
        self.tool_lock.0.with_extension(extension)
    }

    /// Returns what the plugin keeps in memory for this volume. A plugin has to use one type for all of that.
    pub(super) fn plugin_state<T: Any + Default + Send + Sync>(&mut self) -> &mut T {
        let state = self.plugin_state.get_or_insert_with(|| Box::new(T::default()));
        state.downcast_mut().expect("a volume has one plugin, which has one type of state")
    }

    /// Stores the record with a new pod in it. The pod's directory is made first, because that directory is what makes
    /// the node ask for the unmount one day.
    pub async fn record_pod(
        &mut self,
        spec: &VolumeSpec,
        paths: VolumePaths,
        pod_volumes: BTreeSet<PodVolume>,
        new_pod: &str,
    ) -> io::Result<()> {
        self.record.spec = spec.clone();
        self.record.pod_volumes = pod_volumes;
        self.paths = paths;
        mount_util::make_dir(&self.paths.pod_plugin_dir(new_pod)).await?;
        self.save_record().await
    }

    /// Changes the plugin's part of the record, and returns when the change is on disk.
    pub(super) async fn update_record(&mut self, change: impl FnOnce(&mut PluginData)) -> io::Result<()> {
        change(&mut self.record.plugin_data);
        self.save_record().await
    }

    async fn save_record(&self) -> io::Result<()> {
        let path = self.record_path("json");
        let record = self.record.clone();
        blocking(move || record::save(&path, &record)).await
    }

    /// Removes the volume's files, once nothing else of it is left on the node.
    pub async fn remove_record(&mut self) -> io::Result<()> {
        self.record.plugin_data = PluginData::default();
        self.expanded_to = 0;
        let paths = ["lease", "json.damaged", "json"].map(|extension| self.record_path(extension));
        blocking(move || paths.iter().try_for_each(|path| record::remove(path))).await
    }
}
