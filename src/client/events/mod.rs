//! Events. Recording one never waits: a task of its own correlates them and sends them. A few are awaited instead.

mod correlator;
pub mod timeline;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use keelet_host::lock;
use keelet_model::{Pod, Role};
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tracing::{debug, info, warn};

use self::correlator::{Correlator, Series};
use self::timeline::{StartUp, Timeline, Waiting};
use super::{ApiClient, Error, Receipt};
use crate::flow_control::BackOff;
use crate::supervisor;

const QUEUE: usize = 1000;
const MAX_MESSAGE: usize = 10 << 10;
/// An event that the API server itself keeps failing on, as under a broken webhook, must not block those behind it.
const INTERNAL_ERRORS: u32 = 5;

/// What an event is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
struct Subject {
    api_version: &'static str,
    kind: &'static str,
    namespace: String,
    name: String,
    uid: String,
    field_path: String,
}

#[derive(Clone, Debug)]
struct Event {
    component: &'static str,
    subject: Arc<Subject>,
    severity: &'static str,
    reason: String,
    message: String,
    time: Timestamp,
}

/// Records the events and the waits of one subject, and leads to the recorders of others.
#[derive(Clone)]
pub struct EventRecorder {
    outbox: Arc<Outbox>,
    /// The source that its events name.
    component: &'static str,
    subject: Arc<Subject>,
    timeline: Arc<Mutex<Timeline>>,
    /// The wait whose cause its warnings are.
    explains: Option<u64>,
}

struct Outbox {
    queue: mpsc::Sender<Event>,
    api: ApiClient,
    node_name: String,
}

impl EventRecorder {
    /// The recorder for the Node. In standalone mode, events reach only the log.
    pub fn start(api: ApiClient, node_name: &str) -> Self {
        let (queue, events) = mpsc::channel(QUEUE);
        if !api.is_standalone() {
            supervisor::spawn("event sink", deliver(api.clone(), node_name.to_owned(), events));
        }
        // `kubectl describe node` looks for the name in place of the UID.
        let node = Subject { kind: "Node", name: node_name.into(), uid: node_name.into(), ..Subject::default() };
        let outbox = Arc::new(Outbox { queue, api, node_name: node_name.into() });
        Self { outbox, component: "kubelet", subject: Arc::new(node), timeline: Arc::default(), explains: None }
    }

    /// For the events that kube-proxy would send.
    pub fn of_proxier(&self) -> Self {
        Self { component: "kube-proxy", ..self.clone() }
    }

    /// Like kube-proxy, it gives the Service's name in place of its UID.
    pub fn about_service(&self, namespace: &str, name: &str) -> Self {
        let subject = Subject {
            kind: "Service",
            namespace: namespace.into(),
            name: name.into(),
            uid: format!("{namespace}/{name}"),
            ..Subject::default()
        };
        Self { subject: Arc::new(subject), timeline: Arc::default(), ..self.clone() }
    }

    /// With a trail of its own, so a pod should have only one.
    pub fn about_pod(&self, pod: &Pod) -> Self {
        let namespace = pod.meta.namespace.clone();
        let name = pod.meta.name.clone();
        let uid = pod.meta.uid.clone();
        let subject = Subject { api_version: "v1", kind: "Pod", namespace, name, uid, field_path: String::new() };
        Self { subject: Arc::new(subject), timeline: Arc::default(), ..self.clone() }
    }

    /// Narrows a pod's recorder to one of its containers.
    pub fn about_container(&self, role: Role, name: &str) -> Self {
        let list = match role {
            Role::Init | Role::Sidecar => "initContainers",
            Role::Main => "containers",
            Role::Ephemeral => "ephemeralContainers",
        };
        let subject = Subject { field_path: format!("spec.{list}{{{name}}}"), ..Subject::clone(&self.subject) };
        Self { subject: Arc::new(subject), ..self.clone() }
    }

    /// `what` continues "waiting for".
    pub fn waiting_for(&self, what: impl Into<String>) -> Waiting {
        Waiting::begin(self.timeline.clone(), what.into())
    }

    pub fn explaining(&self, wait: &Waiting) -> Self {
        Self { explains: Some(wait.id), ..self.clone() }
    }

    pub async fn during<T>(&self, what: impl Into<String>, work: impl Future<Output = T>) -> T {
        let _wait = self.waiting_for(what);
        work.await
    }

    /// The waits from now until [`Self::note_ready`] are kept as the steps of the start.
    pub fn note_start(&self) {
        lock(&self.timeline).start_up = Some(StartUp { began: Timestamp::now(), ready_at: None, steps: Vec::new() });
    }

