//! The static CPU policy: Guaranteed containers that ask for whole CPUs get their own, and all others share the rest.

mod ledger;
mod picking;

use std::io;
use std::sync::Arc;

use keelet_config::{Config, CpuPolicy};
use keelet_host::machine::Machine;
use keelet_host::machine::cpus::CpuSet;
use keelet_model::Pod;
use tokio::sync::watch;
use tracing::warn;

pub use self::ledger::Refusal;
use self::ledger::{Ledger, Stored};
use super::checkpoint::Checkpoint;
use crate::supervisor;

pub struct CpuManager {
    /// `None` under the policy `none`.
    ledger: watch::Sender<Option<Ledger>>,
    checkpoint: Checkpoint,
}

impl CpuManager {
    pub fn new(config: &Config, machine: &Machine) -> io::Result<Arc<Self>> {
        let mut ledger = None;
        let checkpoint = Checkpoint::new(config.paths.root.join("cpu_manager_state"));
        if config.kubelet.cpu_manager_policy == CpuPolicy::Static {
            let stored = checkpoint.load(Stored::is_sound)?.unwrap_or_default();
            ledger = Some(Ledger::new(&config.kubelet, machine.topology.clone(), stored).map_err(io::Error::other)?);
        } else {
            // A kubelet that returns would not start on the record of another policy.
            checkpoint.remove()?;
        }
        let cpus = Arc::new(Self { ledger: watch::Sender::new(ledger), checkpoint });
        let own = cpus.clone();
        let mut changes = cpus.changes();
        supervisor::spawn_vital("CPU checkpoint", async move {
            while changes.changed().await.is_ok() {
                own.save().await.unwrap_or_else(|error| warn!(%error, "cannot record the exclusive CPUs"));
            }
        });
        Ok(cpus)
    }

    /// Whether [`Self::new`] would accept the settings. It reads and changes no file.
    pub fn check(config: &Config, machine: &Machine) -> io::Result<()> {
        if config.kubelet.cpu_manager_policy == CpuPolicy::Static {
            Ledger::new(&config.kubelet, machine.topology.clone(), Stored::default()).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Gives a pod's containers their CPUs, or none of them any. Does no I/O.
    pub fn assign(&self, pod: &Pod) -> Result<(), Refusal> {
        let mut outcome = Ok(false);
        self.ledger.send_if_modified(|ledger| {
            outcome = ledger.as_mut().map_or(Ok(false), |ledger| ledger.assign(pod));
            matches!(outcome, Ok(true))
        });
        outcome.map(drop)
    }

    /// Frees the CPUs of all other pods. Does no I/O.
    pub fn keep_only(&self, is_kept: impl Fn(&str) -> bool) {
        self.ledger.send_if_modified(|ledger| ledger.as_mut().is_some_and(|ledger| ledger.keep_only(is_kept)));
    }

    /// To be awaited before a container gets its CPUs.
    pub async fn save(&self) -> io::Result<()> {
        if !self.is_static() {
            return Ok(());
        }
        self.checkpoint.save(|| self.read(Ledger::to_json)).await
    }

    pub fn changes(&self) -> watch::Receiver<Option<Ledger>> {
        self.ledger.subscribe()
    }

    pub fn is_static(&self) -> bool {
        self.ledger.borrow().is_some()
    }

    pub fn exclusive(&self, uid: &str, container: &str) -> Option<CpuSet> {
        self.read(|ledger| ledger.assigned.get(uid)?.get(container).cloned())
    }

    pub fn has_exclusive(&self, uid: &str) -> bool {
        self.read(|ledger| ledger.assigned.contains_key(uid))
    }

    /// Empty under the policy `none`, where containers are not confined.
    pub fn shared(&self) -> CpuSet {
        self.read(Ledger::shared)
    }

    /// All that could be given out.
    pub fn allocatable(&self) -> CpuSet {
        self.read(Ledger::allocatable)
    }

    fn read<T: Default>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        self.ledger.borrow().as_ref().map(look).unwrap_or_default()
    }
}

impl super::ResourceManager for CpuManager {
    fn allocate(&self, pod: &Pod) -> Result<(), super::AllocationError> {
        self.assign(pod).map_err(|(reason, message)| super::AllocationError { reason, message })
    }

    fn restore(&self, pod: &Pod) {
        if let Err((_, problem)) = self.assign(pod) {
            warn!(%pod, problem, "a pod stays on the shared CPUs");
        }
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.keep_only(is_kept);
    }

    fn checkpoint(&self) -> futures::future::BoxFuture<'_, io::Result<()>> {
        Box::pin(self.save())
    }
}
