//! The handle through which the rest of keelet records events and waits.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::lock;
use keelet_model::{ContainerType, Pod};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{info, warn};

use super::correlator::Series;
use super::event::{Event, ObjectReference};
use super::sink;
use super::timeline::{StartUp, Timeline, Wait, WaitGuard};
use super::wait_reason::WaitReason;
use crate::client::ApiClient;
use crate::supervisor;

const QUEUE_LENGTH: usize = 1000;
const MAX_MESSAGE_BYTES: usize = 10 << 10;

/// Records the events and the waits of one object. The recorders of other objects are derived from the Node's.
#[derive(Clone)]
pub struct EventRecorder {
    sink: Arc<SinkHandle>,
    /// The `source.component` of its events.
    component: &'static str,
    involved_object: Arc<ObjectReference>,
    timeline: Arc<Mutex<Timeline>>,
    /// The id of the wait whose cause is set by this recorder's warnings.
    attributed_wait: Option<u64>,
}

struct SinkHandle {
    queue: mpsc::Sender<Event>,
    api: ApiClient,
    node_name: String,
}

impl EventRecorder {
    /// Starts the sink, and returns the Node's recorder. In standalone mode, events reach only the log.
    pub fn start(api: ApiClient, node_name: &str) -> Self {
        let (queue, events) = mpsc::channel(QUEUE_LENGTH);
        if !api.is_standalone() {
            supervisor::spawn("event sink", sink::run(api.clone(), node_name.to_owned(), events));
        }
        // `kubectl describe node` looks for the name in place of the UID.
        let node = ObjectReference {
            kind: "Node",
            name: node_name.into(),
            uid: node_name.into(),
            ..ObjectReference::default()
        };
        let sink = Arc::new(SinkHandle { queue, api, node_name: node_name.into() });
        Self {
            sink,
            component: "kubelet",
            involved_object: Arc::new(node),
            timeline: Arc::default(),
            attributed_wait: None,
        }
    }

    /// A recorder whose events name kube-proxy as their source.
    pub fn for_proxier(&self) -> Self {
        Self { component: "kube-proxy", ..self.clone() }
    }

    /// A recorder for a Service. Like kube-proxy, it gives the Service's name in place of its UID.
    pub fn about_service(&self, namespace: &str, name: &str) -> Self {
        let involved_object = ObjectReference {
            kind: "Service",
            namespace: namespace.into(),
            name: name.into(),
            uid: format!("{namespace}/{name}"),
            ..ObjectReference::default()
        };
        Self { involved_object: Arc::new(involved_object), timeline: Arc::default(), ..self.clone() }
    }

    /// A recorder for a pod. Each call starts a new timeline, so call it only once for each pod.
    pub fn about_pod(&self, pod: &Pod) -> Self {
        let namespace = pod.meta.namespace.clone();
        let name = pod.meta.name.clone();
        let uid = pod.meta.uid.clone();
        let involved_object =
            ObjectReference { api_version: "v1", kind: "Pod", namespace, name, uid, field_path: String::new() };
        Self { involved_object: Arc::new(involved_object), timeline: Arc::default(), ..self.clone() }
    }

    /// Narrows a pod's recorder to one of its containers.
    pub fn about_container(&self, role: ContainerType, name: &str) -> Self {
        let list = match role {
            ContainerType::Init | ContainerType::Sidecar => "initContainers",
            ContainerType::Main => "containers",
            ContainerType::Ephemeral => "ephemeralContainers",
        };
        let involved_object = ObjectReference {
            field_path: format!("spec.{list}{{{name}}}"),
            ..ObjectReference::clone(&self.involved_object)
        };
        Self { involved_object: Arc::new(involved_object), ..self.clone() }
    }

    /// Shows a wait in the timeline until the result is dropped. `what` completes the phrase "waiting for".
    pub fn waiting_for(&self, reason: WaitReason, what: impl Into<String>) -> WaitGuard {
        WaitGuard::begin(self.timeline.clone(), reason, what.into())
    }

    /// A recorder whose warnings also become the cause of `wait`.
    pub fn attributed_to(&self, wait: &WaitGuard) -> Self {
        Self { attributed_wait: Some(wait.id), ..self.clone() }
    }

