//! The tasks of one pod's volumes. Each sets its volume up and keeps it current.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::mounts::namespace::on_host;
use keelet_model::{Pod, Quantity, Volume, VolumeSource};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::layout::Place;
use super::metrics::Tally;
use super::projected::Projector;
use super::resolve::{Resolved, Resolver, Target};
use super::spec::Seat;
use super::{Error, Mounted, MountedVolumes, Volumes, atomic_writer, empty_dir, host_path, layout, manager, metrics};
use crate::client::events::EventRecorder;
use crate::flow_control::{BackOff, jittered};

const DELAYS: BackOff = BackOff::new(Duration::from_millis(500), Duration::from_secs(122));
/// A node can watch neither claims nor drivers, so it asks again soon.
const LOOK_UP_DELAYS: BackOff = BackOff::new(Duration::from_millis(250), Duration::from_secs(8));

#[derive(Clone)]
pub struct Keeper {
    pub volumes: Arc<Volumes>,
    pub pod: watch::Receiver<Arc<Pod>>,
    pub events: EventRecorder,
    pub mounted: watch::Sender<MountedVolumes>,
    pub stop: CancellationToken,
}

/// A pod's hold on a persistent volume.
#[derive(Default)]
struct Hold {
    first_capacity: Option<Quantity>,
    /// The volume whose mount is awaited, and what the pod adds to it.
    awaited: Option<(Arc<manager::Volume>, Seat, Mounted)>,
    key: Option<String>,
    plugin: String,
    tallies: (Option<Tally>, Option<Tally>),
}

impl Keeper {
    pub async fn keep_all(mut self) {
        let mut kept = BTreeSet::new();
        let mut tasks = JoinSet::new();
        loop {
            let pod = self.pod.borrow_and_update().clone();
            for name in pod.containers().flat_map(|(_, container)| container.volume_names()) {
                match pod.spec.volumes.iter().find(|volume| volume.name == *name) {
                    _ if !kept.insert(name.clone()) => {}
                    Some(volume) => drop(tasks.spawn(self.clone().keep(volume.clone()))),
                    None => self.complain(name, &Error::Invalid("the pod has no such volume".into())),
                }
            }
            if !matches!(self.stop.run_until_cancelled(self.pod.changed()).await, Some(Ok(()))) {
                break;
            }
        }
        tasks.join_all().await;
    }

    async fn keep(mut self, volume: Volume) {
        let wait = self.events.waiting_for(format!("volume {}", volume.name));
        let mut mounted = self.mounted.subscribe();
        self.events = self.events.explaining(&wait);
        let end_wait = async {
            drop(mounted.wait_for(|all| all.contains_key(&volume.name)).await);
            drop(wait);
            std::future::pending().await
        };
        let upkeep = async {
            match layout::plugin_of(&volume.source) {
                Some(plugin) => self.keep_ephemeral(&volume, &plugin).await,
                None => drop(self.stop.clone().run_until_cancelled(Box::pin(self.keep_persistent(&volume))).await),
            }
        };
        tokio::select! {
            () = upkeep => {}
            () = end_wait => {}
        }
    }

