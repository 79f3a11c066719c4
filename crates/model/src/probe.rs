//! Probes, lifecycle hooks, and the actions that both run.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::NameValue;

/// A container's lifecycle hooks.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<Box<Handler>>,
    pub pre_stop: Option<Box<Handler>>,
    pub stop_signal: Option<IgnoredAny>,
}

/// A startup, liveness or readiness probe. A count or a time of 0 means the default, which the methods apply.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    #[serde(flatten)]
    pub handler: Handler,
    #[serde(default)]
    pub initial_delay_seconds: u32,
    #[serde(default)]
    timeout_seconds: u32,
    #[serde(default)]
    period_seconds: u32,
    #[serde(default)]
    success_threshold: u32,
    #[serde(default)]
    failure_threshold: u32,
    pub termination_grace_period_seconds: Option<i64>,
}

impl Probe {
    pub fn timeout_seconds(&self) -> u32 {
        self.timeout_seconds.max(1)
    }

    pub fn period_seconds(&self) -> u32 {
        if self.period_seconds == 0 { 10 } else { self.period_seconds }
    }

    /// Returns how many successes, or failures, in a row change the probe's result.
    pub fn threshold(&self, success: bool) -> u32 {
        match (success, self.failure_threshold) {
            (true, _) => self.success_threshold.max(1),
            (false, 0) => 3,
            (false, given) => given,
        }
    }
}

/// The action of a probe or a lifecycle hook. The API calls it ProbeHandler and LifecycleHandler.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Handler {
    Exec {
        #[serde(default)]
        command: Vec<String>,
    },
    HttpGet(HttpGetAction),
    TcpSocket {
        #[serde(default)]
        host: String,
        port: PortNumberOrName,
    },
    Grpc {
        port: u16,
        #[serde(default)]
        service: String,
    },
    Sleep {
        #[serde(default)]
        seconds: i64,
    },
}

/// The request that an `httpGet` handler sends.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HttpGetAction {
    #[serde(default)]
    pub scheme: UriScheme,
    #[serde(default)]
    pub host: String,
    pub port: PortNumberOrName,
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub http_headers: Vec<NameValue>,
}

/// The `scheme` of an `httpGet` handler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum UriScheme {
    #[default]
    #[serde(alias = "")]
    Http,
    Https,
}

/// A port, given by its number or by the name that it has in the container's `ports`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged, expecting = "a port's number or name")]
pub enum PortNumberOrName {
    Number(u16),
    Name(String),
}
