//! The volume manager. Each volume of a pod has a task that sets it up and keeps it current.

mod atomic_writer;
mod empty_dir;
mod host_path;
mod layout;
mod projected;
pub mod stats;
pub mod sub_path;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::events::Recorder;
use crate::cluster::model::{Amounts, Pod, VolumeSource};
use crate::cluster::objects::{self, Objects};
use crate::cluster::pacing::BackOff;
use crate::cluster::{self, Api};
use crate::config::Paths;
use crate::host::{blocking, lock};
use layout::Place;
use projected::Projector;
use stats::Meter;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error(transparent)]
    Object(#[from] objects::Error),
    #[error("cannot get a token for the service account: {0}")]
    Token(cluster::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("keelet does not support {0} volumes")]
    Unsupported(String),
}

/// A volume that containers can use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mounted {
    pub path: PathBuf,
    pub read_only: bool,
    /// Whether the runtime may give its files the pod's SELinux label.
    pub relabel: bool,
    pub meter: Meter,
}

/// A pod's usable volumes, by name.
pub type MountedVolumes = BTreeMap<String, Mounted>;

pub struct Volumes {
    pub paths: Paths,
    pub api: Api,
    pub objects: Objects,
    pub allocatable: Amounts,
    /// Whether tmpfs has to be told to keep Secrets out of swap.
    pub forbid_swap: bool,
    /// By pod UID.
    pub held: Mutex<BTreeMap<String, watch::Receiver<MountedVolumes>>>,
}

/// The volumes of one pod while it runs.
pub struct PodVolumes {
    pub mounted: watch::Receiver<MountedVolumes>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl PodVolumes {
    /// Stops all upkeep, and waits for what is under way. The volumes stay as they are.
    pub async fn let_go(self) {
        self.stop.cancel();
        drop(self.task.await);
    }
}

impl Volumes {
    /// Sets up every volume that a container of the pod mounts, now or later.
    pub fn hold(self: &Arc<Self>, pod: watch::Receiver<Arc<Pod>>, events: Recorder) -> PodVolumes {
        let (sender, mounted) = watch::channel(MountedVolumes::new());
        lock(&self.held).insert(pod.borrow().meta.uid.clone(), mounted.clone());
        let stop = CancellationToken::new();
        let keeper = Keeper { volumes: self.clone(), pod, events, mounted: sender, stop: stop.clone() };
        PodVolumes { mounted, stop, task: AbortOnDropHandle::new(tokio::spawn(keeper.keep_all())) }
    }

    /// Removes whatever volumes the node shows for a pod. Its containers must have ended.
    pub async fn tear_down(&self, uid: &str) -> io::Result<()> {
        lock(&self.held).remove(uid);
        let pod_dir = self.paths.pod(uid);
        blocking(move || {
            sub_path::release_all(&pod_dir)?;
            Place::all_in(&pod_dir)?.iter().try_for_each(Place::remove)
        })
        .await
    }
}

#[derive(Clone)]
struct Keeper {
    volumes: Arc<Volumes>,
    pod: watch::Receiver<Arc<Pod>>,
    events: Recorder,
    mounted: watch::Sender<MountedVolumes>,
    stop: CancellationToken,
}

impl Keeper {
    async fn keep_all(mut self) {
        let (mut kept, mut tasks) = (BTreeSet::new(), JoinSet::new());
        loop {
            let pod = self.pod.borrow_and_update().clone();
            for mount in pod.containers().flat_map(|(_, container)| &container.volume_mounts) {
                if kept.insert(mount.name.clone()) {
                    tasks.spawn(self.clone().keep(mount.name.clone()));
                }
            }
            if !matches!(self.stop.run_until_cancelled(self.pod.changed()).await, Some(Ok(()))) {
                break;
            }
        }
        tasks.join_all().await;
    }

    async fn keep(mut self, name: String) {
        let namespace = self.pod.borrow().meta.namespace.clone();
        let mut projector = Projector::new(self.volumes.objects.reader(&namespace));
        let mut back_off = BackOff::new(Duration::from_millis(500), Duration::from_secs(122));
        while !self.stop.is_cancelled() {
            let pod = self.pod.borrow_and_update().clone();
            let outcome = self.set_up(&pod, &name, &mut projector).await;
            drop(pod);
            let retry = match outcome {
                Ok(()) => {
                    back_off.reset();
                    Duration::MAX
                }
                Err(error) => {
                    self.events
                        .warning("FailedMount", format!("MountVolume.SetUp failed for volume {name:?} : {error}"));
                    back_off.step()
                }
            };
            tokio::select! {
                () = self.stop.cancelled() => {}
                () = sleep(retry) => {}
                () = projector.outdated() => {}
                Ok(()) = self.pod.changed(), if projector.shows_the_pod() => {}
            }
        }
    }

    async fn set_up(&self, pod: &Arc<Pod>, name: &str, projector: &mut Projector) -> Result<(), Error> {
        let volume = pod.spec.volumes.iter().find(|volume| volume.name == name);
        let volume = volume.ok_or_else(|| Error::Invalid("the pod has no such volume".into()))?;
        let pod_dir = self.volumes.paths.pod(&pod.meta.uid);
        match &volume.source {
            VolumeSource::HostPath(source) => {
                let source = source.clone();
                self.publish(name, blocking(move || host_path::set_up(&source)).await?);
            }
            VolumeSource::EmptyDir(source) => {
                let (place, spec) =
                    (Place::of_empty_dir(&pod_dir, name), empty_dir::Spec::new(source, pod, &self.volumes)?);
                self.publish(name, blocking(move || spec.set_up(&place)).await?);
            }
            VolumeSource::Files(source) => {
                let place = Place::of_files(&pod_dir, source.kind, name);
                let spec = empty_dir::Spec::for_files(source.kind, pod, &self.volumes);
                let mounted = Mounted { read_only: true, ..spec.mounted(&place) };
                let Some(gathered) = self.stop.run_until_cancelled(projector.gather(source, pod, &self.volumes)).await
                else {
                    return Ok(());
                };
                // Files from before a restart of keelet serve until their sources can be read again.
                if gathered.is_err() && atomic_writer::is_populated(&mounted.path) {
                    self.publish(name, mounted.clone());
                }
                projector.write(gathered?, place, spec).await?;
                self.publish(name, mounted);
                projector.take_renewal_error()?;
            }
            VolumeSource::Unsupported(kind) => return Err(Error::Unsupported(kind.clone())),
        }
        Ok(())
    }

    fn publish(&self, name: &str, volume: Mounted) {
        self.mounted.send_if_modified(|all| all.insert(name.to_owned(), volume.clone()).as_ref() != Some(&volume));
    }
}
