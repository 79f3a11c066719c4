//! `/containerLogs`, which serves `kubectl logs`.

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
use keelet_model::{PodStatusExt, seconds};
use serde::{Deserialize, Deserializer};
use tokio::time::timeout;

use super::error::HttpError;
use super::state::ServerState;
use crate::flow_control::BackOff;
use crate::runtime::{cri, exits, logs};

/// How often a followed log is polled. inotify is not used, because the node's pods share its few instances.
const POLL_INTERVAL: BackOff = BackOff::new(Duration::from_millis(5), Duration::from_millis(200));

/// The query parameters, which are the fields of the API's `PodLogOptions`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodLogOptions {
    #[serde(deserialize_with = "deserialize_bool")]
    follow: bool,
    #[serde(deserialize_with = "deserialize_bool")]
    previous: bool,
    #[serde(deserialize_with = "deserialize_bool")]
    timestamps: bool,
    since_seconds: Option<i64>,
    since_time: Option<Timestamp>,
    tail_lines: Option<i64>,
    /// The old spelling of `tailLines`, which also takes `all`.
    tail: Option<String>,
    limit_bytes: Option<i64>,
    stream: Option<String>,
}

/// As in the API server, every value is true except `false` and `0`.
fn deserialize_bool<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(!["false", "0"].contains(&String::deserialize(deserializer)?.to_lowercase().as_str()))
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum InvalidLogOptions {
    #[error("tail must be a number or all")]
    MalformedTail,
    #[error("tailLines must not be negative")]
    NegativeTailLines,
    #[error("limitBytes and sinceSeconds must be more than 0")]
    NotPositive,
    #[error("give at most one of sinceSeconds and sinceTime")]
    TwoStartTimes,
    #[error("keelet does not support a stream other than All")]
    UnsupportedStream,
}

impl PodLogOptions {
    /// Validates the parameters, and turns them into the options of the log reader.
    fn reader_options(&self, now: Timestamp) -> Result<logs::Options, InvalidLogOptions> {
        let tail_lines = match self.tail.as_deref() {
            None => self.tail_lines,
            Some("all") => None,
            Some(count) => Some(count.parse().map_err(|_| InvalidLogOptions::MalformedTail)?),
        };
        if tail_lines.is_some_and(|count| count < 0) {
            return Err(InvalidLogOptions::NegativeTailLines);
        } else if [self.limit_bytes, self.since_seconds].iter().flatten().any(|count| *count < 1) {
            return Err(InvalidLogOptions::NotPositive);
        } else if self.since_seconds.is_some() && self.since_time.is_some() {
            return Err(InvalidLogOptions::TwoStartTimes);
        } else if self.stream.as_ref().is_some_and(|stream| stream != "All") {
            return Err(InvalidLogOptions::UnsupportedStream);
        }
        Ok(logs::Options {
            tail_lines: tail_lines.map(i64::unsigned_abs),
            since: self.since_time.or(self.since_seconds.map(|count| now - seconds(count))),
            limit_bytes: self.limit_bytes.map(i64::unsigned_abs),
            timestamps: self.timestamps,
        })
    }
}

