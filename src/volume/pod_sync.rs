//! Runs one task for each volume of a pod, which sets the volume up and keeps it current.
//!
//! Volumes that end with the pod are set up here. The others are requested from the reconciler, as the kubelet's
//! desired state populator does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Pod, Quantity, Volume, VolumeSource};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug_span};

use super::empty_dir::EmptyDirSpec;
use super::error::Error;
use super::metrics::VolumeGauge;
use super::mounted::{MountedVolume, MountedVolumes};
use super::plugins::registry::VolumeSpecExt;
use super::pod_dirs::PodVolumeDir;
use super::projected::Projector;
use super::reconciler::Reconciler;
use super::reconciler::table::TrackedVolume;
use super::resolve::{Resolved, ResolvedSource, Resolver};
use super::spec::{PodVolume, VolumeSpec};
use super::{atomic_writer, host_path, metrics, pod_dirs};
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::flow_control::{BackOff, jittered};
use crate::supervisor;

const RETRY_DELAYS: BackOff = BackOff::new(Duration::from_millis(500), Duration::from_secs(122));
/// A node cannot watch claims, so a failed look-up is soon repeated.
const LOOK_UP_DELAYS: BackOff = BackOff::new(Duration::from_millis(250), Duration::from_secs(8));

/// Syncs the volumes of one pod. Each volume's task has a clone.
#[derive(Clone)]
pub struct PodVolumeSync {
    pub reconciler: Arc<Reconciler>,
    pub pod: watch::Receiver<Arc<Pod>>,
    pub events: EventRecorder,
    pub mounted: watch::Sender<MountedVolumes>,
    /// Gets the reason if a volume can never be attached to this node.
    pub rejection: watch::Sender<Option<String>>,
    pub stop: CancellationToken,
}

/// How far one persistent volume of a pod has come.
#[derive(Default)]
struct PersistentVolumeProgress {
    /// The claim's capacity when the pod first asked for the volume.
    first_capacity: Option<Quantity>,
    /// The volume whose mount is awaited, with the settings that the pod adds to that mount.
    awaited: Option<(Arc<TrackedVolume>, PodVolume, MountedVolume)>,
    /// The volume, if it has to be attached and is not mounted yet.
    to_attach: Option<VolumeSpec>,
    key: Option<String>,
    plugin: String,
    desired_gauge: Option<VolumeGauge>,
    /// This is set once the volume has been mounted for the pod.
    mounted_gauge: Option<VolumeGauge>,
}

impl PodVolumeSync {
    /// Starts a task for each volume that a container uses, including those of containers that are added later. Returns
    /// when it has been stopped and all of those tasks have ended.
    pub async fn run(mut self) {
        let mut started_volumes = BTreeSet::new();
        let mut tasks = Vec::new();
        loop {
            let pod = self.pod.borrow_and_update().clone();
            for name in pod.containers().flat_map(|(_, container)| container.volume_names()) {
                let is_new = started_volumes.insert(name.clone());
                match pod.spec.volumes.iter().find(|volume| volume.name == *name) {
                    _ if !is_new => {}
                    Some(volume) => {
                        let span = debug_span!(parent: None, "pod_volume", pod = pod.meta.uid, volume = volume.name);
                        // A future would keep two copies of an argument, so the task owns these and lends them.
                        let mut sync = self.clone();
                        let volume = volume.clone();
                        let task = async move { sync.sync_volume(&volume).await }.instrument(span);
                        tasks.push(AbortOnDropHandle::new(supervisor::spawn("pod volume", task)));
                    }
                    None => self.report_failure(name, &Error::Invalid("the pod has no such volume".into())),
                }
            }
            if !matches!(self.stop.run_until_cancelled(self.pod.changed()).await, Some(Ok(()))) {
                break;
            }
        }
        join_all(tasks).await;
    }

    /// Syncs one volume. Until it is mounted, the pod is recorded as waiting for it.
    async fn sync_volume(&mut self, volume: &Volume) {
        let wait = self.events.waiting_for(WaitReason::Volume, format!("volume {}", volume.name));
        let mut mounted = self.mounted.subscribe();
        self.events = self.events.attributed_to(&wait);
        let end_wait = async {
            drop(mounted.wait_for(|all| all.contains_key(&volume.name)).await);
            drop(wait);
            std::future::pending().await
        };
        let sync = async {
            match pod_dirs::plugin_of(&volume.source) {
                Some(plugin) => self.sync_ephemeral(volume, &plugin).await,
                None => drop(self.stop.clone().run_until_cancelled(Box::pin(self.sync_persistent(volume))).await),
            }
        };
        tokio::select! {
            () = sync => {}
            () = end_wait => {}
        }
    }

