//! `/containerLogs`, which is `kubectl logs`.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus};
use keelet_host::blocking;
use keelet_model::{StatusExt, seconds};
use serde::{Deserialize, Deserializer};
use tokio::time::timeout;

use super::Backend;
use super::routes::{Refusal, runtime_failed};
use crate::flow_control::BackOff;
use crate::runtime::{exits, logs, wire};

/// How often a follower looks for more. It does not use inotify, whose few instances the node's pods share.
const LOOKS: BackOff = BackOff::new(Duration::from_millis(5), Duration::from_millis(200));

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wishes {
    #[serde(deserialize_with = "switch")]
    follow: bool,
    #[serde(deserialize_with = "switch")]
    previous: bool,
    #[serde(deserialize_with = "switch")]
    timestamps: bool,
    since_seconds: Option<i64>,
    since_time: Option<Timestamp>,
    tail_lines: Option<i64>,
    /// The old spelling of `tailLines`, which also takes `all`.
    tail: Option<String>,
    limit_bytes: Option<i64>,
    stream: Option<String>,
}

/// The API's rule: all is true but `false` and `0`.
fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(!["false", "0"].contains(&String::deserialize(deserializer)?.to_lowercase().as_str()))
}

impl Wishes {
    fn options(&self) -> Result<logs::Options, &'static str> {
        let tail_lines = match self.tail.as_deref() {
            None => self.tail_lines,
            Some("all") => None,
            Some(count) => Some(count.parse().map_err(|_| "tail must be a number or all")?),
        };
        if tail_lines.is_some_and(|count| count < 0) {
            return Err("tailLines must not be negative");
        } else if [self.limit_bytes, self.since_seconds].iter().flatten().any(|count| *count < 1) {
            return Err("limitBytes and sinceSeconds must be more than 0");
        } else if self.since_seconds.is_some() && self.since_time.is_some() {
            return Err("give at most one of sinceSeconds and sinceTime");
        } else if self.stream.as_ref().is_some_and(|stream| stream != "All") {
            return Err("keelet does not support a stream other than All");
        }
        Ok(logs::Options {
            tail_lines: tail_lines.map(i64::unsigned_abs),
            since: self.since_time.or(self.since_seconds.map(|count| Timestamp::now() - seconds(count))),
            limit_bytes: self.limit_bytes.map(i64::unsigned_abs),
            timestamps: self.timestamps,
        })
    }
}

pub async fn get(
    State(backend): State<Backend>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(wishes): Query<Wishes>,
) -> Result<Body, Refusal> {
    let options = wishes.options().map_err(|problem| (StatusCode::UNPROCESSABLE_ENTITY, problem.into()))?;
    let found = backend.pods.find_once_read(&namespace, &pod).await;
    let found = found.ok_or_else(|| (StatusCode::NOT_FOUND, format!("pod {pod:?} does not exist")))?;
    let subject = format!("container {container:?} in pod {pod:?}");
    if found.pod.container(&container).is_none() {
        return Err((StatusCode::NOT_FOUND, format!("container {container:?} not found in pod {pod:?}")));
    }
    let id = run_to_show(found.status.container(&container), wishes.previous, &subject);
    let id = id.map_err(|problem| (StatusCode::BAD_REQUEST, problem))?;

    let unreadable = |cause: String| (StatusCode::BAD_REQUEST, format!("cannot read the log of {subject}: {cause}"));
    let report = backend.runtime.container_status(&id, wishes.follow).await.map_err(runtime_failed)?;
    let report = report.ok_or_else(|| unreadable("the container was removed".into()))?;
    let status = report.status.unwrap_or_default();
    let is_followed = wishes.follow && status.state() == wire::ContainerState::ContainerRunning;
    let reader = blocking(move || logs::Reader::open(status.log_path.as_ref(), options)).await;
    let reader = reader.map_err(|error| unreadable(error.to_string()))?;

    let pid = exits::pid_in(&report.info);
    let exit = is_followed.then(|| async move { exits::of_container(&backend.runtime, &id, pid).await }.boxed());
    Ok(Body::from_stream(futures::stream::try_unfold(Tail { reader, exit }, Tail::next)))
}

/// The id of the run whose log is meant. While a container waits to restart, that is its last one.
fn run_to_show(status: Option<&ContainerStatus>, previous: bool, subject: &str) -> Result<String, String> {
    let status = status.ok_or_else(|| format!("{subject} is not available"))?;
    let ended = |state: &Option<ContainerState>| state.as_ref()?.terminated.as_ref()?.container_id.clone();
    let state = status.state.clone().unwrap_or_default();
    let id = if previous {
        ended(&status.last_state).ok_or_else(|| format!("previous terminated {subject} not found"))
    } else {
        let running = state.running.and(status.container_id.clone());
        running.or(ended(&status.state)).or(ended(&status.last_state)).ok_or_else(|| {
            match state.waiting.and_then(|waiting| waiting.reason).as_deref() {
                None => format!("{subject} is terminated"),
                Some("ErrImagePull") => format!("{subject} is waiting to start: image can't be pulled"),
                Some("ImagePullBackOff") => format!("{subject} is waiting to start: trying and failing to pull image"),
                Some(reason) => format!("{subject} is waiting to start: {reason}"),
            }
        })
    }?;
    Ok(id.rsplit("://").next().unwrap_or_default().to_owned())
}

struct Tail {
    reader: logs::Reader,
    /// Set while more may come.
    exit: Option<BoxFuture<'static, ()>>,
}

impl Tail {
    async fn next(self) -> io::Result<Option<(Vec<u8>, Self)>> {
        let Self { mut reader, mut exit } = self;
        let mut looks = LOOKS;
        loop {
            let text;
            (text, reader) = blocking(move || Ok::<_, io::Error>((reader.read()?, reader))).await?;
            if !text.is_empty() {
                return Ok(Some((text, Self { reader, exit })));
            }
            let Some(waiting) = exit.as_mut().filter(|_| !reader.reached_limit()) else { return Ok(None) };
            if timeout(looks.step(), waiting).await.is_ok() {
                exit = None;
            }
        }
    }
}