/// Streams a container's log. With `follow`, the response ends when the container does.
pub async fn get(
    State(server): State<ServerState>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(query): Query<PodLogOptions>,
) -> Result<Body, HttpError> {
    let options = query.reader_options(Timestamp::now());
    let options = options.map_err(|error| HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, error))?;
    let snapshot = server.pods.find_or_wait(&namespace, &pod).await;
    let snapshot =
        snapshot.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("pod {pod:?} does not exist")))?;
    let subject = format!("container {container:?} in pod {pod:?}");
    if snapshot.pod.container(&container).is_none() {
        return Err(HttpError::new(StatusCode::NOT_FOUND, format!("container {container:?} not found in pod {pod:?}")));
    }
    let id = container_id_for_logs(snapshot.status.container(&container), query.previous, &subject);
    let id = id.map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error))?;

    let unreadable =
        |cause: String| HttpError::new(StatusCode::BAD_REQUEST, format!("cannot read the log of {subject}: {cause}"));
    let response = server.runtime.container_status(&id, query.follow).await?;
    let response = response.ok_or_else(|| unreadable("the container was removed".into()))?;
    let status = response.status.unwrap_or_default();
    let is_followed = query.follow && status.state() == cri::ContainerState::ContainerRunning;
    let reader = blocking(move || logs::Reader::open(status.log_path.as_ref(), options)).await;
    let reader = reader.map_err(|error| unreadable(error.to_string()))?;

    let pid = exits::pid_in(&response.info);
    let exit = is_followed.then(|| async move { exits::wait_for_container(&server.runtime, &id, pid).await }.boxed());
    Ok(Body::from_stream(futures::stream::try_unfold(LogStream { reader, exit }, LogStream::next)))
}