    /// Sets up a volume that ends with the pod, and again whenever its sources change.
    async fn sync_ephemeral(&mut self, volume: &Volume, plugin: &str) {
        let namespace = self.pod.borrow().meta.namespace.clone();
        let mut projector = Projector::new(self.reconciler.host.objects.reader(&namespace));
        let mut back_off = RETRY_DELAYS;
        let _desired = VolumeGauge::desired(plugin);
        let mut mounted = None;
        while !self.stop.is_cancelled() {
            let pod = self.pod.borrow_and_update().clone();
            let started = Instant::now();
            let outcome = self.set_up(&pod, volume, &mut projector).await;
            drop(pod);
            metrics::operation(plugin, "volume_mount", started, outcome.is_ok());
            let retry = match outcome {
                Ok(()) => {
                    mounted.get_or_insert_with(|| VolumeGauge::mounted(plugin));
                    back_off.reset();
                    Duration::MAX
                }
                Err(error) => {
                    self.report_failure(&volume.name, &error);
                    back_off.step()
                }
            };
            tokio::select! {
                () = self.stop.cancelled() => {}
                () = sleep(retry) => {}
                () = projector.wait_until_outdated() => {}
                Ok(()) = self.pod.changed(), if projector.uses_downward_api() => {}
            }
            self.stop.run_until_cancelled(projector.wait_for_rate_limit()).await;
        }
    }

    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, projector: &mut Projector) -> Result<(), Error> {
        let pod_dir = self.reconciler.host.config.paths.pod(&pod.meta.uid);
        let name = &volume.name;
        match &volume.source {
            VolumeSource::HostPath(source) => {
                let source = source.clone();
                self.mark_mounted(name, on_host(move || host_path::set_up(&source)).await?);
            }
            VolumeSource::EmptyDir(source) => {
                let volume_dir = PodVolumeDir::of_empty_dir(&pod_dir, name);
                let spec = EmptyDirSpec::new(source, pod, &self.reconciler.host)?;
                self.mark_mounted(name, on_host(move || spec.set_up(&volume_dir)).await?);
            }
            VolumeSource::Projected(source) => {
                let volume_dir = PodVolumeDir::of_files(&pod_dir, source.kind, name);
                let spec = EmptyDirSpec::for_files(source.kind, pod, &self.reconciler.host);
                let mounted = MountedVolume { read_only: true, is_projected: true, ..spec.mounted(&volume_dir) };
                let Some(payload) =
                    self.stop.run_until_cancelled(projector.collect_payload(source, pod, &self.reconciler.host)).await
                else {
                    return Ok(());
                };
                // Files from before a restart of keelet serve until their sources can be read again.
                if payload.is_err() && atomic_writer::is_populated(&mounted.path) {
                    self.mark_mounted(name, mounted.clone());
                }
                projector.write(payload?, volume_dir, spec).await?;
                self.mark_mounted(name, mounted);
                projector.take_renewal_error()?;
            }
            // The runtime mounts an image itself. It is pulled with the image of each container that uses it.
            VolumeSource::Image(_) => {
                self.mark_mounted(name, MountedVolume { read_only: true, ..MountedVolume::default() })
            }
            VolumeSource::Unsupported(kind) => return Err(Error::Unsupported(kind.clone())),
            VolumeSource::Inline(_) | VolumeSource::InTree(_) | VolumeSource::Claim(_) | VolumeSource::Ephemeral => {}
        }
        Ok(())
    }

    /// Renews the request at each sync, which is when a volume is expanded or published again. As in the kubelet, a
    /// change of the pod's annotations causes a sync.
    async fn sync_persistent(&mut self, volume: &Volume) {
        let mut progress = PersistentVolumeProgress::default();
        let mut look_up_back_off = LOOK_UP_DELAYS;
        let mut event_back_off = RETRY_DELAYS;
        let period = self.reconciler.host.config.kubelet.sync_frequency.0;
        let mut last_event = None;
        loop {
            let pod = self.pod.borrow_and_update().clone();
            let delay = match self.request(&pod, volume, &mut progress).await {
                Ok(()) => {
                    look_up_back_off = LOOK_UP_DELAYS;
                    event_back_off = RETRY_DELAYS;
                    last_event = None;
                    jittered(period, 0.25)
                }
                // The volume is mounted and works, so the pod gets no event about an absent API server.
                Err(_) if progress.mounted_gauge.is_some() => period,
                Err(error) => {
                    let problem = error.to_string();
                    let now = Instant::now();
                    if last_event.as_ref().is_none_or(|(old, until)| *old != problem || now >= *until) {
                        self.report_failure(&volume.name, &error);
                        last_event = Some((problem, now + event_back_off.step()));
                    }
                    look_up_back_off.step()
                }
            };
            let next_sync = Instant::now() + delay;
            let annotations = pod.meta.annotations.clone();
            drop(pod);
            loop {
                let awaited = async {
                    let (volume, pod_volume, of_pod) = progress.awaited.as_ref()?;
                    Some(of_pod.clone().merge_into(volume.wait_for_mount(pod_volume).await?))
                };
                let to_attach = progress.to_attach.take();
                let host = &self.reconciler.host;
                let not_attachable = to_attach.as_ref().map(|spec| spec.plugin().wait_until_not_attachable(host));
                let mounted = tokio::select! {
                    Some(mounted) = awaited => mounted,
                    Some(()) = OptionFuture::from(not_attachable) => break,
                    () = sleep_until(next_sync) => break,
                    true = async { self.pod.wait_for(|pod| pod.meta.annotations != annotations).await.is_ok() } => break,
                };
                progress.awaited = None;
                progress.mounted_gauge = Some(VolumeGauge::mounted(&progress.plugin));
                self.mark_mounted(&volume.name, mounted);
            }
        }
    }

    /// Resolves a volume, and asks the reconciler for it. A PersistentVolume that is a host path is set up right here.
    async fn request(
        &self,
        pod: &Arc<Pod>,
        volume: &Volume,
        progress: &mut PersistentVolumeProgress,
    ) -> Result<(), Error> {
        let host = &self.reconciler.host;
        let known_capacity = progress.first_capacity.as_ref();
        let resolver = Resolver { host, pod, events: &self.events, volume, known_capacity };
        let Resolved { resolved_source, read_only, claim, group, capacity, node_affinity } = match &volume.source {
            VolumeSource::Inline(storage) => resolver.inline(storage).await?,
            VolumeSource::InTree(volume) => resolver.in_tree(volume).await?,
            VolumeSource::Claim(claim) => resolver.claim(&claim.claim_name, claim.read_only).await?,
            _ => resolver.claim(&format!("{}-{}", pod.meta.name, volume.name), false).await?,
        };
        if let Some(affinity) = node_affinity.filter(|_| !self.mounted.borrow().contains_key(&volume.name)) {
            affinity.check(host, pod, &volume.name, resolved_source.request()).await?;
        }
        progress.first_capacity = progress.first_capacity.take().or(capacity);
        let claim = claim.map(|name| (pod.meta.namespace.clone(), name));
        let of_pod = MountedVolume { read_only, claim, group, ..MountedVolume::default() };
        let is_mounted = progress.mounted_gauge.is_some();
        match resolved_source {
            ResolvedSource::HostPath(source) => {
                self.mark_mounted(&volume.name, of_pod.merge_into(on_host(move || host_path::set_up(&source)).await?));
            }
            // A driver may change its capabilities, and with them the volume's key, but a running pod keeps the mount
            // that it has.
            ResolvedSource::Plugin(request) if is_mounted && progress.key != Some(request.spec.key()) => {}
            ResolvedSource::Plugin(request) => {
                // Only a renewed request counts, so that the controller has had time to try an attachment again.
                if progress.awaited.is_some() && request.spec.plugin().has_exhausted_attach_limit(host, &request).await
                {
                    let reason =
                        format!("Node has reached its volume attachment limit, and cannot attach {}", volume.name);
                    self.rejection.send_replace(Some(reason));
                }
                let pod_volume = request.pod_volume();
                progress.key = Some(request.spec.key());
                progress.to_attach = (request.spec.is_attachable && !is_mounted).then(|| request.spec.clone());
                progress.plugin = request.spec.plugin().metrics_name();
                progress.desired_gauge = Some(VolumeGauge::desired(&progress.plugin));
                let tracked = self.reconciler.add_pod(*request).await?;
                progress.awaited = (!is_mounted).then_some((tracked, pod_volume, of_pod));
            }
        }
        Ok(())
    }

    fn mark_mounted(&self, name: &str, volume: MountedVolume) {
        self.mounted.send_if_modified(|all| {
            let previous = all.insert(name.to_owned(), volume.clone());
            previous.as_ref() != Some(&volume)
        });
    }

    fn report_failure(&self, name: &str, error: &Error) {
        let step = if matches!(error, Error::NodeAffinity { .. }) { "NodeAffinity check" } else { "SetUp" };
        self.events.warning("FailedMount", format!("MountVolume.{step} failed for volume {name:?} : {error}"));
    }
}
