//! One volume's place on the node, with what its steps have learned so far.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_host::files::ownership;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::Lease;
use keelet_host::{blocking, files};
use keelet_model::Storage;
use tokio::time::Instant;

use super::{Plugins, csi, disk, flex, iscsi, local, nfs, points, raw, rbd};
use crate::volume::expansion::Growth;
use crate::volume::record::{Notes, Record};
use crate::volume::spec::{Request, Seat, Spec};
use crate::volume::stats::Meter;
use crate::volume::{Error, Mounted, metrics, record};

pub struct Site {
    pub plugins: Arc<Plugins>,
    pub lease: Lease,
    /// From attaching or staging. Empty if there is none, or none is known.
    pub device: PathBuf,
    pub(super) record: Record,
    /// The pod whose credentials have just staged the volume.
    pub(super) staged_by: Option<Seat>,
    pub(super) rbd_holder: Option<rbd::Holder>,
    pub(super) tokens: csi::Tokens,
    grown_to: i64,
}

/// How a plugin wants its mount treated.
pub(super) struct Traits {
    pub takes_group: bool,
    pub takes_label: bool,
    pub meter: Meter,
}

impl Site {
    pub fn new(plugins: Arc<Plugins>, spec: Spec, notes: Notes) -> Self {
        Self {
            lease: Lease(record::path(&plugins.config.paths.root, &spec.key(), "lease")),
            plugins,
            device: PathBuf::new(),
            record: Record { spec, seats: BTreeSet::new(), notes },
            staged_by: None,
            rbd_holder: None,
            tokens: csi::Tokens::default(),
            grown_to: 0,
        }
    }

    pub(super) fn root(&self) -> &Path {
        &self.plugins.config.paths.root
    }

    pub(super) fn node_dir(&self) -> PathBuf {
        self.record.spec.node_dir(self.root())
    }

    pub(super) fn seat_path(&self, seat: &Seat) -> PathBuf {
        self.record.spec.seat_path(self.root(), seat)
    }

    pub(super) fn file(&self, extension: &str) -> PathBuf {
        self.lease.0.with_extension(extension)
    }

    /// The pod's directory comes first, since it is what makes the node ask for the seat's removal one day.
    pub async fn record(&mut self, spec: &Spec, seats: BTreeSet<Seat>, newcomer: &Seat) -> io::Result<()> {
        self.record.spec = spec.clone();
        self.record.seats = seats;
        points::make(&spec.plugin_dir(self.root(), &newcomer.pod)).await?;
        self.save().await
    }

    /// Returns when the change is on disk.
    pub(super) async fn note(&mut self, change: impl FnOnce(&mut Notes)) -> io::Result<()> {
        change(&mut self.record.notes);
        self.save().await
    }

    async fn save(&self) -> io::Result<()> {
        let path = self.file("json");
        let record = self.record.clone();
        blocking(move || record::save(&path, &record)).await
    }

    pub async fn forget(&mut self) -> io::Result<()> {
        self.record.notes = Notes::default();
        self.grown_to = 0;
        let paths = ["lease", "json.damaged", "json"].map(|extension| self.file(extension));
        blocking(move || paths.iter().try_for_each(|path| record::remove(path))).await
    }

    /// For a node that attaches its own volumes.
    pub async fn attach(&mut self, request: &Request) -> Result<(), Error> {
        match &request.spec.storage {
            Storage::Flex(source) => flex::attach(self, source, request).await,
            Storage::Csi(_) => {
                Err(Error::Invalid("a node cannot attach CSI volumes; set enableControllerAttachDetach".into()))
            }
            _ => Ok(()),
        }
    }

    pub async fn detach(&mut self) -> Result<(), Error> {
        match &self.record.spec.storage.clone() {
            Storage::Flex(source) => flex::detach(self, source).await,
            _ => Ok(()),
        }
    }

    pub async fn stage(&mut self, request: &Request) -> Result<(), Error> {
        let dir = self.node_dir();
        let is_block = request.spec.is_block;
        let fs_type = match &request.spec.storage {
            _ if request.spec.sole_pod.is_some() => return Ok(()),
            Storage::Flex(source) => return flex::stage(self, source, request).await,
            Storage::Csi(source) => return csi::stage(self, source, request).await,
            _ if !is_block && points::mount_at(&dir).await?.is_some() => return Ok(()),
            Storage::Rbd(source) => {
                self.device = rbd::map(self, source, request).await?;
                &source.fs_type
            }
            Storage::Iscsi(source) => {
                self.device = iscsi::connect(self, source, request).await?;
                &source.fs_type
            }
            Storage::Local(source) if !is_block && local::is_directory(source).await? => return Ok(()),
            Storage::Local(source) => {
                self.device = source.path.clone();
                &source.fs_type
            }
            Storage::Nfs(_) => return Ok(()),
        };
        self.staged_by = Some(request.seat());
        if is_block { Ok(()) } else { disk::mount(self, fs_type, request).await }
    }

    pub async fn unstage(&mut self) -> Result<(), Error> {
        let spec = self.record.spec.clone();
        self.staged_by = None;
        if spec.is_block {
            raw::sweep(self).await?;
        }
        match &spec.storage {
            _ if spec.sole_pod.is_some() => Ok(()),
            Storage::Flex(source) => flex::unstage(self, source).await,
            Storage::Csi(source) => csi::unstage(self, source).await,
            Storage::Rbd(source) => rbd::unmap(self, source).await,
            Storage::Iscsi(source) => iscsi::disconnect(self, source).await,
            Storage::Local(_) | Storage::Nfs(_) => Ok(points::remove(&self.node_dir()).await?),
        }
    }