/// Why a container has no log to show. `subject` names the container and its pod.
#[derive(Debug, thiserror::Error)]
enum LogUnavailable<'a> {
    #[error("{subject} is not available")]
    NoStatus { subject: &'a str },
    #[error("previous terminated {subject} not found")]
    NoPreviousContainer { subject: &'a str },
    #[error("{subject} is terminated")]
    Terminated { subject: &'a str },
    #[error("{subject} is waiting to start: {}", describe_waiting_reason(reason))]
    Waiting { subject: &'a str, reason: String },
}

fn describe_waiting_reason(reason: &str) -> &str {
    match reason {
        "ErrImagePull" => "image can't be pulled",
        "ImagePullBackOff" => "trying and failing to pull image",
        other => other,
    }
}

/// Returns the runtime's ID of the container whose log is meant. During a back-off, that is the last one that ran.
fn container_id_for_logs<'a>(
    status: Option<&ContainerStatus>,
    previous: bool,
    subject: &'a str,
) -> Result<String, LogUnavailable<'a>> {
    let status = status.ok_or(LogUnavailable::NoStatus { subject })?;
    let terminated_id = |state: &Option<ContainerState>| state.as_ref()?.terminated.as_ref()?.container_id.clone();
    let state = status.state.clone().unwrap_or_default();
    let id = if previous {
        terminated_id(&status.last_state).ok_or(LogUnavailable::NoPreviousContainer { subject })?
    } else {
        let running_id = state.running.and(status.container_id.clone());
        let id = running_id.or(terminated_id(&status.state)).or(terminated_id(&status.last_state));
        id.ok_or_else(|| match state.waiting.and_then(|waiting| waiting.reason) {
            None => LogUnavailable::Terminated { subject },
            Some(reason) => LogUnavailable::Waiting { subject, reason },
        })?
    };
    Ok(id.rsplit("://").next().unwrap_or_default().to_owned())
}

/// The state of a response's body between two chunks.
struct LogStream {
    reader: logs::Reader,
    /// Completes when the container exits. It is `None` if the log is not followed, or no longer.
    exit: Option<BoxFuture<'static, ()>>,
}

impl LogStream {
    /// Returns the next chunk, or `None` at the end. After the exit it reads on, so that the last lines are not lost.
    async fn next(self) -> io::Result<Option<(Vec<u8>, Self)>> {
        let Self { mut reader, mut exit } = self;
        let mut poll_interval = POLL_INTERVAL;
        loop {
            let text;
            (text, reader) = blocking(move || Ok::<_, io::Error>((reader.read()?, reader))).await?;
            if !text.is_empty() {
                return Ok(Some((text, Self { reader, exit })));
            }
            let Some(waiting) = exit.as_mut().filter(|_| !reader.reached_limit()) else { return Ok(None) };
            if timeout(poll_interval.step(), waiting).await.is_ok() {
                exit = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: Timestamp = Timestamp::constant(1000, 0);

    fn parse(query: &str) -> Option<PodLogOptions> {
        Query::try_from_uri(&format!("/?{query}").parse().unwrap()).ok().map(|Query(options)| options)
    }

    fn reader_options(query: &str) -> Result<logs::Options, InvalidLogOptions> {
        parse(query).unwrap().reader_options(NOW)
    }

    #[test]
    fn a_boolean_parameter_is_true_unless_it_is_absent_false_or_zero() {
        let flags = |query| parse(query).map(|options| [options.follow, options.previous, options.timestamps]);
        assert_eq!(flags(""), Some([false; 3]));
        assert_eq!(flags("follow=false&previous=0&timestamps=FALSE"), Some([false; 3]));
        assert_eq!(flags("follow=true&previous=&timestamps=no"), Some([true; 3]));
    }

    #[test]
    fn parameters_become_the_options_of_the_reader() {
        let options = reader_options("tailLines=0&limitBytes=7&sinceSeconds=60&timestamps=1&stream=All").unwrap();
        assert_eq!((options.tail_lines, options.limit_bytes, options.timestamps), (Some(0), Some(7), true));
        assert_eq!(options.since, Some(Timestamp::constant(940, 0)));
        assert_eq!(reader_options("sinceTime=1970-01-01T00:00:05Z").unwrap().since, Some(Timestamp::constant(5, 0)));
        assert_eq!(reader_options("tail=3&tailLines=9").unwrap().tail_lines, Some(3));
        assert_eq!(reader_options("tail=all&tailLines=9").unwrap().tail_lines, None);
        let earliest = reader_options(&format!("sinceSeconds={}", i64::MAX)).unwrap().since;
        assert!(earliest.is_some_and(|since| since < Timestamp::UNIX_EPOCH));
    }

    #[test]
    fn invalid_parameters_are_refused() {
        for (query, error) in [
            ("tail=some", InvalidLogOptions::MalformedTail),
            ("tail=-1", InvalidLogOptions::NegativeTailLines),
            ("tailLines=-1", InvalidLogOptions::NegativeTailLines),
            ("limitBytes=0", InvalidLogOptions::NotPositive),
            ("sinceSeconds=0", InvalidLogOptions::NotPositive),
            ("sinceSeconds=1&sinceTime=2030-01-01T00:00:00Z", InvalidLogOptions::TwoStartTimes),
            ("stream=Stdout", InvalidLogOptions::UnsupportedStream),
        ] {
            assert_eq!(reader_options(query).err(), Some(error), "{query}");
        }
        assert!(parse("tailLines=many").is_none() && parse("sinceTime=yesterday").is_none());
    }

    #[test]
    fn the_log_is_that_of_the_running_container_or_else_of_the_last_one() {
        let choose = |state: &Value, last_state: &Value, previous| {
            let status = json!({"containerID": "cri://current", "state": state, "lastState": last_state});
            let status = serde_json::from_value(status).unwrap();
            container_id_for_logs(Some(&status), previous, "c").unwrap_or_else(|error| error.to_string())
        };
        let running = json!({"running": {}});
        let terminated = |id| json!({"terminated": {"containerID": id}});
        let waiting = |reason| json!({"waiting": {"reason": reason}});
        let old = terminated("cri://old");
        let none = json!({});
        assert_eq!(choose(&running, &old, false), "current");
        assert_eq!(choose(&running, &old, true), "old");
        assert_eq!(choose(&terminated("cri://ended"), &old, false), "ended");
        assert_eq!(choose(&waiting("CrashLoopBackOff"), &old, false), "old");
        assert_eq!(choose(&running, &none, true), "previous terminated c not found");
        assert_eq!(choose(&waiting("ErrImagePull"), &none, false), "c is waiting to start: image can't be pulled");
        assert_eq!(choose(&waiting("PodInitializing"), &none, false), "c is waiting to start: PodInitializing");
        assert_eq!(choose(&none, &none, false), "c is terminated");
    }
}