    pub fn note_ready(&self) {
        if let Some(start_up) = &mut lock(&self.timeline).start_up {
            start_up.ready_at.get_or_insert_with(Timestamp::now);
        }
    }

    pub fn timeline(&self) -> Timeline {
        lock(&self.timeline).clone()
    }

    pub fn normal(&self, reason: &str, message: impl ToString) {
        self.enqueue(self.log("Normal", reason, message.to_string()));
    }

    pub fn warning(&self, reason: &str, message: impl ToString) {
        self.enqueue(self.log("Warning", reason, message.to_string()));
    }

    /// Sends an event past the queue and the limit on floods. False if the API server was away for all of `patience`.
    pub async fn awaited(&self, severity: &'static str, reason: &str, message: String, patience: Duration) -> bool {
        let event = self.log(severity, reason, message);
        let series = Series { first: event.time, count: 1 };
        timeout(patience, insist(&self.outbox.api, &self.outbox.node_name, &event, &series)).await.is_ok()
    }

    fn enqueue(&self, event: Event) {
        // A full queue means that the API server is away. The log has the event all the same.
        drop(self.outbox.queue.try_send(event));
    }

    fn log(&self, severity: &'static str, reason: &str, mut message: String) -> Event {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        let Subject { namespace, name, field_path, .. } = &*self.subject;
        let object = format_args!("{namespace}{}{name}", if namespace.is_empty() { "" } else { "/" });
        let part = Some(field_path).filter(|path| !path.is_empty());
        match severity {
            "Normal" => info!(%object, part, reason, detail = message, "event"),
            _ => warn!(%object, part, reason, detail = message, "event"),
        }
        let mut timeline = lock(&self.timeline);
        timeline.note(severity, reason, &message);
        if let Some(wait) = self.explains.filter(|_| severity == "Warning") {
            timeline.blame(wait, Some(&message));
        }
        Event {
            component: self.component,
            subject: self.subject.clone(),
            severity,
            reason: reason.into(),
            message,
            time: Timestamp::now(),
        }
    }
}

async fn deliver(api: ApiClient, node_name: String, mut events: mpsc::Receiver<Event>) {
    let mut correlator = Correlator::default();
    while let Some(event) = events.recv().await {
        let Some((event, series)) = correlator.admit(event, Instant::now()) else { continue };
        insist(&api, &node_name, &event, &series).await;
    }
}

async fn insist(api: &ApiClient, node_name: &str, event: &Event, series: &Series) {
    let mut back_off = BackOff::for_api();
    let mut internal_errors = 0;
    loop {
        let outcome = send(api, node_name, event, series).await;
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::INTERNAL_SERVER_ERROR)) {
            internal_errors += 1;
        }
        match outcome {
            Err(error) if error.is_transient() && internal_errors < INTERNAL_ERRORS => back_off.wait().await,
            Err(error) => break debug!(%error, event.reason, "the API server refused an event"),
            Ok(_) => break,
        }
    }
}

async fn send(api: &ApiClient, node_name: &str, event: &Event, series: &Series) -> Result<Receipt, Error> {
    let namespace = Some(event.subject.namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default");
    let collection = format!("/api/v1/namespaces/{namespace}/events");
    let stem = &event.subject.name[..event.subject.name.floor_char_boundary(235)];
    let name = format!("{}.{:x}", stem.trim_end_matches(['-', '.']), series.first.as_nanosecond());
    let mut body =
        json!({"count": series.count, "message": event.message, "lastTimestamp": format!("{:.0}", event.time)});
    if series.count > 1 {
        match api.patch(&format!("{collection}/{name}"), &body).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => {}
            other => return other,
        }
    }
    let rest = json!({
        "metadata": {"name": name},
        "involvedObject": event.subject,
        "type": event.severity,
        "reason": event.reason,
        "firstTimestamp": format!("{:.0}", series.first),
        "source": {"component": event.component, "host": node_name},
        "reportingComponent": event.component,
        "reportingInstance": node_name,
    });
    keelet_model::document::merge(&mut body, rest);
    api.create(&collection, &body).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::fake;

    #[tokio::test(start_paused = true)]
    async fn an_event_outlasts_an_outage_but_not_an_error_of_its_own() {
        let (api, mut server) = fake::start();
        let events = EventRecorder::start(api, "n");
        events.normal("First", "");
        events.of_proxier().normal("Second", "");
        for code in [[503; 20].as_slice(), &[500; 5]].concat() {
            let call = server.next().await;
            assert_eq!(call.body["reason"], "First");
            call.reply(code, json!({})).await;
        }
        let second = server.next().await.body;
        assert_eq!((&second["reason"], &second["source"]["component"]), (&json!("Second"), &json!("kube-proxy")));
    }
}
