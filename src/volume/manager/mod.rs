//! Persistent volumes. Each has one task, its [`owner`], which takes the steps that its [`ledger`] plans.

mod in_use;
mod ledger;
mod owner;
mod rebuild;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelet_host::mounts::namespace::on_host;
use keelet_host::{lock, mounts};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::{error, info, warn};

use self::in_use::{Answer, Claims};
pub use self::in_use::{InUse, NodeLink};
use self::ledger::Ledger;
use self::rebuild::Survey;
use super::plugins::{Plugins, Site};
use super::record::Notes;
use super::spec::{Request, Seat};
use super::{Error, Mounted};
use crate::flow_control::BackOff;
use crate::supervisor;

const STRANGER_CHECK: Duration = Duration::from_secs(10);

pub struct Manager {
    pub plugins: Arc<Plugins>,
    claims: Claims,
    /// By [`Spec::key`](super::spec::Spec::key).
    volumes: Mutex<BTreeMap<String, Arc<Volume>>>,
    is_rebuilt: watch::Sender<bool>,
}

pub struct Volume {
    key: String,
    ledger: watch::Sender<Ledger>,
    wake_owner: Notify,
}

impl Volume {
    pub async fn mounted(&self, seat: &Seat) -> Option<Mounted> {
        self.ledger.subscribe().wait_for(|ledger| ledger.mounted(seat).is_some()).await.ok()?.mounted(seat).cloned()
    }

    fn change(&self, change: impl FnOnce(&mut Ledger) -> bool) {
        if self.ledger.send_if_modified(change) {
            self.wake_owner.notify_one();
        }
    }
}

impl Manager {
    pub fn start(plugins: Plugins) -> (Arc<Self>, NodeLink) {
        let (claims, link) = Claims::new();
        let plugins = Arc::new(plugins);
        let manager = Arc::new(Self { plugins, claims, volumes: Mutex::default(), is_rebuilt: Default::default() });
        supervisor::spawn("volume reconstruction", manager.clone().rebuild());
        supervisor::spawn("CSI driver changes", manager.clone().follow_csi_drivers());
        (manager, link)
    }

    pub async fn rebuilt(&self) {
        drop(self.is_rebuilt.subscribe().wait_for(|is_rebuilt| *is_rebuilt).await);
    }

    /// Asks for a volume, or renews the request. It stays wanted until [`Self::leave`].
    pub async fn want(self: &Arc<Self>, request: Request) -> Result<Arc<Volume>, Error> {
        self.rebuilt().await;
        let key = request.spec.key();
        let mut volumes = lock(&self.volumes);
        if !volumes.contains_key(&key)
            && let Some(other) = volumes.values().find(|other| other.ledger.borrow().spec.overlaps(&request.spec))
        {
            return Err(Error::Invalid(format!(
                "its disk or directory is in use as {}, until that has gone",
                other.key
            )));
        }
        let new = || self.launch(Ledger::new(request.spec.clone()), Notes::default());
        let volume = volumes.entry(key).or_insert_with(new).clone();
        volume.change(|ledger| ledger.want(Arc::new(request)));
        Ok(volume)
    }

    /// Unmounts a pod's volumes. After an error the work goes on, and the next call learns how it stands.
    pub async fn leave(&self, pod: &str) -> io::Result<()> {
        let volumes: Vec<_> = lock(&self.volumes).values().cloned().collect();
        volumes.iter().for_each(|volume| volume.change(|ledger| ledger.leave(pod)));
        for volume in volumes {
            let mut ledger = volume.ledger.subscribe();
            let settled = ledger.wait_for(|ledger| ledger.departure(pod).is_some()).await.map_err(io::Error::other)?;
            settled.departure(pod).unwrap_or(Ok(())).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// The caller holds the lock on `volumes`, and puts the volume there.
    fn launch(self: &Arc<Self>, ledger: Ledger, notes: Notes) -> Arc<Volume> {
        let site = Site::new(self.plugins.clone(), ledger.spec.clone(), notes);
        let volume =
            Arc::new(Volume { key: ledger.spec.key(), ledger: watch::Sender::new(ledger), wake_owner: Notify::new() });
        supervisor::spawn("volume", owner::run(self.clone(), volume.clone(), site));
        volume
    }

    /// Returns false if a pod has come meanwhile.
    fn retire(&self, volume: &Volume) -> bool {
        let mut volumes = lock(&self.volumes);
        volume.ledger.borrow().is_done() && volumes.remove(&volume.key).is_some()
    }

    async fn rebuild(self: Arc<Self>) {
        let mut node = Answer::default();
        let mut survey = self.survey(&node).await;
        if survey.needs_the_node() && !self.plugins.api.is_standalone() {
            info!("some volumes have no record; waiting for the Node, which has their names");
            node = self.claims.first_answer().await;
            survey = self.survey(&node).await;
            if rebuild::lost_data::restore(&self.plugins, &survey.strangers).await {
                survey = self.survey(&node).await;
            }
        }
        let attachable = survey.volumes.values().map(|found| &found.spec).filter(|spec| spec.is_attachable);
        let mut names: BTreeMap<_, _> = attachable.map(|spec| (spec.key(), spec.unique_name())).collect();
        // Any name that nothing accounts for may be that of a mount which could not be identified.
        node.in_use.retain(|name| !survey.strangers.is_empty() && !names.values().any(|known| known == name));
        let held = |name: &String| format!("held/{name}");
        names.extend(node.in_use.iter().map(|name| (held(name), name.clone())));
        self.claims.open(names);
        lock(&self.volumes).extend(survey.volumes.into_iter().map(|(key, found)| {
            info!(volume = found.spec.unique_name(), pods = found.seats.len(), "found a volume on the node");
            (key, self.launch(Ledger::rebuilt(found.spec, found.seats), found.notes))
        }));
        self.is_rebuilt.send_replace(true);

        for stranger in &survey.strangers {
            warn!(mount = %stranger.display(), kept_in_use = ?node.in_use, "cannot tell which volume this is; it stays until it is unmounted");
        }
        for stranger in survey.strangers {
            let look = || {
                let stranger = stranger.clone();
                on_host(move || mounts::at(&stranger))
            };
            while !matches!(look().await, Ok(None)) {
                sleep(STRANGER_CHECK).await;
            }
        }
        node.in_use.iter().for_each(|name| self.claims.release(&held(name)));
    }

    /// Waits until the node can be read in full.
    async fn survey(&self, node: &Answer) -> Survey {
        let mut back_off = BackOff::new(Duration::from_millis(500), Duration::from_secs(30));
        loop {
            let config = self.plugins.config.clone();
            let node = node.clone();
            let survey = move || rebuild::survey(&config.paths.root, &config.kubelet.volume_plugin_dir, &node);
            match on_host(survey).await {
                Ok(survey) => return survey,
                Err(error) => error!(%error, "cannot read the node's volumes; none is set up or released meanwhile"),
            }
            back_off.wait().await;
        }
    }

    async fn follow_csi_drivers(self: Arc<Self>) {
        let mut drivers = self.plugins.csi.changes();
        while drivers.changed().await.is_ok() {
            for volume in lock(&self.volumes).values().filter(|volume| volume.ledger.borrow().spec.is_csi()) {
                volume.change(|ledger| {
                    ledger.hurry();
                    true
                });
            }
        }
    }
}
