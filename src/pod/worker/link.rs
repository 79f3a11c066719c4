//! A worker's ends of the channels to the pod manager and the pod store.

use std::sync::Arc;

use tokio::sync::{Notify, mpsc, watch};

use crate::client::events::EventRecorder;
use crate::pod::desired_state::DesiredState;
use crate::pod::store::WorkerNotice;
use crate::pod::worker_view::{Stage, WorkerView};

#[derive(Clone)]
pub struct WorkerLink {
    pub desired: watch::Receiver<DesiredState>,
    pub view: watch::Sender<WorkerView>,
    /// Records events about the pod.
    pub events: EventRecorder,
    pub runtime_changed: Arc<Notify>,
    pub notices: mpsc::UnboundedSender<WorkerNotice>,
    /// Wakes those who follow all pods, such as the proxier.
    pub store_changed: watch::Sender<()>,
}

impl WorkerLink {
    /// Nobody is woken for a change of the running processes alone. Their readers poll.
    pub fn publish(&self, view: WorkerView) {
        if view.stage == Stage::Stopped {
            // The manager frees the pod's resources before the scheduler can learn that they are free.
            self.notices.send(WorkerNotice::Stopped(self.desired.borrow().pod.meta.uid.clone())).ok();
        }
        let is_news = self.view.send_if_modified(|current| {
            let is_news = current.status != view.status
                || current.stage < view.stage
                || current.status_object_uid != view.status_object_uid;
            *current = view;
            is_news
        });
        if is_news {
            self.store_changed.send_replace(());
        }
    }
}