    /// Sets or clears the cause of the wait that this recorder is attributed to, without an event.
    pub fn set_wait_cause(&self, cause: Option<&str>) {
        if let Some(wait) = self.attributed_wait {
            lock(&self.timeline).set_cause(wait, cause);
        }
    }

    /// Shows a wait in the timeline while `work` runs.
    pub async fn during<T>(&self, reason: WaitReason, what: impl Into<String>, work: impl Future<Output = T>) -> T {
        let _wait = self.waiting_for(reason, what);
        work.await
    }

    /// The waits from now until [`Self::note_ready`] are kept as the steps of the start.
    pub fn note_start(&self) {
        lock(&self.timeline).start_up = Some(StartUp { began: Timestamp::now(), ready_at: None, steps: Vec::new() });
    }

    /// Ends the start-up. Only the first call counts.
    pub fn note_ready(&self) {
        if let Some(start_up) = &mut lock(&self.timeline).start_up {
            start_up.ready_at.get_or_insert_with(Timestamp::now);
        }
    }

    pub fn timeline(&self) -> Timeline {
        lock(&self.timeline).clone()
    }

    pub fn stuck_waits(&self) -> Vec<Wait> {
        let now = Timestamp::now();
        lock(&self.timeline).waits.values().filter(|wait| wait.is_stuck(now)).cloned().collect()
    }

    pub fn normal(&self, reason: &str, message: impl ToString) {
        self.enqueue(self.log("Normal", reason, message.to_string()));
    }

    pub fn warning(&self, reason: &str, message: impl ToString) {
        self.enqueue(self.log("Warning", reason, message.to_string()));
    }

    /// Sends an event without the queue and the correlator, and waits for the result. Returns false if it was still
    /// being retried after `time_limit`.
    pub async fn send_now(
        &self,
        event_type: &'static str,
        reason: &str,
        message: String,
        time_limit: Duration,
    ) -> bool {
        let event = self.log(event_type, reason, message);
        let series = Series { first: event.time, count: 1 };
        timeout(time_limit, sink::send_with_retries(&self.sink.api, &self.sink.node_name, &event, &series))
            .await
            .is_ok()
    }

    fn enqueue(&self, event: Event) {
        // A full queue means that the API server is unreachable. The event is dropped, but it is in the log.
        drop(self.sink.queue.try_send(event));
    }

    /// Writes an event to the log and the timeline, and returns it for sending.
    fn log(&self, event_type: &'static str, reason: &str, mut message: String) -> Event {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let ObjectReference { kind, namespace, name, field_path, .. } = &*self.involved_object;
        let object = format_args!("{namespace}{}{name}", if namespace.is_empty() { "" } else { "/" });
        let part = Some(field_path).filter(|path| !path.is_empty());
        // Warnings are the node's own troubles. Those of a tenant's pod would drown them.
        if event_type == "Warning" && *kind == "Node" {
            warn!(%object, reason, detail = message, "event");
        } else {
            info!(%object, part, r#type = event_type, reason, detail = message, "event");
        }
        let mut timeline = lock(&self.timeline);
        timeline.record_event(event_type, reason, &message);
        if let Some(wait) = self.attributed_wait.filter(|_| event_type == "Warning") {
            timeline.set_cause(wait, Some(&message));
        }
        Event {
            component: self.component,
            involved_object: self.involved_object.clone(),
            event_type,
            reason: reason.into(),
            message,
            time: Timestamp::now(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::client::fake;

    #[tokio::test(start_paused = true)]
    async fn an_event_outlasts_an_outage_but_not_an_error_of_its_own() {
        let (api, mut server) = fake::start();
        let events = EventRecorder::start(api, "n");
        events.normal("First", "");
        events.for_proxier().normal("Second", "");
        for code in [[503; 20].as_slice(), &[500; 5]].concat() {
            let call = server.next().await;
            assert_eq!(call.body["reason"], "First");
            call.reply(code, json!({})).await;
        }
        let second = server.next().await.body;
        assert_eq!((&second["reason"], &second["source"]["component"]), (&json!("Second"), &json!("kube-proxy")));
    }
}
