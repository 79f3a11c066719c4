//! Runs the handler of a probe or a lifecycle hook: exec, httpGet, tcpSocket, grpc or sleep.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use keelet_config::Release;
use keelet_host::network::resolver;
use keelet_host::with_causes;
use keelet_model::{Container, Handler, HttpGetAction, PortNumberOrName, Probe, UriScheme, seconds};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use tonic::transport::Endpoint;

use super::request_target;
use crate::client::objects::Reader;
use crate::pod::metrics;
use crate::pod::spec::expand;
use crate::runtime;
use crate::runtime::Runtime;
use crate::transport::grpc_client;
use crate::transport::http_client::{Client, read_prefix};

mod health {
    include!(concat!(env!("OUT_DIR"), "/grpc.health.v1.rs"));
}

const PROBE_USER_AGENT: &str = "kube-probe";
const HOOK_USER_AGENT: &str = "kube-lifecycle";
const MAX_OUTPUT: usize = 10 << 10;

/// The outcome of one attempt of a probe.
pub enum ProbeOutcome {
    Success,
    /// The probe has passed, and the text goes into a warning event.
    Warning(String),
    Failure(String),
    /// The probe could not be carried out, which says nothing about the container.
    Unknown(HandlerError),
}

/// Why a probe could not be carried out, or why a hook has failed.
#[derive(Debug, thiserror::Error)]
pub enum HandlerError {
    #[error("a probe cannot sleep")]
    UnsupportedProbe,
    #[error("a hook must be exec, httpGet or sleep")]
    UnsupportedHook,
    #[error("the command {command:?} exited with {exit_code}: {output}")]
    CommandFailed { command: Vec<String>, exit_code: i32, output: String },
    #[error("GET {path}: {cause}")]
    RequestFailed { path: String, cause: std::io::Error },
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error(transparent)]
    GrpcEndpoint(#[from] tonic::transport::Error),
    #[error(transparent)]
    UnknownPort(Box<dyn std::error::Error + Send + Sync>),
    #[error("the pod has no address")]
    NoPodIp,
    #[error("{0:?} is not a host")]
    InvalidHost(String),
    #[error("{url}: {cause}")]
    InvalidUrl { url: String, cause: http::uri::InvalidUri },
    #[error("the header {0:?} is invalid")]
    InvalidHeader(String),
}

/// The running container that a handler acts on.
pub struct HandlerTarget {
    pub runtime: Runtime,
    pub objects: Arc<Reader>,
    pub id: String,
    pub container: Container,
    pub pod_ip: Option<IpAddr>,
    /// Whether a command that times out fails its probe, which is the feature gate `ExecProbeTimeout`.
    pub exec_timeout_fails: bool,
    /// The release that the `User-Agent` names.
    pub release: Release,
}

/// A hook is ended by dropping it, so this counts a sleep that is dropped before its end.
struct SleepHook {
    end: Instant,
}

impl Drop for SleepHook {
    fn drop(&mut self) {
        metrics::SLEEPS_CUT_SHORT.with(&[]).inc_by((Instant::now() < self.end).into());
    }
}

impl HandlerTarget {
    /// Makes one attempt, within the probe's timeout.
    pub async fn probe(&self, probe: &Probe) -> ProbeOutcome {
        let limit = Duration::from_secs(probe.timeout_seconds().into());
        let network_probe = async {
            match &probe.handler {
                Handler::HttpGet(get) => self.probe_http(get).await,
                Handler::TcpSocket { host, port } => self.probe_tcp(host, port).await,
                Handler::Grpc { port, service } => self.probe_grpc(*port, service).await,
                _ => Err(HandlerError::UnsupportedProbe),
            }
        };
        let outcome = match &probe.handler {
            // The runtime times a command itself, because only it can kill it.
            Handler::Exec { command } => return self.probe_command(command, probe.timeout_seconds()).await,
            _ => Box::pin(timeout(limit, network_probe)).await,
        };
        outcome
            .unwrap_or_else(|_| Ok(ProbeOutcome::Failure(format!("no answer within {limit:?}"))))
            .unwrap_or_else(ProbeOutcome::Unknown)
    }