    async fn keep_ephemeral(mut self, volume: &Volume, plugin: &str) {
        let namespace = self.pod.borrow().meta.namespace.clone();
        let mut projector = Projector::new(self.volumes.objects.reader(&namespace));
        let mut back_off = DELAYS;
        let _wanted = Tally::wanted(plugin);
        let mut mounted = None;
        while !self.stop.is_cancelled() {
            let pod = self.pod.borrow_and_update().clone();
            let started = Instant::now();
            let outcome = self.set_up(&pod, volume, &mut projector).await;
            drop(pod);
            metrics::operation(plugin, "volume_mount", started, outcome.is_ok());
            let retry = match outcome {
                Ok(()) => {
                    mounted.get_or_insert_with(|| Tally::mounted(plugin));
                    back_off.reset();
                    Duration::MAX
                }
                Err(error) => {
                    self.complain(&volume.name, &error);
                    back_off.step()
                }
            };
            tokio::select! {
                () = self.stop.cancelled() => {}
                () = sleep(retry) => {}
                () = projector.outdated() => {}
                Ok(()) = self.pod.changed(), if projector.shows_the_pod() => {}
            }
            self.stop.run_until_cancelled(projector.rested()).await;
        }
    }

    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, projector: &mut Projector) -> Result<(), Error> {
        let pod_dir = self.volumes.paths.pod(&pod.meta.uid);
        let name = &volume.name;
        match &volume.source {
            VolumeSource::HostPath(source) => {
                let source = source.clone();
                self.publish(name, on_host(move || host_path::set_up(&source)).await?);
            }
            VolumeSource::EmptyDir(source) => {
                let place = Place::of_empty_dir(&pod_dir, name);
                let spec = empty_dir::Spec::new(source, pod, &self.volumes)?;
                self.publish(name, on_host(move || spec.set_up(&place)).await?);
            }
            VolumeSource::Files(source) => {
                let place = Place::of_files(&pod_dir, source.kind, name);
                let spec = empty_dir::Spec::for_files(source.kind, pod, &self.volumes);
                let mounted = Mounted { read_only: true, is_projected: true, ..spec.mounted(&place) };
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
            VolumeSource::Inline(_) | VolumeSource::Claim(_) | VolumeSource::Ephemeral => {}
        }
        Ok(())
    }

    /// Renews the request at each sync, which is when a volume grows or is published again.
    /// As with upstream, a change of the pod's annotations brings a sync about.
    async fn keep_persistent(mut self, volume: &Volume) {
        let mut hold = Hold::default();
        let mut look_ups = LOOK_UP_DELAYS;
        let mut complaints = DELAYS;
        let period = self.volumes.manager.plugins.config.kubelet.sync_frequency.0;
        let mut told = None;
        loop {
            let pod = self.pod.borrow_and_update().clone();
            let delay = match self.request(&pod, volume, &mut hold).await {
                Ok(()) => {
                    look_ups = LOOK_UP_DELAYS;
                    complaints = DELAYS;
                    told = None;
                    jittered(period, 0.25)
                }
                // It works, and a pod should hear nothing of an absent API server.
                Err(_) if hold.tallies.1.is_some() => period,
                Err(error) => {
                    let problem = error.to_string();
                    let now = Instant::now();
                    if told.as_ref().is_none_or(|(old, until)| *old != problem || now >= *until) {
                        self.complain(&volume.name, &error);
                        told = Some((problem, now + complaints.step()));
                    }
                    look_ups.step()
                }
            };
            let sync = Instant::now() + delay;
            let annotations = pod.meta.annotations.clone();
            drop(pod);
            loop {
                let awaited = async {
                    let (volume, seat, own) = hold.awaited.as_ref()?;
                    Some(own.clone().around(volume.mounted(seat).await?))
                };
                let mounted = tokio::select! {
                    Some(mounted) = awaited => mounted,
                    () = sleep_until(sync) => break,
                    true = async { self.pod.wait_for(|pod| pod.meta.annotations != annotations).await.is_ok() } => break,
                };
                hold.awaited = None;
                hold.tallies.1 = Some(Tally::mounted(&hold.plugin));
                self.publish(&volume.name, mounted);
            }
        }
    }

    async fn request(&self, pod: &Arc<Pod>, volume: &Volume, hold: &mut Hold) -> Result<(), Error> {
        let manager = &self.volumes.manager;
        let known_capacity = hold.first_capacity.as_ref();
        let resolver = Resolver { plugins: &manager.plugins, pod, events: &self.events, volume, known_capacity };
        let Resolved { target, read_only, claim, group, capacity, node_affinity } = match &volume.source {
            VolumeSource::Inline(storage) => resolver.inline(storage).await?,
            VolumeSource::Claim(claim) => resolver.claimed(&claim.claim_name, claim.read_only).await?,
            _ => resolver.claimed(&format!("{}-{}", pod.meta.name, volume.name), false).await?,
        };
        if let Some(affinity) = node_affinity.filter(|_| !self.mounted.borrow().contains_key(&volume.name)) {
            affinity.check(&manager.plugins, pod, &volume.name, &target).await?;
        }
        hold.first_capacity = hold.first_capacity.take().or(capacity);
        let claim = claim.map(|name| (pod.meta.namespace.clone(), name));
        let own = Mounted { read_only, claim, group, ..Mounted::default() };
        let is_mounted = hold.tallies.1.is_some();
        match target {
            Target::HostPath(source) => {
                self.publish(&volume.name, own.around(on_host(move || host_path::set_up(&source)).await?));
            }
            // A driver may change its abilities, but not under a running pod.
            Target::Managed(request) if is_mounted && hold.key != Some(request.spec.key()) => {}
            Target::Managed(request) => {
                let seat = request.seat();
                hold.key = Some(request.spec.key());
                hold.plugin = request.spec.plugin_with_driver();
                hold.tallies.0 = Some(Tally::wanted(&hold.plugin));
                let managed = manager.want(*request).await?;
                hold.awaited = (!is_mounted).then_some((managed, seat, own));
            }
        }
        Ok(())
    }

    fn publish(&self, name: &str, volume: Mounted) {
        self.mounted.send_if_modified(|all| all.insert(name.to_owned(), volume.clone()).as_ref() != Some(&volume));
    }

    fn complain(&self, name: &str, error: &Error) {
        let step = if matches!(error, Error::NodeAffinity { .. }) { "NodeAffinity check" } else { "SetUp" };
        self.events.warning("FailedMount", format!("MountVolume.{step} failed for volume {name:?} : {error}"));
    }
}
