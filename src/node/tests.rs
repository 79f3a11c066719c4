//! Registration and status updates against the fake API server, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::Node;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::context::NodeContext;
use super::{declared_features, registration, release, status_updater};
use crate::client::events::EventRecorder;
use crate::client::fake::{Call, Server};
use crate::client::{ApiClient, fake};

const NODES: &str = "/api/v1/nodes";
const NODE: &str = "/api/v1/nodes/n";
const STATUS: &str = "/api/v1/nodes/n/status";
/// The default of `nodeStatusUpdateFrequency`.
const UPDATE_PERIOD: Duration = Duration::from_secs(10);
/// The default of `nodeStatusReportFrequency`.
const REPORT_PERIOD: Duration = Duration::from_secs(300);
const AT_ONCE: Duration = Duration::from_millis(10);

/// A running status updater. The test plays both the API server and the informer.
struct Fixture {
    server: Server,
    config: Arc<Config>,
    events: EventRecorder,
    node: watch::Sender<Option<Node>>,
    lists: watch::Sender<()>,
    is_shutting_down: watch::Sender<bool>,
    /// The Node as the API server has it.
    stored: Value,
    revision: u64,
}

impl Fixture {
    fn start(flags: &str) -> Self {
        Self::start_with(flags, None)
    }

    fn start_with(flags: &str, found_at_start: Option<Node>) -> Self {
        let (api, server) = fake::start();
        let config = Arc::new(Config::sample(flags));
        let events = EventRecorder::start(ApiClient::standalone(), "n");
        let node = watch::Sender::new(None);
        let lists = watch::Sender::new(());
        let is_shutting_down = watch::Sender::new(false);
        let context = NodeContext { is_shutting_down: is_shutting_down.subscribe(), ..context(&config, api, &events) };
        let inputs = status_updater::Inputs {
            found_at_start,
            node: node.subscribe(),
            lists: lists.subscribe(),
            host_ips: constant(vec!["192.0.2.1".parse().unwrap()]),
            images: constant(json!([])),
        };
        tokio::spawn(async move { status_updater::run(&context, inputs, |_, _| ()).await });
        Self { server, config, events, node, lists, is_shutting_down, stored: Value::Null, revision: 100 }
    }

    /// Starts an updater that has just created its Node.
    async fn registered() -> Self {
        let mut fixture = Self::start("");
        fixture.expect("GET", NODE, AT_ONCE).await.reply(404, json!({})).await;
        let create = fixture.expect("POST", NODES, AT_ONCE).await;
        fixture.accept(create).await;
        fixture.send_watch_event();
        // The updater has to be idle again, or this event would wake it in place of the one under test.
        sleep(AT_ONCE).await;
        fixture
    }

    #[must_use]
    async fn expect(&mut self, method: &str, path: &str, within: Duration) -> Call {
        let call = self.server.within(within).await.unwrap_or_else(|| panic!("no {method} {path} within {within:?}"));
        assert_eq!((call.method.as_str(), call.path.as_str()), (method, path));
        call
    }

    async fn expect_silence(&mut self, duration: Duration) {
        let call = self.server.within(duration).await;
        assert_eq!(call.map(|call| (call.method, call.body)), None);
    }

    /// Applies a create or a patch, and replies with the result.
    async fn accept(&mut self, call: Call) {
        let mut change = call.body.clone();
        if let Some(Value::Array(addresses)) = change.pointer_mut("/status/addresses") {
            addresses.retain(|address| address.get("$patch").is_none());
        }
        self.store(change);
        call.reply(200, self.stored.clone()).await;
        sleep(AT_ONCE).await;
    }

    fn store(&mut self, change: Value) {
        self.revision += 1;
        keelet_model::document::merge(&mut self.stored, change);
        self.stored["metadata"]["resourceVersion"] = self.revision.to_string().into();
    }

    fn send_watch_event(&self) {
        self.node.send_replace(Some(serde_json::from_value(self.stored.clone()).unwrap()));
    }