    /// Runs a postStart or preStop hook. Any HTTP response counts as success, whatever its status.
    pub async fn run_hook(&self, hook: &Handler) -> Result<(), HandlerError> {
        match hook {
            Handler::Exec { command } => match self.runtime.exec_sync(&self.id, command.clone(), None).await {
                Ok(result) if result.exit_code == 0 => Ok(()),
                Ok(result) => Err(HandlerError::CommandFailed {
                    command: command.clone(),
                    exit_code: result.exit_code,
                    output: output(&result),
                }),
                Err(error) => Err(error.into()),
            },
            Handler::HttpGet(get) => {
                let (mut url, mut headers) = self.request(get, HOOK_USER_AGENT)?;
                let mut response = Client::local().get(&url, &headers).await;
                // The kubelet used to ignore a hook's scheme, and pods still rely on that.
                if response.is_err() && get.scheme == UriScheme::Https {
                    (url, _) =
                        self.request(&HttpGetAction { scheme: UriScheme::Http, ..get.clone() }, HOOK_USER_AGENT)?;
                    headers.remove(AUTHORIZATION);
                    response = Client::local().get(&url, &headers).await.or(response);
                    metrics::HOOK_HTTP_FALLBACKS.with(&[]).inc_by(response.is_ok().into());
                }
                let response =
                    response.map_err(|cause| HandlerError::RequestFailed { path: get.path.clone(), cause })?;
                drop(read_prefix(response.into_body(), MAX_OUTPUT).await);
                Ok(())
            }
            Handler::Sleep { seconds: count } => {
                let _unfinished = SleepHook { end: Instant::now() + seconds(*count) };
                sleep(seconds(*count)).await;
                Ok(())
            }
            Handler::TcpSocket { .. } | Handler::Grpc { .. } => Err(HandlerError::UnsupportedHook),
        }
    }

    async fn probe_command(&self, command: &[String], timeout_seconds: u32) -> ProbeOutcome {
        let literal = |name: &str| {
            self.container.env.iter().rfind(|variable| variable.name == name).map(|variable| variable.value.clone())
        };
        let argv: Vec<String> = command.iter().map(|word| expand(word, literal)).collect();
        match self.runtime.exec_sync(&self.id, argv, Some(timeout_seconds)).await {
            Ok(result) if result.exit_code == 0 => ProbeOutcome::Success,
            Ok(result) => ProbeOutcome::Failure(output(&result)),
            Err(error) if error.code == Code::DeadlineExceeded && self.exec_timeout_fails => ProbeOutcome::Failure(
                format!("command timed out: {:?} timed out after {timeout_seconds}s", command.join(" ")),
            ),
            Err(error) => ProbeOutcome::Unknown(error.into()),
        }
    }

    async fn probe_http(&self, get: &HttpGetAction) -> Result<ProbeOutcome, HandlerError> {
        let (url, headers) = self.request(get, PROBE_USER_AGENT)?;
        let exchange = async {
            let response = Client::local().get(&url, &headers).await?;
            Ok::<_, std::io::Error>((response.status().as_u16(), read_prefix(response.into_body(), MAX_OUTPUT).await?))
        };
        Ok(match exchange.await {
            Ok((200..300, _)) => ProbeOutcome::Success,
            Ok((300..400, body)) => ProbeOutcome::Warning(format!(
                "Probe terminated redirects, Response body: {}",
                String::from_utf8_lossy(&body)
            )),
            Ok((code, _)) => ProbeOutcome::Failure(format!("HTTP probe failed with statuscode: {code}")),
            Err(error) => ProbeOutcome::Failure(format!("Get \"{url}\": {error}")),
        })
    }

