//! One task for each pod, from its admission until nothing of it is left.
//!
//! Two state machines decide: [`sync`] until the pod has terminated, and [`cleanup`] from then on. [`sync_task`] and
//! [`cleanup_task`] feed them with events and perform their effects, through [`observe`] and [`actions`].

mod actions;
mod back_off;
pub mod cleanup;
mod cleanup_task;
pub mod effect;
pub mod event;
mod exits;
mod link;
mod observe;
mod operations;
pub mod plan;
#[cfg(test)]
mod plan_tests;
mod probers;
mod repeats;
mod resize;
mod start_latency;
mod startup;
pub mod sync;
mod sync_task;
mod waits;
mod watchers;

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug_span};

pub use self::actions::PodRuntime;
pub use self::link::WorkerLink;
use self::sync_task::SyncTask;
use super::status_manager;
use super::store::WorkerNotice;
use crate::client::ApiClient;
use crate::client::objects::ObjectCache;
use crate::resources::{CpuManager, HealthWatch};
use crate::supervisor;

/// This many are enough that a rollout waits for no removal, and so few that a drained node is a clean one.
const LATE_REMOVALS: usize = 4;

/// Makes the workers' tasks.
pub struct WorkerFactory {
    runtime: Arc<PodRuntime>,
    /// For pods' statuses.
    api: ApiClient,
    objects: ObjectCache,
    /// A change of the shared CPUs wakes every worker.
    cpus: Arc<CpuManager>,
    devices: HealthWatch,
    /// A deleted pod's object goes before its containers and files only while its worker holds one of these.
    late_removals: Semaphore,
}

impl WorkerFactory {
    pub fn new(
        runtime: PodRuntime,
        api: ApiClient,
        objects: ObjectCache,
        cpus: Arc<CpuManager>,
        devices: HealthWatch,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime: Arc::new(runtime),
            api,
            objects,
            cpus,
            devices,
            late_removals: Semaphore::new(LATE_REMOVALS),
        })
    }

    /// Runs one pod's worker to its end, and then tells the manager.
    pub(super) async fn run_worker(self: Arc<Self>, link: WorkerLink) {
        let uid = link.desired.borrow().pod.meta.uid.clone();
        // All that a worker knows it can observe again, so a panic costs only a second.
        let work = || self.work(link.clone()).instrument(debug_span!("pod", uid));
        supervisor::restart_on_panic("pod worker", work).await;
        link.notices.send(WorkerNotice::Finished(uid)).ok();
    }

    async fn work(&self, mut link: WorkerLink) {
        let report =
            status_manager::run(self.api.clone(), link.desired.clone(), link.view.subscribe(), link.events.clone());
        let _reporter = AbortOnDropHandle::new(supervisor::spawn("pod status", report));
        // A future would keep two copies of an argument, so the task is passed in a box.
        let task = Box::new(SyncTask::new(self.runtime.clone(), &self.objects, self.devices.clone(), link.clone()));
        let (mut runner, logs_needed_until) = Box::pin(task.run(&self.cpus)).await;
        // A terminated pod follows no ConfigMap or Secret any more.
        runner.objects = Arc::new(self.objects.reader(""));
        Box::pin(cleanup_task::run(&runner, &mut link, &self.late_removals, logs_needed_until)).await;
    }
}
