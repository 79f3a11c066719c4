//! Carries out what a probe or a hook says: a command, an HTTP request, a connection, a gRPC health check, a sleep.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use keelet_host::with_causes;
use keelet_model::{Container, Handler, HttpGet, PortRef, Probe, Scheme, seconds};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tonic::Code;
use tonic::transport::Endpoint;

use super::request_target;
use crate::client::objects::Reader;
use crate::pod::spec::expand;
use crate::runtime;
use crate::runtime::Runtime;
use crate::transport::grpc_client;
use crate::transport::http_client::{Client, read_start};

#[expect(clippy::enum_variant_names, reason = "the names are the protocol's")]
mod health {
    include!(concat!(env!("OUT_DIR"), "/grpc.health.v1.rs"));
}

const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";
const MAX_OUTPUT: usize = 10 << 10;

pub enum Outcome {
    Passed,
    /// Passed, with a warning.
    Doubtful(String),
    Failed(String),
    /// It could not be carried out, which says nothing about the container.
    Error(String),
}

/// A running container.
pub struct HandlerTarget {
    pub runtime: Runtime,
    pub objects: Arc<Reader>,
    pub id: String,
    pub container: Container,
    pub pod_ip: Option<IpAddr>,
    /// The feature gate `ExecProbeTimeout`.
    pub slow_commands_fail: bool,
}

impl HandlerTarget {
    pub async fn probe(&self, probe: &Probe) -> Outcome {
        let limit = Duration::from_secs(probe.timeout_seconds().into());
        let over_the_network = async {
            match &probe.handler {
                Handler::HttpGet(get) => self.probe_http(get).await,
                Handler::TcpSocket { host, port } => self.probe_tcp(host, port).await,
                Handler::Grpc { port, service } => self.probe_grpc(*port, service).await,
                _ => Err("a probe cannot sleep".into()),
            }
        };
        let outcome = match &probe.handler {
            // The runtime times a command itself, because only it can kill it.
            Handler::Exec { command } => return self.probe_command(command, probe.timeout_seconds()).await,
            _ => Box::pin(timeout(limit, over_the_network)).await,
        };
        outcome
            .unwrap_or_else(|_| Ok(Outcome::Failed(format!("no answer within {limit:?}"))))
            .unwrap_or_else(Outcome::Error)
    }

    /// Any HTTP reply counts as success, whatever its status.
    pub async fn hook(&self, hook: &Handler) -> Result<(), String> {
        match hook {
            Handler::Exec { command } => match self.runtime.exec_sync(&self.id, command.clone(), None).await {
                Ok(result) if result.exit_code == 0 => Ok(()),
                Ok(result) => {
                    Err(format!("the command {command:?} exited with {}: {}", result.exit_code, output(&result)))
                }
                Err(error) => Err(error.to_string()),
            },
            Handler::HttpGet(get) => {
                let (mut url, mut headers) = self.request(get, HOOK_AGENT)?;
                let mut reply = Client::local().get(&url, &headers).await;
                // The kubelet used to ignore a hook's scheme, and pods still rely on that.
                if reply.is_err() && get.scheme == Scheme::Https {
                    (url, _) = self.request(&HttpGet { scheme: Scheme::Http, ..get.clone() }, HOOK_AGENT)?;
                    headers.remove(AUTHORIZATION);
                    reply = Client::local().get(&url, &headers).await.or(reply);
                }
                let reply = reply.map_err(|error| format!("GET {}: {error}", get.path))?;
                drop(read_start(reply.into_body(), MAX_OUTPUT).await);
                Ok(())
            }
            Handler::Sleep { seconds: count } => {
                sleep(seconds(*count)).await;
                Ok(())
            }
            Handler::TcpSocket { .. } | Handler::Grpc { .. } => Err("a hook must be exec, httpGet or sleep".into()),
        }
    }

    async fn probe_command(&self, command: &[String], timeout_seconds: u32) -> Outcome {
        let literal = |name: &str| {
            self.container.env.iter().rfind(|variable| variable.name == name).map(|variable| variable.value.clone())
        };
        let argv: Vec<String> = command.iter().map(|word| expand(word, literal)).collect();
        match self.runtime.exec_sync(&self.id, argv, Some(timeout_seconds)).await {
            Ok(result) if result.exit_code == 0 => Outcome::Passed,
            Ok(result) => Outcome::Failed(output(&result)),
            Err(error) if error.code == Code::DeadlineExceeded && self.slow_commands_fail => Outcome::Failed(format!(
                "command timed out: {:?} timed out after {timeout_seconds}s",
                command.join(" ")
            )),
            Err(error) => Outcome::Error(error.to_string()),
        }
    }