    async fn probe_tcp(&self, host: &str, port: &PortNumberOrName) -> Result<ProbeOutcome, HandlerError> {
        let (host, port) = self.host_and_port(host, port)?;
        let address = join_host_port(&host, port)?;
        let connect = async { TcpStream::connect(&resolver::resolve(&host, port).await?[..]).await };
        Ok(match connect.await {
            Ok(_) => ProbeOutcome::Success,
            Err(error) => ProbeOutcome::Failure(format!("dial tcp {address}: {error}")),
        })
    }

    async fn probe_grpc(&self, port: u16, service: &str) -> Result<ProbeOutcome, HandlerError> {
        let address = self.address("", &PortNumberOrName::Number(port))?;
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .and_then(|endpoint| endpoint.user_agent(format!("{PROBE_USER_AGENT}/{}", self.release)));
        let channel = match endpoint?.connect().await {
            Ok(channel) => channel,
            Err(error) => {
                return Ok(ProbeOutcome::Failure(format!(
                    "failed to connect service at {address}: {}",
                    with_causes(&error)
                )));
            }
        };
        let request = health::HealthCheckRequest { service: service.into() };
        let check = |request| async { health::health_client::HealthClient::new(channel).check(request).await };
        Ok(match grpc_client::call_within(Duration::MAX, request, check).await {
            Ok(response) if response.status() == health::health_check_response::ServingStatus::Serving => {
                ProbeOutcome::Success
            }
            Ok(response) => ProbeOutcome::Failure(format!(
                "service unhealthy (responded with {:?})",
                response.status().as_str_name()
            )),
            Err(status) => {
                ProbeOutcome::Failure(format!("health rpc failed: {:?}: {}", status.code(), status.message()))
            }
        })
    }

    fn address(&self, host: &str, port: &PortNumberOrName) -> Result<String, HandlerError> {
        let (host, port) = self.host_and_port(host, port)?;
        join_host_port(&host, port)
    }

    /// The host defaults to the pod.
    fn host_and_port(&self, host: &str, port: &PortNumberOrName) -> Result<(String, u16), HandlerError> {
        let port = self.container.port_number(port).map_err(|error| HandlerError::UnknownPort(error.into()))?;
        let host =
            if host.is_empty() { self.pod_ip.ok_or(HandlerError::NoPodIp)?.to_string() } else { host.to_owned() };
        Ok((host, port))
    }

    fn request(&self, get: &HttpGetAction, agent: &'static str) -> Result<(Uri, HeaderMap), HandlerError> {
        let scheme = if get.scheme == UriScheme::Https { "https" } else { "http" };
        let url = format!("{scheme}://{}{}", self.address(&get.host, &get.port)?, request_target::from_path(&get.path));
        let url = url.parse().map_err(|cause| HandlerError::InvalidUrl { url, cause })?;
        let mut headers = HeaderMap::new();
        for header in &get.http_headers {
            let parsed =
                header.name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(header.value.as_bytes()).ok());
            let (name, value) = parsed.ok_or_else(|| HandlerError::InvalidHeader(header.name.clone()))?;
            headers.append(name, value);
        }
        // A header that the pod sets to an empty value removes the default.
        for (name, default) in
            [(USER_AGENT, &*format!("{agent}/{}", self.release)), (ACCEPT, "*/*"), (CONNECTION, "close")]
        {
            let default = default.parse().map_err(|_| HandlerError::InvalidHeader(name.to_string()))?;
            let value = headers.entry(&name).or_insert(default);
            if value.is_empty() {
                headers.remove(name);
            }
        }
        Ok((url, headers))
    }
}

/// Refuses a host that would change the rest of a URL.
fn join_host_port(host: &str, port: u16) -> Result<String, HandlerError> {
    match host {
        _ if host.contains(':') => Ok(format!("[{host}]:{port}")),
        _ if host.contains(['/', '@', '?', '#', '\\']) => Err(HandlerError::InvalidHost(host.into())),
        _ => Ok(format!("{host}:{port}")),
    }
}

fn output(result: &runtime::cri::ExecSyncResponse) -> String {
    String::from_utf8_lossy(&result.stdout.iter().chain(&result.stderr).copied().take(MAX_OUTPUT).collect::<Vec<_>>())
        .into_owned()
}