    /// Does what the node controller does when it misses the heartbeat.
    fn mark_unknown(&mut self) {
        self.store(json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
        self.send_watch_event();
    }

    fn has_event(&self, reason: &str) -> bool {
        self.events.timeline().history.iter().any(|entry| entry.reason == reason)
    }
}

fn context(config: &Arc<Config>, api: ApiClient, events: &EventRecorder) -> NodeContext {
    NodeContext {
        config: config.clone(),
        machine: Arc::new(Machine { boot_id: "this boot".into(), ..Machine::default() }),
        is_cgroup_v2: true,
        capacity: Default::default(),
        api,
        events: events.clone(),
        runtime_health: constant(Default::default()),
        pressure: constant(Default::default()),
        is_shutting_down: constant(false),
        devices: constant(Default::default()),
        volumes_in_use: constant(None),
    }
}

fn constant<T>(value: T) -> watch::Receiver<T> {
    watch::channel(value).1
}

fn ready_condition(node: &Value) -> &Value {
    node["status"]["conditions"].as_array().unwrap().iter().find(|condition| condition["type"] == "Ready").unwrap()
}

#[tokio::test(start_paused = true)]
async fn registration_is_retried_with_a_back_off_until_it_succeeds() {
    let mut fixture = Fixture::start("--node-labels=rack=a");
    let mut times = Vec::new();
    for _ in 0..12 {
        let get = fixture.expect("GET", NODE, Duration::from_secs(11)).await;
        times.push(Instant::now());
        get.reply(404, json!({})).await;
        fixture.expect("POST", NODES, AT_ONCE).await.reply(500, json!({})).await;
    }
    assert!(times[1] - times[0] < Duration::from_millis(100), "{times:?}");
    assert!(times[11] - times[10] >= Duration::from_secs(7), "{times:?}");
    assert!(!fixture.has_event("NodeReady"));

    fixture.expect("GET", NODE, Duration::from_secs(11)).await.reply(404, json!({})).await;
    let create = fixture.expect("POST", NODES, AT_ONCE).await;
    assert_eq!(create.body["metadata"]["labels"]["rack"], "a");
    assert_eq!(ready_condition(&create.body)["status"], "True");
    fixture.accept(create).await;
    assert!(fixture.has_event("NodeReady"));
    fixture.expect_silence(3 * UPDATE_PERIOD).await;
}

#[tokio::test(start_paused = true)]
async fn a_conflict_on_creation_leads_to_reconciling_the_existing_node() {
    let mut fixture = Fixture::start("--node-labels=rack=a");
    fixture.expect("GET", NODE, AT_ONCE).await.reply(404, json!({})).await;
    fixture.expect("POST", NODES, AT_ONCE).await.reply(409, json!({})).await;
    let mut labels = registration::labels(&fixture.config);
    labels.insert("rack".into(), "set by the operator".into());
    labels.insert("kubernetes.io/hostname".into(), "stale".into());
    fixture.store(json!({"metadata": {"labels": labels}, "status": {"nodeInfo": {"bootID": "an earlier boot"}}}));
    fixture.expect("GET", NODE, UPDATE_PERIOD).await.reply(200, fixture.stored.clone()).await;

    let metadata = fixture.expect("PATCH", STATUS, AT_ONCE).await;
    assert_eq!(metadata.body["metadata"]["labels"], json!({"kubernetes.io/hostname": "n"}));
    fixture.accept(metadata).await;
    let status = fixture.expect("PATCH", STATUS, AT_ONCE).await;
    assert_eq!(status.body["status"]["nodeInfo"]["bootID"], "this boot");
    assert!(fixture.has_event("Rebooted"));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_the_informer_has_found_is_not_read_unless_it_has_gone_since() {
    let mut fixture = Fixture::start_with("", Some(Node::default()));
    fixture.expect("PATCH", STATUS, AT_ONCE).await.reply(404, json!({})).await;
    fixture.expect("GET", NODE, UPDATE_PERIOD).await.reply(404, json!({})).await;
    let _create = fixture.expect("POST", NODES, AT_ONCE).await;
}

#[tokio::test(start_paused = true)]
async fn without_register_node_a_missing_node_is_awaited() {
    let mut fixture = Fixture::start("--register-node=false");
    for _ in 0..3 {
        fixture.expect("GET", NODE, UPDATE_PERIOD).await.reply(404, json!({})).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_unchanged_status_is_written_only_at_the_report_period() {
    let mut fixture = Fixture::registered().await;
    // The paused clock does not move the wall clock, so only an old time shows that it is kept.
    let since = "2020-01-01T00:00:00Z";
    for condition in fixture.stored["status"]["conditions"].as_array_mut().unwrap() {
        condition["lastTransitionTime"] = since.into();
    }
    fixture.store(json!({}));
    for _ in 0..3 {
        // These wake the updater, but change nothing that it owns.
        fixture.send_watch_event();
        fixture.is_shutting_down.send_replace(false);
        fixture.expect_silence(REPORT_PERIOD - Duration::from_secs(1)).await;
        let report = fixture.expect("PATCH", STATUS, 3 * UPDATE_PERIOD).await;
        assert_eq!(ready_condition(&report.body)["lastTransitionTime"], since);
        fixture.accept(report).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_is_written_at_once_and_retried_after_a_conflict() {
    let mut fixture = Fixture::registered().await;
    fixture.is_shutting_down.send_replace(true);
    fixture.expect("PATCH", STATUS, AT_ONCE).await.reply(409, json!({})).await;
    let retry = fixture.expect("PATCH", STATUS, Duration::from_secs(1)).await;
    assert_eq!(ready_condition(&retry.body)["message"], "node is shutting down");
    assert!(!fixture.has_event("NodeNotReady"));
    fixture.accept(retry).await;
    assert!(fixture.has_event("NodeNotReady"));
    fixture.expect_silence(3 * UPDATE_PERIOD).await;
}

#[tokio::test(start_paused = true)]
async fn changes_by_others_are_undone_at_once_until_that_becomes_a_fight() {
    let mut fixture = Fixture::registered().await;
    for _ in 0..5 {
        fixture.mark_unknown();
        let repair = fixture.expect("PATCH", STATUS, AT_ONCE).await;
        assert_eq!(ready_condition(&repair.body)["status"], "True");
        fixture.accept(repair).await;
    }
    fixture.mark_unknown();
    fixture.expect_silence(UPDATE_PERIOD / 2).await;
    let _repair = fixture.expect("PATCH", STATUS, UPDATE_PERIOD).await;
}

#[tokio::test(start_paused = true)]
async fn an_older_node_is_ignored_in_a_watch_event_but_read_again_in_a_list() {
    let mut fixture = Fixture::registered().await;
    fixture.revision = 10;
    fixture.mark_unknown();
    fixture.expect_silence(3 * UPDATE_PERIOD).await;

    fixture.lists.send_replace(());
    fixture.expect("GET", NODE, AT_ONCE).await.reply(200, fixture.stored.clone()).await;
    let repair = fixture.expect("PATCH", STATUS, AT_ONCE).await;
    assert_eq!(ready_condition(&repair.body)["status"], "True");
}

#[tokio::test(start_paused = true)]
async fn the_first_release_is_the_nodes_or_else_the_servers_and_never_newer_than_that() {
    for (flags, reported, server_version, is_cgroup_v2, wanted, is_held_back) in [
        ("", None, "v1.35.1", true, 35, false),
        ("", None, "v1.40.0", true, 36, false),
        ("", Some("v1.34.1"), "v1.36.0", true, 34, false),
        ("", Some("v1.36.0"), "v1.35.0", true, 35, true),
        ("--emulated-version=1.36", Some("v1.34.1"), "v1.36.0", true, 36, false),
        ("", None, "v1.36.0", false, 34, true),
        ("--fail-cgroupv1=false", None, "v1.36.0", false, 36, false),
    ] {
        let (api, mut server) = fake::start();
        let config = Arc::new(Config::sample(&format!("--root-dir=/nonexistent {flags}")));
        let events = EventRecorder::start(ApiClient::standalone(), "n");
        let context = NodeContext { is_cgroup_v2, ..context(&config, api, &events) };
        let answer = async {
            while let Some(call) = server.within(UPDATE_PERIOD).await {
                match (call.path.as_str(), reported) {
                    (NODE, None) => call.reply(404, json!({})).await,
                    (NODE, Some(version)) => {
                        call.reply(200, json!({"metadata": {}, "status": {"nodeInfo": {"kubeletVersion": version}}}))
                            .await
                    }
                    _ => call.reply(200, json!({"gitVersion": server_version})).await,
                }
            }
        };
        tokio::join!(release::settle(&context), answer);
        let has_event = events.timeline().history.iter().any(|entry| entry.reason == "ReleaseHeldBack");
        assert_eq!(
            (config.release().minor(), has_event),
            (wanted, is_held_back),
            "{flags} {reported:?} {server_version}"
        );
        assert_eq!(declared_features::of(&config).is_some(), wanted == 36);
    }
}