    async fn probe_http(&self, get: &HttpGet) -> Result<Outcome, String> {
        let (url, headers) = self.request(get, PROBE_AGENT)?;
        let exchange = async {
            let reply = Client::local().get(&url, &headers).await?;
            Ok::<_, std::io::Error>((reply.status().as_u16(), read_start(reply.into_body(), MAX_OUTPUT).await?))
        };
        Ok(match exchange.await {
            Ok((200..300, _)) => Outcome::Passed,
            Ok((300..400, body)) => Outcome::Doubtful(format!(
                "Probe terminated redirects, Response body: {}",
                String::from_utf8_lossy(&body)
            )),
            Ok((code, _)) => Outcome::Failed(format!("HTTP probe failed with statuscode: {code}")),
            Err(error) => Outcome::Failed(format!("Get \"{url}\": {error}")),
        })
    }

    async fn probe_tcp(&self, host: &str, port: &PortRef) -> Result<Outcome, String> {
        let address = self.address(host, port)?;
        Ok(match TcpStream::connect(&address).await {
            Ok(_) => Outcome::Passed,
            Err(error) => Outcome::Failed(format!("dial tcp {address}: {error}")),
        })
    }

    async fn probe_grpc(&self, port: u16, service: &str) -> Result<Outcome, String> {
        let address = self.address("", &PortRef::Number(port))?;
        let endpoint =
            Endpoint::from_shared(format!("http://{address}")).and_then(|endpoint| endpoint.user_agent(PROBE_AGENT));
        let channel = match endpoint.map_err(|error| error.to_string())?.connect().await {
            Ok(channel) => channel,
            Err(error) => {
                return Ok(Outcome::Failed(format!("failed to connect service at {address}: {}", with_causes(&error))));
            }
        };
        let request = health::HealthCheckRequest { service: service.into() };
        let check = |request| async { health::health_client::HealthClient::new(channel).check(request).await };
        Ok(match grpc_client::call_within(Duration::MAX, request, check).await {
            Ok(response) if response.status() == health::health_check_response::ServingStatus::Serving => {
                Outcome::Passed
            }
            Ok(response) => {
                Outcome::Failed(format!("service unhealthy (responded with {:?})", response.status().as_str_name()))
            }
            Err(status) => Outcome::Failed(format!("health rpc failed: {:?}: {}", status.code(), status.message())),
        })
    }

    /// `host:port`, where the host defaults to the pod.
    fn address(&self, host: &str, port: &PortRef) -> Result<String, String> {
        let port = self.container.port_number(port)?;
        match if host.is_empty() { self.pod_ip.ok_or("the pod has no address")?.to_string() } else { host.to_owned() } {
            host if host.contains(':') => Ok(format!("[{host}]:{port}")),
            host if host.contains(['/', '@', '?', '#', '\\']) => Err(format!("{host:?} is not a host")),
            host => Ok(format!("{host}:{port}")),
        }
    }

    fn request(&self, get: &HttpGet, agent: &'static str) -> Result<(Uri, HeaderMap), String> {
        let scheme = if get.scheme == Scheme::Https { "https" } else { "http" };
        let url = format!("{scheme}://{}{}", self.address(&get.host, &get.port)?, request_target::of(&get.path));
        let url = url.parse().map_err(|error| format!("{url}: {error}"))?;
        let mut headers = HeaderMap::new();
        for header in &get.http_headers {
            let parsed =
                header.name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(header.value.as_bytes()).ok());
            let (name, value) = parsed.ok_or_else(|| format!("the header {:?} is invalid", header.name))?;
            headers.append(name, value);
        }
        // An empty value takes a default away.
        for (name, default) in [(USER_AGENT, agent), (ACCEPT, "*/*"), (CONNECTION, "close")] {
            if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
                headers.remove(name);
            }
        }
        Ok((url, headers))
    }
}

fn output(result: &runtime::wire::ExecSyncResponse) -> String {
    String::from_utf8_lossy(&result.stdout.iter().chain(&result.stderr).copied().take(MAX_OUTPUT).collect::<Vec<_>>())
        .into_owned()
}