    pub async fn publish(&mut self, request: &Request) -> Result<Mounted, Error> {
        let is_protected =
            request.tolerates_read_only() && points::mount_at(&self.node_dir()).await?.is_some_and(|it| it.read_only);
        let request = if is_protected { &request.made_read_only() } else { request };
        let mounted = self.provide(request, false).await?;
        if let Storage::Iscsi(source) = &request.spec.storage {
            iscsi::note_use(self, source).await?;
        }
        self.grow(request).await;
        Ok(mounted)
    }

    pub async fn refresh(&mut self, request: &Request) -> Result<(), Error> {
        self.grow(request).await;
        match &request.spec.storage {
            Storage::Rbd(source) => rbd::ensure_recorded(self, source, request).await,
            Storage::Iscsi(source) => iscsi::restore_paths(self, source, request).await,
            _ if request.csi_driver.requires_republish && !request.spec.is_block => {
                self.provide(request, true).await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn provide(&mut self, request: &Request, is_repeat: bool) -> Result<Mounted, Error> {
        let seat = request.seat();
        let read_only = request.read_only;
        let path = self.seat_path(&seat);
        let point = if request.spec.is_block { raw::handle(self, &seat) } else { path.clone() };
        let is_new = points::mount_at(&point).await?.is_none();
        if let Storage::Rbd(source) = &request.spec.storage
            && self.staged_by.take().as_ref() != Some(&seat)
            && is_new
        {
            rbd::admit(self, source, request).await?;
        }
        if request.spec.is_block {
            let meter = match &request.spec.storage {
                Storage::Csi(source) => csi::publish_block(self, source, request).await?,
                _ => raw::map(self, &self.device, request).await.map(|()| Meter::Size)?,
            };
            return Ok(Mounted { path, read_only, meter, ..Mounted::default() });
        }

        // It outlives a crash between the mount and the last change of a file's group.
        let unshared = self.root().join("pods").join(&seat.pod).join(format!("unshared-{}", seat.name));
        let group = request.pod.spec.security_context.fs_group.filter(|_| !read_only);
        if group.is_some() && (is_new || is_repeat) {
            let unshared = unshared.clone();
            blocking(move || files::write(&unshared, b"", 0o600)).await?;
        }
        let traits = match &request.spec.storage {
            Storage::Flex(source) => flex::publish(self, source, request).await?,
            Storage::Csi(source) => csi::publish(self, source, request).await?,
            Storage::Nfs(source) => nfs::publish(self, source, request).await?,
            Storage::Local(source) => local::publish(self, source, request).await?,
            Storage::Rbd(_) | Storage::Iscsi(_) => disk::bind(self, request).await?,
        };
        if let Some(group) = group {
            let group = Some(group).filter(|_| traits.takes_group);
            share(request, path.clone(), group, unshared).await?;
        }
        let relabel = traits.takes_label && !read_only && request.spec.label.is_none();
        Ok(Mounted { path, read_only, relabel, meter: traits.meter, ..Mounted::default() })
    }

    pub async fn unpublish(&mut self, seat: &Seat) -> Result<(), Error> {
        let spec = self.record.spec.clone();
        let path = self.seat_path(seat);
        if spec.is_block {
            raw::unmap(self, seat).await?;
        }
        match &spec.storage {
            Storage::Flex(source) => flex::unpublish(self, source, &path).await,
            Storage::Csi(source) => csi::unpublish(self, source, seat).await,
            Storage::Nfs(_) => Ok(nfs::unpublish(&path).await?),
            _ if spec.is_block => Ok(()),
            _ => Ok(points::remove(&path).await?),
        }
    }

    /// A volume that cannot grow is still of use, so a failure is only an event. It is tried again at the next sync.
    async fn grow(&mut self, request: &Request) {
        let Some(growth) = request.growth.as_ref().filter(|growth| growth.to.value() > self.grown_to) else { return };
        let name = &request.spec.name;
        let started = Instant::now();
        let outcome = match request.read_only {
            true => Err(Error::Invalid("this pod has it read-only".into())),
            false => growth.carry_out(&self.plugins.api, self.resize(request, growth)).await,
        };
        metrics::operation(&request.spec.plugin_with_driver(), "volume_fs_resize", started, outcome.is_ok());
        match outcome {
            Ok(()) => {
                self.grown_to = growth.to.value();
                let message = format!("MountVolume.NodeExpandVolume succeeded for volume {name:?}");
                request.events.normal("FileSystemResizeSuccessful", message);
            }
            Err(error) => {
                let message = format!("MountVolume.NodeExpandVolume failed for volume {name:?} : {error}");
                request.events.warning("VolumeResizeFailed", message);
            }
        }
    }

    async fn resize(&self, request: &Request, growth: &Growth) -> Result<(), Error> {
        match &request.spec.storage {
            Storage::Flex(source) => return flex::expand(self, source, request, growth).await,
            Storage::Csi(source) => return csi::expand(self, source, request, growth).await,
            Storage::Iscsi(source) => iscsi::rescan(self, source).await?,
            _ => {}
        }
        disk::grow(self, &self.node_dir()).await
    }
}

/// Applies an fsGroup if the marker says that this is outstanding.
async fn share(request: &Request, path: PathBuf, group: Option<u32>, marker: PathBuf) -> io::Result<()> {
    let trusts_root = request.pod.spec.security_context.fs_group_change_policy == "OnRootMismatch";
    on_host(move || {
        if let Some(group) = group
            && marker.exists()
            && !(trusts_root && ownership::is_shared(&path, group)?)
        {
            ownership::share(&path, group)?;
        }
        files::remove_file(&marker)
    })
    .await
}
