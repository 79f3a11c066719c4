//! How long the node took from its boot to being Ready, in phases. A Node that was already registered is not timed.

use jiff::Timestamp;
use keelet_host::process;

use crate::metrics::Gauge;

static BEFORE_AGENT: Gauge =
    Gauge::new("kubelet_node_startup_pre_kubelet_duration_seconds", "From the boot until keelet's start", &[]);
static BEFORE_REGISTRATION: Gauge = Gauge::new(
    "kubelet_node_startup_pre_registration_duration_seconds",
    "From keelet's start until it tried to register the Node",
    &[],
);
static REGISTRATION: Gauge =
    Gauge::new("kubelet_node_startup_registration_duration_seconds", "From the first try until the Node existed", &[]);
static AFTER_REGISTRATION: Gauge =
    Gauge::new("kubelet_node_startup_post_registration_duration_seconds", "From then until the Node was Ready", &[]);
static TOTAL: Gauge =
    Gauge::new("kubelet_node_startup_duration_seconds", "From the boot until the Node was Ready", &[]);

pub struct NodeStartup {
    booted_at: Timestamp,
    first_attempt: Timestamp,
    /// Set from the Node's creation until it is Ready.
    registered_at: Option<Timestamp>,
}

impl NodeStartup {
    /// Call it just before the first attempt to register.
    pub fn new(booted_at: Timestamp) -> Self {
        for gauge in [&BEFORE_AGENT, &BEFORE_REGISTRATION, &REGISTRATION, &AFTER_REGISTRATION, &TOTAL] {
            gauge.with(&[]);
        }
        Self { booted_at, first_attempt: Timestamp::now(), registered_at: None }
    }

    pub fn record_creation(&mut self) {
        let started_at = process::current_usage().map_or(self.first_attempt, |usage| usage.started_at);
        let now = Timestamp::now();
        set(&BEFORE_AGENT, self.booted_at, started_at);
        set(&BEFORE_REGISTRATION, started_at, self.first_attempt);
        set(&REGISTRATION, self.first_attempt, now);
        self.registered_at = Some(now);
    }

    pub fn record_ready(&mut self) {
        if let Some(registered_at) = self.registered_at.take() {
            set(&AFTER_REGISTRATION, registered_at, Timestamp::now());
            set(&TOTAL, self.booted_at, Timestamp::now());
        }
    }
}

fn set(gauge: &Gauge, from: Timestamp, until: Timestamp) {
    gauge.with(&[]).set(until.duration_since(from).as_secs_f64());
}
