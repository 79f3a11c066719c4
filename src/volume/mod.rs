//! Volumes. A [`keeper`] sets up those that end with their pod, and asks the [`manager`] for those that outlive it.

mod atomic_writer;
pub mod backing;
mod empty_dir;
mod expansion;
mod host_path;
mod keeper;
mod layout;
mod manager;
mod metrics;
mod node_affinity;
mod plugins;
mod projected;
mod record;
mod resolve;
mod selinux;
mod spec;
pub mod stats;
pub mod sub_path;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use keelet_config::{Config, Paths};
use keelet_host::lock;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Amounts, Pod};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::keeper::Keeper;
use self::layout::Place;
use self::manager::Manager;
pub use self::manager::{InUse, NodeLink};
use self::plugins::Plugins;
use self::stats::Meter;
use crate::client::events::EventRecorder;
use crate::client::objects::ObjectCache;
use crate::client::{ApiClient, objects};
use crate::{client, supervisor};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error(transparent)]
    Object(#[from] objects::Error),
    #[error(transparent)]
    Csi(#[from] plugins::csi::Failure),
    #[error("cannot {0}: {1}")]
    Api(String, client::Error),
    #[error("cannot get a token for the service account: {0}")]
    Token(client::Error),
    #[error(
        "no matching NodeSelectorTerms: the nodeAffinity of PersistentVolume {volume} excludes node {node}; \
         run the pod on a node that it selects"
    )]
    NodeAffinity { volume: String, node: String },
    #[error("{0}")]
    Invalid(String),
    #[error("keelet does not support {0} volumes; use a CSI driver for this storage")]
    Unsupported(String),
}

/// A volume that containers can use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mounted {
    /// A directory, or for a raw block volume the device.
    pub path: PathBuf,
    pub read_only: bool,
    /// Whether the runtime may give its files the pod's SELinux label.
    pub relabel: bool,
    /// A group that its PersistentVolume adds to the pod's.
    pub group: Option<u32>,
    /// Whether keelet writes its files, and replaces them when their sources change.
    is_projected: bool,
    claim: Option<(String, String)>,
    meter: Meter,
}

impl Mounted {
    /// Adds what one of a pod's volumes says to the mount behind it.
    fn around(self, mount: Self) -> Self {
        Self { read_only: self.read_only || mount.read_only, group: self.group, claim: self.claim, ..mount }
    }
}

/// Takes a device plugin that registers where CSI drivers do: its resource, its versions and its socket.
pub type DevicePlugins =
    Box<dyn Fn(String, Vec<String>, PathBuf) -> futures::future::BoxFuture<'static, Result<(), String>> + Send + Sync>;

/// A pod's usable volumes, by name.
pub type MountedVolumes = BTreeMap<String, Mounted>;

pub struct Volumes {
    paths: Paths,
    api: ApiClient,
    objects: ObjectCache,
    allocatable: Amounts,
    /// Whether tmpfs has to be told to keep Secrets out of swap.
    forbid_swap: bool,
    manager: Arc<Manager>,
    /// By pod UID.
    held: Mutex<BTreeMap<String, watch::Receiver<MountedVolumes>>>,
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
    /// Also begins to rebuild the volumes that the node has.
    pub fn start(
        config: Arc<Config>,
        machine: &Machine,
        allocatable: Amounts,
        api: ApiClient,
        objects: ObjectCache,
        device_plugins: DevicePlugins,
    ) -> (Arc<Self>, NodeLink) {
        let forbid_swap = !config.kubelet.fail_swap_on && machine.kernel_is_at_least(6, 4);
        let paths = config.paths.clone();
        let (manager, link) =
            Manager::start(Plugins::start(config, api.clone(), objects.clone(), machine.selinux, device_plugins));
        (Arc::new(Self { paths, api, objects, allocatable, forbid_swap, manager, held: Mutex::default() }), link)
    }

    /// Sets up every volume that a container of the pod uses, now or later.
    pub fn hold(self: &Arc<Self>, pod: watch::Receiver<Arc<Pod>>, events: EventRecorder) -> PodVolumes {
        let (sender, mounted) = watch::channel(MountedVolumes::new());
        lock(&self.held).insert(pod.borrow().meta.uid.clone(), mounted.clone());
        let stop = CancellationToken::new();
        let keeper = Keeper { volumes: self.clone(), pod, events, mounted: sender, stop: stop.clone() };
        PodVolumes { mounted, stop, task: AbortOnDropHandle::new(supervisor::spawn("pod volumes", keeper.keep_all())) }
    }

    /// Removes whatever volumes the node shows for a pod. Its containers must have ended.
    pub async fn tear_down(&self, uid: &str) -> io::Result<()> {
        lock(&self.held).remove(uid);
        let pod_dir = self.paths.pod(uid);
        let again = self.paths.pod(uid);
        // These may be binds of a persistent volume, which is not released while they last.
        let release_binds = move || {
            sub_path::release_all(&pod_dir)?;
            layout::clear_empty_dirs(&pod_dir)?;
            layout::has_persistent(&pod_dir)
        };
        if on_host(release_binds).await? {
            self.manager.rebuilt().await;
        }
        self.manager.leave(uid).await?;
        on_host(move || Place::all_in(&again)?.iter().try_for_each(Place::remove)).await
    }
}
